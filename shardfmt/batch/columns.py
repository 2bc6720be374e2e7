"""Sorting a dataset's columns by what they are to its tokens, from its metadata alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pyarrow import types as pt

from shardfmt.batch.token_names import tokenised_columns
from shardfmt.format import label_columns, types
from shardfmt.format.label_columns import LABELS, MASKS, PADDING, POSITIONS, TARGETS, USUAL_TOKENS
from shardfmt.format.token_columns import is_mask, mask_of
from shardfmt.plan.layouts import Pack, Pad
from shardfmt.read.reader import Reader
from shardfmt.read.trained_share import is_selected

Names = tuple[str, ...]

BUILT = ("input_ids", PADDING, POSITIONS, LABELS)
"""The keys that a layout builds. A stored column of such a name is never passed on as it is."""

_STATING = (LABELS, PADDING, POSITIONS, label_columns.SEQUENCE_NUMBERS)
_SEQUENCES = (label_columns.SEQUENCE_LENGTHS, label_columns.SEQUENCE_OFFSETS)


@dataclass(frozen=True)
class TokenColumns:
    """The columns of one dataset that a layout reads.

    The user's `columns` choose what is delivered. What a record says about its labels and bounds
    holds whatever they choose, unless the layout is told to `ignore` it.
    """

    reader: Reader
    tokens: str
    chosen: Names
    is_named: bool
    """Whether the user has named the `chosen` columns. Otherwise they are all there are."""
    pad_id: int
    filler_id: int
    """The one token of a filler row."""
    alongside: Names = ()
    """Chosen columns with a value for each token, which go to the batch as they are."""
    others: Names = ()
    """Chosen columns that have a value for each sample, or lists with lengths of their own."""
    masks: Names = ()
    """The masks that say which tokens to train on."""
    stated: Names = ()
    """The per-token columns among `labels`, `attention_mask`, `position_ids` and `seq_idx`."""
    sequences: Names = ()
    """The columns with the lengths or offsets of the sequences in each sample."""
    has_own_labels: bool = False
    """Whether `labels` are lists that do not pair with the tokens, as a translation's don't."""
    masks_of_own_labels: Names = ()
    of_fields: Names = ()
    """Where a layout takes several columns of tokens: those, and all that pair with them."""

    @property
    def states_labels(self) -> bool:
        return bool(self.masks) or LABELS in self.stated

    @property
    def partial_masks(self) -> Names:
        """The masks that some samples lack. They are read as lists, to tell which samples."""
        return tuple(name for name in self.masks if not self.pairs(name))

    @property
    def per_token(self) -> Names:
        """All the columns to read that pair with the tokens, and the tokens."""
        masks = filter(self.pairs, self.masks)
        return tuple(dict.fromkeys([self.tokens, *self.alongside, *masks, *self.stated]))

    @property
    def per_sample(self) -> Names:
        """All the other columns to read."""
        masks = (*self.partial_masks, *self.masks_of_own_labels)
        return tuple(dict.fromkeys([*self.others, *self.sequences, *masks, *self.of_fields]))

    def for_keys(self, keys: Names, others: Names) -> "TokenColumns":
        """Only what it takes to build these keys, and to deliver those `others` that it has."""
        needed = replace(self, others=tuple(n for n in others if n in self.reader.schema.names))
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
            return _holds_no_numbers(self.reader, name)
        return _first_difference(self.reader, name, self.tokens)[0]

    def pairs(self, name: str) -> bool:
        return pairs(self.reader, name, self.tokens)

    def mostly_pairs(self, name: str) -> bool:
        """Whether a column seems meant to pair with the tokens, though some samples spoil that."""
        if name not in self.reader.ragged_columns() or self.pairs(name):
            return False
        if name in (*self.masks, *tokenised_columns(self.reader)):
            return False
        return _first_difference(self.reader, name, self.tokens)[1]


def token_columns(
    reader: Reader, layout: Pack | Pad, tokens: str, chosen: Names, is_named: bool
) -> TokenColumns:
    """Sort a dataset's columns by what they are to its column `tokens`."""
    lists = reader.manifest.lists
    paired = [name for name in lists if pairs(reader, name, tokens)]
    obeyed = [name for name in reader.schema.names if name not in (*layout.ignore, tokens)]

    # Other tokenised fields may be as long as the tokens by chance, so they come only if named.
    unwanted = (tokens,) if is_named else (tokens, *tokenised_columns(reader))
    chosen = tuple(name for name in chosen if name not in unwanted and not is_mask(name))
    alongside = tuple(name for name in chosen if name in paired and name not in BUILT)
    others = [name for name in chosen if name not in paired and (is_named or name in TARGETS)]
    others = [name for name in others if name in obeyed or name not in BUILT]

    masks = _masks_among(obeyed, reader, layout, tokens)
    has_own_labels = LABELS in obeyed and LABELS in lists and LABELS not in paired
    of_own_labels = tuple(name for name in masks if has_own_labels and pairs(reader, name, LABELS))
    masks = [n for n in masks if n == layout.loss_mask or not belongs_elsewhere(reader, n, tokens)]

    # Lengths of sequences describe the usual column of tokens, if there is one.
    is_main = tokens in USUAL_TOKENS or not any(name in lists for name in USUAL_TOKENS)
    sequences = tuple(name for name in _SEQUENCES if is_main and name in obeyed and name in lists)
    return TokenColumns(
        reader,
        tokens,
        chosen,
        is_named,
        *pad_and_filler_ids(reader, layout),
        alongside=alongside,
        others=tuple(others),
        masks=tuple(masks),
        stated=tuple(name for name in _STATING if name in obeyed and name in paired),
        sequences=sequences,
        has_own_labels=has_own_labels,
        masks_of_own_labels=of_own_labels,
    )


def pad_and_filler_ids(reader: Reader, layout: Pack | Pad) -> tuple[int, int]:
    manifest = reader.manifest
    pad_id = (manifest.pad_id or 0) if layout.pad_id is None else layout.pad_id
    return pad_id, pad_id if manifest.eos_id is None else manifest.eos_id


def pairs(reader: Reader, name: str, tokens: str) -> bool:
    """Whether every sample has one value in `name` for each token."""
    return name in reader.manifest.lists and reader.manifest.same_lengths(name, tokens)


def misfit(reader: Reader, mask: str, tokens: str) -> str | None:
    """Why a mask cannot be applied to the tokens; None if it can. A sample may have no mask."""
    if mask not in reader.manifest.lists:
        return _holds_no_numbers(reader, mask)
    for index, values, length in _differences(reader, mask, tokens, counts_absent=False):
        return f"sample {index} has {values} values for {length} tokens"
    return None


def is_absent_in_some(reader: Reader, mask: str, tokens: str) -> bool:
    """Whether a selected sample lacks a mask that fits all the others."""
    return any(_differences(reader, mask, tokens, counts_absent=True))


def belongs_elsewhere(reader: Reader, name: str, tokens: str) -> bool:
    """Whether a mask or the like describes another column of tokens, such as `completion_ids`."""
    if name not in reader.manifest.lists or pairs(reader, name, tokens):
        return False
    if name == mask_of(tokens) and tokens in tokenised_columns(reader):
        return False
    others = set(reader.manifest.lists).difference([name, PADDING, POSITIONS, *MASKS])
    has_owner = any(pairs(reader, name, n) and _holds_integers(reader, n) for n in others)
    return has_owner and not _first_difference(reader, name, tokens)[1]


def _differences(
    reader: Reader, name: str, tokens: str, counts_absent: bool
) -> Iterator[tuple[int, int, int]]:
    """The selected samples in which two columns differ in length, each with both lengths."""
    first = 0
    for part in reader.manifest.lengths:
        if part.columns.get(name) != part.columns.get(tokens):
            ours, theirs = reader.lengths_in(part, name), reader.lengths_in(part, tokens)
            rows = np.flatnonzero((ours != theirs) & ((ours > 0) | counts_absent))
            for row in rows[is_selected(reader, first + rows)]:
                yield first + row, ours[row], theirs[row]
        first += part.samples


def _masks_among(names: list[str], reader: Reader, layout: Pack | Pad, tokens: str) -> list[str]:
    """The columns that count as masks by their names. Each tokenised field has one of its own."""
    of_other_fields = {mask_of(each) for each in tokenised_columns(reader) if each != tokens}
    usual = {*MASKS, mask_of(tokens)}.intersection(reader.manifest.lists) - of_other_fields
    return [name for name in names if name == layout.loss_mask or name in usual]


def _holds_integers(reader: Reader, name: str) -> bool:
    return bool(pt.is_integer(reader.schema.field(name).type.value_type))


def _holds_no_numbers(reader: Reader, name: str) -> str:
    return f"it holds {types.describe(reader.schema.field(name).type)}, and not lists of numbers"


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
