"""python -m hotops tokenize."""

import bz2
import gzip
import hashlib
import itertools
import json
import lzma
import os
import runpy
import shlex
import struct
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
import xxhash
from corpus_samples import END, random_texts, trained_json
from pyarrow import parquet
from tokenizers import models, pre_tokenizers, processors

from hotops.data import _shards
from hotops.data._source import Source

TEXTS = ["First one.", "", "naïve\r\ncafé 🙂\u2028", f"a{END}b", *random_texts(200, 30)]


@pytest.fixture
def tokenize(tmp_path, monkeypatch):
    """Runs the command in a folder that holds tokenizer.json and texts.jsonl."""
    monkeypatch.chdir(tmp_path)
    Path("tokenizer.json").write_bytes(trained_json().encode())
    Path("texts.jsonl").write_bytes(json_lines(TEXTS).encode())

    def run(arguments):
        line = f"hotops tokenize {arguments}"
        line += " --tokenizer tokenizer.json" * ("--tokenizer" not in arguments)
        line += " --out out" * ("--out" not in arguments)
        monkeypatch.setattr(sys, "argv", shlex.split(line))
        runpy.run_module("hotops", run_name="__main__")
        return stored_documents()

    return run


@pytest.fixture
def write_parquet():
    def write(values, convert=lambda pa, array: array):
        table = pa.table({"id": range(len(values)), "text": convert(pa, pa.array(values))})
        parquet.write_table(table, "texts.parquet", row_group_size=50)

    return write


def json_lines(texts, field="text"):
    return "".join(json.dumps({"id": 1, field: text}, ensure_ascii=False) + "\n" for text in texts)


def manifest():
    return json.loads(Path("out/manifest.json").read_text())


def stored_documents():
    documents = []
    for shard in manifest()["shards"]:
        tokens = np.load(Path("out", shard["tokens_file"]), mmap_mode="r")
        offsets = np.load(Path("out", shard["offsets_file"]))
        assert (tokens.dtype, offsets.dtype) == (manifest()["dtype"], np.int64)
        assert (offsets[0], offsets[-1], len(tokens)) == (0, shard["tokens"], shard["tokens"])
        assert len(offsets) - 1 == shard["documents"] > 0
        documents += [tokens[begin:end].tolist() for begin, end in itertools.pairwise(offsets)]
    return documents


def oracle():
    return tokenizers.Tokenizer.from_str(trained_json())


def ids_of(texts, tokenizer=None):
    return [encoding.ids for encoding in (tokenizer or oracle()).encode_batch_fast(texts)]


def assert_refused(tokenize, arguments, message):
    with pytest.raises(SystemExit, match=message):
        tokenize(arguments)
    assert not list(Path().glob("out/*"))


def test_the_layout_of_version_1(tokenize, capsys):
    Path("one.txt").write_text("One more")
    end = oracle().token_to_id(END)
    expected = [[*ids, end] for ids in ids_of([*TEXTS, "One more"])]
    assert tokenize(f"texts.jsonl one.txt --end-token '{END}'") == expected
    counts = {"documents": len(expected), "tokens": sum(map(len, expected))}
    files = {"tokens_file": "tokens-000000.npy", "offsets_file": "offsets-000000.npy"}
    assert manifest() == {
        "format": "hotops-token-shards",
        "version": 1,
        "dtype": "uint16",
        **counts,
        "vocab_size": oracle().get_vocab_size(),
        "end_token_id": end,
        "add_special_tokens": True,
        "split_special_tokens": False,
        "tokenizer_sha256": hashlib.sha256(trained_json().encode()).hexdigest(),
        "options": {
            **{"format": None, "field": "text", "documents": "file", "encoding": None},
            "shard_tokens": 100_000_000,
        },
        "sources": [
            {"path": "texts.jsonl", "documents": len(TEXTS)},
            {"path": "one.txt", "documents": 1},
        ],
        "source_xxh128": [
            xxhash.xxh3_128(Path(name).read_bytes()).hexdigest()
            for name in ("texts.jsonl", "one.txt")
        ],
        "shards": [files | counts],
    }
    assert set(os.listdir("out")) == {"manifest.json", "tokenizer.json", *files.values()}
    assert Path("out/tokenizer.json").read_bytes() == trained_json().encode()
    assert "Tokenizing" in capsys.readouterr().err


@pytest.mark.parametrize("chunk_bytes", [1, 300, 1 << 20])
@pytest.mark.parametrize("size", [1, 300])
def test_a_shard_ends_with_the_document_that_fills_it(tokenize, monkeypatch, chunk_bytes, size):
    monkeypatch.setattr(Source, "chunk_bytes", chunk_bytes)
    Path("texts.jsonl").write_bytes(json_lines(TEXTS[:60]).encode())
    expected = ids_of(TEXTS[:60])
    assert tokenize(f"texts.jsonl --shard-tokens {size} --threads 2") == expected
    sizes = [0]
    for ids in expected:
        if sizes[-1] >= size:
            sizes.append(0)
        sizes[-1] += len(ids)
    assert [shard["tokens"] for shard in manifest()["shards"]] == sizes


@pytest.mark.parametrize(
    "highest, added, dtype",
    [(255, 0, "uint8"), (256, 0, "uint16"), (65535, 0, "uint16"), (9, 65536, "uint32")],
)
def test_the_dtype_is_the_narrowest_that_fits(tokenize, highest, added, dtype):
    tokenizer = tokenizers.Tokenizer(models.WordLevel({str(i): i for i in range(highest + 1)}))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", added)])
    tokenizer.save("tokenizer.json")
    Path("one.txt").write_text(str(highest))
    assert tokenize("one.txt") == [[added, highest]]
    assert manifest()["dtype"] == dtype


@pytest.mark.parametrize("option", ["", "--no-add-special-tokens", "--split-special-tokens"])
def test_special_tokens_follow_the_options_and_nothing_is_truncated(tokenize, option):
    tokenizer = oracle()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 5)])
    tokenizer.encode_special_tokens = "split" in option
    expected = [ids["no" in option :] for ids in ids_of(TEXTS, tokenizer)]
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=9)
    tokenizer.save("tokenizer.json")
    assert tokenize(f"texts.jsonl {option}") == expected


def test_a_models_split_special_tokens_is_followed(tokenize):
    Path("tokenizer_config.json").write_text('{"split_special_tokens": true}')
    tokenizer = oracle()
    tokenizer.encode_special_tokens = True
    assert tokenize("texts.jsonl --tokenizer .") == ids_of(TEXTS, tokenizer) != ids_of(TEXTS)
    assert json.loads(Path("out/manifest.json").read_bytes())["split_special_tokens"] is True


def test_a_folder_goes_to_from_pretrained(tokenize):
    assert tokenize("texts.jsonl --tokenizer .") == ids_of(TEXTS)


def test_a_models_folder_gives_the_ids_of_transformers(tokenize, data_dir, monkeypatch):
    transformers = pytest.importorskip("transformers")
    Path("model").mkdir()
    Path("model/tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    assert_refused(tokenize, "texts.jsonl --tokenizer model", "has no tokenizer.json|cannot load")
    file = lzma.decompress((data_dir / "tokenizers/llama-2.json.xz").read_bytes())
    Path("model/tokenizer.json").write_bytes(file)
    texts = ["a</s>b", " Hey", "<s>Hey"]
    Path("texts.jsonl").write_text(json_lines(texts))
    expected = transformers.AutoTokenizer.from_pretrained("model")(texts)["input_ids"]
    assert expected != ids_of(texts, tokenizers.Tokenizer.from_buffer(file))
    with monkeypatch.context() as patches:
        patches.setitem(sys.modules, "transformers", None)
        assert_refused(tokenize, "texts.jsonl --tokenizer model", "pip install transformers")
    assert tokenize("texts.jsonl --tokenizer model") == expected


@pytest.mark.parametrize("line_end, mark", [("\n", ""), ("\r\n", "\ufeff"), ("\r", "")])
@pytest.mark.parametrize("last", ["", "\n", "\n\n"])
@pytest.mark.parametrize("unit", ["file", "paragraph", "line"])
def test_the_documents_of_a_text_file(tokenize, monkeypatch, unit, last, line_end, mark):
    monkeypatch.setattr(Source, "chunk_bytes", 2 + len(last))
    text = "\none\n två \n \t\n\nthree\x0b\u2028four" + last
    Path("a.txt").write_bytes((mark + text.replace("\n", line_end)).encode())
    expected = {
        "file": [text],
        "paragraph": ["one\n två ", "three\x0b\u2028four"],
        "line": ["one", " två ", "three\x0b\u2028four"],
    }
    assert tokenize(f"a.txt --documents {unit}") == ids_of(expected[unit])


@pytest.mark.parametrize(
    "name, convert, options",
    [
        ("a.JSONL", lambda text: text.replace("\n", "\r\n \r\n").encode("utf-8-sig"), ""),
        ("a.ndjson", lambda text: text.replace("\n{", "\n\ufeff{").rstrip().encode(), ""),
        ("a.jsonl", lambda text: text.encode("utf-16"), "--encoding utf-16"),
        ("a.json.gz", lambda text: gzip.compress(text.encode()), ""),
        ("a.jsonl.bz2", lambda text: bz2.compress(text.encode()), ""),
        ("part.xz", lambda text: lzma.compress(text.encode()), "--format jsonl"),
    ],
)
def test_reads_the_same_records_from(tokenize, name, convert, options):
    Path(name).write_bytes(convert(json_lines(TEXTS, "body")))
    assert tokenize(f"{name} --field body {options}") == ids_of(TEXTS)


def test_reads_a_pipe(tokenize):
    os.mkfifo("pipe")
    content = json_lines(TEXTS).encode()
    threading.Thread(target=Path("pipe").write_bytes, args=(content,), daemon=True).start()
    assert tokenize("pipe --format jsonl") == ids_of(TEXTS)


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_an_empty_file_gives_a_warning_and_no_document(tokenize, capsys, name):
    Path(name).write_bytes(b"\xef\xbb\xbf")
    assert tokenize(f"{name} --quiet") == []
    assert capsys.readouterr().err == f"hotops: warning: {name} holds no document\n"


@pytest.mark.parametrize(
    "convert",
    [
        lambda pa, array: array,
        lambda pa, array: array.cast(pa.large_string()),
        lambda pa, array: array.cast(pa.string_view()),
        lambda pa, array: array.cast(pa.binary()),
        lambda pa, array: array.dictionary_encode(),
    ],
    ids=["string", "large", "view", "binary", "dictionary"],
)
def test_reads_parquet(tokenize, write_parquet, convert):
    write_parquet(TEXTS * 2, convert)
    assert tokenize("texts.parquet") == ids_of(TEXTS * 2)
    checksum = xxhash.xxh3_128(Path("texts.parquet").read_bytes()).hexdigest()
    assert manifest()["source_xxh128"] == [checksum]


@pytest.mark.parametrize(
    "values, options, message",
    [
        (["a"] * 299 + [None], "", "row 300: expected text in 'text', got null"),
        ([b"a", b"b\xff"], "", "row 2: invalid UTF-8"),
        (["a", "abc"], "--max-document-bytes 2", "row 2: the document is longer"),
        ([1, 2], "", "expected text in 'text', got int64"),
        (["a"], "--field body", r"expected one 'body' among the columns \['id', 'text'\]"),
    ],
)
def test_names_a_bad_row(tokenize, write_parquet, values, options, message):
    write_parquet(values)
    assert_refused(tokenize, f"texts.parquet {options}", f"texts.parquet: {message}")


@pytest.mark.parametrize(
    "line, message",
    [
        (b'{"text": "cut', "expected one JSON object a line: Unterminated"),
        (b'["text"]', "expected one JSON object a line, got"),
        (b'{"body": "a"}', r"no 'text' among the fields \['body'\]"),
        (b'{"text": null}', "expected text in 'text', got null"),
        (b'{"text": "\\ud800"}', "'text' holds the unpaired surrogate"),
        (b'{"text": "caf\xe9"}', "cannot decode byte 0xE9 in column 14.*--encoding"),
        (b"[" * 200_000, ""),
    ],
    ids=range(7),
)
def test_names_a_bad_record(tokenize, line, message):
    Path("b.jsonl").write_bytes(b'{"text": "a"}\r\n\r\n' + line + b"\n")
    assert_refused(tokenize, "texts.jsonl b.jsonl", f"b.jsonl: line 3: {message}")


def test_names_a_document_that_the_tokenizer_refuses(tokenize):
    tokenizer = tokenizers.Tokenizer(models.WordLevel({"a": 0}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save("tokenizer.json")
    Path("a.txt").write_text("a\n\na b\n")
    assert_refused(tokenize, "a.txt --documents line", "a.txt: line 3: ")


@pytest.mark.parametrize(
    "name, content, options, message",
    [
        ("a.txt", b"one\ntwo\ncaf\xe9", "", "line 3: cannot decode byte 0xE9 in column 4"),
        ("a.txt", b"a\n" * 10**6 + b"\xff", "", "line 1000001: cannot decode"),
        ("a.txt", "one".encode("utf-16"), "", "line 1: cannot decode .*--encoding"),
        ("a.txt", b"one", "--encoding utf-16", "line 1: cannot decode"),
        ("a.txt", b"a\nb\nc\n", "--max-document-bytes 5", "line 1: .* --documents"),
        ("a.txt", b"a\n\nb\nc\nd", "--max-document-bytes 4 --documents paragraph", "line 3: "),
        ("a.txt", "a\nééé".encode(), "--max-document-bytes 5 --documents line", "line 2: "),
        ("a.txt.gz", gzip.compress(b"one\ntwo")[:-9], "", r"line \d: cannot read"),
        ("a.txt.xz", b"not compressed at all", "", "line 1: cannot read"),
        ("a.jsonl.lz4", b"", "", r"cannot unpack \.lz4"),
        ("a.html.gz", b"", "", "cannot tell the format"),
        ("a.jsonl", gzip.compress(b"{}"), "", "expected text, but the content is gzip"),
        ("a.parquet", b"version https://git-lfs.x/v1\noid sha256:1", "", ".*Git LFS pointer"),
        ("a.parquet", b"not Parquet at all", "", ".*magic bytes"),
    ],
    ids=range(14),
)
def test_names_a_bad_file(tokenize, name, content, options, message):
    Path(name).write_bytes(content)
    assert_refused(tokenize, f"{name} {options}", f"{name}: {message}")


@pytest.mark.parametrize(
    "options, message",
    [
        ("absent.txt", "absent.txt: there is no such file"),
        ("--separator x", "--field once for each"),
        ("--tokenizer absent.json", "absent.json"),
        ("--end-token '</s>'", "no token '</s>'"),
        ("--encoding hex", "--encoding"),
        ("--encoding ''", "--encoding"),
        ("--shard-tokens 0", "--shard-tokens"),
        ("--threads 0", "--threads"),
        ("--out texts.jsonl", "this is a file"),
        ("--out .", "not empty"),
    ],
)
def test_names_a_bad_option(tokenize, options, message):
    assert_refused(tokenize, f"texts.jsonl {options}", message)
    assert sorted(os.listdir()) == ["texts.jsonl", "tokenizer.json"]


def test_an_earlier_run_is_left_as_it_is(tokenize):
    tokenize("texts.jsonl --shard-tokens 1000")
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    with pytest.raises(SystemExit, match="not empty"):
        tokenize("texts.jsonl")
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


def test_a_run_under_way_shows_only_whole_shards_and_keeps_others_out(tokenize, monkeypatch):
    monkeypatch.setattr(Source, "chunk_bytes", 2000)
    add = _shards.ShardWriter.add

    def add_and_look(writer, *batch):
        add(writer, *batch)
        assert not Path("out/manifest.json").exists()
        for path in Path("out").glob("tokens-*.npy"):
            assert len(np.load(path)) == np.load(str(path).replace("tokens", "offsets"))[-1]
        with pytest.raises(SystemExit, match="another job"):
            tokenize("texts.jsonl")

    monkeypatch.setattr(_shards.ShardWriter, "add", add_and_look)
    assert tokenize("texts.jsonl --shard-tokens 500") == ids_of(TEXTS)


@pytest.mark.parametrize(
    "options",
    [
        "--encoding=utf-8 --enc ascii",
        "--format text --format jsonl",
        "--shard-tokens 100000000 --shard-tokens 5",
        "--end-token a --end-token s",
        "--out a --out b",
        "--tokenizer . --tokenizer tokenizer.json",
        "--add-special-tokens --no-add-special-tokens",
        "--no-add-special-tokens --add-special-tokens",
    ],
)
def test_no_option_overrides_another(tokenize, capsys, options):
    assert_refused(tokenize, f"texts.jsonl {options}", "2")
    assert options.replace("=", " ").split()[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    "files, option",
    [
        ("a.txt", "--field text"),
        ("texts.jsonl --format text", "--field body"),
        ("texts.jsonl", "--documents file"),
        ("a.parquet texts.jsonl", "--documents line"),
        ("a.parquet", "--encoding utf-8"),
    ],
)
def test_an_option_that_no_file_uses_is_refused(tokenize, files, option):
    Path("a.txt").touch()
    Path("a.parquet").touch()
    assert_refused(tokenize, f"{files} {option}", f"{option.split()[0]} applies to")


def test_each_format_takes_its_own_options(tokenize):
    Path("a.txt").write_text("one\ntwo")
    Path("b.jsonl").write_text(json_lines(["three"], "body"))
    options = "--documents line --field body --field body"
    assert tokenize(f"a.txt b.jsonl {options}") == ids_of(["one", "two", "three"])


def test_memory_does_not_grow_with_the_file(tokenize, monkeypatch):
    monkeypatch.setattr(Source, "chunk_bytes", 100_000)
    monkeypatch.setitem(globals(), "stored_documents", list)
    Path("a.jsonl").write_bytes(json_lines(["the sad " * 1250]).encode() * 2000)
    tracemalloc.start()
    try:
        tokenize("a.jsonl --threads 2")
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def out_files(folder="out"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_any_number_of_threads_gives_the_same_files(tokenize, write_parquet, monkeypatch):
    write_parquet(TEXTS)
    for suffix in "gz", "zst":
        with pa.output_stream(f"texts.jsonl.{suffix}") as file:
            file.write(json_lines(TEXTS).encode())
    line = "texts.jsonl.gz texts.parquet texts.jsonl.zst texts.jsonl --shard-tokens 3000"
    assert tokenize(f"{line} --threads 1") == ids_of(TEXTS * 4)
    monkeypatch.setattr(Source, "chunk_bytes", 500)
    for threads in 1, 2, 7:
        tokenize(f"{line} --threads {threads} --out {threads}")
        assert out_files(str(threads)) == out_files()


def test_the_output_may_be_inside_the_input_folder(tokenize):
    Path("data").mkdir()
    Path("texts.jsonl").rename("data/texts.jsonl")
    Path("out").symlink_to("data/first")
    for arguments in "first", "first --resume", "second":
        assert tokenize(f"data --out data/{arguments}") == ids_of(TEXTS)
    assert out_files("data/first") == out_files("data/second")


@pytest.mark.parametrize("chunk_bytes", [7, 1 << 20])
def test_skipped_records_are_counted_and_listed(tokenize, monkeypatch, capsys, chunk_bytes):
    monkeypatch.setattr(Source, "chunk_bytes", chunk_bytes)
    tokenizer = tokenizers.Tokenizer(models.WordLevel({"a": 0, "b": 1}, "<unk>"))
    tokenizer.save("tokenizer.json")
    Path("a.jsonl").write_text(json_lines(["unknown", "a", None, "c", "b"]) + "{")
    assert tokenize("a.jsonl --skip-bad-records -q") == [[0], [1]]
    (source,), (summary, warnings) = manifest()["sources"], capsys.readouterr()
    assert summary.endswith("bad records skipped 4\n") and source["skipped"] == 4
    assert [x.split(":")[0] for x in source["skipped_records"]] == [f"line {x}" for x in "1346"]
    listed = [f"hotops: warning: skipped a.jsonl: {x}" for x in source["skipped_records"]]
    assert warnings.splitlines() == listed


def test_skipping_every_record_is_an_error(tokenize):
    assert_refused(tokenize, "texts.jsonl --field body --skip-bad-records", "all records are bad")


def test_fields_are_joined_in_the_order_given(tokenize):
    Path("a.jsonl").write_text('{"doc": {"body": "b"}, "title": "t"}')
    assert tokenize(r"a.jsonl --field title --field doc.body --separator ':\n'") == ids_of(
        ["t:\nb"]
    )


@pytest.mark.parametrize("added, dtype, code", [(5, "<u2", 8), (70_000, "<i4", 4)])
@pytest.mark.parametrize("is_later", [False, True])
def test_exports_for_megatron(tokenize, added, dtype, code, is_later):
    tokenizer = oracle()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", added)])
    tokenizer.save("tokenizer.json")
    if is_later:
        tokenize("texts.jsonl --shard-tokens 1000")
    expected = ids_of(TEXTS, tokenizer)
    assert tokenize("texts.jsonl --shard-tokens 1000 --export megatron --resume") == expected
    index, data = Path("out/megatron.idx").read_bytes(), Path("out/megatron.bin").read_bytes()
    count = len(TEXTS)
    assert index[:34] == b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, count, count + 1)
    numbers = struct.unpack(f"<{count}i{count}q{count + 1}q", index[34:])
    places = zip(numbers[:count], numbers[count : 2 * count], strict=True)
    assert [np.frombuffer(data, dtype, *place).tolist() for place in places] == expected
    assert numbers[2 * count :] == tuple(range(count + 1))


def test_exports_for_nanogpt(tokenize):
    stored = tokenize("texts.jsonl --shard-tokens 1000 --export nanogpt")
    assert np.fromfile("out/train.bin", np.uint16).tolist() == list(itertools.chain(*stored))


def test_nanogpt_takes_only_narrow_ids(tokenize):
    tokenizers.Tokenizer(models.WordLevel({"a": 65536})).save("tokenizer.json")
    assert_refused(tokenize, "texts.jsonl --export nanogpt", "nanoGPT reads uint16")


@pytest.mark.parametrize("chunk_bytes", [300, 1 << 20])
@pytest.mark.parametrize("vocab_size", [256, 400, 70_000])
def test_a_gpu_writes_the_same_files(tokenize, monkeypatch, cuda, chunk_bytes, vocab_size):
    monkeypatch.setattr(Source, "chunk_bytes", chunk_bytes)
    spec = json.loads(trained_json())
    if vocab_size == 256:
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        spec["model"] |= {"vocab": {x: id for id, x in enumerate(alphabet)}, "merges": []}
        spec["added_tokens"] = []
    elif vocab_size > 400:
        spec["model"]["vocab"]["a"] = vocab_size - 1
    Path("tokenizer.json").write_text(json.dumps(spec))
    Path("bad.txt").write_bytes(b"good\nb\xffd\n" + b"a" * 5000)
    options = "--documents line --skip-bad-records --end-token a --shard-tokens 1000 --threads 4"
    tokenize(f"texts.jsonl bad.txt {options}")
    tokenize(f"texts.jsonl bad.txt {options} --device cuda --out gpu")
    assert np.iinfo(manifest()["dtype"]).bits == {256: 8, 400: 16, 70_000: 32}[vocab_size]
    on_cpu, on_gpu = ({x.name: x.read_bytes() for x in Path(y).iterdir()} for y in ("out", "gpu"))
    assert on_gpu == on_cpu


def test_a_device_that_cant_be_used_is_refused(tokenize):
    assert_refused(tokenize, "texts.jsonl --device tpu", "--device: expected 'cpu' or a CUDA")
    assert_refused(tokenize, "texts.jsonl --device cuda:99", "finds no GPU|index of --device")


def test_a_tokenizer_that_a_gpu_cant_run_is_refused(tokenize, cuda):
    spec = json.loads(trained_json()) | {"normalizer": {"type": "Lowercase"}}
    Path("tokenizer.json").write_text(json.dumps(spec))
    assert_refused(tokenize, "texts.jsonl --device cuda", "Lowercase is not supported on a GPU")
