"""The texts of bench_tokenizer_gpu.py: hundreds of megabytes, in documents of about 10 kB."""

import random
import sysconfig
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from common.options import data_folder
from common.text import read_text
from tokenizer.corpora import DOCUMENT_BYTES, Corpus, cut_into_documents

CODE_SUFFIXES = {".py", ".pyi", ".pyx", ".h", ".hpp", ".cuh", ".c", ".cpp", ".cu"}
# Shorter than most words, so that the generated text keeps making new ones.
CONTEXT_CHARACTERS = 4


def generated(language: str, size: int, device: str) -> Corpus:
    """Samples a character-level Markov model of the data folder's text.

    Each step jumps to a random place in the text that follows the same few characters, and takes
    the character that stands there.
    """
    text = _source(language)[:size]
    codes = torch.frombuffer(bytearray(text.encode("utf-32-le")), dtype=torch.int32).to(device)
    contexts = torch.zeros(len(codes), dtype=torch.int64, device=device)
    for distance in range(1, CONTEXT_CHARACTERS + 1):
        contexts = (contexts << 21 | codes.roll(distance)).unique(return_inverse=True)[1]
    places, counts = contexts.argsort(stable=True), contexts.bincount()
    first_peer, peers = (counts.cumsum(0) - counts)[contexts], counts[contexts]

    generator = torch.Generator(device).manual_seed(0)
    length = DOCUMENT_BYTES * len(text) // len(text.encode())
    # A tenth more than needed, since the bytes of a character vary.
    count = 2 * (size * 11 // 10 // DOCUMENT_BYTES + 1)
    at = torch.randint(len(codes), (count,), generator=generator, device=device)
    columns = []
    for _ in range(length):
        draws = torch.randint(2**62, (count,), generator=generator, device=device)
        at = places[first_peer[at] + draws % peers[at]]
        columns.append(codes[at])
        at = (at + 1) % len(codes)
    rows = torch.stack(columns, 1).cpu().numpy()
    documents = [row.tobytes().decode("utf-32-le").encode() for row in rows]
    return _halves(f"{language}, generated", documents, size)


def code(size: int, device: str) -> Corpus:
    """Distinct source files of the installed packages, in random order."""
    packages = Path(sysconfig.get_path("purelib"))
    paths = sorted(path for path in packages.rglob("*") if path.suffix in CODE_SUFFIXES)
    random.Random(0).shuffle(paths)
    files: dict[bytes, None] = {}
    total = 0
    for path in filter(Path.is_file, paths):
        content = path.read_bytes()
        total += 0 if content in files else len(content)
        files[content] = None
        if total > 2.01 * size:
            break
    return _halves("code", cut_into_documents(b"".join(files)), size)


def real(language: str, size: int, device: str) -> Corpus:
    """The data folder's text, which is too small to have a part for warming the cache."""
    return Corpus(f"{language}, real", [], cut_into_documents(_source(language).encode()[:size]))


CORPORA: dict[str, Callable[[int, str], Corpus]] = {
    "english": partial(generated, "English"),
    "code": code,
    "multilingual": partial(generated, "multilingual"),
    "real-english": partial(real, "English"),
    "real-multilingual": partial(real, "multilingual"),
}


def _source(language: str) -> str:
    return read_text(data_folder() / f"text/{language.lower()}.txt.xz")


def _halves(name: str, documents: list[bytes], size: int) -> Corpus:
    """The timed half has `size` bytes, and the other has as many of them as are left."""
    total = 0
    for count, document in enumerate(documents):
        if total >= size:
            return Corpus(name, documents[count : 2 * count], documents[:count])
        total += len(document)
    raise SystemExit(f"{name} has only {total / 1e6:.0f} MB: pass a smaller --megabytes")
