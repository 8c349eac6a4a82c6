"""Writes property_tables.inc, beside this script, by asking `tokenizers` about every code point.

Its regexes and each of its pre-tokenizers use different Unicode versions.
"""

import itertools
from pathlib import Path

import tokenizers
from generate_unicode_tables import CHARACTERS, matching, range_table, table
from tokenizers import Regex, pre_tokenizers

# properties.cpp defines the remaining properties as unions of these.
PROPERTIES = """
    Lu Ll Lt Lm Lo Mn Mc Me Nd Nl No Pc Pd Ps Pe Pi Pf Po Sm Sc Sk So Zs Zl Zp Cc Cf Co Cn
    ASCII Blank Space XDigit Other_Alphabetic Other_Lowercase Other_Uppercase Ideographic
    Unified_Ideograph Emoji Emoji_Component Emoji_Modifier Emoji_Modifier_Base Emoji_Presentation
    Extended_Pictographic Regional_Indicator Variation_Selector
    Common Inherited Arabic Armenian Bengali Bopomofo Braille Canadian_Aboriginal Cherokee Coptic
    Cyrillic Devanagari Ethiopic Georgian Greek Gujarati Gurmukhi Han Hangul Hebrew Hiragana
    Javanese Kannada Katakana Khmer Lao Latin Malayalam Meetei_Mayek Mongolian Myanmar Nko Ol_Chiki
    Oriya Sinhala Syriac Tagalog Tamil Telugu Thaana Thai Tibetan Tifinagh Yi
"""


def pieces(pre_tokenizer: pre_tokenizers.PreTokenizer, text: str) -> list[str]:
    return [piece for piece, _ in pre_tokenizer.pre_tokenize_str(text)]


def split_off_by(pre_tokenizer: pre_tokenizers.PreTokenizer) -> set[int]:
    """The characters that the pre-tokenizer splits off from a preceding letter."""
    return {ord(each) for each in CHARACTERS if pieces(pre_tokenizer, "a" + each) != ["a" + each]}


def property_tables() -> list[str]:
    names = {name: "k" + name.replace("_", "") for name in PROPERTIES.split()}
    rows = (f'{{"{name.replace("_", "").lower()}",{array}}},' for name, array in names.items())
    return [
        *(range_table(array, matching(rf"\p{{{name}}}")) for name, array in names.items()),
        table("NamedRanges", "kProperties", rows),
    ]


def case_tables() -> list[str]:
    cased = [chr(code) for code in matching(r"\p{Changes_When_Casemapped}")]
    cased = sorted({*cased, *(each for each in CHARACTERS if len(each.casefold()) > 1)})
    lines = "\n".join(cased)
    pairs = []
    for each in cased:
        keep_equals = pre_tokenizers.Split(Regex(f"(?i)^{each}$"), "removed", invert=True)
        pairs += [(each, other) for other in pieces(keep_equals, lines) if other != each]
    # The multi-character foldings come from Python. The tests check each against `tokenizers`.
    long_folds = sorted(
        (len(fold), fold, each) for each in cased if len(fold := each.casefold()) > 1
    )
    return [
        table("CasePair", "kCasePairs", (f"{{{ord(a):#x},{ord(b):#x}}}," for a, b in pairs)),
        table(
            "LongFold",
            "kLongFolds",
            (f'{{{ord(each):#x},U"{escaped(fold)}"}},' for _, fold, each in long_folds),
        ),
    ]


def escaped(text: str) -> str:
    return "".join(f"\\x{ord(each):x}" for each in text)


def script_table() -> str:
    """Numbers the scripts from 1 as they appear. 0 is for the characters that go with any."""
    by_script = pre_tokenizers.UnicodeScripts()
    examples: list[str] = []

    def script_of(character: str) -> int:
        if not pieces(by_script, character):
            return 0
        for number, example in reversed(list(enumerate(examples, 1))):
            if len(pieces(by_script, example + character)) == 1:
                return number
        examples.append(character)
        return len(examples)

    runs = ((script, list(run)) for script, run in itertools.groupby(CHARACTERS, script_of))
    rows = (f"{{{ord(run[0]):#x},{ord(run[-1]):#x},{script}}}," for script, run in runs if script)
    return table("ScriptRange", "kScriptRanges", rows)


def main() -> None:
    if sorted(split_off_by(pre_tokenizers.WhitespaceSplit())) != matching(r"\s"):
        raise SystemExit("WhitespaceSplit and \\s disagree: they need a table each")
    words = set(map(ord, CHARACTERS)) - split_off_by(pre_tokenizers.Whitespace())
    parts = [
        f"// Written by {Path(__file__).name} from tokenizers {tokenizers.__version__}.\n"
        "// clang-format off\n",
        *property_tables(),
        *case_tables(),
        range_table("kWordCharacters", sorted(words)),
        range_table("kPunctuationMarks", sorted(split_off_by(pre_tokenizers.Punctuation()))),
        range_table("kNumerals", sorted(split_off_by(pre_tokenizers.Digits()))),
        script_table(),
    ]
    Path(__file__).with_name("property_tables.inc").write_text("\n".join(parts), encoding="utf-8")


if __name__ == "__main__":
    main()
