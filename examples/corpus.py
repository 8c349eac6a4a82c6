"""Turns a text file into token ids."""

import lzma
from pathlib import Path
from pydoc_data.topics import topics

from torch import Tensor

from hotops import Tokenizer


def read_text(path: Path | None, encoding: str) -> str:
    """A plain or .xz file's text; without a path, the language reference that ships with Python."""
    if path is None:
        return "\n".join(topics.values())
    opener = lzma.open if path.suffix == ".xz" else open
    try:
        with opener(path, "rt", encoding=encoding) as file:
            text = file.read()
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"cannot decode {path}: {error}. Name its --encoding") from error
    except (lzma.LZMAError, EOFError) as error:
        raise ValueError(f"cannot decompress {path}: {error}") from error
    # UTF-16 without a byte-order mark is often valid UTF-8, and only its NULs give it away.
    if "\0" in text[:1024]:
        raise ValueError(f"{path} has a NUL near its start. Name its --encoding, such as utf-16-le")
    return text


def tokenize(text: str, tokenizer: Tokenizer, context: int) -> Tensor:
    tokens, _ = tokenizer.encode_packed([text])
    if len(tokens) <= context:
        raise ValueError(
            f"the text has {len(tokens)} tokens, and a context of {context} needs at least "
            f"{context + 1}. Use a longer text or a shorter --context"
        )
    return tokens
