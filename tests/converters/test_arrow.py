import datetime as dt
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from xxhash import xxh3_64_hexdigest

import shardfmt
from shardfmt import InputError
from tests.support import PUBLIC_DATA, plain, public_files, user_columns, write, write_jsonl

RECORDS = [{"n": n, "text": f"t{n}", "list": [n] * (n % 3), "x": n / 2} for n in range(1000)]
TABLE = pa.Table.from_pylist(RECORDS)


def save(table, path, form, rows=300):
    if form == "parquet":
        pq.write_table(table, path, row_group_size=rows)
    else:
        with getattr(pa.ipc, f"new_{form}")(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=rows)
    return path


FORMS = ["parquet", "file", "stream"]


@pytest.mark.parametrize("form", [*FORMS, "table"])
@pytest.mark.parametrize(
    ("rows", "unit"), [(1, 9000), (7, 999), (300, 4000), (1000, 3000), (300, 10**7)]
)
def test_a_file_cut_into_units_gives_each_row_once(tmp_path, monkeypatch, form, rows, unit):
    monkeypatch.setattr("shardfmt.converters.run.units._SMALLEST_UNIT", unit)
    source = TABLE if form == "table" else save(TABLE, tmp_path / "no ending", form, rows)
    data = shardfmt.convert(source, tmp_path / "out", workers=1)
    assert data.to_arrow().equals(TABLE)
    assert (len(data._reader.manifest.shards) > 1) == (unit < 10**7)


def test_every_container_gives_the_same_ids(tmp_path):
    narrow = TABLE.select(["x", "text", "list", "n"]).append_column(
        "absent", pa.nulls(1000, pa.int8())
    )
    narrow = narrow.set_column(3, "n", TABLE["n"].cast(pa.uint16()))
    narrow = narrow.set_column(0, "x", TABLE["x"].cast(pa.float32()))
    sources = [
        write_jsonl(tmp_path / "a.jsonl", RECORDS),
        *(save(narrow, tmp_path / f, f) for f in FORMS),
    ]
    expected = [sample["__id__"] for sample in write(tmp_path / "written", RECORDS)]
    assert len(set(expected)) == 1000
    data = shardfmt.convert([*sources, narrow], tmp_path / "out")
    assert [sample["__id__"] for sample in data] == expected * 5


@pytest.mark.parametrize("form", FORMS)
def test_an_empty_file_keeps_its_columns(tmp_path, form):
    data = shardfmt.convert(save(TABLE[:0], tmp_path / "a", form), tmp_path / "out")
    assert (len(data), data.schema) == (0, TABLE.schema)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("keep", [0, 3, 20, 5001])
def test_a_cut_file_is_refused_by_name(tmp_path, form, keep):
    path = save(TABLE, tmp_path / ("a.parquet" if form == "parquet" else "a.arrow"), form)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=f"{path.name} cannot be read"):
        shardfmt.convert(path, tmp_path / "out")


def test_two_streams_in_one_file_are_refused_rather_than_half_read(tmp_path):
    path = save(TABLE, tmp_path / "a.arrows", "stream")
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(InputError, match="more data follows"):
        shardfmt.convert(path, tmp_path / "out")


@pytest.mark.parametrize(("form", "place"), [("parquet", "row 702"), ("file", "batch 3, row 102")])
def test_a_bad_row_is_located(tmp_path, form, place):
    table = pa.table({"text": ["a"] * 701 + [None] + ["a"] * 50})
    with pytest.raises(InputError, match=f"data, {place}: 'text' is missing or null"):
        shardfmt.convert(save(table, tmp_path / "data", form), tmp_path / "out", tokenizer="bytes")


def test_files_whose_types_clash_are_refused(tmp_path):
    first = save(pa.table({"v": [dt.date(2020, 1, 1)]}), tmp_path / "a", "parquet")
    second = save(pa.table({"v": ["text"]}), tmp_path / "b", "parquet")
    with pytest.raises(InputError, match=r"b.*'v' holds both date32\[day\] and string"):
        shardfmt.convert([first, second], tmp_path / "out")


@pytest.mark.parametrize("year", [1, 1970, 9999])
def test_old_style_timestamps_do_not_wrap_around(tmp_path, year):
    table = pa.table({"at": [dt.datetime(year, 6, 1, 1, 2, 3, 4)]})
    pq.write_table(table, tmp_path / "a", use_deprecated_int96_timestamps=True, store_schema=False)
    assert user_columns(shardfmt.convert(tmp_path / "a", tmp_path / "out")) == table.to_pylist()


def test_old_style_timestamps_keep_their_nanoseconds(tmp_path):
    table = pa.table({"at": pa.array([1_000_000_001], pa.timestamp("ns"))})
    pq.write_table(table, tmp_path / "a", use_deprecated_int96_timestamps=True, store_schema=False)
    assert shardfmt.convert(tmp_path / "a", tmp_path / "out").to_arrow().equals(table)


def read_with_pyarrow(path):
    if path.suffix == ".parquet":
        unit = "us" if path.name == "int96_from_spark.parquet" else None
        return pq.ParquetFile(path, coerce_int96_timestamp_unit=unit).read()
    return (pa.ipc.open_stream if path.suffix == ".stream" else pa.ipc.open_file)(path).read_all()


@pytest.mark.parametrize("path", [*public_files("parquet/*"), *public_files("arrow/*")])
def test_public_files_read_back(tmp_path, path):
    if "duplicate_fieldnames" in path.name:
        with pytest.raises(InputError, match=f"{path.name}.*two columns or fields are named"):
            shardfmt.convert(path, tmp_path)
        return
    table, data = read_with_pyarrow(path), shardfmt.convert(path, tmp_path)
    stored = data.to_arrow()
    assert stored.shape == table.shape
    samples = plain(list(data))
    for name in table.column_names:
        if re.search("time|date", str(table[name].type)):  # Python cannot hold all their values.
            assert stored[name].equals(table[name].cast(stored[name].type))
        else:
            expected = plain(table[name].to_pylist())
            assert plain(stored[name].to_pylist()) == expected
            assert [sample[name] for sample in samples] == expected
    assert repr(plain(list(shardfmt.StreamingDataset(data, batch_size=3)))) == repr(samples)


@pytest.mark.skipif(not PUBLIC_DATA.exists(), reason="no public test files")
@pytest.mark.parametrize(
    ("name", "schema", "ids"),
    [
        ("map_no_value", "461c8ba1c6ec91b9", "965237ab4a1af180"),
        ("nullable.impala", "4ab57ce8703ec1af", "07edb0e99a1c8137"),
    ],
)
def test_files_with_maps_keep_their_released_schema_and_ids(tmp_path, name, schema, ids):
    """The digests are from release 0.1.0. A fingerprint also covers the layout of the blocks."""
    data = shardfmt.convert(PUBLIC_DATA / f"parquet/{name}.parquet", tmp_path)
    assert xxh3_64_hexdigest(data._reader.manifest.schema) == schema
    assert xxh3_64_hexdigest("".join(sample["__id__"] for sample in data).encode()) == ids
