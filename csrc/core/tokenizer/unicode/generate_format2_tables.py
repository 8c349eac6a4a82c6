"""Writes format2_tables.inc, beside this script: the characters that `tokenizers` 1.x has learned.

Run it with `tokenizers` 0.23 installed, and name a folder that holds 1.x:

    pip install --no-deps --target FOLDER 'tokenizers>=1'
    python generate_format2_tables.py FOLDER
"""

import importlib
import json
import sys
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from generate_unicode_tables import CHARACTERS, range_table, table
from tokenizers import normalizers, pre_tokenizers

# The other planes hold only ideographs, tags and private use.
PROBED = [character for character in CHARACTERS if ord(character) < 0x30000]


def import_other_version(folder: str) -> Any:
    for name in [name for name in sys.modules if name.partition(".")[0] == "tokenizers"]:
        del sys.modules[name]
    sys.path.insert(0, folder)
    return importlib.import_module("tokenizers")


def words_after(library: Any, **stages: Any) -> Callable[[str], list[str]]:
    """1.x can't run a stage alone, so the words are read from ids that stand for their bytes."""
    kept = [ord(spelling) for spelling in pre_tokenizers.ByteLevel.alphabet() if spelling < "Ā"]
    moved = [byte for byte in range(256) if byte not in kept]
    vocab = {chr(byte if byte in kept else 256 + moved.index(byte)): byte for byte in range(256)}
    vocab |= {f"{spelling}</w>": 256 + byte for spelling, byte in vocab.items()}
    model = {"type": "BPE", "vocab": vocab, "merges": [], "end_of_word_suffix": "</w>"}
    spec = {"version": "2.0", "added_tokens": [], "model": model | {"byte_level": True}, **stages}
    compiled = library.Tokenizer.from_str(json.dumps(spec)).compile()

    def words(text: str) -> list[str]:
        ids = compiled.encode(text).ids
        marked = b"".join(bytes([id % 256]) + b"\xff" * (id // 256) for id in ids)
        return [word.decode() for word in marked.split(b"\xff")[:-1]]

    return words


def normalizer(library: Any, name: str) -> Callable[[str], str]:
    words = words_after(library, normalizer={"type": name})
    return lambda text: "".join(words(text))


def new_results(library: Any, name: str) -> dict[str, str]:
    new, old = normalizer(library, name), getattr(normalizers, name)().normalize_str
    return {each: new(each) for each in PROBED if new(each) != old(each)}


def new_combining_classes(library: Any) -> dict[str, int]:
    """A mark has the class of the known marks that it keeps its order with, on either side."""
    new, old = normalizer(library, "NFD"), normalizers.NFD().normalize_str
    examples = {unicodedata.combining(each): each for each in PROBED if new(each) == each}
    del examples[0]
    return {
        mark: combining_class
        for mark in PROBED
        # U+0345 has the highest combining class and U+0334 the lowest.
        if new(mark) == mark and new(text := f"\u0345{mark}\u0334") != old(text)
        for combining_class, other in examples.items()
        if new(mark + other) == mark + other and new(other + mark) == other + mark
    }


def isolated_by(library: Any, **step: Any) -> list[int]:
    words = words_after(library, pre_tokenizer=step)
    return [ord(each) for each in PROBED if len(words(f"a{each}a")) == 3]


def word_characters(library: Any) -> list[int]:
    """The characters after which an added token with single_word doesn't match."""
    flags = dict.fromkeys(("lstrip", "rstrip", "normalized", "special"), False)
    token = {"id": 0, "content": "<", "single_word": True, **flags}
    words = words_after(library, added_tokens=[token])
    return [ord(each) for each in CHARACTERS if words(f"{each}<") == [f"{each}<"]]


def text_table(name: str, results: dict[str, str]) -> str:
    def literal(text: str) -> str:
        return 'U"' + "".join(f"\\x{ord(each):x}" for each in text) + '"'

    return table("CodeText", name, (f"{{{ord(x):#x},{literal(y)}}}," for x, y in results.items()))


def number_table(name: str, values: dict[str, int]) -> str:
    return table("CodeValue", name, (f"{{{ord(x):#x},{y:#x}}}," for x, y in values.items()))


def main() -> None:
    library = import_other_version(sys.argv[1])
    canonical, compatible = new_results(library, "NFD"), new_results(library, "NFKD")
    if new_results(library, "NFC") or any(compatible[x] != y for x, y in canonical.items()):
        raise SystemExit("the new decompositions need more tables than these")
    lowercase = {x: ord(y) for x, y in new_results(library, "Lowercase").items()}
    parts = [
        f"// Written by {Path(__file__).name} from tokenizers {library.__version__}.\n"
        "// clang-format off\n",
        text_table("kNewCanonical", canonical),
        text_table("kNewCompatible", compatible),
        number_table("kNewCombiningClasses", new_combining_classes(library)),
        number_table("kNewLowercase", lowercase),
        range_table("kPunctuation", isolated_by(library, type="Punctuation")),
        range_table("kDigits", isolated_by(library, type="Digits", individual_digits=True)),
        range_table("kWordCharacters", word_characters(library)),
    ]
    Path(__file__).with_name("format2_tables.inc").write_text("\n".join(parts), encoding="utf-8")


if __name__ == "__main__":
    main()
