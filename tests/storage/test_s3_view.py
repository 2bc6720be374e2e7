import numpy as np
import pytest
from torch.utils.data import DataLoader

from shardfmt import Pack, StreamingDataset
from tests.support import plain


@pytest.mark.parametrize("workers", [0, 2])
def test_a_view_gives_the_rows_from_disk_in_any_order_when_requests_fail(
    s3, local, remote, workers
):
    s3.proxy.fail_a_fifth()
    options = {"batch_size": 4, "layout": Pack(2048), "shuffle": True, "window_size": 60_000}
    views = [StreamingDataset(source, **options).as_map() for source in (local, remote)]
    for order in (np.random.default_rng(0).permutation(len(views[0])), range(len(views[0]))):
        expected, found = (DataLoader(v, 4, sampler=order, num_workers=workers) for v in views)
        assert plain(list(found)) == plain(list(expected))
