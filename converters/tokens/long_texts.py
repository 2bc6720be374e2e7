"""Encoding texts of any length in bounded memory.

`tokenizers` needs over 100 bytes for each byte that it is given at once. So texts go to it in small
groups, and a long text in pieces. Each piece is encoded behind the end of the one before it, which
shows whether the cut between them leaves the ids as they are.
"""

import re
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardfmt.converters.tokens.encoder import ByteEncoder, Encoder
from shardfmt.converters.tokens.flat import Tokens, text_array, utf8_of
from shardfmt.errors import RecordError
from shardfmt.format import shard
from shardfmt.format.arrays import Array

_PIECE_SIZE = 2**20
_CONTEXT = 1024
"""How many bytes on each side of a cut are taken to decide the tokens there."""
_TRIES = 32
_WORD_END = re.compile(rb"(?<=[0-9A-Za-z\x80-\xff])[ \n]")


class TextPiece(NamedTuple):
    """A stretch of a text's bytes that can be encoded alone."""

    start: int
    stop: int
    skipped: int
    """How many of its first tokens the piece before it has too."""
    ids: Array
    """Those that follow the skipped ones. Empty for a text that needs no cut."""


def encode_in_pieces(encoder: Encoder | ByteEncoder, texts: pa.Array) -> Tokens:
    """Encode texts of any length in bounded memory.

    Raises `RecordError` as soon as a text is known to have too many tokens for a sample.
    """
    offsets, data = utf8_of(texts)
    sizes = np.diff(offsets)
    if isinstance(encoder, ByteEncoder):
        _check_count(int(sizes.max(initial=0)), int(sizes.argmax()) if len(sizes) else 0)
        return encoder.encode(texts)
    long = np.flatnonzero(sizes > _PIECE_SIZE)
    group_starts = np.flatnonzero(np.diff(offsets[:-1] // _PIECE_SIZE)) + 1
    groups = []
    for start, stop in pairwise(sorted({0, *group_starts, *long, *(long + 1), len(texts)})):
        if sizes[start] > _PIECE_SIZE:
            pieces = pieces_of(encoder, data[offsets[start] : offsets[stop]].data, int(start))
            ids = np.concatenate([piece.ids for piece in pieces])
            groups.append(Tokens(np.array([len(ids)]), ids))
        else:
            groups.append(encoder.encode(texts[start:stop]))
    if len(groups) < 2:
        return groups[0] if groups else encoder.encode(texts)
    return Tokens(*map(np.concatenate, zip(*groups, strict=True)))


def _check_count(tokens: int, row: int) -> None:
    most = shard.MAX_SAMPLE_SIZE // 8
    if tokens >= most:
        raise RecordError(
            f"the text has {most:,} tokens or more, which is too many for one sample. "
            "Split it into several records.",
            row,
        )


def pieces_of(encoder: Encoder, utf8: memoryview, row: int) -> Iterator[TextPiece]:
    """A text's pieces. Each grows until it can be cut."""
    if len(utf8) <= _PIECE_SIZE:
        yield TextPiece(0, len(utf8), 0, np.zeros(0, np.uint32))
        return

    def ids_of(start: int, stop: int) -> Array:
        return encoder.encode(text_array([str(utf8[start:stop], "utf-8")])).ids

    start = skipped = count = 0
    for near in range(_PIECE_SIZE, len(utf8) - 3 * _CONTEXT, _PIECE_SIZE):
        for cut in _cuts_near(utf8, near):
            first, last = (_character_at(utf8, at) for at in (cut - _CONTEXT, cut + _CONTEXT))
            context = ids_of(first, cut)
            if not np.array_equal(context, ids_of(first, last)[: len(context)]):
                continue
            ids = ids_of(start, cut)
            # A run such as "aaaa" is cut into tokens from its start, which may be far away.
            if np.array_equal(ids[-2:], context[-2:]):
                _check_count(count := count + len(ids) - skipped, row)
                yield TextPiece(start, cut, skipped, ids[skipped:])
                start, skipped = first, len(context)
            break
    ids = ids_of(start, len(utf8))[skipped:]
    _check_count(count + len(ids), row)
    yield TextPiece(start, len(utf8), skipped, ids)


def _cuts_near(utf8: memoryview, near: int) -> Iterator[int]:
    """Places to try: the ends of words, and then the starts of any characters."""
    word_ends = (found.start() for found in _WORD_END.finditer(utf8, near, near + _CONTEXT))
    characters = (_character_at(utf8, at) for at in range(near, near + _TRIES))
    return chain(islice(word_ends, _TRIES), characters)


def _character_at(utf8: memoryview, place: int) -> int:
    """Where the character starts that holds this byte."""
    while utf8[place] & 0xC0 == 0x80:
        place -= 1
    return place
