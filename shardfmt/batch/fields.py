"""`Field`: one of several token columns that `Pad` takes, with its keys, limit and masks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from shardfmt import options
from shardfmt.batch.column_checks import check_mask, check_no_nulls, values_for_tokens
from shardfmt.batch.columns import Names, misfit, pairs
from shardfmt.batch.keys import TRAINED
from shardfmt.batch.sample_values import read_now
from shardfmt.batch.token_names import column_named, holds_documents, token_column_names
from shardfmt.batch.token_reader import signed, whole_numbers
from shardfmt.errors import UsageError
from shardfmt.format import arrays, label_columns
from shardfmt.format.arrays import Array, Ints
from shardfmt.format.label_columns import LABELS, NAMED_MASKS, PADDING, POSITIONS, USUAL_TOKENS
from shardfmt.format.token_columns import INPUT_IDS, is_mask
from shardfmt.format.trained import prefix_of, stating_columns, trained_flags
from shardfmt.plan.layouts import Limit, Pad
from shardfmt.read.reader import Reader

_BOUNDS = (
    label_columns.SEQUENCE_NUMBERS,
    label_columns.SEQUENCE_LENGTHS,
    label_columns.SEQUENCE_OFFSETS,
)


@dataclass(frozen=True)
class Sequences:
    """A field's tokens in some samples. Each sample has one sequence, or a list of documents."""

    counts: Ints
    """The sequences of each sample."""
    lengths: Ints
    """The tokens of each sequence."""
    per_token: dict[str, Array]
    """All their values end to end, under the names that `per_token_key` takes."""


@dataclass(frozen=True)
class Field:
    """One column of tokens in a `Pad` of several, with its keys, its limit and its masks."""

    reader: Reader
    column: str
    prefix: str
    """What its keys begin with, such as "chosen_"."""
    is_target: bool
    """Whether its only key is `labels`."""
    layout: Pad
    """The layout as it holds for this column alone, with its own limit."""
    stated: Mapping[str, str]
    """The columns with its masks, labels and positions, and the role of each."""
    alongside: Names
    """Further columns with a value for each of its tokens, which go to the batch as they are."""

    @property
    def holds_documents(self) -> bool:
        return holds_documents(self.reader, self.column)

    @property
    def states_labels(self) -> bool:
        return any(role not in (PADDING, POSITIONS) for role in self.stated.values())

    @property
    def columns(self) -> Names:
        return self.column, *self.stated, *self.alongside

    def sequences(self, samples: pa.StructArray, indices: Ints) -> Sequences:
        """Its tokens in some samples, whole, and what the samples state about them."""
        counts, lengths, tokens = split_sequences(samples.field(self.column))
        if tokens.null_count:
            raise UsageError(
                f"The lists in {self.column!r} of {self.reader.store.location} hold nulls, which a "
                "tensor cannot. Replace them."
            )

        def values(name: str) -> Array:
            lists = read_now(self.reader, name, samples.field(name))
            found = values_for_tokens(lists, lengths, indices, self.reader, name, self.column)
            return signed(self.reader, name, found)

        per_token = {name: values(name) for name in self.alongside}
        per_token[INPUT_IDS] = signed(self.reader, self.column, arrays.to_numpy(tokens))
        masks = {}
        for name, role in self.stated.items():
            stated = values(name)
            if role not in (LABELS, POSITIONS):
                masks[name] = stated
            if role == LABELS:
                per_token[role] = stated
            elif role in (PADDING, POSITIONS):
                per_token[role] = whole_numbers(self.reader, name, stated)
        if masks:
            per_token[TRAINED] = trained_flags(masks, len(tokens))
        return Sequences(counts, lengths, per_token)


def split_sequences(column: pa.Array) -> tuple[Ints, Ints, pa.Array]:
    """How many sequences each sample has, how many tokens each sequence has, and all tokens."""
    lengths, items = arrays.split_list(column)
    if isinstance(items.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return lengths, *arrays.split_list(items)
    return np.ones_like(lengths), lengths, items


def takes_fields(reader: Reader, layout: Pad) -> bool:
    """Whether a layout asks more of a dataset than one sequence a sample, under the usual keys."""
    first, *further = token_column_names(reader, layout)
    has_own_limits = isinstance(layout.length or layout.max_length, Mapping)
    return bool(further or layout.target or has_own_limits) or holds_documents(reader, first)


def fields_of(reader: Reader, layout: Pad, chosen: Names) -> list[Field]:
    """The fields of one source, checked. `chosen` are the columns that may be delivered."""
    columns = token_column_names(reader, layout)
    _check_has_meaning(reader, layout, columns)
    target = _target_among(columns, reader, layout)
    inputs = [column for column in columns if column != target]
    if not inputs:
        raise UsageError(
            f"Pad finds only the target {target!r} in {reader.store.location}.\n"
            "Name the model's input with Pad(column=)."
        )
    # A name that begins like a field's is that field's, before it is that of `input_ids`.
    free = [name for name in reader.schema.names if name not in columns]
    fields = {}
    for column in sorted(columns, key=lambda column: -len(prefix_of(column))):
        is_target = column == target
        stated = _stated_for(column, reader, layout, columns)
        own = [n for n in free if n.startswith(prefix_of(column)) and pairs(reader, n, column)]
        free = [name for name in free if name not in own]
        built = {*stating_columns(column), prefix_of(column) + POSITIONS, *stated}
        alongside = [n for n in own if n in chosen and n not in built and not is_mask(n)]
        fields[column] = Field(
            reader,
            column,
            prefix="" if is_target or len(inputs) == 1 else prefix_of(column),
            is_target=is_target,
            layout=_alone(column, reader, layout),
            stated=stated,
            alongside=tuple(alongside),
        )
        check_no_nulls(reader, fields[column].columns)
    _check_masks_are_obeyed(reader, layout, list(fields.values()))
    return [fields[column] for column in columns]


def _target_among(columns: Names, reader: Reader, layout: Pad) -> str | None:
    if layout.target:
        return column_named(reader, layout, layout.target)
    usual = ["labels_"] if layout.column else ["labels_", "target_"]
    found = [column for prefix in usual for column in columns if prefix_of(column) == prefix]
    return found[0] if found and len(columns) > 1 else None


def _alone(column: str, reader: Reader, layout: Pad) -> Pad:
    def own(limit: Limit) -> int | None:
        if not isinstance(limit, Mapping):
            return limit
        return {column_named(reader, layout, name): n for name, n in limit.items()}.get(column)

    return replace(layout, length=own(layout.length), max_length=own(layout.max_length))


def _stated_for(column: str, reader: Reader, layout: Pad, columns: Names) -> dict[str, str]:
    """The columns that are named after this one, and masks of no field that pair with it."""
    lists = [name for name in reader.manifest.lists if name not in (*layout.ignore, *columns)]
    shared = [name for name in lists if name in (*NAMED_MASKS, layout.loss_mask)]
    stated = {name: name for name in shared if _fits(reader, name, column)}
    named = stating_columns(column) | {prefix_of(column) + POSITIONS: POSITIONS}
    for name in filter(reader.schema.names.__contains__, (*named, *NAMED_MASKS)):
        if name not in (*layout.ignore, *columns) and holds_documents(reader, name):
            raise UsageError(
                f"{name!r} in {reader.store.location} has a list for each document, which Pad "
                f"cannot obey.\nIf all tokens count, pass ignore=[{name!r}] to Pad."
            )
    stated |= {name: role for name, role in named.items() if name in lists and name not in shared}
    for name, role in stated.items():
        if role not in (LABELS, POSITIONS):
            check_mask(reader, name, column)
        elif not pairs(reader, name, column):
            raise UsageError(
                f"{name!r} in {reader.store.location} does not have a value for each token of "
                f"{column!r}.\nMend the data, or pass ignore=[{name!r}] to Pad."
            )
    return stated


def _fits(reader: Reader, mask: str, column: str) -> bool:
    return column in reader.manifest.lists and misfit(reader, mask, column) is None


def _check_has_meaning(reader: Reader, layout: Pad, columns: Names) -> None:
    where = reader.store.location
    if layout.overlong == "split":
        raise UsageError(
            f'overlong="split" would part the tokens of {options.quoted(columns)} in {where}, '
            'which belong in one row.\nPass overlong="truncate", "drop" or "error".'
        )
    bounds = [name for name in _BOUNDS if name in reader.manifest.lists]
    bounds = [name for name in bounds if name not in layout.ignore]
    if bounds and any(column in USUAL_TOKENS for column in columns):
        raise UsageError(
            f"{bounds[0]!r} in {where} marks several sequences in a sample, which Pad cannot keep "
            f"apart.\nIf it does not matter, pass ignore=[{bounds[0]!r}] to Pad."
        )


def _check_masks_are_obeyed(reader: Reader, layout: Pad, fields: list[Field]) -> None:
    """A mask of no field in particular must fit some column of tokens, though perhaps not ours."""
    obeyed = {name for field in fields for name in field.stated}
    for name in filter(None, (*NAMED_MASKS, layout.loss_mask)):
        if name not in reader.schema.names or name in (*obeyed, *layout.ignore):
            continue
        others = set(reader.manifest.lists).difference([name])
        if name == layout.loss_mask or not any(pairs(reader, name, each) for each in others):
            raise UsageError(
                f"{name!r} in {reader.store.location} has a value for each token of none of "
                f"{options.quoted(field.column for field in fields)}.\n"
                f"Mend the data, or pass ignore=[{name!r}] to Pad."
            )
