"""The samples of a large dataset, made from a small corpus."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa


def shuffled_copies(table: pa.Table, copies: int) -> Iterator[pa.Table]:
    """Each copy has an order of its own, so that no two blocks are alike.

    NumPy keeps `RandomState` stable, so the orders are the same in the peers' environment.
    """
    return (table.take(np.random.RandomState(n).permutation(len(table))) for n in range(copies))
