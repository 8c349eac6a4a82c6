"""Writes format2_samples.jsonl.xz: files that `tokenizers` 1.x saved, with its ids and texts.

The tests run with 0.23, so they can't ask 1.x. Run this with 0.23 installed and HOTOPS_TEST_DATA
set, and name a folder that holds 1.x:

    pip install --no-deps --target FOLDER 'tokenizers>=1'
    python write_format2_samples.py FOLDER
"""

import importlib
import json
import lzma
import os
import random
import sys
from pathlib import Path

from tokenizer_generator import CHARACTERS, Generator, sequence
from tokenizers import pre_tokenizers

REAL = [
    "bert-base-uncased",
    "clip",
    "falcon",
    "llama-2",
    "mistral-v0.3",
    "roberta-base",
    "t5-small",
]
REGEXES = [
    *["^a", "a$", "(?m)^|a$", "(?m:a.)", "(?s:a.)", r"a\Z", r"\d{1,2}+", "a{2}?s", r"\w+", r"\b"],
    *[r"\xe9|\u{41}|\U000000df", r"\pL\PL", "[[:alpha:]]+", r"\<a|s\>", "a(?i)s|é", "(?i:ss)"],
    *["[a-s--b]+", "[ab~~bs]+", "(?P<n>a)", r"\p{Script=Latin}+", r"(?i)\p{Lu}", r"(?i)[\P{Lu}]"],
]
# Characters that 0.23 doesn't know, and others that they combine with.
NEW_CHARACTERS = (
    "\u32ff\u061d\u166d\u2e4f\ua7dd\u0897\u1df6\u0323\u0307a \U000105d2\U000105c9\U0001246f"
    "\U0001138b\U000113c2\U000113c5\U0001611e\U0001611f\U00016121"
)


def sample(library, name, spec, texts):
    file = library.Tokenizer.from_str(json.dumps(spec)).to_str()
    compiled = library.Tokenizer.from_str(file).compile()
    ids = [compiled.encode(text).ids for text in texts]
    pair = compiled.encode(texts[:2], padding=None, truncation=None)
    return {
        "name": name,
        "file": json.loads(file),
        "texts": texts,
        "ids": ids,
        "split_ids": [compiled.encode(text, encode_special_tokens=True).ids for text in texts],
        "decoded": [compiled.decode(each, skip_special_tokens=True) for each in ids],
        "pair": [pair.ids, pair.type_ids],
    }


def random_texts(fragments, count, longest=12):
    rng = random.Random(0)
    return ["".join(rng.choices(fragments, k=rng.randint(1, longest))) for _ in range(count)]


def generated(library):
    for seed in range(200):
        draw = Generator(random.Random(seed))
        spec = draw.spec(draw.front() if seed % 3 else draw.marked_spaces(), added=3)
        spec |= {
            "version": "1.0",
            "added_tokens": list({x["content"]: x for x in spec["added_tokens"]}.values()),
            "post_processor": draw.post_processor(),
            "decoder": sequence("decoders", draw.several(draw.decoder, 2)),
            "truncation": draw.pick(None, None, draw.truncation() | {"max_length": 9}),
            "padding": draw.pick(None, None, draw.padding()),
        }
        try:
            each = sample(library, f"seed {seed}", spec, draw.texts(spec, 8))
        except BaseException:  # 1.x refuses many pipelines, and a Rust panic is no Exception.
            continue
        if "'Metaspace'" not in str(each["file"]["pre_tokenizer"]):
            yield each


def single_parts(library):
    """Each with a model whose ids show the bytes of the text and the ends of its words."""
    spellings = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*spellings, *(spelling + "</w>" for spelling in spellings)]
    model = {"type": "BPE", "byte_level": True, "end_of_word_suffix": "</w>", "merges": []}
    model["vocab"] = {token: id for id, token in enumerate(tokens)}

    def part(name, fragments, **stages):
        spec = {"version": "2.0", "added_tokens": [], "model": model, **stages}
        return sample(library, name, spec, random_texts(fragments, 40))

    for regex in REGEXES:
        for syntax in ("fancy_regex", "oniguruma"):
            pattern = {"Regex": {"pattern": regex, "syntax": syntax}}
            step = {"type": "Replace", "pattern": pattern, "content": "_"}
            yield part(f"{syntax} {regex}", "aaabAssSé\n\n ß²11<>\u200d", normalizer=step)
    bert = {"clean_text": True, "handle_chinese_chars": True, "lowercase": True}
    for name in ("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "BertNormalizer"):
        step = {"type": name, **(bert | {"strip_accents": None} if "Bert" in name else {})}
        yield part(name, NEW_CHARACTERS, normalizer=step)
    for name in ("Punctuation", "BertPreTokenizer", "Digits"):
        step = {"type": name, **({"individual_digits": False} if name == "Digits" else {})}
        yield part(name, NEW_CHARACTERS, pre_tokenizer=step)

    def added(content, *flags):
        names = ("single_word", "lstrip", "rstrip", "normalized", "special")
        return {"id": 0, "content": content} | {name: name in flags for name in names}

    tokens = [added("<s>", "special", "rstrip"), added("\t\t"), added("xyz", "single_word")]
    tokens += [added("yz"), added("Ġé"), added("<n>", "normalized", "special")]
    fragments = [*"a ▁\t\n", *(token["content"] for token in tokens)]
    split = {"type": "Split", "pattern": {"String": "▁"}, "behavior": "MergedWithNext"}
    strip = {"type": "Strip", "strip_left": True, "strip_right": False}
    for prepend in ("always", "first", "never"):
        for match in ("only_space", "any_unicode"):
            step = {"type": "Metaspace", "replacement": "▁", "prepend": prepend}
            stages = {
                "piece_normalizer": step | {"whitespace_match": match},
                "added_tokens": tokens,
            }
            yield part(f"{prepend} {match}", fragments, **stages, normalizer=strip)
            yield part(f"{prepend} {match} split", fragments, **stages, pre_tokenizer=split)
    prepend = {"type": "Prepend", "prepend": "▁"}
    yield part("single words", [*NEW_CHARACTERS, *["xyz"] * 9], added_tokens=tokens)
    yield part("normalized tokens", fragments, added_tokens=tokens, normalizer=prepend)


def real(library):
    """Without the large tables, which the tests take from the old file."""
    for name in REAL:
        path = Path(os.environ["HOTOPS_TEST_DATA"], "tokenizers", f"{name}.json.xz")
        spec = json.loads(lzma.decompress(path.read_bytes()))
        words = [
            *CHARACTERS,
            *NEW_CHARACTERS,
            "Hello",
            " world",
            spec["added_tokens"][1]["content"],
        ]
        each = sample(library, name, spec, random_texts(words, 40, 30))
        for key in ("vocab", "merges"):
            each["file"]["model"].pop(key, None)
        del each["file"]["added_tokens"]
        (each["file"]["normalizer"] or {}).pop("precompiled_charsmap", None)
        yield each | {"is_real": True}


def main():
    for name in [name for name in sys.modules if name.partition(".")[0] == "tokenizers"]:
        del sys.modules[name]
    sys.path.insert(0, sys.argv[1])
    library = importlib.import_module("tokenizers")
    samples = [*generated(library), *single_parts(library), *real(library)]
    lines = "".join(json.dumps(each) + "\n" for each in samples)
    Path(__file__).with_name("format2_samples.jsonl.xz").write_bytes(lzma.compress(lines.encode()))


if __name__ == "__main__":
    main()
