"""Writes normalization_tables.inc, beside this script, by probing the normalizers of `tokenizers`.

The tables only say which characters that library knows. Their decompositions and combining classes
come from utf8proc, as Unicode never changes either once a character is assigned.
"""

import struct
from collections.abc import Callable, Iterable
from pathlib import Path

import tokenizers
from generate_unicode_tables import CHARACTERS, changes, range_table
from tokenizers import normalizers

ACUTE = "\u0301"
JOINER = "\u200d"
PREFIX = "\u0600"
PICTOGRAPH = "\xa9"
CONSONANT, LINKER = "\u0915", "\u094d"
LEADING_JAMO, VOWEL_JAMO, TRAILING_JAMO = "\u1100", "\u1161", "\u11a8"


def where(test: Callable[[str], bool], characters: Iterable[str] = CHARACTERS) -> set[int]:
    return {ord(character) for character in characters if test(character)}


def form_sets() -> dict[str, set[int]]:
    canonical = set(changes(normalizers.NFD()))
    decompose = normalizers.NFD().normalize_str

    def is_reordered(character: str) -> bool:
        # U+0345 has the highest combining class and U+0334 the lowest.
        text = f"\u0345{character}\u0334"
        return ord(character) not in canonical and decompose(text) != text

    return {
        "kCanonical": canonical,
        "kCompatible": set(changes(normalizers.NFKD())) - canonical,
        "kNeverComposed": set(changes(normalizers.NFC())),
        "kCombining": where(is_reordered),
    }


def bert_sets(canonical: set[int]) -> dict[str, set[int]]:
    def changed_by(option: str) -> dict[int, str]:
        options = ["clean_text", "handle_chinese_chars", "strip_accents", "lowercase"]
        return changes(normalizers.BertNormalizer(**{name: name == option for name in options}))

    return {
        "kBertControls": {code for code, text in changed_by("clean_text").items() if not text},
        "kBertIdeographs": set(changed_by("handle_chinese_chars")),
        "kBertAccents": set(changed_by("strip_accents")) - canonical,
    }


def replacing(key: str) -> Callable[[str], str]:
    """Normalizes with a map of one key, which shows where short graphemes start and end.

    A grapheme under six bytes that starts with the key becomes one "!"; in any other, the
    characters besides the key survive.
    """
    path = key.encode()
    units = [0] * 256 * (len(path) + 2)
    node = 0
    for depth, label in enumerate(path, 1):
        units[node] |= (node ^ 256 * depth) << 10
        node = 256 * depth ^ label
        units[node] = label
    units[node] |= 1 << 8 | (node ^ len(units) - 256) << 10
    units[-256] = 1 << 31
    blob = struct.pack(f"<{len(units) + 1}I", 4 * len(units), *units) + b"!\0"
    return normalizers.Precompiled(blob).normalize_str


def joined_to(last: str, before: str, characters: Iterable[str] = CHARACTERS) -> set[int]:
    """The characters c for which `before.format(c)` and `last` are in the same grapheme."""
    normalize = replacing(last)
    return where(lambda c: normalize(before.format(c) + last + ACUTE)[-1] == ACUTE, characters)


def grapheme_sets() -> dict[str, set[int]]:
    def joined_after(before: str) -> set[int]:
        normalize = replacing(before[0])
        return where(lambda character: normalize(before + character) == "!")

    def continuing(jamo: str) -> set[int]:
        normalize = replacing(PREFIX)
        return where(lambda c: normalize(PREFIX + jamo + c).startswith("!" + jamo)) - attached

    attached = joined_after("a")
    marks = [chr(code) for code in attached]
    prefixes = joined_to("a", "{}")
    extenders = joined_to(PICTOGRAPH, PICTOGRAPH + "{}" + JOINER, marks)
    in_conjuncts = joined_to(CONSONANT, CONSONANT + LINKER + "{}", marks)
    replace_acute = replacing(ACUTE)
    return {
        "kAttached": attached,
        "kSpacing": attached - extenders,
        "kConjunctBreakers": extenders - in_conjuncts,
        "kLinkers": joined_to(CONSONANT, CONSONANT + "{}", marks),
        "kConsonants": joined_to(CONSONANT, "{}" + LINKER),
        "kPictographs": joined_to(PICTOGRAPH, "{}" + JOINER),
        "kPrefixes": prefixes,
        "kBreakers": where(lambda c: not replace_acute(c + ACUTE * 2).endswith("!!")),
        "kLeadingJamo": joined_to(LEADING_JAMO, "{}") - prefixes,
        "kVowelJamo": continuing(VOWEL_JAMO) - continuing(TRAILING_JAMO),
        "kTrailingJamo": continuing(TRAILING_JAMO),
    }


def main() -> None:
    forms = form_sets()
    sets = forms | bert_sets(forms["kCanonical"]) | grapheme_sets()
    parts = [
        f"// Written by {Path(__file__).name} from tokenizers {tokenizers.__version__}.\n"
        "// clang-format off\n",
        *(range_table(name, sorted(codes)) for name, codes in sets.items()),
    ]
    target = Path(__file__).with_name("normalization_tables.inc")
    target.write_text("\n".join(parts), encoding="utf-8")


if __name__ == "__main__":
    main()
