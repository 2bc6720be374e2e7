"""A chat's tokens, and which of them overlap the assistant's spans."""

import functools
import re
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, pairwise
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
    """The texts' tokens, and a flag for each that overlaps one of its text's spans."""
    array = text_array(list(texts))
    offsets, data = utf8_of(array)
    edges = list(map(_in_bytes, texts, edges))
    if isinstance(encoder, ByteEncoder):
        tokens, joined = encode_in_pieces(encoder, array), _joined(edges, offsets)
        return tokens, _flags(len(data), joined[::2].tolist(), joined[1::2].tolist())

    def slowly(row: int) -> tuple[Array, Flags]:
        return _by_offsets(encoder, data[offsets[row] : offsets[row + 1]], edges[row], row)

    if not _spelling(encoder).is_usable and texts:
        ids, masks = zip(*map(slowly, range(len(texts))), strict=True)
        tokens = Tokens(np.array([len(each) for each in ids]), np.concatenate(ids))
        return tokens, np.concatenate(masks)
    tokens = encode_in_pieces(encoder, array)
    places, misspelt = _spelling(encoder).places(tokens, offsets, data)
    firsts = arrays.offsets_of(tokens.lengths)
    mask = _overlapping(places[:-1], places[1:], _joined(edges, places[firsts]))
    for row in misspelt.tolist():
        mask[firsts[row] : firsts[row + 1]] = slowly(row)[1]
    return tokens, mask


def _joined(edges: Sequence[Edges], offsets: Ints) -> Ints:
    """The edges of texts that lie end to end at these offsets. None goes beyond its own text."""
    rows = np.arange(len(edges)).repeat(list(map(len, edges)))
    own = np.fromiter(chain.from_iterable(edges), np.int64, len(rows))
    joined: Ints = np.minimum(offsets[rows] + own, offsets[rows + 1])
    return joined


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
        self.is_usable = not len(self.places(encoder.encode(probe), *utf8_of(probe))[1])

    def _spell(self, ids: Any, spellings: Iterable[bytes]) -> None:
        for token, data in zip(ids, spellings, strict=True):
            self._sizes[token], self._first[token] = len(data), data[0] if data else 0

    def places(self, tokens: Tokens, offsets: Ints, utf8: Array) -> tuple[Ints, Ints]:
        """Where each token starts if all lie end to end, and the rows for which that is unsound.

        Those are the rows whose tokens do not spell their text, as a normaliser has changed it.
        """
        sizes = self._sizes.take(tokens.ids)
        places = arrays.offsets_of(sizes)
        shifts = offsets - places[arrays.offsets_of(tokens.lengths)]
        in_text = shifts[:-1].repeat(tokens.lengths)
        in_text += places[:-1]
        is_wrong = (sizes == 0) | (utf8.take(in_text, mode="clip") != self._first.take(tokens.ids))
        of_other_size = np.flatnonzero(np.diff(shifts))
        return places, np.union1d(tokens.rows_of(np.flatnonzero(is_wrong)), of_other_size)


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


def _overlapping(starts: Ints, stops: Ints, edges: Edges | Ints) -> Flags:
    """A token that holds a header's last newline and a reply's first is the assistant's too."""
    firsts, ends = stops.searchsorted(edges[::2], "right"), starts.searchsorted(edges[1::2])
    return _flags(len(starts), firsts.tolist(), ends.tolist())


def _flags(count: int, starts: list[int], stops: list[int]) -> Flags:
    mask = np.zeros(count, bool)
    for start, stop in zip(starts, stops, strict=True):
        mask[start:stop] = True
    return mask
