"""read_documents on each format and on folders, as real corpora have them."""

import csv
import gzip
import io
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from hotops.data import _json, read_documents
from hotops.data._source import Source

PIECES = [*' \t\n"\\,;[]{}é🙂a', '\\"', "text", "\u2028"]
_random = random.Random(0)
TEXTS = ["".join(_random.choices(PIECES, k=_random.randrange(1, 12))) for _ in range(60)]
# The other fields change their types, as pyarrow's own inference can't bear.
RECORDS = [
    {"id": [number, str(number), None, {"text": [1.5]}][number % 4], "text": text}
    for number, text in enumerate(TEXTS)
]


@pytest.fixture(params=[5, 150, 1 << 20])
def chunk_bytes(request, monkeypatch):
    monkeypatch.setattr(Source, "chunk_bytes", request.param)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, content=None, **options):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [text for batch in read_documents(name, num_threads=2, **options) for text in batch]


def skipped_lines(capsys):
    return [int(line.split(": ")[3].split()[1]) for line in capsys.readouterr().err.splitlines()]


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


ROWS = [("id", "text"), *enumerate(TEXTS)]
FILES = {
    "lines.jsonl": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "lines.json": "\n\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
    "array.json": json.dumps(RECORDS),
    "indented.json": "\n " + json.dumps(RECORDS, indent=2, ensure_ascii=False) + "\n",
    "objects.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "commas.csv": as_csv(ROWS) + ",\n\n",
    "semicolons.csv": as_csv(ROWS, delimiter=";", quoting=csv.QUOTE_ALL).rstrip(),
    "tabs.tsv": "\n" + as_csv([(0, 0, *row) for row in ROWS], delimiter="\t"),
    "joined.csv": as_csv(ROWS[:9]) + "\ufeff" + as_csv([ROWS[0], *ROWS[9:]]),
    "column.csv": as_csv([("text",), *zip(TEXTS)], quoting=csv.QUOTE_ALL),
}


@pytest.mark.parametrize("name", FILES)
def test_text_formats_however_they_are_saved(chunk_bytes, name, monkeypatch):
    monkeypatch.delattr(_json._Parser, "_parse_one")  # Python parses no good record.
    assert read(name, FILES[name]) == TEXTS
    assert read(name, FILES[name].replace("\n", "\r\n").encode("utf-8-sig")) == TEXTS
    content = gzip.compress(FILES[name].replace("\n", "\r").encode("utf-16"))
    assert read(f"{name}.gz", content, encoding="utf-16") == TEXTS


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_files_without_records(name):
    assert read(name, "") == read(name, " \n\n") == []
    assert read(name, {"a.json": "[ ]", "a.csv": "id,text"}.get(name, "\ufeff")) == []


def test_a_key_may_have_escapes():
    assert read("a.jsonl", r'{"te\u0078t": "a"}') == ["a"]


@pytest.mark.parametrize("other", ["NaN", "1e999", "9" * 30, r'"\ud800"', '1, "x": 2'])
def test_what_python_takes_in_other_fields_is_no_fault(other):
    assert read("a.jsonl", f'{{"x": {other}, "text": "a"}}\n  {{"text": "b"}}') == ["a", "b"]


BAD_JSON = {
    '{"text": null}': "got null",
    '{"text": 5}': "got 5",
    '{"text": ["a"]}': r'got \["a"\]',
    '{"Text": "a"}': "no 'text' among",
    r'{"text": "\udc00"}': "unpaired surrogate",
    '{"text": "a", "text": "b"}': "there twice",
    '{"text": "a"} {"text": "b"}': "Extra data",
    '{"text": "a\tb"}': "Invalid control",
    '{"text": "a", "x": "\udcff"}': "cannot decode byte 0xFF",
    "null": "JSON object",
    '{"text": "' + "a" * 200 + '"}': "longer than 200",
}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_bad_json_records_are_named_or_skipped(chunk_bytes, name, capsys):
    def content(*bad):
        lines = list(map(json.dumps, RECORDS))
        for number, line in enumerate(bad):
            lines.insert(5 * number + 2, line)
        text = "\r\n".join(lines) if name == "a.jsonl" else "[" + ",\n".join(lines) + "]"
        return text.encode(errors="surrogateescape")

    for line, message in BAD_JSON.items():
        with pytest.raises(ValueError, match=f"{name}: line 3: .*{message}"):
            read(name, content(line, "null"), max_document_bytes=200)
    bad = list(BAD_JSON)[: None if name == "a.jsonl" else -1]
    assert read(name, content(*bad), max_document_bytes=200, skip_bad_records=True) == TEXTS
    assert skipped_lines(capsys) == list(range(3, 5 * len(bad), 5))


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: the JSON is cut short"),
        ("a.json", '[{"text": "a"},', "the JSON is cut short"),
        ("a.json", '{\n"text": "a"', "line 1: the JSON is cut short"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2: expected the file to end"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,"c\n3,d', "line 4: .*a quote is not closed"),
        ("a.csv", "Export\nid,text\n1,a", r"line 1: .*columns \['Export'\]"),
        ("a.csv", 'id, text\n1, "a"', "line 1: a space follows the delimiter"),
        ("a.csv", "text,text\na,b", "line 1: expected one 'text'"),
    ],
)
def test_a_broken_file_is_an_error_even_when_skipping(chunk_bytes, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(name, content, skip_bad_records=True)


def test_an_element_of_a_one_line_array_is_named(chunk_bytes):
    with pytest.raises(ValueError, match="line 1: element 61 of the array: no 'text'"):
        read("a.json", json.dumps([*RECORDS, {}]))
    with pytest.raises(ValueError, match="pass --format json"):
        read("a.jsonl", json.dumps(RECORDS))


def test_bad_csv_rows_are_named_or_skipped(chunk_bytes, capsys):
    content = b'id,text\n1,"a\nb"\n2,c,d\n3\n4,"Hi," he said\n5,\xe9\n6,5" nail\n7,'
    with pytest.raises(ValueError, match="line 4: expected the header's 2 cells, got 3"):
        read("a.csv", content)
    assert read("a.csv", content, skip_bad_records=True) == ["a\nb", '5" nail']
    assert skipped_lines(capsys) == [4, 5, 6, 7]


def test_quotes_that_may_join_tsv_rows_need_an_option():
    content = 'id\ttext\n1\t"Hi\n2\tbye"\n'
    with pytest.raises(ValueError, match=r"line 2: .*could be rows.*--no-quoting"):
        read("a.tsv", content)
    assert read("a.tsv", no_quoting=True) == ['"Hi', 'bye"']
    assert read("a.tsv", delimiter="\t") == ["Hi\n2\tbye"]
    assert read("a.tsv", 'id\ttext\n1\t"if a:\n\tb"') == ["if a:\n\tb"]


def test_a_csv_text_may_start_with_a_byte_order_mark(chunk_bytes):
    assert read("a.csv", "text\n\ufeffa\n\ufeffb") == ["\ufeffa", "\ufeffb"]


def test_repeated_parquet_texts_come_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(Source, "chunk_bytes", 100_000)
    parquet.write_table(pa.table({"text": ["a" * 1000] * 3000}), "a.parquet")
    assert max(map(len, read_documents("a.parquet"))) <= 256


def test_records_inside_an_object_are_explained():
    with pytest.raises(ValueError, match=r"\['data'\].*save that list alone"):
        read("a.json", b'{"data": [{"text": "a"}]}')


def test_a_folder_of_shards_is_no_corpus():
    write_tree({"shards/UNFINISHED": "", "shards/UNFINISHED.settings.json": "{}"})
    with pytest.raises(ValueError, match=r"holds token shards.*--resume"):
        read("shards")


def test_csv_options():
    assert read("a.csv", "ID ,TEXT \n1,a\nTotal,") == read("a.csv", "Text,text\n1,a") == ["a"]
    assert read("a.tsv", 'id\ttext\n1\t"Hi," he said', no_quoting=True) == ['"Hi," he said']
    assert read("a.csv", "id:text\n1:a,b", delimiter=":") == ["a,b"]
    assert read("a.csv", "a,b,c\n007,NA,null", field=["c", "a", "b"]) == ["null\n\n007\n\nNA"]


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 7)


WRITERS = {
    "a.parquet": lambda table, path: parquet.write_table(table, path, row_group_size=7),
    "a.feather": feather.write_feather,
    "a.arrow": write_stream,
    "a.jsonl": lambda table, path: Path(path).write_text(
        "\n".join(map(json.dumps, table.to_pylist()))
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_nested_and_joined_fields(chunk_bytes, name, capsys):
    rows = [{"doc": {"n": 1, "body": text}, "a.b": "t", "a": {"b": "no"}} for text in TEXTS]
    rows[9]["doc"], rows[30]["doc"]["body"] = None, None
    WRITERS[name](pa.Table.from_pylist(rows), name)
    options = {"field": ["a.b", "doc.body"], "separator": ""}
    with pytest.raises(ValueError, match=r"(row|line) 10: .*'doc\.body', got null"):
        read(name, **options)
    expected = ["t" + text for number, text in enumerate(TEXTS) if number not in (9, 30)]
    assert read(name, **options, skip_bad_records=True) == expected
    assert skipped_lines(capsys) == [10, 31]
    with pytest.raises(ValueError, match=r"'title' among the \w+ \['n', 'body'\]"):
        read(name, field="doc.title")


@pytest.mark.parametrize("name", ["a.parquet", "a.feather", "a.arrow"])
def test_tables_without_text(name):
    WRITERS[name](pa.table({"text": pa.array([], pa.string())}), name)
    assert read(name) == []
    WRITERS[name](pa.table({"text": [None, None]}), name)
    assert read(name, skip_bad_records=True) == []
    WRITERS[name](pa.table({"text": ["", ""]}), name)
    assert read(name) == ["", ""]


def test_an_endless_line_is_refused():
    with pytest.raises(ValueError, match="line 1: the document is longer"):
        read("/dev/zero", format="jsonl", encoding="utf-8", max_document_bytes=10)


def test_a_program_can_exit_in_the_middle_of_a_corpus():
    Path("a.jsonl").write_text(FILES["lines.jsonl"] * 5000)
    program = "import hotops; x = hotops.data.read_documents('a.jsonl', num_threads=4); next(x)"
    package = str(Path(_json.__file__).parents[2])
    environment = os.environ | {"PYTHONPATH": package}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=120)


def write_tree(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def test_a_folder_is_read_by_name_without_its_metadata(capsys):
    write_tree({"blobs/3f": '{"text": "1"}', "more/x.txt": "3", "hub/b/z.csv": "text\n2"})
    write_tree(dict.fromkeys(["hub/README.md", "hub/.cache/a.txt", "hub/load.py"], "no"))
    write_tree({"hub/dataset_infos.json": "{}", "hub/d.txt": "4"})
    for link, target in ("a.jsonl", "../blobs/3f"), ("c", "../more"), ("b/up", ".."):
        os.symlink(target, f"hub/{link}")
    assert read("hub") == ["1", "2", "3", "4"]
    assert "'README.md', 'dataset_infos.json', 'load.py'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "names, message",
    [
        (["wiki_00"], "no file of a known format, only 'wiki_00'"),
        (["a.txt", "b.jsonl.lz4"], "cannot unpack"),
    ],
)
def test_a_folder_with_files_that_can_not_be_read(names, message):
    write_tree({f"data/{name}": "a" for name in names})
    with pytest.raises(ValueError, match=message):
        read("data")
    assert read("data", format="text") == ["a"] * len(names)


def test_a_folder_that_datasets_saved():
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk("saved", num_shards=3)
    datasets.load_from_disk("saved").map(lambda _: {"text": "cached"})
    assert len(list(Path("saved").glob("cache-*"))) == 1
    assert read("saved") == TEXTS


def test_random_csv_is_read_as_python_reads_it_or_refused(monkeypatch):
    rng, accepted = random.Random(0), 0
    for _ in range(400):
        monkeypatch.setattr(Source, "chunk_bytes", rng.choice([3, 1 << 20]))
        body = "".join(rng.choices(['"', '""', ",", "\n", "a", "b,c\n", '"d\n","e"\n'], k=5))
        try:
            rows = list(csv.reader(io.StringIO(body), strict=True))
            expected = [row[1] for row in rows if len(row) == 2 and row[1]]
            is_valid = all(len(row) == 2 for row in rows if any(row))
        except csv.Error:
            is_valid = False
        try:
            texts = read("a.csv", "id,text\n" + body)
        except ValueError:
            assert not is_valid or '""' in body, body  # A row of one quoted empty cell is short.
            continue
        assert is_valid and texts == expected, body
        accepted += 1
    assert accepted > 40
