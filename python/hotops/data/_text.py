"""Reads plain text, whose documents are files, paragraphs or lines."""

from collections.abc import Generator, Iterator
from functools import partial

import numpy as np

from hotops.data._blocks import is_slow_to_read, read_blocks, with_lf
from hotops.data._records import LINE, RecordReader, Records, line_chunks, overlong_chunk, screened
from hotops.data._source import Checksum, Chunk, Documents, Part, Source

# What text usually compresses by. It only limits how many whole files are read at once.
_COMPRESSION_RATIO = 4


def text_parts(source: Source, checksum: Checksum) -> list[Part]:
    blocks, is_slow = read_blocks(source, checksum), is_slow_to_read(source)
    if source.options.documents == "line":
        return [Part(line_chunks(source, blocks, partial(_parse, source)), is_slow)]
    if source.options.documents == "paragraph":
        reader = RecordReader(source, map(with_lf, blocks), "paragraphs")
        return [Part((Chunk(x.size, partial(_parse, source, x)) for x in reader), is_slow)]
    size = source.path.stat().st_size * (_COMPRESSION_RATIO if is_slow else 1)
    return [Part(_whole_file(source, blocks), is_slow, size)]


def _whole_file(source: Source, blocks: Iterator[bytes]) -> Generator[Chunk, None, None]:
    held, size = [], 0
    for block in map(with_lf, blocks):
        held.append(block)
        size += len(block)
        if size > source.options.max_document_bytes:
            yield overlong_chunk(source)
            return
    if size > 0:
        records = Records(b"".join(held), np.array([[0, size, 0, 1]]), size, 0)
        held.clear()
        yield Chunk(size, partial(_parse, source, records))


def _parse(source: Source, records: Records) -> Documents:
    records, faults = screened(source, records)
    return Documents(records.texts(), records.table[:, LINE], faults, records.lines)
