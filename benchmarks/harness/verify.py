"""Proof that an epoch delivered the corpus.

A piece is a sample, or a row's worth of an overlong one. The checksum is the sum of the pieces'
hashes, so it holds for any order of pieces, but not if a token or a boundary is wrong.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from benchmarks.harness.task import BATCH_SIZE, IGNORE, SEQ_LEN


@dataclass
class Tally:
    """The number of tokens in some pieces, or of characters or bytes, and their checksum."""

    tokens: int = 0
    checksum: int = 0

    def add(self, piece: NDArray[Any] | str | bytes) -> None:
        is_array = isinstance(piece, np.ndarray)
        data = piece.encode() if isinstance(piece, str) else piece
        self.tokens += len(piece)
        self.checksum += xxh3_64_intdigest(piece.astype("<i8").tobytes() if is_array else data)
        self.checksum %= 2**64

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.tokens + other.tokens, (self.checksum + other.checksum) % 2**64)


def tally_samples(samples: Iterable[NDArray[Any] | str | bytes]) -> Tally:
    """What an epoch of these samples must add up to."""
    tally = Tally()
    for sample in samples:
        step = SEQ_LEN if isinstance(sample, np.ndarray) else max(1, len(sample))
        for start in range(0, len(sample), step):
            tally.add(sample[start : start + step])
    return tally


def tally_packed(
    batches: Iterable[Mapping[str, Any]], pad_id: int, workers: int = 0
) -> tuple[Tally, int]:
    """What the batches add up to, and their rows. Raises if any tensor is malformed."""
    tally, rows, short = Tally(), 0, 0
    for batch in batches:
        _require(short < max(1, workers), "a short batch came before a worker's last")
        short += len(batch["input_ids"]) < BATCH_SIZE
        for piece in _pieces(batch, pad_id):
            tally.add(piece)
        rows += len(batch["input_ids"])
    return tally, rows


def tally_padded(batches: Iterable[Mapping[str, Any]], pad_id: int, size: int) -> Tally:
    """What batches of `size` samples add up to. Raises if any tensor is malformed."""
    tally, rows = Tally(), size
    for batch in batches:
        _require(rows == size, "a batch of another size came before the last")
        ids, mask = _arrays(batch, ["input_ids", "attention_mask"], size)
        lengths, rows = mask.sum(axis=1), len(ids)
        is_real = np.arange(lengths.max()) < lengths[:, None]
        _require(np.array_equal(mask, is_real), "rows are not padded on the right, to the longest")
        _require(np.array_equal(ids != pad_id, is_real), "the mask does not hide just the padding")
        tally += tally_samples(row[:length] for row, length in zip(ids, lengths, strict=True))
    return tally


def token_counts(batches: Iterable[Mapping[str, Any]], size: int) -> NDArray[Any]:
    """How often each token occurs in batches that keep no boundaries between samples."""
    counts = np.zeros(size, np.int64)
    for batch in batches:
        (ids,) = _arrays(batch, ["input_ids"], BATCH_SIZE, SEQ_LEN)
        counts += np.bincount(ids.ravel(), minlength=size)
    return counts


def real_tokens(batch: Mapping[str, Any], pad_id: int) -> int:
    """The number of tokens in a batch, which is much cheaper to find than their checksum."""
    return int(np.count_nonzero(batch["input_ids"].numpy() != pad_id))


def number_of(sample: bytes) -> int:
    """The position that a numbered sample has in its first bytes."""
    return int.from_bytes(sample[:8], "little")


def stretches(
    samples: Iterator[Any], starts: list[int], count: int, number: Callable[[Any], int] = number_of
) -> list[list[int]]:
    """The numbers of `count` samples from each of the places `starts`, which are in order."""
    ends = [0, *(start + count for start in starts)]
    gaps = (start - end for start, end in zip(starts, ends, strict=False))
    return [list(map(number, islice(samples, gap, gap + count))) for gap in gaps]


def _pieces(batch: Mapping[str, Any], pad_id: int) -> Iterator[NDArray[Any]]:
    keys = ["input_ids", "position_ids", "labels"]
    ids, positions, labels = _arrays(batch, keys, BATCH_SIZE, SEQ_LEN)
    real = ids != pad_id
    _require(not positions[:, 0].any(), "a row's position_ids do not start at 0")
    wanted = np.where(real & (positions > 0), ids, IGNORE)
    _require(np.array_equal(labels, wanted), "labels do not hide just padding and first tokens")
    ids, positions = ids[real], positions[real]
    counts_up = (np.diff(positions) == 1) | (positions[1:] == 0)
    _require(bool(counts_up.all()), "position_ids skip within a sample")
    return iter(np.split(ids, np.flatnonzero(positions == 0))[1:])


def _arrays(
    batch: Mapping[str, Any], keys: list[str], most_rows: int, width: int | None = None
) -> list[NDArray[Any]]:
    """A batch's tensors, which must be int64 and all of one shape."""
    arrays = [batch[key].numpy() for key in keys]
    shape = (min(len(arrays[0]), most_rows), width or arrays[0].shape[1])
    for key, array in zip(keys, arrays, strict=True):
        is_right = array.dtype == np.int64 and array.shape == shape
        _require(is_right, f"{key} is {array.dtype} {array.shape}, not int64 {shape}")
    return arrays


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(f"Malformed batch: {otherwise}.")
