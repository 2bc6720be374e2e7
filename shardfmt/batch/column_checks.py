"""Refusing columns that cannot become tensors, and warning of those that will not be obeyed."""

import re
import warnings
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from pyarrow import types as pt

from shardfmt.batch.columns import TokenColumns, belongs_elsewhere, is_absent_in_some, misfit
from shardfmt.errors import UsageError
from shardfmt.format import arrays, trained, types
from shardfmt.format.arrays import Array, Ints
from shardfmt.format.label_columns import LABELS, MASKS, PADDING, POSITIONS
from shardfmt.format.token_columns import is_mask
from shardfmt.plan.layouts import Pack, Pad
from shardfmt.read.reader import Reader

TWO_KINDS = "keep the samples with and without 'labels' in two datasets, and stream a Mix of them"

_LIKE_A_MASK = re.compile(r"(response|assistant|answer|completion|labels?|target|train)_masks?")


def check_columns(columns: TokenColumns, layout: Pack | Pad) -> None:
    """Refuse what cannot become a tensor, and warn of a column that does not pair."""
    read = (*columns.per_token, *columns.per_sample)
    reader, where = columns.reader, columns.reader.store.location
    for name in columns.masks:
        check_mask(reader, name, columns.tokens)
    check_no_nulls(reader, read)
    builds_labels = not layout.keys or LABELS in layout.keys
    for name in columns.alongside if builds_labels and not columns.states_labels else ():
        if _LIKE_A_MASK.fullmatch(name) and name not in layout.ignore:
            _warn(
                f"{name!r} in {where} looks like a mask, but decides no labels. Pass "
                f"loss_mask={name!r} to the layout, or else ignore=[{name!r}]."
            )
    for name in reader.schema.names:
        if name in layout.ignore or name in columns.sequences or columns.pairs(name):
            continue
        if _states_something_unread(columns, layout, name):
            _warn(
                f"{name!r} in {where} is not obeyed, as it does not fit {columns.tokens!r}: "
                f"{columns.mismatch(name)}. If that is right, pass ignore=[{name!r}] to the layout."
            )
        elif name in columns.chosen and columns.mostly_pairs(name):
            fate = "padded on its own" if name in read else "left out of the batches"
            fault = columns.mismatch(name)
            _warn(f"{name!r} mostly has a value for each token, but {fault}. It is {fate}.")


def check_mask(reader: Reader, mask: str, tokens: str) -> None:
    if fault := misfit(reader, mask, tokens):
        raise _mask_error(reader, mask, tokens, fault)
    # Converting leaves out its own mask only where all tokens are trained on.
    if not is_mask(mask) and is_absent_in_some(reader, mask, tokens):
        _warn(
            f"Some samples of {reader.store.location} have no {mask!r}, and are trained on whole. "
            "If that is wrong, mend the data, or leave them out with select()."
        )


def check_own_labels(columns: TokenColumns) -> None:
    """Warn where labels that are padded on their own seem to be meant for the tokens."""
    reader, where = columns.reader, columns.reader.store.location
    if not columns.has_own_labels:
        return
    if lacks_some_labels(columns):
        _warn(
            f"Some samples of {where} have no 'labels', and are not trained on. If their tokens "
            f"should be, {TWO_KINDS}."
        )
    elif LABELS in reader.ragged_columns():  # Lists of one length are more likely classes.
        for mask in filter(columns.pairs, columns.masks):
            _warn(
                f"{mask!r} in {where} is not obeyed, since 'labels' are delivered as they are "
                f"stored: {columns.mismatch(LABELS)}. Pass ignore=['labels'] to train by the "
                f"mask, or else ignore=[{mask!r}]."
            )


def lacks_some_labels(columns: TokenColumns) -> bool:
    """Whether `labels` pair with the tokens wherever there are any, as after a merge."""
    arguments = columns.reader, LABELS, columns.tokens
    return columns.has_own_labels and not misfit(*arguments) and is_absent_in_some(*arguments)


def values_for_tokens(
    lists: pa.Array, lengths: Ints, indices: Ints, reader: Reader, mask: str, tokens: str
) -> Array:
    """Some samples' masks end to end, checked.

    The check waits until here, since the index cannot tell an empty list from a null.
    """
    if reader.selection:  # A window also holds samples that are not selected, whatever they state.
        lists = lists.take(
            pa.array(np.arange(len(lists)), mask=~reader.selection.contains(indices))
        )
    if (values := trained.per_token(lists, lengths)) is not None:
        return values
    counts = arrays.split_list(lists)[0]
    row = np.argmax((counts != lengths) & ~arrays.null_mask(lists))
    fault = f"sample {indices[row]} has {counts[row]} values for {lengths[row]} tokens"
    raise _mask_error(reader, mask, tokens, fault)


def check_no_nulls(reader: Reader, names: Iterable[str]) -> None:
    for name in names:
        if name in reader.manifest.lists and reader.manifest.lists[name].null_items:
            raise UsageError(
                f"The lists in {name!r} of {reader.store.location} hold nulls, which a tensor "
                "cannot. Replace them, or leave the column out with columns= and the layout's "
                "ignore=."
            )


def _mask_error(reader: Reader, mask: str, tokens: str, fault: str) -> UsageError:
    return UsageError(
        f"{mask!r} in {reader.store.location} does not fit {tokens!r}: {fault}.\n"
        "Write the data again with a value for every token, or with a null for a sample that is "
        f"trained on whole. To do without it, pass ignore=[{mask!r}] to the layout."
    )


def _states_something_unread(columns: TokenColumns, layout: Pack | Pad, name: str) -> bool:
    """Whether a column that does not pair with the tokens has a name that should be obeyed."""
    reader, kind = columns.reader, columns.reader.schema.field(name).type
    if not len(reader) or pt.is_null(kind):
        return False
    if name in (PADDING, POSITIONS):
        return not belongs_elsewhere(reader, name, columns.tokens)
    if name in reader.manifest.lists or (layout.keys and LABELS not in layout.keys):
        return False  # Such lists are obeyed or refused, if labels are built at all.
    # One number, as `labels`, is a class.
    return name in MASKS or (
        name == LABELS and name not in columns.others and not types.is_number(kind)
    )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
