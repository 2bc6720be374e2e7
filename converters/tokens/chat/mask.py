"""A chat's tokens, and which of them overlap the assistant's spans."""

import functools
import re
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from shardfmt.converters.tokens.encoder import ByteEncoder, Encoder
from shardfmt.converters.tokens.flat import Tokens, text_array, utf8_of
from shardfmt.converters.tokens.long_texts import encode_in_pieces, pieces_of
from shardfmt.format import arrays
from shardfmt.format.arrays import Array, Flags, Ints

Edges = list[int]
"""Where each span starts and stops, in turn: given in characters, and used in bytes."""

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


def masked_tokens(
    encoder: Encoder | ByteEncoder, texts: Sequence[str], edges: Sequence[Edges]
) -> tuple[Tokens, Flags]:
    array = text_array(list(texts))
    offsets, data = utf8_of(array)
    utf8s = [data[start:stop] for start, stop in pairwise(offsets.tolist())]
    edges = list(map(_in_bytes, texts, edges))
    if isinstance(encoder, Encoder) and not _spelling(encoder).is_usable and texts:
        found = [_by_offsets(encoder, utf8s[row], edges[row], row) for row in range(len(texts))]
        ids, masks = zip(*found, strict=True)
        tokens = Tokens(np.array([len(each) for each in ids]), np.concatenate(ids))
        return tokens, np.concatenate(masks)
    tokens, parts = encode_in_pieces(encoder, array), [np.zeros(0, bool)]
    for row, (start, stop) in enumerate(pairwise(arrays.offsets_of(tokens.lengths).tolist())):
        parts.append(_mask(encoder, utf8s[row], edges[row], tokens.ids[start:stop], row))
    return tokens, np.concatenate(parts)


def _mask(encoder: Encoder | ByteEncoder, utf8: Array, edges: Edges, ids: Array, row: int) -> Flags:
    if isinstance(encoder, ByteEncoder):
        return _flags(len(utf8), edges[::2], edges[1::2])
    if (places := _spelling(encoder).places(ids, utf8)) is None:
        return _by_offsets(encoder, utf8, edges, row)[1]
    return _overlapping(places[:-1], places[1:], edges)


class _Spelling:
    """Finds where tokens lie from their bytes, as the fast routes give no offsets."""

    def __init__(self, encoder: Encoder) -> None:
        tokens, ids = list(encoder.ids), np.fromiter(encoder.ids.values(), np.int64)
        self._sizes, self._first = np.zeros((2, ids.max() + 1), np.int32)
        if "\u0120" in encoder.ids:  # Byte-level BPE, which has a letter for each byte.
            letters = _byte_letters()
            self._sizes[ids] = list(map(len, tokens))
            self._first[ids] = [letters.get(token[:1], 0) for token in tokens]
        else:
            self._spell(ids, map(_piece_bytes, tokens))
        added = encoder.reference.get_added_tokens_decoder()
        self._spell(list(added), (token.content.encode() for token in added.values()))
        # Some put a space before a text, but not before one that starts as chats do.
        lead = next((token.content for _, token in sorted(added.items()) if token.special), "")
        probe = text_array([f"{lead}A cat,\n\nand  1 dog."])
        self.is_usable = self.places(encoder.encode(probe).ids, utf8_of(probe)[1]) is not None

    def _spell(self, ids: Any, spellings: Iterable[bytes]) -> None:
        for token, data in zip(ids, spellings, strict=True):
            self._sizes[token], self._first[token] = len(data), data[0] if data else 0

    def places(self, ids: Array, utf8: Array) -> Ints | None:
        """None unless the tokens spell the text, which a normaliser may have changed."""
        sizes = self._sizes.take(ids)
        places = arrays.offsets_of(sizes)
        fits = places[-1] == len(utf8) and sizes.all()
        return places if fits and (utf8.take(places[:-1]) == self._first.take(ids)).all() else None


_spelling = functools.lru_cache(maxsize=1)(_Spelling)


def _piece_bytes(token: str) -> bytes:
    """SentencePiece writes a space as U+2581, and a byte that it has no letter for in hex."""
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("\u2581", " ").encode()


def _byte_letters() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as letters from U+0100."""
    plain = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = [byte for byte in range(256) if byte not in plain]
    return {chr(byte): byte for byte in plain} | {chr(256 + n): b for n, b in enumerate(others)}


def _by_offsets(encoder: Encoder, utf8: Array, edges: Edges, row: int) -> tuple[Array, Flags]:
    """The slow way to a text's ids and mask: the reference says where each token lies."""
    ids, masks = [], []
    for piece in pieces_of(encoder, utf8.data, row):
        data = utf8[piece.start : piece.stop]
        encoding = encoder.reference.encode(str(data.data, "utf-8"), add_special_tokens=False)
        characters = np.append(np.flatnonzero(data & 0xC0 != 0x80), len(data)) + piece.start
        offsets = np.array(encoding.offsets[piece.skipped :], np.int64).reshape(-1, 2)
        starts, stops = characters[offsets].T
        ids.append(np.array(encoding.ids[piece.skipped :], np.uint32))
        masks.append(_overlapping(starts, stops, edges))
    return np.concatenate(ids), np.concatenate(masks)


def _in_bytes(text: str, edges: Edges) -> Edges:
    if text.isascii():
        return edges
    return list(accumulate(len(text[a:b].encode()) for a, b in pairwise([0, *edges])))


def _overlapping(starts: Ints, stops: Ints, edges: Edges) -> Flags:
    """A token that holds a header's last newline and a reply's first is the assistant's too."""
    firsts, ends = stops.searchsorted(edges[::2], "right"), starts.searchsorted(edges[1::2])
    return _flags(len(starts), firsts.tolist(), ends.tolist())


def _flags(count: int, starts: list[int], stops: list[int]) -> Flags:
    mask = np.zeros(count, bool)
    for start, stop in zip(starts, stops, strict=True):
        mask[start:stop] = True
    return mask
