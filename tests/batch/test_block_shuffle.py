"""Format 3's shuffle, and the memory of a mix, on data that has the shape of a large dataset."""

import numpy as np
import pytest

import shardfmt
from shardfmt import Mix, Pack, Pad
from shardfmt.batch.route import Lookahead, Route
from shardfmt.batch.windows import WindowFetcher
from shardfmt.plan.history import Position
from tests.support import loader, plain, shrink_blocks, write, write_tokens


def test_sorted_classes_are_mixed_almost_as_by_a_perfect_shuffle(tmp_path, monkeypatch):
    """The defaults at a 256th of their size: a window has 16 runs' bytes, from 128 places."""
    shrink_blocks(monkeypatch, block=700, stretch=1024, run=8192)
    data = write(tmp_path, ({"label": n // 1000} for n in range(50_000)))
    batches = loader(data, batch_size=128, shuffle=True, window_size=16 * 8192)
    found = np.mean([len(batch["label"].unique()) for batch in batches][:-1])
    assert found / (50 * (1 - (1 - 1 / 50) ** 128)) > 0.9


@pytest.mark.parametrize("seed", range(12))
def test_concat_gives_the_counted_rows_however_tokens_fall_into_windows(
    tmp_path, monkeypatch, seed
):
    shrink_blocks(monkeypatch)
    random = np.random.default_rng(seed)
    lengths = random.integers(0, random.choice([3, 30]), 150)
    layout = Pack(int(random.choice([2, 7, 64])), strategy="concat", keys=["input_ids"])
    options = {"layout": layout, "shuffle": True, "seed": seed, "window_size": 1500}
    batches = loader(write_tokens(tmp_path, lengths), batch_size=1, **options)
    rows = [batch["input_ids"][0].numpy() for batch in batches]
    assert len(rows) == len(batches) and all(row.any() for row in rows)
    tokens = np.concatenate(rows)
    assert sorted(tokens[tokens > 0]) == list(range(1, lengths.sum() + 1))


@pytest.mark.parametrize("layout", [None, Pad(), Pack(64), Pack(64, strategy="concat")])
def test_a_mix_holds_its_budget_and_gives_the_same_batches(tmp_path, monkeypatch, layout):
    shrink_blocks(monkeypatch, block=400, run=5000)
    random = np.random.default_rng(0)
    for number in range(16):
        write_tokens(tmp_path / str(number), random.integers(1, 60, 50))
    mix = Mix({shardfmt.open(path): 1 + n % 3 for n, path in enumerate(sorted(tmp_path.iterdir()))})
    monkeypatch.setattr("shardfmt.batch.route._GROUP_BYTES", 1)
    held, take = [], WindowFetcher._take

    def watched(self, slot, count):
        held.append(sum(len(window.rows) for window in self._open.values()))
        return take(self, slot, count)

    def epoch():
        held.clear()
        options = {"layout": layout, "batch_size": 16, "shuffle": True, "window_size": 6000}
        return plain(list(loader(mix, **options))), max(held)

    monkeypatch.setattr(WindowFetcher, "_take", watched)
    expected, unbounded = epoch()
    monkeypatch.setattr("shardfmt.batch.route.HELD_BYTES", 0)  # That leaves four windows.
    found, bounded = epoch()
    assert found == expected and bounded < unbounded / 2


def test_a_rank_that_starts_within_a_window_looks_no_further_for_its_first_load(
    tmp_path, monkeypatch
):
    """Looking into the next pool would cost the first batch a request for each run there."""
    shrink_blocks(monkeypatch)
    monkeypatch.setattr("shardfmt.batch.route._GROUP_BYTES", 1)
    data, ranks = write_tokens(tmp_path, [40] * 1500), 7
    options = {"batch_size": 1, "shuffle": True, "window_size": 6000, "world_size": ranks}
    for rank in range(ranks):
        dataset = shardfmt.StreamingDataset(data, rank=rank, layout=Pad(), **options)
        blend, share = dataset._pipeline.blend, dataset._share(Position())
        lookahead = Lookahead(Route(blend.epoch(0), share, blend.row_size(), 6000), 1)
        load = next(lookahead.loads())
        assert load.rows.max() == load.slot.rows - 1
        assert len(lookahead._unused) < len(load.rows) + 8  # Rows are found 8 groups at a time.


def test_a_long_run_over_a_tiny_source_looks_only_a_little_ahead(tmp_path):
    """The other ranks have the rest of each window, so no search would ever find those rows."""
    options = {"batch_size": 2, "shuffle": True, "steps": 10**6, "rank": 0, "world_size": 2}
    dataset = shardfmt.StreamingDataset(write_tokens(tmp_path, [4] * 60), **options)
    blend, share = dataset._pipeline.blend, dataset._share(Position())
    route = Route(blend.epoch(share.start), share, blend.row_size(), blend.order.window_size)
    lookahead = Lookahead(route, 4096)
    assert len(next(lookahead.loads()).rows) == 30
    assert sum(len(group.slots) for group in lookahead._unused) < 10_000
