"""Values come back as they went in."""

import datetime as dt
import decimal
import uuid

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardfmt
from shardfmt import InputError
from tests.support import loader, plain, user_columns, write

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)


def comparable(value):
    """Absent keys read as None, and True must not pass for 1."""
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [comparable(item) for item in value]
    return ("bool", value) if isinstance(value, bool) else value


@settings(max_examples=300)
@given(
    st.lists(st.lists(JSON_VALUES, min_size=1, max_size=3), min_size=1, max_size=3), st.booleans()
)
def test_any_json_values_survive_with_ids_of_their_own(tmp_path_factory, batches, apart):
    folder = tmp_path_factory.mktemp("values")
    values = [value for batch in batches for value in batch]
    with pytest.MonkeyPatch.context() as patch:
        if apart:  # Each value gets its own chunk, so that shards disagree on the type.
            patch.setattr("shardfmt.write.shards._CHUNK_SIZE", 1)
        with shardfmt.Writer(folder / "all") as writer:
            for batch in batches:
                writer.write_batch({"v": batch})
    data = shardfmt.open(folder / "all")
    streamed = list(shardfmt.StreamingDataset(data, batch_size=2))
    for samples in (list(data), data[:], streamed):
        assert comparable(plain([sample["v"] for sample in samples])) == comparable(plain(values))
    assert write(folder / "one", [{"v": values[-1]}])[0]["__id__"] == data[-1]["__id__"]


@pytest.mark.parametrize(
    "values",
    [
        [1, "1"],
        [True, 1, 1.5],
        [9007199254740993, None],
        [9007199254740993, 0.5],
        [2**64, -(2**70), 2**63],
        ["2023-10-14T00:00:00", "08123"],
        [[[0, 4, "P"]], []],
        [{}, None, {}],
        ["\ud83d", "whole"],
        [b"", b"\x00\xff", None],
        [dt.datetime(1, 1, 1), dt.datetime(9999, 12, 31, 1, 2, 3, 4)],
        [dt.date(2020, 2, 29), None],
        [dt.time(1, 2, 3, 4)],
        [dt.timedelta(days=-1, microseconds=5)],
        [np.datetime64("2020-01-01T00:00:00.000000001")],
        [decimal.Decimal("1.10"), decimal.Decimal("12345678901234567890.12")],
        [uuid.UUID(int=5), None],
        [{f"word{n}": n} for n in range(100)],
    ],
    ids=lambda values: ascii(values)[:40],
)
def test_python_values_keep_their_value_and_type(tmp_path, values):
    data = write(tmp_path, [{"v": value} for value in values])
    assert [repr(sample["v"]) for sample in data] == [repr(value) for value in values]


def test_deep_values_are_kept_and_endless_ones_refused(tmp_path):
    deep = 1
    for _ in range(90):
        deep = {"a": [deep]}
    assert write(tmp_path / "deep", [deep])[0]["a"] == deep["a"]
    endless = []
    endless.append(endless)
    with pytest.raises(InputError, match="record 0: 'v' nests more than 200 levels"):
        write(tmp_path / "endless", [{"v": endless}])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", ">i4", "uint64", "float16", "float64"])
@pytest.mark.parametrize("shapes", [[(3,), (0,), (5,)], [(2, 3), (1, 2, 2), (0, 4), (3,)]])
def test_numpy_arrays_keep_their_shape_and_type(tmp_path, dtype, shapes):
    given = [np.arange(np.prod(shape)).reshape(shape[::-1]).astype(dtype).T for shape in shapes]
    data = write(tmp_path, [{"v": array} for array in [*given, None]])
    streamed = next(iter(loader(data, batch_size=9)))["v"]
    for values in ([sample["v"] for sample in data], streamed):
        assert values[-1] is None
        for read, array in zip(values, given, strict=False):
            np.testing.assert_array_equal(
                read, array.astype(array.dtype.newbyteorder("=")), strict=True
            )


def test_batches_take_arrays_tensors_and_lists(tmp_path):
    images = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    batch = {
        "n": np.array([1, 2]),
        "vector": torch.tensor([[0.5, 1], [2, 3]], dtype=torch.bfloat16, requires_grad=True),
        "image": images,
        "name": np.array(["a", "b"]),
        "nested": [{"mask": images[0]}, {"mask": None}],
    }
    with shardfmt.Writer(tmp_path / "batch") as writer:
        writer.write_batch(batch)
    by_rows = write(tmp_path / "rows", [{k: v[n] for k, v in batch.items()} for n in range(2)])
    samples = plain(list(shardfmt.open(tmp_path / "batch")))
    assert samples == plain(list(by_rows))
    assert user_columns(samples) == [{k: plain(v[n]) for k, v in batch.items()} for n in range(2)]


ARRAYS = {
    "fixed list": pa.array([[1, None], None, [300, 4]], pa.list_(pa.int32(), 2)),
    "list view": pa.array([[1], None, [2, 3]], pa.list_view(pa.int64())),
    "string view": pa.array(["a" * 20, None, "b"], pa.string_view()),
    "dictionary": pa.array(["a", None, "a"]).dictionary_encode(),
    "run ends": pa.RunEndEncodedArray.from_arrays([2, 3], ["a", None]),
    "map": pa.array([[(1, "a")], None, [(2, None), (3, "c")]], pa.map_(pa.int64(), pa.string())),
    "struct": pa.array([{"a": [1], "b": None}, None, {"a": None, "b": {"c": 0.5}}]),
    "dense union": pa.UnionArray.from_dense(
        pa.array([5, 7, 5], pa.int8()),
        pa.array([0, 0, 1], pa.int32()),
        [pa.array([1, None]), pa.array(["a"]).dictionary_encode()],
        type_codes=[5, 7],
    ),
    "sparse union": pa.UnionArray.from_sparse(
        pa.array([0, 1, 0], pa.int8()), [pa.array([1, 2, 3]), pa.array(["a", "b", "c"])]
    ),
    "union in a struct": pa.StructArray.from_arrays(
        [pa.UnionArray.from_sparse(pa.array([0, 0, 0], pa.int8()), [pa.array([1, 2, 3])])],
        ["u"],
        mask=pa.array([False, True, False]),
    ),
    "half": pa.array(np.array([0.5, np.inf, -0.0], np.float16)),
    "zoned": pa.array([0, None, 10**9], pa.timestamp("s", "Europe/Paris")),
    "interval": pa.array([(1, 2, 3), None, (0, 0, -1)], pa.month_day_nano_interval()),
    "decimal": pa.array([decimal.Decimal("1.5"), None, 0], pa.decimal256(50, 1)),
    "json": pa.array(['{"a": 1}', None, "2"], pa.json_()),
    "nulls": pa.nulls(3),
}


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.parametrize("is_large", [False, True])
def test_arrow_values_survive_even_from_a_slice(tmp_path, monkeypatch, name, start, is_large):
    if is_large:
        monkeypatch.setattr("shardfmt.write.shaping._LARGE_VALUE", 1)
    expected = ARRAYS[name].to_pylist()[start:]
    data = shardfmt.convert(pa.table({"v": ARRAYS[name][start:]}), tmp_path / "all")
    if name in ("json", "dictionary"):
        assert bool(data._reader.large_columns) == is_large
    assert data.to_arrow()["v"].to_pylist() == expected
    for samples in (data, data[:], shardfmt.StreamingDataset(data, batch_size=2)):
        assert plain([sample["v"] for sample in samples]) == plain(expected)
    last = shardfmt.convert(pa.table({"v": ARRAYS[name][2:]}), tmp_path / "last")
    assert last[0]["__id__"] == data[-1]["__id__"] != data[0]["__id__"] or name in (
        "nulls",
        "dictionary",
        "run ends",
    )


def test_arrow_tensors_read_as_arrays(tmp_path):
    tensors = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    table = pa.table({"v": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)})
    data = shardfmt.convert(table, tmp_path / "arrow")
    assert data.to_arrow().equals(table)
    assert plain(data[1]) == plain(write(tmp_path / "numpy", [{"v": t} for t in tensors])[1])
