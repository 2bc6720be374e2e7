"""Sorting a dataset's columns by what they are to its tokens, from its metadata alone."""

import re
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pyarrow import types as pt

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.format import label_columns, types
from shardfmt.format.label_columns import LABELS, MASKS, PADDING, POSITIONS, TARGETS, USUAL_TOKENS
from shardfmt.format.types import LOSS_MASK
from shardfmt.plan.layouts import Pack, Pad
from shardfmt.read.reader import Reader

BUILT = ("input_ids", PADDING, POSITIONS, LABELS)
"""The keys that a layout builds. A stored column of such a name is never passed on as it is."""

_LIKE_A_MASK = re.compile(r"(response|assistant|answer|completion|labels?|target|train)_masks?")


@dataclass(frozen=True)
class TokenColumns:
    """The columns of one dataset that a layout reads.

    The user's `columns` choose what is delivered. What a record says about its labels and bounds
    holds whatever they choose, unless the layout is told to `ignore` it.
    """

    reader: Reader
    tokens: str
    chosen: tuple[str, ...]
    is_named: bool
    """Whether the user has named the `chosen` columns. Otherwise they are all there are."""
    alongside: tuple[str, ...]
    """Chosen columns with a value for each token, which go to the batch as they are."""
    others: tuple[str, ...]
    """Chosen columns that have a value for each sample, or lists with lengths of their own."""
    masks: tuple[str, ...]
    """The masks that say which tokens to train on."""
    stated: tuple[str, ...]
    """The per-token columns among `labels`, `attention_mask`, `position_ids` and `seq_idx`."""
    sequences: tuple[str, ...]
    """The columns with the lengths or offsets of the sequences in each sample."""
    masks_of_own_labels: tuple[str, ...]
    has_own_labels: bool
    """Whether `labels` are lists that do not pair with the tokens, as a translation's don't."""
    pad_id: int
    filler_id: int
    """The one token of a filler row."""

    @property
    def states_labels(self) -> bool:
        return bool(self.masks) or LABELS in self.stated

    @property
    def per_token(self) -> tuple[str, ...]:
        """All the columns to read that pair with the tokens, and the tokens."""
        return tuple(dict.fromkeys([self.tokens, *self.alongside, *self.masks, *self.stated]))

    @property
    def per_sample(self) -> tuple[str, ...]:
        """All the other columns to read."""
        return tuple(dict.fromkeys([*self.others, *self.sequences, *self.masks_of_own_labels]))

    def for_keys(self, keys: tuple[str, ...], others: tuple[str, ...]) -> "TokenColumns":
        """Only what it takes to build these keys and to deliver these `others`."""
        needed = replace(self, others=others)
        if LABELS not in others:
            needed = replace(needed, masks_of_own_labels=())
        if LABELS not in keys or LABELS in others:
            stated = tuple(name for name in self.stated if name != LABELS)
            needed = replace(needed, masks=(), stated=stated)
        return replace(needed, stated=(), sequences=()) if keys == ("input_ids",) else needed

    def number_type(self, name: str) -> np.dtype[Any] | None:
        """The type of a column's numbers, if it is read and holds numbers or lists of them."""
        schema = self.reader.schema
        if name not in (*self.per_token, *self.per_sample) or name not in schema.names:
            return None
        kind = schema.field(name).type
        item = kind.value_type if types.is_list(kind) else kind
        return types.numpy_type(item) if types.is_number(item) else None

    def mismatch(self, name: str) -> str:
        """Why a column does not pair with the tokens, for a message."""
        if name not in self.reader.manifest.lists:
            kind = types.describe(self.reader.schema.field(name).type)
            return f"it holds {kind}, and not lists of numbers"
        return _first_difference(self.reader, name, self.tokens)[0]

    def pairs(self, name: str) -> bool:
        return _pairs(self.reader, name, self.tokens)


def token_columns(
    reader: Reader, layout: Pack | Pad, chosen: tuple[str, ...], is_named: bool
) -> TokenColumns:
    tokens, lists = _token_column(reader, layout), reader.manifest.lists
    present = [name for name in reader.schema.names if name not in (*layout.ignore, tokens)]
    chosen = tuple(name for name in chosen if name not in (tokens, LOSS_MASK))
    paired = [name for name in lists if _pairs(reader, name, tokens)]
    masks = [n for n in present if n == layout.loss_mask or (n in MASKS and n in lists)]
    has_own_labels = LABELS in present and LABELS in lists and LABELS not in paired
    of_own_labels = [name for name in masks if has_own_labels and _pairs(reader, name, LABELS)]
    masks = [n for n in masks if n == layout.loss_mask or not _belongs_elsewhere(reader, n, tokens)]
    stated = (LABELS, PADDING, POSITIONS, label_columns.SEQUENCE_NUMBERS)
    # Lengths of sequences describe the usual column of tokens, if there is one.
    is_main = tokens in USUAL_TOKENS or not any(name in lists for name in USUAL_TOKENS)
    sequences = (label_columns.SEQUENCE_LENGTHS, label_columns.SEQUENCE_OFFSETS) if is_main else ()
    others = (name for name in chosen if name not in paired and (is_named or name in TARGETS))
    tokenizer = reader.manifest.tokenizer
    pad_id = layout.pad_id if layout.pad_id is not None else tokenizer.pad_id if tokenizer else 0
    return TokenColumns(
        reader=reader,
        tokens=tokens,
        chosen=chosen,
        is_named=is_named,
        alongside=tuple(name for name in chosen if name in paired and name not in BUILT),
        others=tuple(name for name in others if name in present or name not in BUILT),
        masks=tuple(masks),
        stated=tuple(name for name in stated if name in present and name in paired),
        sequences=tuple(name for name in sequences if name in present and name in lists),
        masks_of_own_labels=tuple(of_own_labels),
        has_own_labels=has_own_labels,
        pad_id=pad_id,
        filler_id=tokenizer.eos_id if tokenizer else pad_id,
    )


def check_columns(columns: TokenColumns, layout: Pack | Pad) -> None:
    """Refuse what cannot become a tensor, and warn of a column that does not pair."""
    read = (*columns.per_token, *columns.per_sample)
    reader, where = columns.reader, columns.reader.store.location
    for name in columns.masks:
        if not columns.pairs(name):
            raise UsageError(
                f"{name!r} in {where} does not fit {columns.tokens!r}: {columns.mismatch(name)}.\n"
                "Write the data again with a flag for every token, or keep the samples that have "
                "no mask in a dataset of their own, and use a Mix. To train on all tokens, pass "
                f"ignore=[{name!r}] to the layout."
            )
    for name in read:
        if name in reader.manifest.lists and reader.manifest.lists[name].null_items:
            raise UsageError(
                f"The lists in {name!r} of {where} hold nulls, which a tensor cannot. Replace "
                "them, or leave the column out with columns= and the layout's ignore=."
            )
    builds_labels = not layout.keys or LABELS in layout.keys
    for name in columns.alongside if builds_labels and not columns.states_labels else ():
        if _LIKE_A_MASK.fullmatch(name) and name not in layout.ignore:
            _warn(
                f"{name!r} in {where} looks like a mask, but decides no labels. Pass "
                f"loss_mask={name!r} to the layout, or else ignore=[{name!r}]."
            )
    ragged = reader.ragged_columns()
    for name in reader.schema.names:
        if name in layout.ignore or name in columns.sequences or columns.pairs(name):
            continue
        if _states_something_unread(columns, layout, name):
            _warn(
                f"{name!r} in {where} is not obeyed, as it does not fit {columns.tokens!r}: "
                f"{columns.mismatch(name)}. If that is right, pass ignore=[{name!r}] to the layout."
            )
        elif name in columns.chosen and name in ragged:
            fault, mostly_pairs = _first_difference(reader, name, columns.tokens)
            if mostly_pairs:
                fate = "padded on its own" if name in read else "left out of the batches"
                _warn(f"{name!r} mostly has a value for each token, but {fault}. It is {fate}.")


def _states_something_unread(columns: TokenColumns, layout: Pack | Pad, name: str) -> bool:
    """Whether a column that does not pair with the tokens has a name that should be obeyed."""
    reader, kind = columns.reader, columns.reader.schema.field(name).type
    if not len(reader) or pt.is_null(kind):
        return False
    if name in (PADDING, POSITIONS):
        return not _belongs_elsewhere(reader, name, columns.tokens)
    if name in reader.manifest.lists or (layout.keys and LABELS not in layout.keys):
        return False  # Such lists are obeyed or refused, if labels are built at all.
    # One number, as `labels`, is a class.
    return name in MASKS or (
        name == LABELS and name not in columns.others and not types.is_number(kind)
    )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)


def _pairs(reader: Reader, name: str, tokens: str) -> bool:
    """Whether every sample has one value in `name` for each token."""
    return name in reader.manifest.lists and reader.manifest.same_lengths(name, tokens)


def _belongs_elsewhere(reader: Reader, name: str, tokens: str) -> bool:
    """Whether a mask or the like describes another column of tokens, such as `completion_ids`."""
    if name not in reader.manifest.lists or _pairs(reader, name, tokens):
        return False
    others = set(reader.manifest.lists).difference([name, PADDING, POSITIONS, *MASKS])
    has_owner = any(_pairs(reader, name, n) and _holds_integers(reader, n) for n in others)
    return has_owner and not _first_difference(reader, name, tokens)[1]


def _holds_integers(reader: Reader, name: str) -> bool:
    return bool(pt.is_integer(reader.schema.field(name).type.value_type))


def _first_difference(reader: Reader, name: str, tokens: str) -> tuple[str, bool]:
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
    lists = [n for n in reader.manifest.lists if _holds_integers(reader, n)]
    wanted = USUAL_TOKENS if layout.column is None else (layout.column,)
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
