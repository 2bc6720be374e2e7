"""A place in the stream, and the JSON that saves it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from shardfmt.errors import UsageError
from shardfmt.plan.lanes import Progress

PLAN_VERSION = 1
MAX_LANES = 2**20

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Lanes = Annotated[int, msgspec.Meta(ge=1, le=MAX_LANES)]


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    progress: Progress = ()


@dataclass(frozen=True)
class Identity:
    """All that decides the list of rows. A position means nothing in another list."""

    dataset: str
    layout: str
    shuffle: bool
    seed: int
    window_size: int


class _Saved(msgspec.Struct):
    epoch: _Count
    progress: tuple[tuple[_Lanes, _Count], ...]


def save(identity: Identity, position: Position) -> dict[str, Any]:
    progress = [list(stage) for stage in position.progress]
    return {
        "plan_version": PLAN_VERSION,
        **vars(identity),
        "epoch": position.epoch,
        "progress": progress,
    }


def load(identity: Identity, rows: int, state: Mapping[str, Any]) -> Position:
    """The position in a state, which must come from the same list of `rows` rows."""
    if not isinstance(state, Mapping) or "plan_version" not in state:
        raise _malformed("it has no 'plan_version'")
    if state["plan_version"] != PLAN_VERSION:
        raise UsageError(
            f"The state has plan version {state['plan_version']!r}, but this release of shardfmt "
            f"reads version {PLAN_VERSION}. Upgrade shardfmt."
        )
    differences = [
        f"  {name}: {state.get(name)!r} in the state, {value!r} here"
        for name, value in vars(identity).items()
        if state.get(name) != value
    ]
    if differences:
        raise UsageError(
            "The state was saved from other data or with other options:\n"
            + "\n".join(differences)
            + "\nUse the ones that it was saved with, or start an epoch afresh with set_epoch()."
        )
    try:
        saved = msgspec.convert(dict(state), _Saved)
    except msgspec.ValidationError as error:
        raise _malformed(str(error)) from None
    if (taken := sum(taken for _, taken in saved.progress)) > rows:
        raise _malformed(f"it has taken {taken:,} rows of {rows:,}")
    return Position(saved.epoch, saved.progress)


def _malformed(fault: str) -> UsageError:
    return UsageError(
        f"This is not a state of a StreamingDataLoader: {fault}. Pass what state_dict() returned."
    )
