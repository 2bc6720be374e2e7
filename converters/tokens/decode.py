"""Stored tokens as text again, for people to read."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shardfmt.converters.tokens.encoder import Encoder
from shardfmt.converters.tokens.vocabulary import BYTES_EOS, BYTES_PAD, Vocabulary
from shardfmt.errors import UsageError
from shardfmt.format.arrays import Array, Flags
from shardfmt.format.manifest import Tokenizer
from shardfmt.format.token_columns import INPUT_IDS
from shardfmt.format.trained import stating_columns, trained_flags

_ADVICE = "Pass --tokenizer with the name, folder or file of the one that made it."
# A decoder drops the space that starts its text, so each stretch gets some tokens before it.
_CONTEXT = 4


class Sequence(NamedTuple):
    """The tokens of one text or chat of a sample."""

    name: str
    ids: Array
    trained: Flags | None
    """None if the sample has no mask and no labels for them."""


def sequences_of(sample: Mapping[str, Any], columns: tuple[str, ...]) -> Iterator[Sequence]:
    """The token sequences in these columns of a sample. A list of texts gives one for each."""
    for column in columns:
        ids = sample.get(column)
        if isinstance(ids, list) and len(columns) > 1:
            yield from (
                Sequence(f"{column}[{n}]", np.array(each, int), None) for n, each in enumerate(ids)
            )
            continue
        ids = ids if isinstance(ids, np.ndarray) else np.zeros(0, int)
        stated = {
            role: sample[name]
            for name, role in stating_columns(column).items()
            if isinstance(sample.get(name), np.ndarray) and sample[name].shape == ids.shape
        }
        yield Sequence(column, ids, trained_flags(stated, len(ids)) if stated else None)


class Decoder:
    """Turns ids into text with the tokeniser that made a dataset."""

    def __init__(self, recorded: Tokenizer | None, name: str | None) -> None:
        """`recorded` is the manifest's, and `name` is the user's choice of tokeniser."""
        self.columns = recorded.token_columns if recorded else (INPUT_IDS,)
        self.column = self.columns[0]
        if name is not None:
            vocabulary = Vocabulary.load(name)
        elif recorded is None:
            raise UsageError(f"The dataset names no tokeniser.\n{_ADVICE}")
        else:
            try:
                vocabulary = Vocabulary.load(recorded.name)
            except UsageError as error:
                raise UsageError(f"{str(error).splitlines()[0]}\n{_ADVICE}") from None
        if recorded and vocabulary.fingerprint() != recorded.fingerprint:
            raise UsageError(
                f"{name or recorded.name} has another vocabulary than the {recorded.name} that the "
                f"dataset was tokenised with.\n{_ADVICE}"
            )
        self._encoder = vocabulary.encoder
        ids = self._encoder.ids.values() if isinstance(self._encoder, Encoder) else [BYTES_PAD]
        self._size = max(ids) + 1

    def stretches(self, ids: Array, mask: Flags) -> Iterator[tuple[str, bool]]:
        """The text of each run of tokens that are all trained on, or all not."""
        if len(unknown := ids[(ids < 0) | (ids >= self._size)]):
            raise UsageError(f"The tokeniser has no token {unknown[0]}.\n{_ADVICE}")
        changes = np.flatnonzero(np.diff(mask)) + 1
        for start, stop in pairwise([0, *changes.tolist(), len(ids)] if len(ids) else []):
            before = max(0, start - _CONTEXT)
            context, text = self._decode(ids[before:start]), self._decode(ids[before:stop])
            joins = text.startswith(context)
            yield text[len(context) :] if joins else self._decode(ids[start:stop]), mask[start]

    def _decode(self, ids: Array) -> str:
        if isinstance(self._encoder, Encoder):
            return str(self._encoder.reference.decode(ids.tolist(), skip_special_tokens=False))
        names = {BYTES_EOS: b"<eos>", BYTES_PAD: b"<pad>"}
        return b"".join(names.get(n) or bytes([n]) for n in ids.tolist()).decode(errors="replace")
