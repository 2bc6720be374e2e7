"""The rank reads once for all its workers, and each of those reads only its own large values."""

import numpy as np
import pytest

import shardfmt
from tests.support import loader, plain, write

pytestmark = pytest.mark.usefixtures("no_leaked_threads")


def unchanged(row):
    return row


@pytest.mark.parametrize(("size", "count"), [(200, 3000), (100_000, 40)])
def test_workers_give_the_same_batches_from_the_same_bytes(tmp_path, size, count):
    random = np.random.default_rng(0)
    data = write(tmp_path, ({"value": random.bytes(size), "n": n} for n in range(count)))
    options = {"batch_size": count // 10, "shuffle": True, "transform": unchanged}
    alone, shared = (loader(data, num_workers=workers, **options) for workers in (0, 3))
    assert plain(list(alone)) == plain(list(shared))
    assert size * count < shared.stats()["bytes_fetched"] < 1.2 * size * count


def test_a_damaged_block_raises_after_the_batches_before_it(tmp_path):
    random = np.random.default_rng(0)
    data = write(tmp_path, ({"value": random.bytes(1000)} for _ in range(60)), shard_size=20_000)
    (last,) = tmp_path.glob(f"shards/{data._reader.manifest.shards[-1].name}*")
    last.write_bytes(bytes(last.stat().st_size))
    delivered = []
    for workers in (0, 2):
        seen = []
        with pytest.raises(shardfmt.ShardfmtError, match=last.name):
            seen.extend(loader(tmp_path, batch_size=2, window_size=10_000, num_workers=workers))
        delivered.append(plain(seen))
    assert delivered[0] and delivered[0] == delivered[1]
