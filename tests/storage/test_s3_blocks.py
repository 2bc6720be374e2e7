"""Shuffling by blocks from S3: the batches of the disk, from few requests and no needless bytes."""

import threading

import numpy as np
import pytest

from shardfmt import Cache, Pack
from shardfmt.read.files import Files
from tests.storage.support import epoch
from tests.support import contents, shrink_blocks, write_tokens

RUN = 40_000
OPTIONS = {"window_size": 2 * RUN, "batch_size": 64}


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Two pools of eight windows. As at the defaults, a run has eight stretches of two blocks."""
    shrink_blocks(monkeypatch, block=RUN // 18, stretch=RUN // 8, run=RUN)
    monkeypatch.setattr("shardfmt.batch.prefetch._SPECULATION", 0)
    write_tokens(tmp_path / "here", np.random.default_rng(0).integers(1, 200, 2400))
    return tmp_path / "here"


def cost(s3, here):
    """The requests for shards in each run's bytes, and the bytes fetched over those stored."""
    stored = sum(len(data) for name, data in contents(here).items() if name.startswith("shards"))
    sizes = [request.reply_size for request in s3.proxy.data_requests()]
    return len(sizes) / (2400 * 100 * 4 / RUN), sum(sizes) / stored


@pytest.mark.parametrize("layout", [None, Pack(256), Pack(256, strategy="concat")])
def test_with_a_cache_a_request_serves_several_windows(s3, here, layout):
    assert epoch(s3.upload(here, "data"), layout=layout, **OPTIONS) == epoch(
        here, layout=layout, **OPTIONS
    )
    requests, share = cost(s3, here)
    assert requests < 3 and 0.99 < share < 1.1  # Tiny gaps are fetched with their neighbours.


@pytest.mark.parametrize("limit", [None, 25_000])
def test_without_room_to_keep_them_no_neighbours_are_fetched(s3, here, tmp_path, limit):
    cache = limit and Cache(tmp_path / "small", limit=limit)
    assert epoch(s3.upload(here, "data"), cache=cache or False, **OPTIONS) == epoch(here, **OPTIONS)
    requests, share = cost(s3, here)
    assert requests > 6 and 0.99 < share <= 1


def test_ranks_with_caches_of_their_own_fetch_little_beyond_their_shares(s3, here, tmp_path):
    there = s3.upload(here, "data")
    for rank in range(3):
        options = {"rank": rank, "world_size": 3, **OPTIONS}
        assert epoch(there, cache=tmp_path / f"{rank}", **options) == epoch(here, **options)
    assert cost(s3, here)[1] < 1.3


def test_blocks_that_the_cache_has_lost_are_fetched_again_many_at_a_time(s3, here, monkeypatch):
    monkeypatch.setattr(Cache, "_keep", lambda self, new: True)  # As if evicted at once.
    threads, request = set(), Files._request

    def watched(self, group):
        if group[0].file.startswith("shards/"):
            threads.add(threading.current_thread().name)
        return request(self, group)

    monkeypatch.setattr(Files, "_request", watched)
    found = epoch(s3.upload(here, "data"), **OPTIONS)
    assert threads == {"shardfmt-prefetch", "shardfmt-fetch"} and found == epoch(here, **OPTIONS)
