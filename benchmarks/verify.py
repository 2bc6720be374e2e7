"""Proof that an epoch delivered the corpus.

A piece is a sample, or a row's worth of an overlong one. The checksum is the sum of the pieces'
hashes, so it holds for any order of pieces, but not if a token or a boundary is wrong.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.task import BATCH_SIZE, IGNORE, SEQ_LEN

_KEYS = ("input_ids", "position_ids", "labels")


@dataclass
class Tally:
    tokens: int = 0
    checksum: int = 0

    def add(self, piece: NDArray[Any]) -> None:
        digest = blake2b(piece.astype("<i8").tobytes(), digest_size=8).digest()
        self.tokens += len(piece)
        self.checksum = (self.checksum + int.from_bytes(digest, "little")) % 2**64

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.tokens + other.tokens, (self.checksum + other.checksum) % 2**64)


def tally_samples(samples: Iterable[NDArray[Any]]) -> Tally:
    """What an epoch of these samples must add up to."""
    tally = Tally()
    for sample in samples:
        for start in range(0, len(sample), SEQ_LEN):
            tally.add(sample[start : start + SEQ_LEN])
    return tally


def tally_batches(batches: Iterable[Mapping[str, Any]], pad_id: int) -> tuple[Tally, int]:
    """What the batches add up to, and their rows. Raises if any tensor is malformed."""
    tally, rows = Tally(), 0
    for batch in batches:
        _require(rows % BATCH_SIZE == 0, "a short batch came before the last")
        for piece in _pieces(batch, pad_id):
            tally.add(piece)
        rows += len(batch["input_ids"])
    return tally, rows


def _pieces(batch: Mapping[str, Any], pad_id: int) -> Iterator[NDArray[Any]]:
    ids, positions, labels = arrays = [batch[key].numpy() for key in _KEYS]
    shape = (min(len(ids), BATCH_SIZE), SEQ_LEN)
    for key, array in zip(_KEYS, arrays, strict=True):
        is_right = array.dtype == np.int64 and array.shape == shape
        _require(is_right, f"{key} is {array.dtype} {array.shape}, not int64 {shape}")
    real = ids != pad_id
    _require(not positions[:, 0].any(), "a row's position_ids do not start at 0")
    wanted = np.where(real & (positions > 0), ids, IGNORE)
    _require(np.array_equal(labels, wanted), "labels do not hide just padding and first tokens")
    ids, positions = ids[real], positions[real]
    counts_up = (np.diff(positions) == 1) | (positions[1:] == 0)
    _require(bool(counts_up.all()), "position_ids skip within a sample")
    return iter(np.split(ids, np.flatnonzero(positions == 0))[1:])


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(f"Malformed batch: {otherwise}.")
