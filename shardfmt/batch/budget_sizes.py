"""Reading and checking the sizes that a `Budget` counts."""

import functools

import numpy as np
import pyarrow as pa
from pyarrow import types as pt

from shardfmt import options
from shardfmt.batch.measure import Measure
from shardfmt.batch.token_names import tokenised_columns
from shardfmt.errors import UsageError
from shardfmt.format import arrays, types
from shardfmt.format.arrays import Array, Flags, Ints
from shardfmt.format.checksums import digest
from shardfmt.format.label_columns import USUAL_TOKENS
from shardfmt.format.token_columns import ids_of, is_mask
from shardfmt.plan.counts import Losses
from shardfmt.plan.rules import BudgetRules, Rules
from shardfmt.read.reader import Reader
from shardfmt.read.scan import derived
from shardfmt.read.selection import Selection


def sized(rules: Rules, reader: Reader, measure: Measure) -> Rules:
    """The rules for one source. Under a budget, they know each sample's size.

    Every rank checks every sample here, so a bad size stops them all before the first batch.
    Samples that `overlong="drop"` leaves out are taken out of `measure`, and counted there.
    """
    if not isinstance(rules, BudgetRules):
        return rules
    if not len(reader):
        return rules.with_values(np.zeros(0))
    name, widths = rules.budget.column, measure.widths(rules.budget.limit)
    if name and name not in reader.schema.names and ids_of(name) in tokenised_columns(reader):
        name = ids_of(name)  # As in a layout, a field's name stands for its tokens.
    if counted := [column for column in widths if name in (None, column)]:
        values = functools.reduce(np.maximum, (widths[column] for column in counted))
        is_stored = False
    elif rules.layout is not None and name in (None, measure.name):
        return rules
    else:
        counted = [column := _column(reader, name)]
        if column in reader.manifest.lists:
            values = reader.all_lengths(column)
        else:
            values = derived(reader, [column], "budget", _as_floats)
        is_stored = measure.leads(reader.owner_of(column))
        measure.is_joined |= not is_stored
    _check(rules, reader, measure, " or ".join(map(repr, counted)), values)
    return rules.with_values(values, "" if is_stored else digest(values.tobytes()))


def _column(reader: Reader, name: str | None) -> str:
    """The named column, or else that of the tokens."""
    usable = [f.name for f in reader.schema if f.name in reader.manifest.lists or _is_size(f.type)]
    wanted = USUAL_TOKENS if name is None else (name,)
    for column in wanted:
        if column in usable and (name or column in reader.manifest.lists):
            return column
    if name is None:
        fault = f"has {'several columns' if tokenised_columns(reader) else 'no column'} of tokens"
    elif name in reader.schema.names:
        fault = f"has {reader.schema.field(name).type} in {name!r}, and not numbers"
    else:
        fault = f"has no column {name!r}"
    fix = "Convert it with a column of sizes, or join one to it"
    if usable := [column for column in usable if not is_mask(column)]:
        fix = f"Pass Budget(..., column=) with one of {options.quoted(usable)}"
    if name in reader.schema.names and types.is_text(reader.schema.field(name).type):
        fix += ". If the text spells numbers, as in a CSV file, convert with --schema (schema=)"
    raise UsageError(
        f"A Budget needs each sample's size, but {reader.store.location} {fault}.\n{fix}."
    )


def _is_size(kind: pa.DataType) -> bool:
    return bool(pt.is_integer(kind) or pt.is_floating(kind) or pt.is_decimal(kind))


def _as_floats(table: pa.Table) -> Array:
    """A table's one column, with NaN for null."""
    column = table.column(0).combine_chunks()
    kind = pa.float32() if column.type in (pa.float16(), pa.float32()) else pa.float64()
    values = arrays.to_numpy(column.cast(kind, safe=False))
    return np.where(arrays.null_mask(column), values.dtype.type("nan"), values)


def _check(rules: BudgetRules, reader: Reader, measure: Measure, what: str, values: Array) -> None:
    def selected(flags: Flags) -> Ints:
        found = np.flatnonzero(flags)
        return found[measure.selection.contains(found)] if measure.selection else found

    where, limit = reader.store.location, rules.budget.limit
    if len(bad := selected(~(values >= 0))):
        value = "null or NaN" if np.isnan(values[bad[0]]) else values[bad[0]]
        raise UsageError(
            f"{what} is {value} in sample {bad[0]} of {where}, but a Budget needs a size of 0 or "
            f"more. In all, {len(bad):,} are null, NaN or negative.\n"
            "Mend the data, or leave those samples out with select()."
        )
    if not len(over := selected(np.greater(values, limit, signature="dd->?"))):
        return
    if rules.layout is not None and rules.overlong == "drop":
        _drop(measure, over, len(reader))
        return
    fix = "or leave those samples out with select()"
    if rules.layout is not None:
        fix = 'or pass overlong="drop" to Pad, since such a sample cannot be cut to fit'
    raise UsageError(
        f"Sample {over[0]} of {where} has a size of {values[over[0]]:,} in {what}, but the Budget "
        f"is {limit:,}. In all, {len(over):,} are too large, with up to {values[over].max():,}.\n"
        f"Raise the budget, {fix}."
    )


def _drop(measure: Measure, samples: Ints, stored: int) -> None:
    kept = measure.selection or Selection.first(stored)
    measure.selection = kept - Selection.of_positions(samples)
    tokens = int(measure.lengths()[samples].sum(dtype=np.int64))
    measure.losses = measure.losses.after(Losses(len(samples), dropped_tokens=tokens))
