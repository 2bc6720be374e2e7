"""Results that take a pass over a dataset, computed once for all processes that share a cache."""

import io
import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from shardfmt.format.arrays import Array
from shardfmt.format.checksums import digest, is_sealed, sealed, unsealed
from shardfmt.read.reader import Reader

# Seconds of work. A process waits only so long for another, and a kill loses no more than a part.
_RUNS_IN_A_PART = 64


def parts_of(reader: Reader) -> list[range]:
    """The stored positions, in stretches of whole runs."""
    firsts = reader.runs.first_sample[: len(reader.runs) : _RUNS_IN_A_PART].tolist()
    return [range(*ends) for ends in pairwise([*firsts, len(reader)])]


def shared(
    reader: Reader, key: str | None, parts: Sequence[range], compute: Callable[[range], Array]
) -> list[Array]:
    """`compute` of each part, from the cache if any process has left it there under `key`.

    The key must name both the data and the computation. With None, nothing is kept.
    """
    if key is None or (cache := reader.plan_cache) is None:
        return list(map(compute, parts))

    def get(part: range) -> Array:
        name = f"derived {key} {part.start} {part.stop}"
        data = cache._get(
            digest(name.encode()),
            partial(is_sealed, name),
            lambda: sealed(name, _saved(compute(part))),
        )
        values: Array = np.load(io.BytesIO(unsealed(data)), allow_pickle=False)
        return values

    # Ranks that start together begin at different parts, and so share the work.
    start = int(digest(b"%d" % os.getpid()), 16) % max(1, len(parts))
    found = {part: get(part) for part in (*parts[start:], *parts[:start])}
    return [found[part] for part in parts]


def _saved(values: Array) -> bytes:
    body = io.BytesIO()
    np.save(body, values, allow_pickle=False)
    return body.getvalue()
