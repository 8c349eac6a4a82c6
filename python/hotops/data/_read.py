"""The readers of `python -m hotops tokenize`, for other programs.

They are imported on the first call, so that `import hotops` doesn't wait for pyarrow.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from hotops._atomic import FilePath
from hotops.tokenizer._inputs import thread_count

if TYPE_CHECKING:
    from hotops.data._source import Source


def read_documents(
    paths: FilePath | Iterable[FilePath],
    *,
    format: str | None = None,
    field: str | Sequence[str] | None = None,
    separator: str | None = None,
    documents: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    no_quoting: bool = False,
    max_document_bytes: int = 256 << 20,
    skip_bad_records: bool = False,
    num_threads: int | None = None,
) -> Iterator[list[str]]:
    """Yields the documents of files and folders in order, as lists of a few megabytes.

    The options are those of `python -m hotops tokenize`. A bad record is a ValueError that names
    its file and line.
    """
    from hotops.data._formats import find_sources

    sources = find_sources(
        [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths)),
        format,
        field=field,
        separator=separator,
        documents=documents,
        encoding=encoding,
        delimiter=delimiter,
        no_quoting=no_quoting,
        max_document_bytes=max_document_bytes,
        skip_bad_records=skip_bad_records,
    )
    return _texts(sources, thread_count(num_threads))


def read_text(path: FilePath, encoding: str | None = None) -> str:
    """The text of a plain, .gz, .zst, .bz2 or .xz file, in UTF-8 unless `encoding` names another.

    Drops a leading byte-order mark, and reads CRLF and CR as LF. A damaged file, or one in
    another encoding, is a ValueError that names the line.
    """
    from hotops.data._source import ReadOptions, Source

    source = Source(Path(path), "text", ReadOptions(encoding=encoding))
    return "".join(text for texts in _texts([source], 1) for text in texts)


def _texts(sources: Sequence["Source"], threads: int) -> Iterator[list[str]]:
    import pyarrow as pa

    from hotops.data._corpus import Corpus

    with closing(Corpus(sources, threads).batches()) as batches:
        for batch in batches:
            yield batch.content.view(pa.large_string()).to_pylist()
