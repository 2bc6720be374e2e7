"""Values that are stored apart from their blocks, with either compression."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import shardfmt
from shardfmt import UsageError
from shardfmt.converters.export.export import export
from shardfmt.read.description import describe_dataset
from tests.support import contents, loader, plain, user_columns, write

COMPRESSIONS = ["zstd", "none"]


def noise(number, size=10_000):
    return np.random.RandomState(number).bytes(size)


KINDS = {
    "bytes": noise,
    "bytes that compress": lambda n: noise(n, 100) * 1000,
    "text": lambda n: f"é{n} " * 30_000,
    "a record": lambda n: {"bytes": noise(n), "path": f"{n}.jpg"},
    "a list of bytes": lambda n: [noise(n), noise(n + 1)][: 1 + n % 2],
    "floats": lambda n: np.full(24_000 + n, n, np.float32),
    "a tensor": lambda n: np.frombuffer(noise(n, 9000), np.uint8).reshape(30, 100, 3),
}


def shortened(value):
    if isinstance(value, dict):
        return {name: each[:5] for name, each in value.items()}
    return [value[0][:5]] if isinstance(value, list) else value[:1]


def records(make):
    """Most values are large, one is small and one is null."""
    values = [make(n) for n in range(9)]
    values[2], values[5] = None, shortened(values[5])
    return [{"value": value, "n": n} for n, value in enumerate(values)]


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_way_of_reading_gives_the_values_that_were_written(tmp_path, kind, compression):
    given = records(KINDS[kind])
    small = {"value": shortened(KINDS[kind](9)), "n": 9}
    write(tmp_path, given, compression=compression)
    write(tmp_path, [small], append=True)
    data = write(tmp_path, [{"n": 10}], append=True)
    assert [list(shard.large) for shard in data._reader.manifest.shards] == [["value"], [], []]

    expected = plain([*given, small, {"value": None, "n": 10}])
    assert plain(user_columns(data)) == expected
    assert plain(user_columns(data.take([10, 5, 0, 9, 0]))) == [
        expected[n] for n in (10, 5, 0, 9, 0)
    ]
    batches = loader(data, batch_size=3, shuffle=True, collate_fn=list)
    streamed = user_columns(sample for batch in batches for sample in batch)
    assert plain(sorted(streamed, key=lambda sample: sample["n"])) == expected
    with shardfmt.Writer(tmp_path / "copy") as writer:
        writer.write_batch(data.to_arrow())
    assert plain(user_columns(shardfmt.open(tmp_path / "copy"))) == expected


def test_the_small_columns_are_read_without_the_large_values(tmp_path):
    data = write(tmp_path, [{"image": noise(n), "label": n} for n in range(200)])
    (file,) = tmp_path.glob("large/*")
    assert describe_dataset(data._reader)["large_bytes"] == {"image": 200 * 10_004}
    assert sum(map(len, contents(tmp_path).values())) < 1.02 * 200 * 10_000
    file.unlink()
    labels = list(range(200))
    assert data.column("label").tolist() == labels
    assert data.to_arrow(columns=["label"])["label"].to_pylist() == labels
    assert [sample["label"] for sample in data.take(labels, columns=["label"])] == labels
    [batch] = loader(data, batch_size=200, columns=["label"], shuffle=True)
    assert sorted(batch["label"].tolist()) == labels


@pytest.mark.parametrize(
    ("values", "is_apart"),
    [
        ([noise(n, 3000) for n in range(20)], False),
        ([noise(n, 3000) for n in range(20)] + [noise(0, 200_000)], True),
        (["A short text. " * 20] * 20 + ["A long one. " * 20_000], False),
        ([b"Text that is stored as bytes. " * 1000] * 3, False),
        ([np.arange(100_000)] * 2, False),
    ],
    ids=["thumbnails", "most bytes in a photo", "a long document", "text as bytes", "tokens"],
)
def test_only_columns_that_gain_by_it_lie_apart(tmp_path, values, is_apart):
    write(tmp_path, [{"value": value} for value in values])
    assert (tmp_path / "large").exists() == is_apart


def test_a_column_that_turns_large_gets_a_new_shard(tmp_path):
    given = [{"image": noise(n, 4000)} for n in range(1100)]
    given += [{"image": noise(n, 500_000)} for n in range(24)]
    data = write(tmp_path, given)
    assert [list(shard.large) for shard in data._reader.manifest.shards] == [[], ["image"]]
    assert user_columns(data) == given


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("kind", ["bytes", "bytes that compress", "text"])
def test_plain_pyarrow_reads_shards_and_large_values(tmp_path, kind, compression):
    given = records(KINDS[kind])
    write(tmp_path, given, compression=compression)
    (shard,), (large,) = tmp_path.glob("shards/*"), tmp_path.glob("large/*.arrows")
    assert "".join(shard.suffixes) == {"zstd": ".arrows.zst", "none": ".arrows"}[compression]
    small, apart = (pa.ipc.open_stream(pa.input_stream(p)).read_all() for p in (shard, large))
    for table in (small, apart):
        table.validate(full=True)
    assert small["n"].to_pylist() == list(range(9))
    values = iter(apart["value"].to_pylist())
    found = [(each["inline"] or [next(values)])[0] for each in small["value"].to_pylist()]
    assert found == [record["value"] for record in given]
    shrinks = compression == "zstd" and kind != "bytes"
    assert (large.stat().st_size < apart.nbytes / 2) == shrinks


def varied(folder, **options):
    table = {
        "image": [noise(n) if n % 7 else None for n in range(60)],
        "text": [f"{n} " * 50_000 if n % 9 else "short" for n in range(60)],
        "input_ids": [np.arange(n * 90) for n in range(60)],
    }
    with shardfmt.Writer(folder, shard_size="3MB", **options) as writer:
        writer.write_batch(table)
    return shardfmt.open(folder)


def test_the_fingerprint_and_the_order_do_not_depend_on_compression(tmp_path, monkeypatch):
    found = [varied(tmp_path / name, compression=name) for name in COMPRESSIONS]
    # What another version of zstd might do.
    monkeypatch.setattr("shardfmt.format.large._ZSTD_LEVEL", -5)
    other = zstandard.ZstdCompressor(level=-5)
    monkeypatch.setattr("zstandard.ZstdCompressor", lambda **_: other)
    found.append(varied(tmp_path / "other"))
    assert len({data._reader.manifest.stored_size for data in found}) == 3
    assert len({data.fingerprint for data in found}) == 1
    options = {"batch_size": 7, "shuffle": True, "window_size": "300kB", "collate_fn": list}
    first, *others = (plain(list(loader(data, columns=[], **options))) for data in found)
    assert others == [first, first]


def test_the_fingerprint_covers_the_large_values(tmp_path):
    first, second = (
        write(tmp_path / str(n), [{"key": 1, "image": noise(n)}], id_fields=["key"]) for n in (0, 1)
    )
    assert first[0]["__id__"] == second[0]["__id__"]
    assert first.fingerprint != second.fingerprint


def test_an_unknown_compression_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(UsageError, match=r"compression.*'zstd'.*'none'"):
        shardfmt.Writer(tmp_path / "out", compression="lz4")
    assert not (tmp_path / "out").exists()


def test_merge_gc_and_export_cover_large_values(tmp_path):
    given = [{"image": noise(n), "n": n} for n in range(6)]
    parts = [
        write(tmp_path / name, given[3 * n : 3 * n + 3], compression=name)
        for n, name in enumerate(COMPRESSIONS)
    ]
    out = tmp_path / "out"
    assert user_columns(shardfmt.merge(parts, out, version="both")) == given
    assert shardfmt.gc(out)["files"] == []
    export(shardfmt.open(out)._reader, tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == given

    shardfmt.merge(parts[0], out, version="first")
    gone = shardfmt.gc(out, keep=1)["files"]
    assert gone == sorted(name for name in contents(tmp_path / "none") if "versions/" not in name)
    assert user_columns(shardfmt.open(out)) == given[:3]


def test_duplicates_with_large_values_are_removed(tmp_path):
    given = [{"image": noise(n % 4)} for n in range(7)]
    options = {"deduplicate": True, "compression": "none", "workers": 1}
    data = shardfmt.convert(pa.Table.from_pylist(given), tmp_path, **options)
    assert user_columns(data) == given[:4]
    assert len(list(tmp_path.glob("large/*"))) == len(list(tmp_path.glob("shards/*.arrows"))) == 1
