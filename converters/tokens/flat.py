"""Many texts, or their tokens, as one flat array with the bounds of each."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardfmt.format import arrays
from shardfmt.format.arrays import Array, Flags, Ints


class Tokens(NamedTuple):
    """The ids of several samples, one sample after another."""

    lengths: Ints
    ids: Array

    def start_with(self, token: int, skip: int = 0) -> Flags:
        """For each sample, whether this is its first token after `skip` others."""
        return self._have_at(token, self.lengths.cumsum() - self.lengths + skip, skip)

    def end_with(self, token: int) -> Flags:
        return self._have_at(token, self.lengths.cumsum() - 1, 0)

    def rows_of(self, places: Ints) -> Ints:
        """The samples that hold these places of `ids`, each once."""
        return np.unique(self.lengths.cumsum().searchsorted(places, "right"))

    def _have_at(self, token: int, places: Ints, skip: int) -> Flags:
        found = self.lengths > skip
        found[found] = self.ids[places[found]] == token
        return found


def text_array(texts: list[str]) -> pa.Array:
    # Not `pa.array`: its first call imports pandas, which takes a third of a second.
    encoded = [text.encode() for text in texts]
    offsets = arrays.offsets_of(np.fromiter(map(len, encoded), np.int64, len(encoded)))
    return arrays.binary(offsets, pa.py_buffer(b"".join(encoded))).view(pa.large_string())


def utf8_of(texts: pa.Array) -> tuple[Ints, Array]:
    """Where each text starts and the last one ends, and the bytes of them all."""
    if not len(texts):
        return np.zeros(1, np.int64), np.zeros(0, np.uint8)
    texts = texts.cast(pa.large_string())
    _, offsets, data = texts.buffers()
    ends = np.frombuffer(offsets, np.int64, len(texts) + 1, texts.offset * 8)
    return ends - ends[0], np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]]
