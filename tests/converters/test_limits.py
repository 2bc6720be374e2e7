import io
import tarfile
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import shardfmt
from shardfmt import InputError
from tests.converters.reading import chunks, read, saved, sources

MIB = 2**20
MAGIC = {"zstd": b"\x28\xb5\x2f\xfd", "lz4": b"\x04\x22\x4d\x18"}


def bomb(start, filler, mebibytes):
    """A few kilobytes of zstd."""
    frame = zstandard.compress(filler * (MIB // len(filler)))
    return zstandard.compress(start) + frame * mebibytes


def peak_while_refusing(path, message, **options):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            read(path, **options)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize(
    ("name", "start", "filler", "options", "place"),
    [
        ("a.jsonl", b'{}\n{"a": "', b"a", {}, "line 2"),
        ("a.json", b'[{},\n{"a": "', b"a", {}, "line 2"),
        ("a.txt", b"one\n", b"a", {}, "line 2"),
        ("a.txt", b"one\n\n", b"a" * 1023 + b"\n", {"text_unit": "paragraph"}, "line 3"),
        ("a.txt", b"", b"a\n", {"text_unit": "file"}, "line 1"),
    ],
)
def test_an_endless_record_is_refused_without_being_held(
    tmp_path, monkeypatch, name, start, filler, options, place, skip
):
    monkeypatch.setattr("shardfmt.format.shard.MAX_SAMPLE_SIZE", 16 * MIB)
    monkeypatch.setattr("shardfmt.converters.files.lines._MOST_IN_MEMORY", MIB)
    path = saved(tmp_path / f"{name}.zst", bomb(start, filler, 10_000))
    message = f"{place}: the record is larger than"
    assert peak_while_refusing(path, message, skip_bad_rows=skip, **options) < 12 * MIB


@pytest.mark.parametrize(
    ("start", "filler", "line"),
    [
        (b"a,b\n1,", b"a", 2),
        (b"a,b\n1,", b",", 2),
        (b'a,b\n1,"', b"a" * 1023 + b"\n", 2),
        (b"a", b",", 1),
        (b"a", b"a", 1),
    ],
)
def test_an_endless_csv_row_is_refused(tmp_path, monkeypatch, start, filler, line):
    monkeypatch.setattr("shardfmt.converters.formats.csv.source.MAX_ROW_SIZE", 5 * MIB)
    path = saved(tmp_path / "a.csv.zst", bomb(start, filler, 10_000))
    with pytest.raises(InputError, match=f"line {line}: the row is larger than"):
        read(path)


def test_endless_nesting_is_refused_at_once(tmp_path):
    path = saved(tmp_path / "a.json.zst", bomb(b'[{"a": ', b"[", 10_000))
    assert peak_while_refusing(path, "nests more than 200") < 64 * MIB


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (tarfile.REGTYPE, "sample 'a': the record is larger than"),
        (tarfile.XHDTYPE, "claims more than 1 MiB"),
        (tarfile.GNUTYPE_LONGNAME, "claims more than 1 MiB"),
        (tarfile.GNUTYPE_SPARSE, "sparse file"),
    ],
)
def test_a_size_claimed_in_a_tar_is_checked_before_reading(tmp_path, kind, message):
    member = tarfile.TarInfo("a.bin")
    member.type, member.size = kind, 2**32
    path = saved(tmp_path / "a.tar.zst", bomb(member.tobuf(tarfile.GNU_FORMAT), b"\0", 4097))
    assert peak_while_refusing(path, message) < MIB


def repeated(form, rows):
    """`rows` times a text of 1 MiB, in hardly more than that."""
    text = pa.array(["a" * MIB])
    if form == "runs":
        return pa.RunEndEncodedArray.from_arrays(pa.array([rows], pa.int32()), text)
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int8), text)


@pytest.mark.parametrize("form", ["dictionary", "runs", "parquet"])
def test_a_value_stored_once_for_many_rows_is_unpacked_a_few_rows_at_a_time(tmp_path, form):
    source = pa.table({"text": repeated(form, 100_000)})
    if form == "parquet":
        buffer = io.BytesIO()
        pq.write_table(source, buffer, store_schema=False, dictionary_pagesize_limit=4 * MIB)
        source = saved(tmp_path / "a.parquet", buffer.getvalue())
    before, found = pa.total_allocated_bytes(), chunks(source)
    for _ in range(6):
        chunk = next(found)
        assert pa.total_allocated_bytes() - before < 64 * MIB
    assert chunk.records[0].as_py() == {"text": "a" * MIB}


def skewed(form):
    """Some short rows, and then far more large ones than fit in memory, in a few kilobytes."""
    indices = np.repeat(np.arange(2, dtype=np.int8), [2000, 100_000])
    texts = pa.DictionaryArray.from_arrays(indices, pa.array(["short", "a" * MIB]))
    if form == "numbers":
        return pa.FixedSizeListArray.from_arrays(pa.array(np.zeros(2**24, np.int64)), 2**17)
    return pa.ListArray.from_arrays(np.arange(0, len(texts) + 1, 2), texts) if form else texts


@pytest.mark.parametrize("form", [None, "lists", "numbers"])
def test_parquet_rows_that_are_larger_than_their_file_says_come_a_few_at_a_time(tmp_path, form):
    path, table = tmp_path / "a.parquet", pa.table({"v": skewed(form)})
    pq.write_table(table, path, store_schema=False, dictionary_pagesize_limit=4 * MIB)
    assert path.stat().st_size < MIB
    before, size = pa.total_allocated_bytes(), 0
    for chunk in chunks(path):
        assert pa.total_allocated_bytes() - before < 64 * MIB
        if (size := size + chunk.records.nbytes) > 50 * MIB:
            break
    assert size > 50 * MIB


def test_a_parquet_row_that_unpacks_to_too_much_is_refused_as_that(tmp_path):
    items = repeated("dictionary", 100_000)
    table = pa.table({"list": pa.ListArray.from_arrays([0, 1, len(items)], items)})
    path = tmp_path / "a.parquet"
    pq.write_table(table, path, store_schema=False, dictionary_pagesize_limit=4 * MIB)
    with pytest.raises(InputError, match=r"a\.parquet: the record is larger than"):
        read(path)


def test_records_that_each_have_their_own_key_come_a_few_at_a_time(tmp_path):
    lines = (b'{"k%d": 1}\n' % (number % 1000) for number in range(80_000))
    chunk = next(chunks(saved(tmp_path / "a.jsonl", b"".join(lines))))
    assert 0 < chunk.records.nbytes < 32 * MIB


@pytest.mark.parametrize("form", ["dictionary", "runs", "nulls"])
def test_an_arrow_row_that_unpacks_to_too_much_is_refused(form):
    nulls = pa.Array.from_buffers(pa.null(), 2**40, [None])
    items = nulls if form == "nulls" else repeated(form, 100_000)
    table = pa.table({"list": pa.LargeListArray.from_arrays([0, 1, len(items)], items)})
    with pytest.raises(InputError, match="the table, row 2: the record is larger than"):
        list(sources(table)[0].split(1)[0].read())


@pytest.mark.parametrize("form", ["file", "stream"])
@pytest.mark.parametrize("codec", ["zstd", "lz4"])
@pytest.mark.parametrize("where", ["first batch", "later batch", "dictionary"])
def test_an_arrow_batch_that_unpacks_to_too_much_is_refused_before_it_is_unpacked(
    tmp_path, monkeypatch, form, codec, where
):
    def written(large):
        column = pa.array([large, b"a", b"b"] if where == "first batch" else [b"a", b"b", large])
        table = pa.table({"v": column.dictionary_encode() if where == "dictionary" else column})
        options, path = pa.ipc.IpcWriteOptions(compression=codec), tmp_path / "a.arrow"
        with getattr(pa.ipc, f"new_{form}")(path, table.schema, options=options) as writer:
            writer.write_table(table, max_chunksize=1)
        return path

    monkeypatch.setattr("shardfmt.converters.formats.arrow.ipc_sizes._ALWAYS_ALLOWED", MIB)
    for sound in (bytes(MIB // 2), np.random.default_rng(0).bytes(2 * MIB)):
        assert {"v": sound} in read(written(sound))
    with pytest.raises(InputError, match=r"a\.arrow: a batch of .* would unpack to 8,38"):
        read(written(bytes(8 * MIB)))
    data = written(bytes(8 * MIB)).read_bytes()
    size = data.index((8 * MIB + 2 * (where == "dictionary")).to_bytes(8, "little") + MAGIC[codec])
    claimed = data[:size] + (2**50).to_bytes(8, "little") + data[size + 8 :]
    with pytest.raises(InputError, match="would unpack to 1,125,"):  # No machine could allot it.
        read(saved(tmp_path / "a.arrow", claimed))


def test_arrow_types_may_nest_62_levels(tmp_path):
    value = 1
    for _ in range(62):
        value = {"a": value}
    assert shardfmt.convert(pa.table({"v": [value]}), tmp_path / "out", workers=1)[0]["v"] == value
    table = pa.table({"v": [{"a": value}]})
    pq.write_table(table, tmp_path / "a.parquet", store_schema=False)
    for source in (table, tmp_path / "a.parquet"):
        with pytest.raises(InputError, match="'v' nests more than 62 levels"):
            read(source)
