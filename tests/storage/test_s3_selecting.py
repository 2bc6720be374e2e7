"""Selections, joins, `take` and large values, from a real S3 server."""

import threading

import numpy as np
import pyarrow.compute as pc
import pytest

import shardfmt
from tests.support import loader, plain, write

COUNT, SIZE = 48, 20_000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("selecting"), np.random.default_rng(0)
    images = ({"image": random.bytes(SIZE), "label": n} for n in range(COUNT))
    ids = write(folder / "images", images, shard_size="600kB").column("__id__")
    vectors = ({"__id__": each, "vector": random.random(1000)} for each in ids)
    write(folder / "vectors", vectors)
    return folder


@pytest.fixture
def urls(s3, folder):
    return [s3.upload(folder / name, name) for name in ("images", "vectors")]


def epoch(view):
    return plain(list(loader(view, batch_size=4, shuffle=True, collate_fn=list)))


def is_large(request):
    return request.method == "GET" and "/large/" in request.path


def hold_until_together(proxy, when, count):
    """Keep back the first such requests until `count` are in flight. The barrier breaks if not."""
    barrier, turns = threading.Barrier(count, timeout=10), threading.Semaphore(count)

    def choose(request):
        if when(request) and turns.acquire(blocking=False):
            barrier.wait()

    proxy.choose = choose
    return lambda: not barrier.broken and not turns.acquire(blocking=False)


def test_a_view_across_stores_gives_the_batches_from_disk_when_requests_fail(s3, folder, urls):
    def view(first, second):
        joined = shardfmt.open(first).join(shardfmt.open(second))
        return joined.select(pc.field("label") > 30).exclude([joined[40]["__id__"]])

    expected = epoch(view(folder / "images", folder / "vectors"))
    s3.proxy.fail_a_fifth(["reset", "cut", "flip", (503, "SlowDown")])
    assert epoch(view(*urls)) == epoch(view(folder / "vectors", urls[0])) != []
    assert epoch(view(*urls)) == expected


def test_one_large_value_is_one_request_of_just_its_bytes(s3, urls):
    data = shardfmt.open(urls[0], cache=False)
    assert data.column("label").tolist() == list(range(COUNT))
    assert not any(map(is_large, s3.proxy.requests))
    assert len(data[20]["image"]) == SIZE
    assert [each.reply_size for each in s3.proxy.requests if is_large(each)] == [SIZE]


def test_a_stream_asks_for_more_large_values_at_a_time_than_a_batch_has(s3, urls):
    data = shardfmt.open(urls[0], cache=False)
    batches = iter(loader(data, batch_size=4, shuffle=True, collate_fn=list))
    first = next(batches)  # It is made alone, so that it comes soon.
    were_together = hold_until_together(s3.proxy, is_large, 8)
    assert len(first) + sum(map(len, batches)) == COUNT
    assert were_together()
    assert (
        sum(each.reply_size for each in s3.proxy.requests if is_large(each)) < 1.05 * COUNT * SIZE
    )


def test_take_asks_for_many_small_ranges_at_a_time(s3, folder, urls):
    were_together = hold_until_together(s3.proxy, lambda request: request.is_data, 6)
    positions = [45, 0, 9, 18, 27, 36]
    found = shardfmt.open(urls[1], cache=False).take(positions)
    assert plain(found) == plain(shardfmt.open(folder / "vectors").take(positions))
    assert were_together()
    assert [each.reply_size < 50_000 for each in s3.proxy.data_requests()] == [True] * 6
