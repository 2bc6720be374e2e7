"""The source of all shuffling."""

import numpy as np
import xxhash

Random = np.random.RandomState


def random_for(*labels: int | str) -> Random:
    """A generator for these labels. They are hashed, so seed 1 epoch 0 is not seed 0 epoch 1."""
    key = xxhash.xxh3_128_digest("/".join(map(str, labels)).encode())
    # Unlike `Generator`, `RandomState` is guaranteed to give the same numbers in every release.
    return np.random.RandomState(np.frombuffer(key, "<u4"))
