"""Blocks, their tables, and versions that hold shards of several formats."""

import shutil

import numpy as np
import pytest

import shardfmt
from shardfmt import Pack, UsageError
from shardfmt.format.shard import BLOCK_SIZE
from shardfmt.read.opening import open_reader
from shardfmt.read.verify import find_damage
from tests.support import ROOT, contents, loader, plain, user_columns, write

GOLDEN = ROOT / "tests/golden"


def written(folder, batch, **options):
    with shardfmt.Writer(folder, **options) as writer:
        writer.write_batch(batch)
    return open_reader(folder)


def erase_all_but(path, starts, stops):
    data = path.read_bytes()
    left = bytearray(len(data))
    for start, stop in zip(starts, stops, strict=True):
        left[start:stop] = data[start:stop]
    path.write_bytes(left)


@pytest.mark.parametrize(
    ("values", "size"),
    [
        ([f"{n} is a number. " * 40 for n in range(3000)], BLOCK_SIZE),
        (np.arange(10**6).reshape(-1, 500), BLOCK_SIZE),
        (np.ones((3000, 384), np.float16), BLOCK_SIZE // 4),
        ([np.random.RandomState(n).bytes(768) for n in range(3000)], BLOCK_SIZE // 8),
        (np.random.RandomState(0).randn(3000, 192).astype(np.float32), BLOCK_SIZE // 8),
    ],
    ids=["text", "tokens", "vectors that compress", "vectors as bytes", "vectors"],
)
def test_vectors_get_smaller_blocks_than_what_compresses(tmp_path, values, size):
    sizes = written(tmp_path, {"value": values}).blocks(0).raw_size
    assert 0.9 * size < sizes.min() <= sizes.max() < 1.1 * size


@pytest.mark.parametrize("compression", ["zstd", "none"])
def test_ids_are_read_without_their_samples(tmp_path, compression):
    texts = [np.random.RandomState(n).bytes(500).hex() for n in range(3000)]
    reader = written(tmp_path, {"text": texts}, compression=compression)
    expected = [bytes.fromhex(sample["__id__"]) for sample in shardfmt.open(tmp_path)]
    blocks = reader.blocks_of(np.arange(len(reader.runs)))
    ends = blocks.offset + blocks.size
    erase_all_but(next(tmp_path.glob("shards/*")), ends - 16 * blocks.samples, ends)
    assert reader.ids(blocks, np.arange(len(blocks))).to_pylist() == expected


def test_the_ids_of_the_smallest_samples_still_lie_in_one_piece(tmp_path):
    reader = written(tmp_path, {"flag": np.arange(30_000) % 2 == 0})
    ids = reader.ids(reader.runs, np.arange(len(reader.runs)))
    assert ids.to_pylist()[-2:] == [bytes.fromhex(s["__id__"]) for s in shardfmt.open(tmp_path)[:2]]


def test_many_appends_leave_few_files_of_block_tables_and_each_version_whole(tmp_path):
    for n in range(20):  # The records of the tables differ in width, as the columns do.
        data = write(tmp_path, [{"n": n, f"list{n % 3}": [n] * n}], append=True)
    reader = data._reader
    assert len(reader.manifest.blocks) == 4
    assert reader.blocks_of(np.array([0, 7, 19])).tokens("list1").tolist() == [0, 7, 19]
    assert [sample["n"] for sample in data[:]] == list(range(20))
    shardfmt.gc(tmp_path, keep=1, pin=["@5"])
    fifth = shardfmt.open(tmp_path, version="@5")
    assert plain(fifth[:]) == plain(shardfmt.Dataset(reader.earlier(fifth.fingerprint))[:])


def test_a_few_runs_need_only_their_own_part_of_the_block_tables(tmp_path):
    reader = written(tmp_path, {"input_ids": np.arange(10**5).reshape(-1, 100)}, shard_size=4000)
    assert len(reader.manifest.blocks) == 1 and len(reader.runs) > 50
    starts = np.cumsum([0, *(shard.index_size for shard in reader.manifest.shards)])
    erase_all_but(next(tmp_path.glob("index/*.blocks")), [starts[20]], [starts[23]])
    blocks = reader.blocks_of(np.array([20, 21, 22]))
    assert blocks.first_sample.tolist() == reader.first_samples[20:23].tolist()


def epoch(source, **options):
    return plain(list(loader(source, layout=Pack(256), batch_size=3, shuffle=True, **options)))


def tokens(batches):
    rows = (row for b in batches for row in zip(b["input_ids"], b["attention_mask"], strict=True))
    return sorted(
        token for ids, mask in rows for token, real in zip(ids, mask, strict=True) if real
    )


@pytest.mark.parametrize("compression", ["zstd", "none"])
def test_an_old_dataset_is_appended_to_and_keeps_its_version(tmp_path, compression):
    folder = shutil.copytree(GOLDEN / "streams/tokens", tmp_path / "data")
    old = shardfmt.open(folder)
    before, files = epoch(old), contents(folder)
    added = [{"input_ids": [7] * n, "image": np.random.bytes(9000)} for n in range(1, 6)]
    data = write(folder, added, append=True, compression=compression)

    assert (old._reader.manifest.format, data._reader.manifest.format) == (1, 3)
    assert files.items() <= contents(folder).items()
    assert epoch(shardfmt.open(folder, version=old.version)) == before
    assert epoch(shardfmt.Dataset(data._reader.earlier(old.fingerprint))) == before
    expected = [sample | {"image": None} for sample in user_columns(old)] + added
    assert plain(user_columns(data)) == plain(user_columns(data[:])) == plain(expected)
    batches = loader(data, layout=shardfmt.Pad(), batch_size=3, shuffle=True, columns=[])
    assert tokens(plain(list(batches))) == sorted(t for s in expected for t in s["input_ids"])
    assert data.find(old[3]["__id__"])["__index__"] == 3
    assert data.find(data[-1]["__id__"])["image"] == added[-1]["image"]
    assert list(find_damage(data._reader, lambda done, total: None)) == []


def test_old_and_new_datasets_merge_in_any_order(tmp_path):
    old = shardfmt.open(GOLDEN / "streams/tokens")
    new = write(tmp_path / "new", [{"input_ids": [n] * n} for n in range(1, 30)], shard_size=200)
    data = shardfmt.merge([new, old, new], tmp_path / "all")
    expected = [sample["input_ids"] for each in (new, old, new) for sample in each]
    assert plain([sample["input_ids"] for sample in data[:]]) == plain(expected)
    batches = loader(data, layout=shardfmt.Pad(), batch_size=3, shuffle=True)
    assert tokens(plain(list(batches))) == sorted(np.concatenate(expected))


@pytest.mark.parametrize(("name", "number"), [("streams/tokens", 1), ("format-2", 2)])
def test_a_copy_of_an_old_dataset_keeps_its_format_and_its_batches(tmp_path, name, number):
    copy = shardfmt.merge(GOLDEN / name, tmp_path)
    assert copy._reader.manifest.format == number
    assert copy.fingerprint == shardfmt.open(GOLDEN / name).fingerprint
    assert epoch(copy) == epoch(GOLDEN / name)


def test_merge_refuses_a_view(tmp_path):
    data = write(tmp_path / "data", [{"n": n} for n in range(3)])
    with pytest.raises(UsageError, match=r"selection or a join(?s:.*)convert\(view, out\)"):
        shardfmt.merge([data.select([0])], tmp_path / "out")
    assert not (tmp_path / "out").exists()
