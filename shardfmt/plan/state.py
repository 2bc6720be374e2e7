"""A place in a run as JSON.

Every version has the same eight keys and no nested dict, since torch.distributed.checkpoint loads
only what a fresh loader's state has. Version 2 keeps the run's history in the text of "progress".
"""

import base64
import functools
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from shardfmt.errors import UsageError
from shardfmt.plan.history import Count, History, Position, Progress, rows_taken

PLAN_VERSION = 2
_MOST_HISTORY_BYTES = 2**28


@dataclass(frozen=True)
class Identity:
    """All that decides the list of rows. A position means nothing in another list."""

    dataset: str
    layout: str
    shuffle: bool
    seed: int
    window_size: int


class _Place(msgspec.Struct):
    epoch: Count
    progress: Progress | str


def save(identity: Identity, position: Position) -> dict[str, Any]:
    progress = msgspec.json.encode(position.progress).decode()
    return {
        "plan_version": PLAN_VERSION,
        **vars(identity),
        "epoch": position.epoch,
        "progress": f"{progress} {_packed(position.history)}",
    }


def read(state: Mapping[str, Any]) -> tuple[Identity, Position]:
    """What a state of any version holds."""
    if not isinstance(state, Mapping) or "plan_version" not in state:
        raise malformed("it has no 'plan_version'")
    if (version := state["plan_version"]) not in (1, PLAN_VERSION):
        raise UsageError(
            f"The state has plan version {version!r}, but this release of shardfmt reads versions "
            f"1 and {PLAN_VERSION}. Upgrade shardfmt."
        )
    try:
        identity = msgspec.convert(dict(state), Identity)
        place = msgspec.convert(dict(state), _Place)
        if isinstance(place.progress, str) == (version == 1):
            raise ValueError(f"its 'progress' is not that of version {version}")
        if not isinstance(place.progress, str):
            return identity, Position(place.epoch, place.progress, History(lacks_start=True))
        progress, _, history = place.progress.partition(" ")
        found = msgspec.json.decode(progress, type=Progress), _unpacked(history)
    except (msgspec.MsgspecError, ValueError, zlib.error) as error:
        raise malformed(str(error)) from None
    return identity, Position(place.epoch, *found)


def differences(saved: Identity, here: Identity) -> list[str]:
    return [
        f"{name}: {vars(saved)[name]!r} in the state, {value!r} here"
        for name, value in vars(here).items()
        if vars(saved)[name] != value
    ]


def refuse_changes(saved: Identity, here: Identity) -> None:
    if found := differences(saved, here):
        raise UsageError(
            "The state was saved from other data or with other options:\n"
            + "".join(f"  {each}\n" for each in found)
            + "Use the ones that it was saved with, or go on under the new ones with "
            "StreamingDataLoader.load_state_dict(state, allow_changes=True)."
        )


def check_place(position: Position, rows: int) -> None:
    """Refuse a position beyond its epoch's rows. `rows` is used if it has no history."""
    if legs := position.history.legs:
        if position.epoch < legs[-1].epoch:
            raise malformed(f"its epoch is before {legs[-1].epoch}, when the run last changed")
        rows = legs[-1].rows_in(position.epoch)
    if (taken := rows_taken(position.progress)) > rows:
        raise malformed(f"it has taken {taken:,} rows of {rows:,}")


def malformed(fault: str) -> UsageError:
    return UsageError(
        f"This is not a state of a StreamingDataLoader: {fault}. Pass what state_dict() returned."
    )


@functools.lru_cache(4)
def _packed(history: History) -> str:
    """A history as text. Legs repeat each other, so a hundred compress to a few kilobytes."""
    return base64.b64encode(zlib.compress(msgspec.json.encode(history))).decode()


def _unpacked(text: str) -> History:
    stream = zlib.decompressobj()
    data = stream.decompress(base64.b64decode(text, validate=True), _MOST_HISTORY_BYTES)
    if not stream.eof:
        raise ValueError("its 'progress' is cut short")
    return msgspec.json.decode(data, type=History)
