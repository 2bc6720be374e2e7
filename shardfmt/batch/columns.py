"""Which columns a layout reads, and which keys it builds from them."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types as pt

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.format.types import LOSS_MASK, with_large_offsets
from shardfmt.plan.layouts import Pack, Pad
from shardfmt.read.reader import Reader

IGNORE = -100
"""The label that torch's losses leave out."""

BUILT = ("input_ids", "attention_mask", "position_ids", "labels")
TARGETS = ("labels", "label")

_USUAL_NAMES = ("input_ids", "tokens", "token_ids")


@dataclass(frozen=True)
class TokenColumns:
    tokens: str
    paired: tuple[str, ...]
    """Other columns with a value for each token."""
    others: tuple[str, ...]
    keys: tuple[str, ...]
    pad_id: int
    special_id: int
    """The one token of a filler row."""

    @property
    def alongside(self) -> tuple[str, ...]:
        """The paired columns that go to the batch as they are."""
        return tuple(name for name in self.paired if name not in (*BUILT, LOSS_MASK))


def token_columns(
    reader: Reader, layout: Pack | Pad, columns: Iterable[str] | None
) -> TokenColumns:
    manifest, tokens = reader.manifest, _token_column(reader, layout)
    chosen = [name for name in reader.chosen_columns(columns) if name not in (tokens, LOSS_MASK)]
    has_mask = LOSS_MASK in manifest.lists
    paired = [n for n in chosen if n in manifest.lists and manifest.same_lengths(n, tokens)]
    others = [n for n in chosen if n not in paired and (columns is not None or n in TARGETS)]
    if isinstance(layout, Pack):
        keys = layout.keys or ("input_ids", "position_ids", "labels")
        if columns is None:
            others = [
                name
                for name in others
                if name == "labels" and name in keys and name in manifest.lists
            ]
        if others:
            name, usable = others[0], [tokens, *paired]
            fault = (
                _difference(reader, name, tokens)[0] if name in manifest.lists else "it is no list"
            )
            raise UsageError(
                f"{name!r} in {reader.store.location} cannot be packed beside {tokens!r}: "
                f"{fault}.\nMend the data, or if it is not needed, pass columns={usable}."
            )
    else:
        has_labels = has_mask or "labels" in chosen
        keys = layout.keys or ("input_ids", "attention_mask", *["labels"] * has_labels)
        others = [
            name for name in others if name not in BUILT or (name == "labels" and name in keys)
        ]
    for name in reader.ragged_columns().intersection(chosen).difference(paired):
        fault, mostly_pairs = _difference(reader, name, tokens)
        if mostly_pairs:
            fate = "padded on its own" if name in others else "left out of the batches"
            message = f"{name!r} mostly has a value for each token, but {fault}. It is {fate}."
            warnings.warn(message, stacklevel=2)
    if has_mask and "labels" in keys:  # Whatever `columns` says, or everything would be trained on.
        paired.append(_checked_mask(reader, tokens))
    for name in (tokens, *paired, *others):
        if name in manifest.lists and manifest.lists[name].null_items:
            raise UsageError(
                f"The lists in {name!r} of {reader.store.location} hold nulls, which a tensor "
                "cannot. Replace them, or leave the column out with columns=."
            )
    facts = manifest.tokenizer
    pad_id = layout.pad_id if layout.pad_id is not None else facts.pad_id if facts else 0
    special_id = facts.eos_id if facts else pad_id
    return TokenColumns(tokens, tuple(paired), tuple(others), tuple(keys), pad_id, special_id)


def token_type(reader: Reader, columns: TokenColumns) -> pa.StructType:
    """The type that a layout reads its columns as."""
    kinds = dict(zip(reader.schema.names, reader.schema.types, strict=True))
    if columns.tokens not in reader.manifest.lists:  # No sample has a token.
        kinds[columns.tokens] = pa.list_(pa.int64())
    names = (columns.tokens, *columns.paired, *columns.others)
    return with_large_offsets(pa.struct({name: kinds[name] for name in names}))


def holding(dtype: np.dtype[Any], *numbers: int) -> np.dtype[Any]:
    """A type for values of `dtype` that holds these numbers too."""
    if dtype.kind == "f":
        return dtype
    wider = np.result_type(dtype, *(np.min_scalar_type(number) for number in numbers if number))
    return np.dtype(np.int64) if wider.kind == "f" else wider


def _checked_mask(reader: Reader, tokens: str) -> str:
    if not reader.manifest.same_lengths(LOSS_MASK, tokens):
        raise UsageError(
            f"{LOSS_MASK!r} in {reader.store.location} does not fit {tokens!r}: "
            f"{_difference(reader, LOSS_MASK, tokens)[0]}.\nWrite the data again with a flag for "
            "every token, or leave labels out with the layout's keys=."
        )
    return LOSS_MASK


def _difference(reader: Reader, name: str, tokens: str) -> tuple[str, bool]:
    """Where two columns first differ in length, and whether they mostly agree around there."""
    first = 0
    for part in reader.manifest.lengths:
        if part.columns.get(name) != part.columns.get(tokens):
            break
        first += part.samples
    ours, theirs = reader.lengths_in(part, name), reader.lengths_in(part, tokens)
    row = int(np.argmax(ours != theirs))
    fault = f"sample {first + row} has {ours[row]} values for {theirs[row]} tokens"
    return fault, first + int(np.count_nonzero(ours == theirs)) >= (first + part.samples) / 2


def _token_column(reader: Reader, layout: Pack | Pad) -> str:
    schema, name = reader.schema, type(layout).__name__
    lists = [n for n in reader.manifest.lists if pt.is_integer(schema.field(n).type.value_type)]
    wanted = _USUAL_NAMES if layout.column is None else (layout.column,)
    for column in wanted:
        if column in lists or not len(reader):
            return column
        if column in schema.names and _holds_nothing(reader, column):
            return column
    if lists:
        fix = f"Pass {name}(..., column=) with one of {options.quoted(lists)}"
    else:
        fix = "Convert the text with --tokenizer (tokenizer=), or pass layout=None for samples"
    raise UsageError(
        f"{name} needs a column of token ids, but {reader.store.location} has no lists of "
        f"integers named {' or '.join(map(repr, wanted))}. Its columns are "
        f"{options.quoted(schema.names)}.\n{fix}."
    )


def _holds_nothing(reader: Reader, column: str) -> bool:
    """Whether all of a column's lists are empty, so that no value gave it a type."""
    kind = reader.schema.field(column).type
    no_items = not any(column in part.columns for part in reader.manifest.lengths)
    return bool(pt.is_list(kind) and pt.is_null(kind.value_type) and no_items)
