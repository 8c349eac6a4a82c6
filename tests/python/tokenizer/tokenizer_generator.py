"""Small random tokenizer.json files. Each has few characters, so that rare meetings are common."""

import json

import tokenizers

CHARACTERS = [
    *"abcsAÉé12٣.,'/#<>_|",
    *"  \n\n\t\r\xa0\u3000▁Ġж中国のｶﬁ½İ🙂\u0301\u0323\u200b\x00",
    *["'s", "  ", "<0x41>", "<unk>", "##", "</w>"],
]
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
BEHAVIORS = ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
CL100K = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
O200K = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
REGEXES = [GPT2, CL100K, O200K, r"\s+", r"\p{N}{1,3}", r"[ab]+|\n", r"^.", r" ?[^\s.,]+", r" {2,}"]


def sequence(member, parts):
    """Null, the one part, or a Sequence of them."""
    return {"type": "Sequence", member: parts} if len(parts) > 1 else next(iter(parts), None)


def oracle_stages(front):
    stages = {
        "normalizer": front.get("normalizer") or {"type": "Sequence", "normalizers": []},
        "pre_tokenizer": front.get("pre_tokenizer") or {"type": "Sequence", "pretokenizers": []},
        "model": {"type": "WordLevel", "vocab": {}, "unk_token": ""},
    }
    return tokenizers.Tokenizer.from_str(json.dumps(stages))


class Generator:
    """Draws the parts of one file, and texts for it."""

    def __init__(self, rng):
        self.rng = rng
        self.fragments = ["a", " ", *rng.sample(CHARACTERS, rng.randint(2, 9))]

    def flag(self, chance=0.5):
        return self.rng.random() < chance

    def pick(self, *options):
        return self.rng.choice(options)

    def several(self, draw, most):
        return [draw() for _ in range(self.rng.randint(0, most))]

    def text(self, longest, shortest=0, more=()):
        length = self.rng.randint(shortest, longest)
        return "".join(self.rng.choices([*self.fragments, *more], k=length))

    def texts(self, spec, count=30):
        more = [token["content"] for token in spec["added_tokens"]] + [self.pick(*CHARACTERS)]
        return [self.text(self.pick(3, 12, 12, 120), more=more) for _ in range(count)]

    def pattern(self):
        return self.pick({"String": self.text(2, 1)}, {"Regex": self.pick(*REGEXES)})

    def normalizer(self):
        name = self.pick("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt")
        bert_flags = ["clean_text", "handle_chinese_chars", "strip_accents", "lowercase"]
        return self.pick(
            {"type": name},
            {"type": self.pick(name, "ByteLevel")},
            {"type": "BertNormalizer", **{flag: self.flag() for flag in bert_flags}},
            {"type": "Strip", "strip_left": self.flag(), "strip_right": self.flag()},
            {"type": "Prepend", "prepend": self.pick("▁", " ")},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            {"type": "Replace", "pattern": self.pattern(), "content": self.text(2)},
        )

    def byte_level(self):
        flags = ["add_prefix_space", "trim_offsets", "use_regex"]
        return {"type": "ByteLevel", **{flag: self.flag() for flag in flags}}

    def metaspace(self):
        return {
            "type": "Metaspace",
            "replacement": self.pick("▁", "▁", "_", " "),
            "prepend_scheme": self.pick("always", "first", "never"),
            "split": self.flag(),
        }

    def split(self, pattern, behavior, invert):
        return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert}

    def pre_tokenizer(self):
        common = {"Regex": self.pick(GPT2, CL100K, O200K)}
        return self.pick(
            self.byte_level(),
            self.metaspace(),
            self.metaspace(),
            self.split(common, *self.pick(("Isolated", False), ("Removed", True))),
            self.split(self.pattern(), self.pick(*BEHAVIORS), self.flag(0.2)),
            {"type": self.pick("Whitespace", "WhitespaceSplit", "BertPreTokenizer")},
            self.pick(
                {"type": "Punctuation", "behavior": self.pick(*BEHAVIORS)},
                {"type": "Digits", "individual_digits": self.flag()},
                {"type": "CharDelimiterSplit", "delimiter": self.text(1, 1)[0]},
                {"type": "FixedLength", "length": self.pick(1, 3, 20)},
                {"type": "UnicodeScripts"},
            ),
        )

    def front(self):
        """A normalizer and a pre-tokenizer."""
        last = [self.byte_level()] if self.flag(0.3) else []
        return {
            "normalizer": sequence("normalizers", self.several(self.normalizer, self.pick(0, 3))),
            "pre_tokenizer": sequence("pretokenizers", self.several(self.pre_tokenizer, 2) + last),
        }

    def marked_spaces(self):
        """A front that ends as SentencePiece's do, or nearly."""
        marker = self.pick("▁", "▁", "▁", "Ġ", "_", "🙂", " ", "▁▁")
        self.fragments += [" ", marker, "\u0441"]  # The last ends in the same byte as "▁".
        replace = {"type": "Replace", "pattern": {"String": " "}, "content": marker}
        split = self.split({"String": " "}, self.pick(*BEHAVIORS), self.flag(0.2))
        if self.flag(0.3):
            last = self.metaspace() | {"replacement": marker[0], "split": False}
            steps = [*self.several(self.pre_tokenizer, 1), last]
            return {"pre_tokenizer": sequence("pretokenizers", steps)}
        return {
            "normalizer": sequence("normalizers", [*self.several(self.normalizer, 1), replace]),
            "pre_tokenizer": self.pick(None, None, split, split, self.pre_tokenizer()),
        }

    def words(self, stages):
        """What the model may meet, and neighbours joined, so that a missed cut changes ids."""
        words = ["a"]
        for _ in range(12):
            text = stages.normalizer.normalize_str(self.text(16, 1))
            pieces = [piece for piece, _ in stages.pre_tokenizer.pre_tokenize_str(text)]
            words += [*pieces, "".join(pieces)]
        return [word for word in words if word]

    def substrings(self, words, count):
        for word in self.rng.choices(words, k=count):
            start = self.rng.randrange(len(word))
            yield word[start : start + self.pick(1, 2, 2, 3, 4, 20)]

    def most_of(self, items):
        chance = self.pick(1, 1, 0.9, 0.6)
        return [item for item in items if self.flag(chance)]

    def numbered(self, tokens):
        tokens = list(dict.fromkeys(tokens))
        ids = self.rng.sample(range(len(tokens) + self.pick(0, 0, 0, 5)), len(tokens))
        return dict(zip(tokens, ids, strict=True))

    def bpe(self, words):
        model = {
            "type": "BPE",
            "dropout": self.pick(None, 0.0),
            "unk_token": self.pick(None, "<unk>", "<unk>", "a"),
            "continuing_subword_prefix": self.pick(None, None, None, None, "", "##", "é"),
            "end_of_word_suffix": self.pick(None, None, None, None, "", "</w>", "a"),
            "fuse_unk": self.flag(),
            "byte_fallback": self.flag(0.3),
            "ignore_merges": self.flag(0.25),
        }
        prefix, suffix = model["continuing_subword_prefix"] or "", model["end_of_word_suffix"] or ""
        spelled = [[word[0], *(prefix + letter for letter in word[1:])] for word in words]
        spelled = [[*symbols[:-1], symbols[-1] + suffix] for symbols in spelled]
        tokens = self.most_of(sorted({symbol for symbols in spelled for symbol in symbols}))
        tokens += ["<unk>"] if self.flag(0.95) else []
        if self.flag(0.4):
            tokens += sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        if model["byte_fallback"]:
            tokens += self.most_of(BYTE_TOKENS)

        def fallback(symbol):
            first_byte = BYTE_TOKENS[symbol.encode()[self.pick(0, -1)]]
            return first_byte if model["byte_fallback"] else "<unk>"

        known = set(tokens)
        spelled = [[each if each in known else fallback(each) for each in word] for word in spelled]
        merges = self.merges(spelled, known, prefix)
        tokens += [left + right.removeprefix(prefix) for left, right in merges]
        tokens += self.substrings(words, 10)  # These may be out of the merges' reach.
        if not prefix and self.flag(0.4):
            merges = self.with_all_splits(merges, set(tokens))
        if self.flag(0.3):
            merges += merges[::3]
            self.rng.shuffle(merges)
        if self.flag() and not any(" " in left + right for left, right in merges):
            merges = [" ".join(merge) for merge in merges]
        return {**model, "vocab": self.numbered(tokens), "merges": merges}

    def merges(self, words, known, prefix):
        """Of random neighbours. As in SentencePiece, a space may be kept from joining leftward."""
        merges = []
        apart = self.pick((), ("▁", "Ġ", " "))
        for symbols in self.rng.choices(words, k=self.pick(5, 40, 200)):
            at = self.rng.randrange(len(symbols))
            pair = symbols[at : at + 2]
            if len(pair) < 2 or not known.issuperset(pair) or not pair[1].startswith(prefix):
                continue
            if pair[1].startswith(apart) and self.flag(0.97):
                continue
            merges.append(pair)
            symbols[at : at + 2] = [pair[0] + pair[1].removeprefix(prefix)]
            known.add(symbols[at])
        return merges

    def with_all_splits(self, merges, tokens):
        """As in a file converted from SentencePiece or tiktoken."""
        splits = []
        for token in dict.fromkeys(left + right for left, right in merges):
            halves = [[token[:at], token[at:]] for at in range(1, len(token))]
            self.rng.shuffle(halves)
            splits += filter(tokens.issuperset, halves)
        return splits

    def pieces(self, words):
        return [*self.most_of(sorted({*"".join(words)})), *self.substrings(words, 40)]

    def word_piece(self, words):
        prefix = self.pick("##", "##", "", "a", "▁")
        tokens = self.pieces(words) + [prefix + piece for piece in self.pieces(words)]
        return {
            "type": "WordPiece",
            "unk_token": self.pick(*["<unk>"] * 9, "missing"),
            "continuing_subword_prefix": prefix,
            "max_input_chars_per_word": self.pick(0, 3, 10, 100, 100, 100),
            "vocab": self.numbered([*tokens, "<unk>", self.pick(prefix, "", "a")]),
        }

    def word_level(self, words):
        unknown = self.pick(*["<unk>"] * 9, "missing")
        vocab = self.numbered([*self.most_of(words), "<unk>"])
        return {"type": "WordLevel", "unk_token": unknown, "vocab": vocab}

    def unigram(self, words):
        byte_fallback = self.flag(0.4)
        tokens = ["<unk>", *self.pieces(words), *self.most_of(BYTE_TOKENS * byte_fallback)]
        tokens = tokens if self.flag(0.2) else list(dict.fromkeys(tokens))
        unit = -self.rng.random() * 10 ** self.rng.randint(-6, 2)
        # The last two tie exactly, or but for rounding.
        score = self.pick(
            lambda token: self.rng.uniform(-20, 1),
            lambda token: -self.rng.randrange(4),
            lambda token: unit * len(token),
        )
        return {
            "type": "Unigram",
            "unk_id": self.pick(0, 0, 0, 0, self.rng.randrange(len(tokens)), None),
            "byte_fallback": byte_fallback,
            "vocab": [[token, score(token)] for token in tokens],
        }

    def added_tokens(self, most):
        def draw():
            content = self.pick(self.text(3), self.text(2, 1), f"<{self.text(2)}>")
            flags = {flag: self.flag(0.25) for flag in ["single_word", "lstrip", "rstrip"]}
            flags |= {"normalized": self.flag(), "special": self.flag()}
            return {"id": self.rng.randrange(500), "content": content, **flags}

        return self.several(draw, most)

    def template(self):
        def parts(names):
            kinds = [("Sequence", name) for name in names]
            kinds += [("SpecialToken", name) for name in self.several(lambda: self.pick(*"xyz"), 3)]
            self.rng.shuffle(kinds)
            return [{kind: {"id": name, "type_id": self.pick(0, 1)}} for kind, name in kinds]

        special_tokens = {}
        for name in "xyz":
            ids = self.rng.sample(range(20), self.pick(0, 1, 1, 1, 2))
            special_tokens[name] = {"id": name, "ids": ids, "tokens": [name] * len(ids)}
        return {
            "type": "TemplateProcessing",
            "single": parts(self.pick("A", "A", "A", "AA")),
            "pair": parts("AB"),
            "special_tokens": special_tokens,
        }

    def post_processor(self):
        ends = {"sep": ["</s>", self.rng.randrange(20)], "cls": ["<s>", self.rng.randrange(20)]}
        offsets = {"trim_offsets": self.flag(), "add_prefix_space": self.flag()}
        return self.pick(
            self.byte_level(),
            self.template(),
            {"type": "BertProcessing", **ends},
            {"type": "RobertaProcessing", **ends, **offsets},
        )

    def truncation(self):
        return {
            "direction": self.pick("Left", "Right"),
            "max_length": self.pick(0, 1, 2, 3, 5, 9, 30),
            "strategy": self.pick("LongestFirst", "LongestFirst", "OnlyFirst", "OnlySecond"),
            "stride": self.pick(0, 0, 1),
        }

    def padding(self):
        return {
            "strategy": self.pick("BatchLongest", {"Fixed": self.rng.randrange(20)}),
            "direction": self.pick("Left", "Right"),
            "pad_to_multiple_of": self.pick(None, None, 0, 1, 8),
            "pad_id": self.rng.randrange(20),
            "pad_type_id": 0,
            "pad_token": "<pad>",
        }

    def decoder(self):
        ends = {"start": self.pick(0, 1, 2), "stop": self.pick(0, 0, 1)}
        cleanup = {"cleanup": self.flag()}
        return self.pick(
            self.byte_level(),
            self.metaspace(),
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "BPEDecoder", "suffix": self.pick("</w>", self.text(1))},
            {"type": "WordPiece", "prefix": self.pick("##", self.text(1)), **cleanup},
            {"type": "CTC", "pad_token": self.text(1), "word_delimiter_token": self.text(1)}
            | cleanup,
            {"type": "Strip", "content": self.text(1, 1)[0], **ends},
            {"type": "Replace", "pattern": self.pattern(), "content": self.text(2)},
        )

    def spec(self, front, model=None, added=0):
        """A file with this normalizer and pre-tokenizer, and a model that fits them."""
        name = model or self.pick("bpe", "bpe", "bpe", "unigram", "word_piece", "word_level")
        stages = oracle_stages(front)
        added_tokens = self.added_tokens(added)
        # The oracle picks at random among tokens that normalize alike, and breaks on an empty one.
        owners = {"": None}
        for token in added_tokens:
            form = stages.normalizer.normalize_str(token["content"])
            token["normalized"] &= owners.setdefault(form, token["content"]) == token["content"]
        model = getattr(self, name)(self.words(stages))
        return {**front, "added_tokens": added_tokens, "model": model}
