"""Making views: a user's arguments to `select`, `exclude` and `join`, checked, as readers."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.format import types
from shardfmt.format.arrays import Array, Flags, Ints
from shardfmt.read.ids import IdSet, first_difference
from shardfmt.read.join import JoinedReader, with_selection
from shardfmt.read.joined_columns import JoinedColumns, Pairing
from shardfmt.read.reader import Reader
from shardfmt.read.scan import count, passing, stored_range
from shardfmt.read.selection import Selection

_FLAGS_AT_ONCE = 2**22
_WHERE = "select() takes a flag for each sample, positions, or a pyarrow.compute expression"


def select(reader: Reader, where: Any) -> Reader:
    if isinstance(where, pc.Expression):
        # Imported here, since Arrow's engine loads pandas, which takes half a second.
        from shardfmt.read.expression import Condition

        condition = Condition(where, reader)
        columns = reader.chosen_columns(condition.columns)
        chosen = passing(reader, columns, condition.key, condition.holds)
        return _view(reader, chosen, f"No sample passes {where!s:.200}")
    if isinstance(where, slice):
        where = range(count(reader))[where]
    if (
        isinstance(where, range)
        and where.step == 1
        and 0 <= where.start < where.stop <= count(reader)
    ):
        rows = stored_range(reader, where.start, where.stop)
        chosen = (selection_of(reader) & Selection.first(rows.stop)) - Selection.first(rows.start)
        return _view(reader, chosen, "The range is empty")
    values = _as_array(where)
    if values.dtype == bool:
        return _view(reader, Selection.of_flags(_stored_flags(reader, values)), "No flag is true")
    positions = _stored_positions(reader, values)
    chosen = Selection.of_positions(positions)
    if chosen.count < len(positions):
        warnings.warn(
            f"The {len(positions):,} positions name only {chosen.count:,} different samples, and a "
            'view has each sample once. To repeat samples, use Mix(..., by="repeats").',
            stacklevel=3,
        )
    return _view(reader, chosen, "No positions are given")


def exclude(reader: Reader, ids: Iterable[str]) -> Reader:
    unwanted = IdSet(ids)
    kept = passing(reader, [], f"not {unwanted.digest}", lambda _, table: ~unwanted.holds(table))
    return _view(reader, kept, "Every sample has one of the excluded ids")


def join(first: Reader, second: Reader, columns: Iterable[str] | None) -> Reader:
    ours, theirs, added = (
        first.store.location,
        second.store.location,
        second.chosen_columns(columns),
    )
    if clashing := [name for name in added if name in first.schema.names]:
        others = [name for name in added if name not in clashing]
        fix = f"Pass columns={others!r:.300} to join the rest" if others else "Rename them in one"
        raise UsageError(f"{ours} and {theirs} both have {options.quoted(clashing)}.\n{fix}.")
    # A view can also be joined with what its whole dataset could be joined with.
    has_all = second.selection is None and len(second) == len(first)
    compared = with_selection(first, None) if has_all else first
    if difference := first_difference(compared, second):
        position, *ids = difference
        here, there = (f"has the id {each}" if each else "is missing" for each in ids)
        sizes = f" They have {count(compared):,} and {count(second):,} samples."
        raise UsageError(
            f"{ours} and {theirs} cannot be joined: sample {position:,} {here} in the first, but "
            f"{there} in the second.{sizes if count(compared) != count(second) else ''}\nWrite the "
            f"second with the first's {types.ID!r} in each record, in the same order. Ranks get "
            "their parts in that order from column(), or from a stream with shuffle=False and "
            "lanes=world_size. Leave out a stream's filler, whose '__index__' is -1."
        )
    pairing = Pairing(selection_of(compared), selection_of(second))
    is_in_step = len(first) == len(second) and pairing.ours.digest == pairing.theirs.digest
    joined = JoinedColumns(first, second, added, None if is_in_step else pairing)
    return JoinedReader(first, second, joined, added)


def selection_of(reader: Reader) -> Selection:
    return reader.selection or Selection.first(len(reader))


def _view(reader: Reader, chosen: Selection, if_empty: str) -> Reader:
    if not chosen.count:
        raise UsageError(
            f"{if_empty}, so the selection from {reader.store.location} is empty.\n"
            f"Keep at least one of its {count(reader):,} samples."
        )
    return with_selection(reader, chosen if chosen.count < len(reader) else None)


def _as_array(where: Any) -> Array:
    """Flags or whole numbers, in one dimension."""
    if isinstance(where, pa.Array | pa.ChunkedArray) and where.type == pa.bool_():
        where = where.fill_null(False)  # As in Arrow's own filters.
    elif isinstance(where, np.ma.MaskedArray) and where.dtype == bool:
        where = where.filled(False)
    elif isinstance(where, range):
        where = np.arange(where.start, where.stop, where.step)
    elif isinstance(where, Iterator | set | frozenset):
        where = list(where)
    try:
        values = np.asarray(where)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{_WHERE}, but this is no array of them: {error}") from None
    if values.ndim == 1 and values.dtype.kind in "biu":
        return values
    if values.shape == (0,):
        return values.astype(np.int64)
    if values.ndim == 1 and isinstance(values[0], str):
        raise UsageError(f"{_WHERE}. To keep some ids, pass pc.field({types.ID!r}).isin(ids).")
    if values.ndim:
        raise UsageError(f"{_WHERE}, not {values.dtype} values of the shape {values.shape}.")
    raise UsageError(f"{_WHERE} such as pc.field('score') > 0.5, not {where!r:.60}.")


def _stored_flags(reader: Reader, mask: Flags) -> Iterator[Flags]:
    """A flag for each stored sample, from one for each sample of a view."""
    if len(mask) != count(reader):
        raise UsageError(
            f"The mask has {len(mask):,} flags, but {_shown(reader)} has {count(reader):,} samples."
            "\nGive one flag for each sample, or give positions."
        )
    selection, done = selection_of(reader), 0
    for start in range(0, len(reader), _FLAGS_AT_ONCE):
        flags = selection.flags(start, min(start + _FLAGS_AT_ONCE, len(reader)))
        used = int(np.count_nonzero(flags))
        flags[flags] = mask[done : done + used]
        done += used
        yield flags


def _stored_positions(reader: Reader, numbers: Array) -> Ints:
    size = count(reader)
    low, high = int(numbers.min(initial=0)), int(numbers.max(initial=0))
    if len(numbers) == size > 2 and low >= 0 and high <= 1:
        raise UsageError(
            f"These {size:,} numbers are all 0 or 1, and would be taken as positions.\n"
            "For a mask, give booleans, as in numbers != 0."
        )
    if len(numbers) and (high >= size or low < -size):
        raise UsageError(
            f"There is no sample {high if high >= size else low:,}: {_shown(reader)} has {size:,}."
        )
    positions = numbers.astype(np.int64) % max(1, size)
    return reader.selection.positions(positions) if reader.selection else positions


def _shown(reader: Reader) -> str:
    return f"this view of {reader.store.location}" if reader.selection else reader.store.location
