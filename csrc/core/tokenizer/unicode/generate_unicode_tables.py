"""Writes unicode_tables.inc, beside this script, by asking `tokenizers` about every code point.

That library mixes Unicode versions, so no one edition of the standard's data gives its results.
"""

import textwrap
from collections.abc import Iterable
from pathlib import Path

import tokenizers
from tokenizers import Regex, normalizers

CHARACTERS = [chr(code) for code in range(0x110000) if not 0xD800 <= code <= 0xDFFF]


def matching(pattern: str) -> list[int]:
    remove_others = normalizers.Replace(Regex(f"[^{pattern}]+"), "")
    return [ord(character) for character in remove_others.normalize_str("".join(CHARACTERS))]


def changes(normalizer: normalizers.Normalizer) -> dict[int, str]:
    results = zip(CHARACTERS, map(normalizer.normalize_str, CHARACTERS), strict=True)
    return {ord(before): after for before, after in results if before != after}


def word_characters() -> list[int]:
    """The characters after which an added token with single_word doesn't match."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    tokenizer.add_tokens([tokenizers.AddedToken("<>", single_word=True)])
    encodings = tokenizer.encode_batch_fast([f"{character}<>" for character in CHARACTERS])
    pairs = zip(CHARACTERS, encodings, strict=True)
    return [ord(character) for character, encoding in pairs if len(encoding) == 1]


def table(kind: str, name: str, rows: Iterable[str]) -> str:
    body = textwrap.fill(" ".join(rows), 100, initial_indent="    ", subsequent_indent="    ")
    return f"constexpr {kind} {name}[] = {{\n{body}\n}};\n"


def range_table(name: str, codes: Iterable[int]) -> str:
    ranges: list[list[int]] = []
    for code in codes:
        if ranges and ranges[-1][1] == code - 1:
            ranges[-1][1] = code
        else:
            ranges.append([code, code])
    return table("Range", name, (f"{{{first:#x},{last:#x}}}," for first, last in ranges))


def lowercase_table() -> str:
    # U+0130 alone grows, to i and a combining dot; the table holds the first of the two.
    pairs = changes(normalizers.Lowercase()).items()
    return table("Mapping", "kLowercase", (f"{{{code:#x},{ord(to[0]):#x}}}," for code, to in pairs))


def main() -> None:
    spaces = matching(r"\s")
    if spaces != list(changes(normalizers.Strip())):
        raise SystemExit("Strip and \\s disagree about white space: they need a table each")
    parts = [
        f"// Written by {Path(__file__).name} from tokenizers {tokenizers.__version__}.\n"
        "// clang-format off\n",
        range_table("kNotSmallLetters", matching(r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}")),
        range_table("kNotCapitalLetters", matching(r"\p{Ll}\p{Lm}\p{Lo}")),
        range_table("kRegexMarks", matching(r"\p{M}")),
        range_table("kSymbols", matching(r"\p{P}\p{S}")),
        range_table("kWordCharacters", word_characters()),
        range_table("kNumbers", matching(r"\p{N}")),
        range_table("kSpaces", spaces),
        range_table("kMarks", changes(normalizers.StripAccents())),
        range_table("kDecomposable", changes(normalizers.NFKD())),
        lowercase_table(),
    ]
    Path(__file__).with_name("unicode_tables.inc").write_text("\n".join(parts), encoding="utf-8")


if __name__ == "__main__":
    main()
