"""The rule for which tokens are trained on, which converting, `inspect` and the layouts share.

A token has a label unless a mask is 0 there, or its stored label is -100. A sample whose mask is
null states nothing, so that mask takes none of its labels away.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from shardfmt.format import arrays, types
from shardfmt.format.arrays import Array, Flags, Ints
from shardfmt.format.label_columns import IGNORE, LABELS, NAMED_MASKS, PADDING, USUAL_TOKENS
from shardfmt.format.token_columns import INPUT_IDS, field_of, mask_of


def prefix_of(tokens: str) -> str:
    """How the columns and keys begin that belong to a column of tokens, such as "chosen_"."""
    return "" if tokens in USUAL_TOKENS else f"{field_of(tokens).removesuffix('_input')}_"


def stating_columns(tokens: str) -> dict[str, str]:
    """The columns that by their names decide the labels of a column of tokens, with their roles.

    `input_ids` has `labels` and `completion_mask`, among others. `chosen_ids` has `chosen_labels`
    and `chosen_completion_mask`, in the same roles.
    """
    named = {prefix_of(tokens) + role: role for role in (*NAMED_MASKS, PADDING, LABELS)}
    return {mask_of(tokens if prefix_of(tokens) else INPUT_IDS): types.LOSS_MASK, **named}


def trained_flags(stated: Mapping[str, Array], tokens: int) -> Flags:
    """Which tokens have a label, given the values of each role for all of them, end to end."""
    trained = np.ones(tokens, bool)
    for role, values in stated.items():
        np.logical_and(trained, values != IGNORE if role == LABELS else values, out=trained)
    return trained


def per_token(lists: pa.Array, lengths: Ints) -> Array | None:
    """The values of a mask or of labels end to end, with ones for each sample that has a null.

    None if another sample does not have one number for each of its tokens.
    """
    if not (types.is_list(lists.type) or pa.types.is_null(lists.type)):
        return None
    counts, items = arrays.split_list(lists)
    is_stated = ~arrays.null_mask(lists)
    is_numeric = types.is_number(items.type) or pa.types.is_null(items.type)
    if not is_numeric or (counts != lengths)[is_stated].any():
        return None
    stated = arrays.to_numpy(items)
    if is_stated.all():
        return stated
    values = np.ones(lengths.sum(), stated.dtype)
    values[is_stated.repeat(lengths)] = stated
    return values


def trained_counts(columns: Mapping[str, pa.Array], tokens: str) -> tuple[Ints, Ints] | None:
    """For each of some samples, how many tokens it has in one column, and how many have a label.

    None if its labels or one of its masks do not have a value for each token.
    """
    lengths, stated = arrays.split_list(columns[tokens])[0], {}
    for name, role in stating_columns(tokens).items():
        if name in columns and columns[name].null_count < len(lengths):
            if (values := per_token(columns[name], lengths)) is None:
                return None
            stated[role] = values
    if not stated:
        return lengths, lengths
    edges = arrays.offsets_of(lengths)
    flags, counts = trained_flags(stated, int(edges[-1])), np.zeros_like(lengths)
    starts = edges[:-1][lengths > 0]
    counts[lengths > 0] = np.add.reduceat(flags.view(np.uint8), starts, dtype=np.uint32)
    return lengths, counts
