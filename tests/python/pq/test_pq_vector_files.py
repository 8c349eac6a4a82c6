"""The files and folders that the commands read vectors from."""

import decimal
import os
import resource
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from pq_samples import assert_same
from pyarrow import feather

from hotops.pq._io import table_files, vector_files
from hotops.pq._io.vector_files import VectorFiles

ROWS = np.random.default_rng(0).integers(100, size=(50, 6)).astype(np.float32)
TABLES = ["a.parquet", "a.feather", "a.arrow"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(table_files, "_BATCH_VALUES", 30)


def lists(rows):
    return pa.FixedSizeListArray.from_arrays(pa.array(rows.ravel()), rows.shape[1])


def write_table(name, **columns):
    """In groups of 8 rows. An .arrow file is a stream."""
    table = pa.table(columns)
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(table, name, row_group_size=8, write_page_checksum=True)
    elif name.endswith(".feather"):
        feather.write_feather(table, name, chunksize=8)
    else:
        with pa.ipc.new_stream(name, table.schema) as stream:
            stream.write_table(table, 8)


def write(name, rows):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    suffix = Path(name).suffix
    dtypes = {".bvecs": "u1", ".u8bin": "u1", ".i8bin": "i1", ".f16bin": "<f2"}
    values = rows.astype(dtypes.get(suffix, "<f4"))
    if suffix == ".npy":
        np.save(name, rows)
    elif suffix.endswith("vecs"):
        width = rows.shape[1].to_bytes(4, "little")
        Path(name).write_bytes(b"".join(width + row.tobytes() for row in values))
    elif suffix.endswith("bin"):
        Path(name).write_bytes(np.array(rows.shape, "<u4").tobytes() + values.tobytes())
    else:
        write_table(name, id=np.arange(len(rows)), v=lists(rows))


def opened(names, columns=(), **options):
    return VectorFiles([Path(name) for name in names.split()], columns, **options)


def read(names, columns=(), rows=None, **options):
    files = opened(names, columns, **options)
    return np.concatenate(list(files.chunks(range(files.count) if rows is None else rows)()))


@pytest.mark.parametrize(
    "suffix",
    ["npy", "fvecs", "bvecs", "fbin", "f16bin", "u8bin", "i8bin", "parquet", "feather", "arrow"],
)
def test_any_range_of_rows(suffix):
    rows = ROWS + {"i8bin": -100, "u8bin": 150, "bvecs": 150}.get(suffix, 0.5)
    write(f"a.{suffix}", rows[:37])
    write(f"b.{suffix}", rows[37:])
    files = opened(f"a.{suffix} b.{suffix}")
    assert (files.count, files.width, files.shapes) == (50, 6, [(37, 6), (13, 6)])
    random = np.random.default_rng(0)
    for _ in range(40):
        start, stop, step = *sorted(random.integers(51, size=2)), random.choice([1, 1, 2, 7, 20])
        source = files.chunks(range(start, stop, step), keep=start % 2 == 0)
        for _ in range(2):
            assert np.array_equal(np.concatenate(list(source())), rows[start:stop:step])


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u4", "i8", "f2", "f4", "f8"])
def test_lists_keep_their_dtype(name, dtype):
    rows = (ROWS % 3).astype(dtype)
    fixed = lists(rows)
    item = fixed.type.value_type
    for column in fixed, fixed.cast(pa.list_(item)), fixed.cast(pa.large_list(item)):
        write_table(name, text=["a"] * 50, words=[["a"]] * 50, v=column)
        assert_same(read(name, rows=range(3, 50)), rows[3:])


@pytest.mark.parametrize("name", TABLES)
def test_tensors_decimals_and_nested_columns(name):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS)
    decimals = [[decimal.Decimal(int(value)) / 4 for value in row] for row in ROWS]
    document = pa.StructArray.from_arrays([pa.array(["a"] * 50), lists(ROWS + 1)], ["text", "v"])
    write_table(name, tensors=tensors, decimals=decimals, doc=document, **{"a.b": lists(-ROWS)})
    expected = {"tensors": ROWS, "decimals": ROWS / 4, "doc.v": ROWS + 1, "a.b": -ROWS}
    for column, rows in expected.items():
        assert np.array_equal(read(name, [column], range(3, 50)), rows[3:])


@pytest.mark.parametrize("name", TABLES)
def test_columns_are_joined_in_the_order_given(name):
    large = np.arange(50) + 2**40
    write_table(name, v=lists(ROWS), large=large, flag=large % 2 == 0, huge=large + 2**60)
    expected = np.column_stack([large % 2 == 0, ROWS, large])
    assert_same(read(name, ["flag", "v", "large"], range(1, 50, 3)), expected[1::3])
    assert_same(read(name, ["huge", "large"]), np.column_stack([large + 2**60, large]))
    with pytest.raises(ValueError, match=rf"{name}: row 9 holds an integer beyond 2\^53 in 'huge'"):
        read(name, ["v", "huge"], range(9, 50))


def test_files_as_pandas_and_datasets_write_them(capsys):
    datasets, pandas = pytest.importorskip("datasets"), pytest.importorskip("pandas")
    frame = pandas.DataFrame({"text": "a", "embedding": list(ROWS)}, index=np.arange(50) * 7 % 50)
    frame.to_parquet("a.parquet")
    frame[:0].to_parquet("none.parquet")
    frame.to_feather("a.feather")
    datasets.Dataset.from_pandas(frame).save_to_disk("saved", num_shards=12)
    datasets.load_from_disk("saved").map(lambda row: {"other": 1})  # leaves a cache file there
    assert_same(read("none.parquet a.parquet a.feather saved"), np.tile(ROWS, (3, 1)))
    assert "'dataset_info.json', 'state.json'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ([], r"several columns hold vectors: 'a' \(.*\), 'b' \(.*\)\. Name the --column"),
        (["c"], r"expected one 'c' among the columns 'a' .* 'text' \(string\)"),
        (["text"], "expected numbers or lists of numbers in 'text', but got string"),
        (["a", "a"], "expected each --column once"),
    ],
)
def test_a_wrong_column(columns, message):
    write_table("a.parquet", a=lists(ROWS), b=lists(ROWS), text=["a"] * 50)
    with pytest.raises(ValueError, match=message):
        opened("a.parquet", columns)


def test_no_column_is_guessed_or_ignored():
    write_table("plain.parquet", x=ROWS[:, 0], y=ROWS[:, 1])
    write_table("other.parquet", other=lists(ROWS))
    write("a.parquet", ROWS)
    write("a.npy", ROWS)
    with pytest.raises(ValueError, match=r"plain\.parquet: no column holds lists .*'y' \(float\)"):
        opened("plain.parquet")
    with pytest.raises(ValueError, match=r"other\.parquet: .* 'v' as in a\.parquet, .* in 'other'"):
        opened("a.parquet other.parquet")
    with pytest.raises(ValueError, match="--column applies to Parquet and Arrow files"):
        opened("a.npy", ["v"])


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize(
    ("row", "value", "message"),
    [
        (0, None, "row 0 holds a null in 'v'"),
        (0, [], "row 0 has an empty list"),
        (22, None, "row 22 holds a null in 'v'"),
        (22, [1, 2, 3, 4, 5, None], "row 22 holds a null in 'v'"),
        (22, [1, 2, 3], "'v' to have 6 values, but row 22 has 3"),
    ],
)
def test_a_bad_row_is_named(name, row, value, message):
    rows = ROWS.tolist()
    rows[row] = value
    is_ragged = value is not None and len(value) != 6
    for size in [-1] if is_ragged else [-1, 6]:
        write_table(name, v=pa.array(rows, pa.list_(pa.float32(), size)))
        with pytest.raises(ValueError, match=f"^{name}: .*{message}"):
            read(name, rows=range(17, 50))


def test_a_sample_names_the_first_vector_of_another_width():
    write("a.bvecs", ROWS[:3])
    write("b.bvecs", np.ones((5, 16)))
    Path("c.bvecs").write_bytes(Path("a.bvecs").read_bytes() + Path("b.bvecs").read_bytes())
    with pytest.raises(ValueError, match=r"c\.bvecs: .* 6 values, but row 3 has 16"):
        read("c.bvecs", rows=range(0, 13, 4))


@pytest.mark.parametrize("name", [*TABLES, "a.fbin", "a.npy"])
def test_every_cut_is_refused(name):
    write(name, ROWS[:10])
    whole = Path(name).read_bytes()
    for size in range(0, len(whole), 4):
        Path(name).write_bytes(whole[:size])
        with pytest.raises(ValueError, match=f"^{name}: "):
            opened(name)


@pytest.mark.parametrize("name", TABLES)
def test_damage_gives_rows_or_a_message(name):
    write_table(name, v=ROWS[:10].tolist())
    whole, refused = Path(name).read_bytes(), 0
    for place in range(0, len(whole), 5):
        Path(name).write_bytes(whole[:place] + b"\x7e" + whole[place + 1 :])
        try:
            assert len(read(name)) == opened(name).count
        except ValueError as error:
            assert str(error).startswith(f"{name}: ")
            refused += 1
    assert refused > 0


def test_a_pointer_to_a_file_is_named():
    Path("a.parquet").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    with pytest.raises(ValueError, match=r"a\.parquet: this is only a Git LFS pointer"):
        opened("a.parquet")


def test_only_the_row_groups_of_the_rows_are_decoded():
    write("a.parquet", ROWS)
    column = pyarrow.parquet.read_metadata("a.parquet").row_group(2).column(1)
    with open("a.parquet", "rb+") as file:
        file.seek(column.data_page_offset)
        file.write(bytes(30))
    for rows in range(16), range(24, 50), range(5, 50, 20):
        assert_same(read("a.parquet", rows=rows), ROWS[rows])
    with pytest.raises(ValueError, match=r"^a\.parquet: "):
        read("a.parquet")


def test_decoded_rows_are_kept_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(vector_files, "_KEPT_BYTES", ROWS.nbytes * 3 // 2)
    write("a.parquet", ROWS)
    write("b.parquet", ROWS)
    source = opened("a.parquet b.parquet").chunks(range(100), keep=True)
    list(source())
    for name in "a.parquet", "b.parquet":
        os.utime(name, (0, 0))
    with pytest.raises(ValueError, match=r"b\.parquet: the file changed"):
        list(source())


@pytest.mark.parametrize("suffix", ["parquet", "feather", "arrow"])
def test_more_tables_than_may_be_open_at_once(suffix):
    for number, row in enumerate(ROWS):
        write(f"in/{number:02}.{suffix}", row[None])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 10, limits[1]))
    try:
        assert_same(read("in"), ROWS)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_folder_is_read_by_name(capsys):
    names = ["in/B.npy", "in/a/10.npy", "in/a/9.npy", "in/b.npy", "in/c.parquet"]
    for name, part in reversed(list(zip(names, np.split(ROWS, 5), strict=True))):
        write(name, part)
    write("in/.hidden/a.npy", ROWS)
    np.save("in/ids.npy", np.arange(50))
    Path("in/README.md").touch()
    assert opened("in", warns=False).paths == list(map(Path, names))
    assert capsys.readouterr().err == ""
    assert_same(read("in"), ROWS)
    left_out, formats = capsys.readouterr().err.splitlines()
    assert left_out.endswith("'README.md', 'ids.npy'") and formats.endswith("'B.npy', 'c.parquet'")


def test_what_spark_leaves_behind_is_not_read(capsys):
    write("in/part-0.parquet", ROWS)
    write("in/_temporary/0/part-0.parquet", ROWS[:5])
    assert_same(read("in"), ROWS)
    assert "_temporary/0/part-0.parquet" in capsys.readouterr().err
    write("in/_delta_log/0.checkpoint.parquet", ROWS[:5])
    with pytest.raises(ValueError, match="in: this holds a Delta table"):
        opened("in")


def test_nothing_in_a_folder_that_may_be_vectors_is_left_out():
    Path("in").mkdir()
    with pytest.raises(ValueError, match="in: the folder has no file of vectors"):
        opened("in")
    write("in/a.npy", ROWS)
    np.save("in/b.npy", ROWS[0])
    with pytest.raises(ValueError, match=r"b\.npy: its 6 values may be a vector"):
        opened("in")
    Path("in/b.npy").rename("in/b.npy.gz")
    with pytest.raises(ValueError, match=r"b\.npy\.gz: .*Unpack the file"):
        opened("in")


def test_outputs_in_a_folder_are_not_read_and_replace_no_input(capsys):
    write("in/a.npy", ROWS[:6])
    np.save("in/labels.npy", np.arange(6))
    Path("in/model").write_text("model")
    assert_same(read("in", outputs=[Path("in/labels.npy"), Path("in/model")]), ROWS[:6])
    assert capsys.readouterr().err == ""
    Path("link.npy").symlink_to("in/a.npy")
    for output in "in/a.npy", "link.npy":
        with pytest.raises(ValueError, match=r"in/a\.npy: each output needs a file of its own"):
            opened("in", outputs=[Path(output)])
