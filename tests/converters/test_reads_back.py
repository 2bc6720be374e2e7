"""Whatever converts reads back, in every way of reading and exporting."""

import contextlib
import datetime as dt
import io
import json
import random
from decimal import Decimal

import numpy as np
import pytest

import shardfmt
from shardfmt.cli.cat import cat
from shardfmt.converters.export.export import export
from shardfmt.format.to_python import column_values
from tests.converters.reading import MDS_PYTHON
from tests.support import loader, plain, write_jsonl

SEEDS = range(4)

JSON_ATOMS = [
    lambda choose: None,
    lambda choose: choose.random() < 0.5,
    lambda choose: choose.randrange(3),
    lambda choose: choose.choice([-1, 300, 70_000, 2**40]),
    lambda choose: choose.choice([1, 2**53 + 1, 2**63, -(2**63), 2**70]),
    lambda choose: choose.choice([0.5, -1e300, float("inf")]),
    lambda choose: choose.choice(["", "3", "caf\u00e9\n", "null", "x" * 40]),
    lambda choose: choose.choice(["a", "\ud83d"]),
]
OTHER_ATOMS = [
    lambda choose: choose.randbytes(choose.randrange(3)),
    lambda choose: Decimal(choose.randrange(1000)) / choose.choice([1, 8]),
    lambda choose: dt.datetime(2000 + choose.randrange(9), 1, 2, 3),
    lambda choose: np.ones((choose.randrange(3), 2), choose.choice(["int8", "float32"])),
    lambda choose: np.ones(choose.choice([(2,), (0,), (1, 2)]), "uint16"),
]


def shape_of_values(choose, depth, atoms):
    """A function that makes values which nest alike, so that types meet at every depth."""
    form = choose.choice(["atom", "list", "list", "dict"] if depth else ["atom"])
    if form == "list":
        item = shape_of_values(choose, depth - 1, atoms)
        return lambda mood: mood.or_null(lambda: [item(mood) for _ in range(mood.length())])
    if form == "dict":
        fields = {key: shape_of_values(choose, depth - 1, atoms) for key in "ab"}
        return lambda mood: mood.or_null(lambda: mood.some_of(fields))
    first = choose.choice(atoms)
    kinds = choose.choices(JSON_ATOMS, k=2) if first in JSON_ATOMS else []
    if first in JSON_ATOMS and depth and choose.random() < 0.3:
        return lambda mood: mood.choose.choice([first(mood.choose), [1], {"a": "b"}])
    return lambda mood: mood.or_null(lambda: mood.one_of([first, *kinds])(mood.choose))


class Mood:
    """What one stretch of records is like. Stretches differ, and so blocks and shards do."""

    def __init__(self, choose):
        self.choose = choose
        self.nulls = choose.choice([0, 0, 0.3, 0.7, 1])
        self.longest = choose.choice([0, 1, 3, 3])
        self.kinds = choose.sample(range(3), choose.choice([1, 1, 2]))

    def or_null(self, make):
        return None if self.choose.random() < self.nulls * 0.8 + (self.nulls == 1) else make()

    def length(self):
        return self.choose.randint(0, self.longest)

    def one_of(self, makers):
        return makers[self.choose.choice(self.kinds) % len(makers)]

    def some_of(self, fields):
        kept = (key for key in fields if self.choose.random() >= self.nulls / 2)
        return {key: fields[key](self) for key in kept}


def stretches_of(seed, atoms):
    choose = random.Random(seed)
    columns = {f"c{n}": shape_of_values(choose, n % 4, atoms) for n in range(8)}
    moods = [Mood(choose) for _ in range(6)]
    return [[mood.some_of(columns) for _ in range(choose.randint(1, 9))] for mood in moods]


def comparable(value):
    """A key that is missing reads as None, and a whole number among floats as a float."""
    value = plain(value)
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if key not in ("__id__", "__index__")}
        return {key: comparable(item) for key, item in kept.items() if item is not None}
    if isinstance(value, list):
        return list(map(comparable, value))
    return ("flag", value) if isinstance(value, bool) else value


@pytest.fixture(
    params=[(seed, source) for seed in SEEDS for source in ("jsonl", "writer")], ids=str
)
def made(request, tmp_path, monkeypatch):
    """A dataset of several shards with a few samples in each block, and its records."""
    monkeypatch.setattr("shardfmt.format.shard.BLOCK_SIZE", 200)
    monkeypatch.setattr("shardfmt.write.shards._CHUNK_SIZE", 600)
    seed, source = request.param
    if seed % 3:  # Values of nearly every type then lie apart, in some shards and not in others.
        monkeypatch.setattr("shardfmt.write.shaping._LARGE_VALUE", 6 * (seed % 3))
    options = {"shard_size": 1500, "compression": "none" if seed % 4 == 1 else "zstd"}
    stretches = stretches_of(seed, JSON_ATOMS + OTHER_ATOMS * (source == "writer"))
    if source == "jsonl":
        if seed % 2:  # Each file is then a unit, with types of its own.
            monkeypatch.setattr("shardfmt.converters.run.units._LARGEST_UNIT", 500)
        files = [write_jsonl(tmp_path / f"{n}.jsonl", rows) for n, rows in enumerate(stretches)]
        shardfmt.convert(files, tmp_path / "data", workers=1, format="jsonl", **options)
    else:
        with shardfmt.Writer(tmp_path / "data", **options) as writer:
            for rows in stretches:
                names = sorted({name for row in rows for name in row} | {"c0"})
                writer.write_batch({name: [row.get(name) for row in rows] for name in names})
    return tmp_path / "data", comparable([row for rows in stretches for row in rows])


def in_order(samples):
    return comparable(
        sorted((s for s in samples if s["__index__"] >= 0), key=lambda s: s["__index__"])
    )


def check_random_access(data, records):
    assert comparable(list(data)) == records
    assert comparable([data[n] for n in range(len(data))]) == records
    places = random.Random(0).choices(range(len(data)), k=20)
    assert comparable(data.take(places)) == [records[n] for n in places]
    assert comparable(data.find(data[-1]["__id__"])) == records[-1]


def check_columns(data, records):
    table = data.to_arrow()
    table.validate(full=True)
    for name in table.column_names:
        expected = [record.get(name) for record in records]
        assert (
            comparable([v for part in table[name].chunks for v in column_values(part)]) == expected
        )
        try:
            halves = [data.column(name, rank=rank, world_size=2) for rank in (0, 1)]
        except shardfmt.UsageError as error:
            assert "which one array cannot" in str(error)
        else:
            assert comparable([value for half in halves for value in half]) == expected


def check_streaming(path, records):
    for shuffle in (False, True):
        options = {"batch_size": 3, "shuffle": shuffle, "window_size": 2000, "world_size": 2}
        ranks = [shardfmt.StreamingDataset(path, rank=rank, **options) for rank in (0, 1)]
        assert in_order(sample for rank in ranks for sample in rank) == records
    batches = loader(path, batch_size=4, shuffle=True, collate_fn=list)
    assert in_order(sample for batch in batches for sample in batch) == records
    assert sum(len(batch["__index__"]) for batch in loader(path, batch_size=4)) == len(records)
    view = shardfmt.StreamingDataset(path, batch_size=1, shuffle=True).as_map()
    assert in_order(view[n] for n in reversed(range(len(view)))) == records


def check_cat(path, records, is_json):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())) as out:
        cat(str(path))
    printed = [json.loads(line) for line in out.buffer.getvalue().splitlines()]
    assert comparable(printed) == records if is_json else len(printed) == len(records)


def check_exports(data, records, folder, is_json):
    for format in ["jsonl", "parquet", *(["mds"] if MDS_PYTHON else [])]:
        out = folder / f"export.{format}"
        try:
            export(data._reader, out, format=format, ids=True, mds_python=MDS_PYTHON)
        except shardfmt.UsageError as error:
            assert "keep" in str(error) and (format == "parquet" or not is_json)
            continue
        again = shardfmt.convert(out, folder / format, workers=1)
        assert comparable(list(again)) == records
        assert list(again.column("__id__")) == list(data.column("__id__"))


def test_every_way_of_reading_gives_the_records(made, request):
    path, records = made
    data, is_json = shardfmt.open(path), "jsonl" in request.node.name
    check_random_access(data, records)
    check_columns(data, records)
    check_streaming(path, records)
    check_cat(path, records, is_json)
    check_exports(data, records, path.parent, is_json)
