"""What a state remembers of a run: its recipes and clusters, and how far each got. No samples.

These classes are the stored form of state version 2, so their fields keep their names and meaning.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from shardfmt.plan.deal import Tail

MAX_LANES = 2**20
ENDLESS = 2**61
"""The rows of a run by steps, whose order does not depend on where it ends."""

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**62)]
LaneCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_LANES)]
Progress = tuple[tuple[LaneCount, Count], ...]
"""For each way in which an epoch has been cut so far: its lanes, and the rows taken from them."""


class Setup(Struct, frozen=True):
    """The options from which each source's plan is made."""

    layout: str
    """As JSON: the layout's class and options, the budget, and the chosen columns."""
    shuffle: bool
    seed: int
    window_size: Positive


class Data(Struct, frozen=True, omit_defaults=True):
    """A version of a dataset, and the digest of a selection from it."""

    fingerprint: str
    selection: str | None = None
    joined: str | None = None
    """A digest of the sizes in joined columns, if they decide the rows. No fingerprint has them."""

    def __str__(self) -> str:
        return self.fingerprint + (f" with selection {self.selection}" if self.selection else "")


class Source(Struct, frozen=True, omit_defaults=True):
    """A source during one leg. Its series is the `carried` rows, and then fresh passes."""

    key: Count
    """Names the source through the whole run, whatever is appended to it or selected from it."""
    data: Data
    rows: Count | None
    """In a fresh pass. A state of version 1 does not tell."""
    samples: Count = 0
    tokens: Count = 0
    carried: tuple[tuple[Count, Positive], ...] = ()
    """For each earlier leg that began passes which are unfinished: its number, and their rows."""
    first_pass: Count = 0
    """The number that seeds the first fresh pass."""
    begun: Count = 0
    """The passes that earlier legs have begun."""
    cap: Count | None = None
    """The most rows that an epoch may take, or by steps, this leg."""


class Stage(Struct, frozen=True):
    """A stretch of a run by steps with one set of weights."""

    planned: Count
    """The turn of the leg at which the schedule wants it to start."""
    start: Count
    """The first turn of the first step from there on."""
    weights: tuple[Count, ...]
    """Each source's rows, in proportion."""


class Leg(Struct, frozen=True, omit_defaults=True):
    """A stretch of a run under one recipe. It goes by epochs, or if it has stages, by steps."""

    setup: Setup
    sources: tuple[Source, ...]
    quotas: tuple[Count, ...] = ()
    """Each source's rows in a whole epoch."""
    first_quotas: tuple[Count, ...] = ()
    """The same for what was left of `epoch` when the leg began."""
    stages: tuple[Stage, ...] = ()
    per_batch: bool = False
    balance: tuple[Positive, tuple[tuple[float, ...], ...] | None] | None = None
    """The size of a `Balance`'s groups, and each source's typical costs."""
    lanes: LaneCount = 1
    batch: Positive = 1
    """The lanes, and the rows of a global batch. Each is 1 unless it decides the order."""

    epoch: Count = 0
    is_mid_epoch: bool = False
    samples: Count = 0
    tokens: Count = 0
    """What the run had delivered when the leg began, going by planned averages."""
    end: tuple[Count, Progress] | None = None
    """The epoch and progress at which the next leg took over."""

    def __post_init__(self) -> None:
        weights = [stage.weights for stage in self.stages] or [self.quotas, self.first_quotas]
        if not self.sources or any(len(each) != len(self.sources) for each in weights):
            raise ValueError("its sources and their shares differ")

    def twins_before(self, place: int) -> int:
        """How many sources before this one have the same `data`.

        Twins cannot share a plan: they may be compressed differently, or have other joined columns.
        """
        return sum(each.data == self.sources[place].data for each in self.sources[:place])

    @property
    def goes_by_turns(self) -> bool:
        """Whether the list is in the order of delivery, and lanes cut each pass, not the list."""
        return bool(self.stages) or self.per_batch

    def place_of(self, key: int) -> int | None:
        return next((place for place, each in enumerate(self.sources) if each.key == key), None)

    def quotas_in(self, epoch: int) -> list[int]:
        """Each source's rows in an epoch: whole global batches, if a step has one source."""
        quotas = self.first_quotas if epoch == self.epoch else self.quotas
        caps = [ENDLESS if each.cap is None else each.cap for each in self.sources]
        if not self.per_batch:
            return list(quotas)
        return [
            min(-(-quota // self.batch), cap // self.batch) * self.batch
            for quota, cap in zip(quotas, caps, strict=True)
        ]

    def rows_in(self, epoch: int) -> int:
        return ENDLESS if self.stages else sum(self.quotas_in(epoch))


class Stint(Struct, frozen=True):
    """A stretch of a leg on one cluster. It says which rows were in which step, on which rank."""

    leg: Count
    epoch: Count
    progress: Progress
    step: Count
    ranks: Positive
    batch_size: Positive
    tail: Tail
    lanes: LaneCount


class History(Struct, frozen=True, omit_defaults=True):
    """The recipes (`legs`) and the clusters (`stints`) that a run has had, oldest first."""

    legs: tuple[Leg, ...] = ()
    stints: tuple[Stint, ...] = ()
    lacks_start: bool = False
    """Whether the first clusters are unknown. A state of version 1 does not record them."""

    def __post_init__(self) -> None:
        if any(leg.end is None for leg in self.legs[:-1]):
            raise ValueError("a leg has no end")
        if any(stint.leg >= len(self.legs) for stint in self.stints):
            raise ValueError("a stint has no leg")


@dataclass(frozen=True)
class Position:
    """A place in a run: an epoch, and how many of its rows have been delivered.

    The place lies in the last leg of `history`. An empty history means that the run has had only
    today's recipe.
    """

    epoch: int = 0
    progress: Progress = ()
    history: History = field(default=History(), compare=False)
    earlier: tuple[Any, ...] = field(default=(), compare=False)
    """Datasets and views that the history may need, as the user gave them. They are not saved."""
    _order: Leg | None = field(init=False, repr=False)
    """The last leg, unless the recipe alone decides its order. Equal positions have equal rows."""

    def __post_init__(self) -> None:
        legs = self.history.legs
        differs = len(legs) > 1 or any(leg.lanes * leg.batch > 1 for leg in legs)
        object.__setattr__(self, "_order", legs[-1] if differs else None)

    @property
    def is_mid_epoch(self) -> bool:
        """Whether this leg or an earlier one has taken rows of the epoch."""
        legs = self.history.legs[-1:]
        return bool(self.progress) or any(g.is_mid_epoch and g.epoch == self.epoch for g in legs)

    def at_epoch(self, epoch: int) -> "Position":
        """The start of an epoch of the same run.

        An epoch from before the last change of recipe starts a new history. A run by steps has no
        epochs, and stays where it is.
        """
        legs, stints = self.history.legs, self.history.stints
        if legs and legs[-1].stages:
            return self
        if not legs or epoch < legs[-1].epoch:
            return Position(epoch)
        start = (len(legs) - 1, epoch, ())
        stints = tuple(each for each in stints if (each.leg, each.epoch, each.progress) <= start)
        history = msgspec.structs.replace(self.history, stints=stints)
        return Position(epoch, (), history, self.earlier)


def rows_taken(progress: Progress) -> int:
    return sum(taken for _, taken in progress)
