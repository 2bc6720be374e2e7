"""Going through an array value by value."""

from collections.abc import Iterator

import numpy as np

from shardfmt.format.arrays import Ints


def groups_of(values: Ints) -> Iterator[tuple[int, Ints | slice]]:
    """Each distinct value in ascending order, with the places that hold it."""
    if len(values) and (values == values[0]).all():  # As is usual, and needs no sorting.
        yield int(values[0]), slice(None)
    elif len(values):
        order = np.argsort(values, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(values[order])) + 1):
            yield int(values[places[0]]), places
