"""Lance, with its defaults. `take` gives an Arrow table, which is its fastest form."""

from collections.abc import Callable, Iterable

import lance
import numpy as np
import pyarrow as pa


def write(tables: Iterable[pa.Table], out: str, compress: bool) -> None:
    lance.write_dataset(pa.concat_tables(tables), out)


def taker(location: str) -> Callable[[list[int]], pa.Table]:
    return lance.dataset(location).take


def as_matrix(taken: pa.Table, column: str) -> np.ndarray:
    return np.stack(taken[column].to_numpy())
