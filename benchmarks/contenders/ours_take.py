"""shardfmt's random access, with its defaults. `take` gives a dict for each sample, with its id."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

import shardfmt


def write(tables: Iterable[pa.Table], out: str, compress: bool) -> None:
    with shardfmt.Writer(out) as writer:
        for table in tables:
            writer.write_batch(table)


def taker(location: str) -> Callable[[list[int]], list[dict[str, Any]]]:
    return shardfmt.open(location).take


def as_matrix(taken: list[dict[str, Any]], column: str) -> np.ndarray:
    return np.stack([sample[column] for sample in taken])
