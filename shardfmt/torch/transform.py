"""Running users' functions on rows, with the global random generators seeded if they ask."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
import torch
import xxhash

from shardfmt.errors import UsageError
from shardfmt.format.types import INDEX
from shardfmt.plan.cluster import Share
from shardfmt.torch.collate import to_rows
from shardfmt.torch.random_state import random_state_kept

Place = tuple[int, Sequence[int]]
"""A batch's epoch, and its rows' positions there. Neither depends on ranks or workers."""


@dataclass(frozen=True)
class Transform:
    """A dataset's `transform`, and the seed for it if `seed_transform` is on."""

    function: Callable[[dict[str, Any]], Any] | None
    seed: int | None
    by_sample: bool
    """Whether each row is a whole sample that comes once in an epoch, so that it names the row."""

    def __post_init__(self) -> None:
        if self.function is not None and not callable(self.function):
            raise UsageError(f"transform must be a function of a row, not {self.function!r}.")

    def places(self, share: Share) -> Iterator[Place | None]:
        """The place of each batch in a share. Without a seed they are not worked out."""
        if self.seed is None:
            return repeat(None)
        steps = range(share.first, share.deal.steps, share.stride)
        turns = (share.deal.turns(share.rank, np.array([step]))[0] for step in steps)
        return ((share.epoch, share.lanes.positions(each).tolist()) for each in turns)

    def rows(self, batch: Any, place: Place | None) -> list[Any]:
        """The transformed rows of a batch from the pipeline."""
        rows = batch if isinstance(batch, list) else to_rows(batch)
        if self.function is None:
            return rows
        try:
            if self.seed is None or place is None:
                changed = [self.function(row) for row in rows]
            else:
                with random_state_kept():
                    changed = self._seeded(self.function, rows, place)
        except StopIteration as error:  # It would end this rank's epoch early, without a word.
            raise RuntimeError("transform raised StopIteration.") from error
        if any(row is None for row in changed):
            raise UsageError(
                "transform returned None. It must return the row: leaving rows out would give "
                "ranks unequal batches. Write the samples that you want with a Writer."
            )
        return changed

    def collated(
        self, collate_fn: Callable[[list[Any]], Any], batch: Any, place: Place | None
    ) -> Any:
        rows = self.rows(batch, place)
        if self.seed is None or place is None:
            return collate_fn(rows)
        with random_state_kept():
            _seed_all("batch", self.seed, place[0], *place[1])
            return collate_fn(rows)

    def _seeded(self, function: Callable[[Any], Any], rows: list[Any], place: Place) -> list[Any]:
        changed = []
        for row, position in zip(rows, place[1], strict=True):
            _seed_all("row", self.seed, place[0], row[INDEX] if self.by_sample else position)
            changed.append(function(row))
        return changed


def _seed_all(*labels: object) -> None:
    # All three are Mersenne Twisters, so one seed would give them the same numbers.
    words = np.frombuffer(xxhash.xxh3_128_digest("/".join(map(str, labels)).encode()), "<u4")
    torch.default_generator.manual_seed(int(words[0]))  # `torch.manual_seed` would seed GPUs too.
    np.random.seed(words)
    random.seed(int(words[2]) << 32 | int(words[3]))
