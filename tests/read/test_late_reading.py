"""Large values are read only for the columns and the samples that are used."""

import shutil

import numpy as np
import pyarrow.compute as pc
import pytest

import shardfmt
from shardfmt import Pack, StreamingDataset
from shardfmt.converters.export.export import export
from shardfmt.storage.activity import Activity
from tests.support import loader, write

COUNT, SIZE = 200, 20_000


def image(n):
    return np.random.default_rng(n).bytes(SIZE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    records = ({"image": image(n), "label": n, "input_ids": [n + 1]} for n in range(COUNT))
    write(folder, records, shard_size="1MB")
    return folder


def large_files(data):
    return [file for shard in data._reader.manifest.shards for file, _ in shard.files()[1:]]


def test_no_way_of_reading_other_columns_needs_the_large_values(folder, tmp_path):
    data = shardfmt.open(shutil.copytree(folder, tmp_path / "data"), cache=False)
    for name in large_files(data):
        (tmp_path / "data" / name).unlink()
    labels, only = list(range(COUNT)), {"columns": ["label"]}
    stream = StreamingDataset(data, batch_size=1, **only)
    for samples in (stream, stream.as_map(), data.take(labels, **only)):
        assert [each["label"] for each in samples] == labels
    assert data.column("label").tolist() == data.to_arrow(**only)[0].to_pylist() == labels
    assert len(data.select(pc.field("label") < 5)) == 5
    assert len(list(loader(data, batch_size=1, layout=Pack(COUNT)))) == 1
    export(data._reader, tmp_path / "out.jsonl", **only)
    for read in (lambda: data[0], lambda: list(StreamingDataset(data, batch_size=1))):
        with pytest.raises(shardfmt.DamageError, match=f"{large_files(data)[0]} is missing"):
            read()


def test_take_reads_only_the_values_of_its_samples(folder):
    data, activity = shardfmt.open(folder), Activity()
    samples = activity.run(data.take, [150, 3, 77])
    assert [each["image"] for each in samples] == [image(150), image(3), image(77)]
    assert 3 * SIZE < activity.take_counts()["bytes_fetched"] < 4 * SIZE


@pytest.mark.parametrize("workers", [0, 2])
def test_a_rank_reads_only_the_values_of_its_own_selected_samples(folder, workers):
    view = shardfmt.open(folder).select(range(0, COUNT, 2))
    options = {"batch_size": 5, "shuffle": True, "rank": 1, "world_size": 2, "collate_fn": list}
    batches = loader(view, num_workers=workers, **options)
    samples = [each for batch in batches for each in batch]
    assert len(samples) == 50 and all(each["image"] == image(each["label"]) for each in samples)
    assert 50 * SIZE < batches.stats()["bytes_fetched"] < 55 * SIZE
