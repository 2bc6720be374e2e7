import json
import shutil

import numpy as np
import pyarrow as pa
import pytest

import shardfmt
from shardfmt import Pack, Pad
from tests.support import cli, loader, plain, write_tokens

PLAN = ("--world-size", 2, "--batch-size", 2, "--window-size", 2000, "--seq-len", 32)


@pytest.fixture
def folder(tmp_path):
    lengths = np.random.default_rng(0).integers(0, 50, 300)
    write_tokens(tmp_path / "data", lengths, shard_size=1000)
    return tmp_path / "data"


def batches(folder, layout, **options):
    options = {"shuffle": True, "window_size": 2000, "seed": 7} | options
    made = loader(folder, batch_size=2, layout=layout, **options)
    return plain(list(made)), made.dataset.plan()


def remove_lengths(folder):
    """Whoever still plans afterwards has not counted."""
    manifest = json.loads((folder / "versions/000001.json").read_text())
    for part in manifest["lengths"]:
        (folder / f"index/{part['columns']['input_ids']}.index").unlink()


@pytest.mark.parametrize(
    ("layout", "flags"),
    [
        (Pack(32, overlong="drop"), ["--overlong=drop"]),
        (Pad(32, overlong="split"), ["--pad", "--overlong=split"]),
    ],
)
def test_a_stored_plan_gives_the_same_batches_without_the_lengths(folder, layout, flags):
    expected = batches(folder, layout)
    assert "Stored" in cli("plan", folder, *PLAN, *flags, "--store").stdout
    remove_lengths(folder)
    assert batches(folder, layout) == expected
    for other in ({"window_size": 3000}, {"shuffle": False}):
        with pytest.raises(shardfmt.DamageError, match="is missing"):
            batches(folder, layout, **other)


def test_a_damaged_or_misnamed_plan_is_counted_again(folder):
    expected = batches(folder, Pack(32))
    cli("plan", folder, *PLAN, "--store")
    [ours] = folder.glob("plans/*")
    cli("plan", folder, *PLAN, "--store", "--max-samples", 1)
    [other] = set(folder.glob("plans/*")) - {ours}
    for data in (ours.read_bytes().replace(b"[", b"[1"), other.read_bytes(), b""):
        ours.write_bytes(data)
        with pytest.warns(UserWarning, match=f"{ours.name} is damaged"):
            assert batches(folder, Pack(32)) == expected


def test_a_large_dataset_is_counted_once_for_all_who_share_a_cache(tmp_path):
    offsets = np.cumsum([0, *np.random.default_rng(0).integers(1, 9, 2**18)])
    tokens = pa.ListArray.from_arrays(offsets, np.zeros(offsets[-1], np.uint8))
    with shardfmt.Writer(tmp_path / "data") as writer:
        writer.write_batch(pa.table({"input_ids": tokens}))

    def rows(folder, cache):
        return len(shardfmt.StreamingDataset(folder, batch_size=1, layout=Pack(16), cache=cache))

    expected = rows(tmp_path / "data", tmp_path / "cache")
    shutil.move(tmp_path / "data", tmp_path / "moved")
    remove_lengths(tmp_path / "moved")
    assert rows(tmp_path / "moved", tmp_path / "cache") == expected
    with pytest.raises(shardfmt.DamageError, match="is missing"):
        rows(tmp_path / "moved", False)
