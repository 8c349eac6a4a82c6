"""Turns tiktoken's regex, in Rust's syntax, into a pre-tokenizer, whose regexes are Oniguruma's."""

import re
from collections.abc import Iterable
from typing import Any

_GPT2_SPELLINGS = (
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s",
)
_CL100K = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CL100K_POSSESSIVE = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
# This one also keeps the white space that ends a text in one word, past its last line break.
_CL100K_WITH_END = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+"
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
# A line break, then the first byte of other white space, and no further line break.
_PAST_LAST_BREAK = re.compile(rb"[\r\n][ \t\v\f\xc2\xe1-\xe3][^\r\n]*\Z")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_O200K = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_CONTRACTION}"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN = _CL100K.replace("{1,3}", "")
_TEKKEN = _O200K.replace("{1,3}", "").replace(_CONTRACTION, "")
# Oniguruma's \w has a few more numbers, such as ², and lacks the joiners.
_WORD = r"[\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\x{200C}\x{200D}]"
_WORD_ESCAPES = {
    r"\w": _WORD,
    r"\W": f"[^{_WORD[1:]}",
    r"\b": f"(?:(?<={_WORD})(?!{_WORD})|(?<!{_WORD})(?={_WORD}))",
    r"\B": f"(?:(?<={_WORD})(?={_WORD})|(?<!{_WORD})(?!{_WORD}))",
}
_LEXEME = re.compile(
    r"\\[pPxuU]\{[^}]*\}|\\[pP].|\\x..|\\u....|\\U........|\\.|\[\^?\]?|\{\d+(?:,\d*)?\}[+?]?"
    r"|\(\?(?:P?<\w+>|<?[=!]|>|[a-zA-Z-]*[:)])|.",
    re.DOTALL,
)
# What `Tokenizer.train` takes, and the regex that the engine knows it by. "" is GPT-2's.
PATTERN_NAMES = {"gpt2": "", "cl100k": _CL100K, "o200k": _O200K}
TRAINING_PATTERNS = {
    **PATTERN_NAMES,
    **dict.fromkeys(_GPT2_SPELLINGS, ""),
    **dict.fromkeys((_CL100K, _CL100K_POSSESSIVE, _CL100K_WITH_END, "cl100k_base"), _CL100K),
    **dict.fromkeys((_O200K, "o200k_base"), _O200K),
    _QWEN: _QWEN,
    _TEKKEN: _TEKKEN,
}


def pre_tokenizer(
    pattern: str, tokens: Iterable[bytes], unreachable: Iterable[bytes]
) -> dict[str, Any]:
    """The usual patterns get their usual spellings, which the engine splits without a regex."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    if pattern in _GPT2_SPELLINGS:
        return byte_level | {"use_regex": True}
    if pattern == _CL100K_POSSESSIVE or (
        # This variant keeps a text's trailing white space in one word, which cl100k splits. The ids
        # are equal unless a token spans that split, or white space is a token only as a whole word.
        pattern == _CL100K_WITH_END
        and not any(map(_PAST_LAST_BREAK.search, tokens))
        and not any(token.decode(errors="replace").isspace() for token in unreachable)
    ):
        pattern = _CL100K
    # tiktoken drops the text between matches.
    covers_all = pattern in (_CL100K, _QWEN, _O200K, _TEKKEN)
    split = {
        "type": "Split",
        "pattern": {"Regex": _translated(pattern)},
        "behavior": "Isolated" if covers_all else "Removed",
        "invert": not covers_all,
    }
    return {"type": "Sequence", "pretokenizers": [split, byte_level | {"use_regex": False}]}


def _translated(pattern: str) -> str:
    output: list[str] = []
    openings: list[int] = []
    class_depth = 0
    last_atom = 0
    for match in _LEXEME.finditer(pattern):
        lexeme, atom = match[0], len(output)
        if _differs(pattern, match, in_class=class_depth > 0):
            raise ValueError(
                f"pattern: {pattern[match.start() :][:12]!r} at position {match.start()} "
                "is not supported"
            )
        if lexeme[0] == "\\":
            lexeme = _translated_escape(lexeme)
        elif lexeme[0] == "[" or (lexeme[0] == "(" and lexeme[-1] != ")" and not class_depth):
            openings.append(atom)
            class_depth += lexeme[0] == "["
            lexeme = lexeme if class_depth else re.sub(r"\?P?<\w+>", "", lexeme)
        elif lexeme == ("]" if class_depth else ")") and openings:
            atom = openings.pop()
            class_depth -= lexeme == "]"
        elif not class_depth:
            if re.fullmatch(r"\{.*\}\+", lexeme):
                output.insert(last_atom, "(?>")
                lexeme = lexeme[:-1] + ")"
            elif re.fullmatch(r"\{\d+\}\?", lexeme):
                lexeme = lexeme[:-1]
            lexeme = {"^": r"\A", "$": r"\z"}.get(lexeme, lexeme)
        output.append(lexeme)
        last_atom = atom
    return "".join(output)


def _translated_escape(escape: str) -> str:
    if escape in _WORD_ESCAPES:
        return _WORD_ESCAPES[escape]
    if escape[1:2] in ("x", "u", "U"):
        return rf"\x{{{escape[2:].strip('{}')}}}"
    if escape[1:2] in ("p", "P"):
        return f"{escape[:2]}{{{escape[2:].strip('{}')}}}"
    return escape


def _differs(pattern: str, lexeme: re.Match[str], *, in_class: bool) -> bool:
    """Whether this starts something that the two syntaxes read differently, and we don't bridge."""
    if in_class:
        return pattern.startswith(("[:", "--", "~~"), lexeme.start())
    if flags := re.fullmatch(r"\(\?([a-zA-Z-]*)([:)])", lexeme[0]):
        return flags[1] not in ("", "i", "-i") or (flags[2] == ")" and lexeme.start() > 0)
    return pattern.startswith((r"\<", r"\>", r"\b{"), lexeme.start())
