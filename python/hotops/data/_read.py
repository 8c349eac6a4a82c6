"""The readers of `python -m hotops tokenize`, for other programs."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from hotops._atomic import FilePath
from hotops.data._corpus import Corpus, batches
from hotops.data._records import ReadOptions, Source, format_of, read_text

__all__ = ["read_documents", "read_text"]


def read_documents(
    paths: FilePath | Iterable[FilePath],
    *,
    format: str | None = None,
    field: str | None = None,
    documents: str | None = None,
    encoding: str | None = None,
    max_document_bytes: int = 256 << 20,
) -> Iterator[list[str]]:
    """Yields the files' documents in order, as lists of a few megabytes.

    The options are those of `python -m hotops tokenize`.
    """
    files = [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))
    options = ReadOptions(field or "text", documents or "file", encoding, max_document_bytes)
    sources = [Source(path, format or format_of(path), options) for path in files]
    for batch in batches(Corpus(sources, lambda _: None).documents()):
        yield [text.decode() for _, _, text in batch]
