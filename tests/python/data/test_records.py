"""Damaged, mislabelled and deeply nested files."""

import bz2
import gzip
import lzma
import random
import sys

import pyarrow as pa
import pytest
from pyarrow import parquet

from hotops.data import _compressed, read_documents, read_text
from hotops.data._source import Source

COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
COMPRESSORS["zst"] = lambda data: pa.compress(data, "zstd", asbytes=True)
each_compressor = pytest.mark.parametrize("suffix", COMPRESSORS)


@pytest.fixture
def read(tmp_path):
    def read(name, content, encoding=None):
        path = tmp_path / name
        path.write_bytes(content)
        documents = "line" if ".txt" in name else None
        batches = read_documents(path, documents=documents, encoding=encoding)
        return [text for batch in batches for text in batch]

    return read


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize(
    "name, text, expected",
    [
        ("a.txt", "one\ntwo", ["one", "two"]),
        ("a.txt", "один два", ["один два"]),
        ("a.jsonl", '{"text": "one"}', ["one"]),
    ],
)
def test_wide_text_without_a_mark_needs_its_encoding(read, name, text, expected, encoding):
    with pytest.raises(ValueError, match=r"line 1: a NUL .*utf-16-le.*--encoding"):
        read(name, text.encode(encoding))
    assert read(name, text.encode(encoding), encoding) == expected


def test_a_later_nul_is_text(read, monkeypatch):
    monkeypatch.setattr(Source, "chunk_bytes", 100)
    with pytest.raises(ValueError, match="line 512: a NUL"):
        read("a.txt", b"a\n" * 511 + b"b\0")
    assert read("a.txt", b"a\n" * 512 + b"\0") == ["a"] * 512 + ["\0"]
    assert read("a.jsonl", b'{"text": "\\u0000"}') == ["\0"]


def test_an_early_nul_is_text_in_a_named_encoding(read):
    assert read("a.txt", b"a\0b", "utf-8") == ["a\0b"]


@each_compressor
def test_a_compressed_file_of_no_bytes_is_cut_short(read, suffix):
    assert read(f"a.txt.{suffix}", COMPRESSORS[suffix](b"")) == []
    with pytest.raises(ValueError, match="line 1: the compressed file is empty"):
        read(f"a.txt.{suffix}", b"")


def test_nesting(read):
    def record(depth):
        return b'{"text": "a", "other": ' + b"[" * depth + b"]" * depth + b"}\n"

    assert read("a.jsonl", record(500)) == ["a"]
    with pytest.raises(ValueError, match=r"a\.jsonl: line 2: the JSON is nested too deeply"):
        read("a.jsonl", record(1) + record(10**6)[:-3])


@each_compressor
@pytest.mark.parametrize("padding", [0, 4, 400])
@pytest.mark.parametrize("step", [1, 64, 1 << 16])
def test_joined_streams_are_all_read(read, monkeypatch, suffix, padding, step):
    monkeypatch.setattr(_compressed, "_READ_BYTES", step)
    padding *= suffix != "zst"  # Zstandard has skippable frames for that.
    parts = [random.Random(0).randbytes(2000).hex(), "", "\n" + "a" * 100_000, "\nlast"]
    content = b"".join(COMPRESSORS[suffix](part.encode()) + bytes(padding) for part in parts)
    assert read(f"a.txt.{suffix}", content) == "".join(parts).split()


@each_compressor
def test_no_damage_to_a_later_stream_loses_documents_silently(read, suffix):
    first, second = (COMPRESSORS[suffix](text) for text in (b"one\n", b"two\n"))
    for place in range(1, len(second)):
        with pytest.raises(ValueError, match="cannot read from here on"):
            read(f"a.txt.{suffix}", first + second[:place])
        if suffix == "zst":
            continue  # pyarrow writes no checksum.
        damaged = second[:place] + bytes([second[place] ^ 0x80]) + second[place + 1 :]
        try:
            assert read(f"a.txt.{suffix}", first + damaged) == ["one", "two"]
        except ValueError as error:
            assert "cannot read from here on" in str(error)


def zstandard_frame(window_log, text):
    """One block, which is stored as it is."""
    block_header = (len(text) << 3 | 1).to_bytes(3, "little")
    return b"\x28\xb5\x2f\xfd\0" + bytes([window_log - 10 << 3]) + block_header + text


def test_zstandard_with_a_skippable_frame(read):
    skippable = b"\x50\x2a\x4d\x18\2\0\0\0ab"
    assert read("a.txt.zst", skippable + zstandard_frame(27, b"one") + skippable) == ["one"]


def test_zstandard_with_a_long_window(read):
    pytest.importorskip("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    content = zstandard_frame(31, b"one\n") + zstandard_frame(31, b"two")
    assert read("a.txt.zst", content) == ["one", "two"]
    with pytest.raises(ValueError, match="cannot read from here on"):
        read("a.txt.zst", content[:-1])


@pytest.mark.parametrize("new_writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_no_cut_or_damage_to_arrow_crashes(read, new_writer):
    stream, batch = pa.BufferOutputStream(), pa.record_batch({"text": ["one", "two"]})
    with new_writer(stream, batch.schema) as writer:
        writer.write(batch)
        writer.write(batch)
    whole = stream.getvalue().to_pybytes()
    assert read("a.arrow", whole) == ["one", "two"] * 2
    offsets = whole.index(b"\3\0\0\0\6\0\0\0")
    damaged = whole[:offsets] + b"\3\0\0\x70" + whole[offsets + 4 :]
    for content in damaged, *(whole[:place] for place in range(0, len(whole), 4)):
        with pytest.raises(ValueError, match=r"a\.arrow: "):
            read("a.arrow", content)


def parquet_file(columns, **options):
    stream = pa.BufferOutputStream()
    parquet.write_table(pa.table(columns), stream, store_schema=False, **options)
    return stream.getvalue().to_pybytes()


def test_no_damaged_byte_changes_parquet_with_checksums_silently(read):
    texts = ["one", "two", "three"]
    whole = parquet_file({"text": texts}, write_page_checksum=True, use_dictionary=False)
    assert read("a.parquet", whole) == texts
    for place in range(len(whole)):
        damaged = whole[:place] + bytes([whole[place] ^ 2]) + whole[place + 1 :]
        for content in (damaged, whole[:place]):
            try:
                assert read("a.parquet", content) == texts, place
            except ValueError as error:
                assert "a.parquet: " in str(error)


def test_a_parquet_footer_that_claims_more_rows(read):
    whole = parquet_file({"text": ["a"] * 37})
    # Thrift writes each count as a field's tag, and then twice the number.
    with pytest.raises(ValueError, match="the footer claims 38 rows, but 'text' has 37"):
        read("a.parquet", whole.replace(bytes([0x16, 2 * 37]), bytes([0x16, 2 * 38])))


@pytest.mark.parametrize("suffix", ["txt", *COMPRESSORS])
@pytest.mark.parametrize("saved_as, named", [("utf-8-sig", None), ("utf-16", "utf-16")])
def test_read_text(tmp_path, suffix, saved_as, named):
    path = tmp_path / f"book.{suffix}"
    for text in "", "naïve\n\n café\n":
        path.write_bytes(
            COMPRESSORS.get(suffix, bytes)(text.replace("\n", "\r\n").encode(saved_as))
        )
        assert read_text(str(path), named) == text
