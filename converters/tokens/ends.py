"""Putting start and end tokens around samples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardfmt.converters.tokens.flat import Tokens
from shardfmt.format.arrays import Flags


class End(NamedTuple):
    """A token to add at one end of some samples."""

    token: int
    wanted: Flags | bool = True
    """For each sample, or for all."""


def with_ends(
    tokens: Tokens, mask: Flags | None, before: Sequence[End], after: Sequence[End]
) -> tuple[Tokens, Flags | None]:
    """The tokens and their mask, in which what is added after a sample is trained on."""
    lengths, ends = tokens.lengths, [*before, *after]
    if not ends:
        return tokens, mask
    stops = lengths.cumsum()
    wanted = np.column_stack([np.broadcast_to(end.wanted, len(lengths)) for end in ends])
    places = np.column_stack([stops - lengths] * len(before) + [stops] * len(after))[wanted]
    which = np.nonzero(wanted)[1]
    added = np.array([end.token for end in ends])
    narrow = np.promote_types(tokens.ids.dtype, np.min_scalar_type(added.max()))
    ids = np.insert(tokens.ids.astype(narrow, copy=False), places, added[which])
    if mask is not None:
        mask = np.insert(mask, places, which >= len(before))
    return Tokens(lengths + wanted.sum(axis=1), ids), mask


def without_first(tokens: Tokens, mask: Flags | None, rows: Flags) -> tuple[Tokens, Flags | None]:
    """The tokens and their mask, less the first token of these samples."""
    places = (tokens.lengths.cumsum() - tokens.lengths)[rows]
    shorter = Tokens(tokens.lengths - rows, np.delete(tokens.ids, places))
    return shorter, None if mask is None else np.delete(mask, places)
