"""Damaged, mislabelled and deeply nested text, JSON Lines and Parquet files."""

import bz2
import gzip
import lzma
import random

import pytest

from hotops.data import _compressed, _records, read_text

COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
each_compressor = pytest.mark.parametrize("suffix", COMPRESSORS)


@pytest.fixture
def read(tmp_path):
    def read(name, content, encoding=None):
        path = tmp_path / name
        path.write_bytes(content)
        options = _records.ReadOptions("text", "line", encoding, 1 << 28)
        source = _records.Source(path, _records.format_of(path), options)
        return [text.decode() for _, text in source.documents(_records.ReadMeter())]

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
    monkeypatch.setattr(_records, "_READ_BYTES", 100)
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
        read("a.jsonl", record(1) + record(10**6))


@each_compressor
@pytest.mark.parametrize("padding", [0, 4, 400])
@pytest.mark.parametrize("step", [1, 64, 1 << 16])
def test_joined_streams_are_all_read(read, monkeypatch, suffix, padding, step):
    monkeypatch.setattr(_compressed, "_READ_BYTES", step)
    parts = [random.Random(0).randbytes(2000).hex(), "", "\n" + "a" * 100_000, "\nlast"]
    content = b"".join(COMPRESSORS[suffix](part.encode()) + bytes(padding) for part in parts)
    assert read(f"a.txt.{suffix}", content) == "".join(parts).split()


@each_compressor
def test_no_damage_to_a_later_stream_loses_documents_silently(read, suffix):
    first, second = (COMPRESSORS[suffix](text) for text in (b"one\n", b"two\n"))
    for place in range(1, len(second)):
        with pytest.raises(ValueError, match="cannot read from here on"):
            read(f"a.txt.{suffix}", first + second[:place])
        damaged = second[:place] + bytes([second[place] ^ 0x80]) + second[place + 1 :]
        try:
            assert read(f"a.txt.{suffix}", first + damaged) == ["one", "two"]
        except ValueError as error:
            assert "cannot read from here on" in str(error)


def parquet_file(columns, **options):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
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
