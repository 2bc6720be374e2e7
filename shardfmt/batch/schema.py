"""The keys and types that all batches of a layout have, whichever sources their rows are from."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardfmt import options
from shardfmt.batch.assembler import own_columns
from shardfmt.batch.column_checks import check_columns
from shardfmt.batch.columns import Names, TokenColumns, token_columns
from shardfmt.batch.keys import is_named_as_labels
from shardfmt.batch.token_names import one_token_column
from shardfmt.errors import UsageError
from shardfmt.format.label_columns import LABELS, PADDING, POSITIONS, TARGETS
from shardfmt.plan.layouts import Pack, Pad
from shardfmt.read.reader import Reader

Choose = Callable[[TokenColumns, Sequence[TokenColumns]], tuple[Names, Names]]
"""Given one source and all of them: the keys to build, and which of its `others` to deliver."""


class BatchSchema:
    """A batch's keys, which fall in three kinds.

    Attributes:
        built: Those that the layout makes, such as `input_ids` and `labels`.
        alongside: Columns with a value for each token in every source.
        others: The other columns. They include `labels` if those are stored with their own length.
        types: Each key's type. It is None for integers, which may travel narrow.
        sources: What to read of each source.

    Args:
        chosen: For each source, the keys to build and the other columns to deliver.
    """

    def __init__(self, sources: list[TokenColumns], chosen: list[tuple[Names, Names]]) -> None:
        keys = [
            tuple(dict.fromkeys([*built, *source.alongside, *others]))
            for source, (built, others) in zip(sources, chosen, strict=True)
        ]
        optional = _python_columns(sources)
        keys = [tuple(dict.fromkeys([*own, *optional])) for own in keys]
        _check_keys_agree([source.reader for source in sources], keys)
        self.sources, self.built, self.keys = sources, chosen[0][0], keys[0]
        self.others = tuple(dict.fromkeys(name for each in self.sources for name in each.others))
        self.alongside = [name for name in self.sources[0].alongside if name not in self.others]
        for name in set(self.others).intersection(TARGETS):
            _check_labels_agree(self.sources, name)
        self.types = {key: self._type_of(key) for key in self.keys}
        stored = any(POSITIONS in source.stated for source in self.sources)
        self.stores_positions = stored and POSITIONS in self.built

    def has_class_labels(self, key: str) -> bool:
        """Whether a key's padding and filler must be -100, because 0 would be a label."""
        return self.types[key] is None and is_named_as_labels(key)

    def _type_of(self, key: str) -> np.dtype[Any] | None:
        if key in ("input_ids", PADDING, POSITIONS):
            return None
        found = [source.number_type(key) for source in self.sources]
        if floats := [each for each in found if each is not None and each.kind == "f"]:
            return np.result_type(*floats)
        # Labels that are built have to hold -100.
        is_boolean = all(each is not None and each.kind == "b" for each in found)
        return np.dtype(bool) if is_boolean and (key != LABELS or key in self.others) else None


def schema_of_one_column(
    readers: Sequence[Reader], layout: Pack | Pad, columns: Names | None, choose: Choose
) -> BatchSchema:
    """The batches of a layout that takes one column of tokens from each source."""
    check_mask_exists(layout, readers)
    found = []
    for reader in readers:
        tokens, own = one_token_column(reader, layout), own_columns(reader, columns, readers)
        found.append(token_columns(reader, layout, tokens, own, is_named=columns is not None))
    chosen = [choose(source, found) for source in found]
    sources = [source.for_keys(*keys) for source, keys in zip(found, chosen, strict=True)]
    for source in sources:
        check_columns(source, layout)
    return BatchSchema(sources, chosen)


def check_mask_exists(layout: Pack | Pad, readers: Sequence[Reader]) -> None:
    """Refuse a `loss_mask` that no source has. Sources that lack it are trained on whole."""
    names = dict.fromkeys(name for reader in readers for name in reader.schema.names)
    if layout.loss_mask is not None and layout.loss_mask not in names and any(map(len, readers)):
        raise UsageError(
            f"loss_mask is {layout.loss_mask!r}, but {readers[0].store.location} has no such "
            f"column. The columns are {options.quoted(names)}."
        )
    if layout.loss_mask is not None and layout.keys and LABELS not in layout.keys:
        raise UsageError("loss_mask decides the labels, but keys leaves them out. Add 'labels'.")


def _check_labels_agree(sources: Sequence[TokenColumns], name: str) -> None:
    """Refuse a mix of one label a sample and one a token, which make no common tensor."""
    places = {
        name in each.reader.manifest.lists or name not in each.others: each.reader.store.location
        for each in sources
        if name in (LABELS, *each.reader.schema.names)
    }
    if len(places) > 1:
        raise UsageError(
            f"{name!r} is a list of numbers in {places[True]}, but not in {places[False]}.\n"
            "Mix sources with the same kind of labels, or leave them out with columns= and keys=."
        )


def _python_columns(sources: Sequence[TokenColumns]) -> list[str]:
    """The columns that become no tensor, such as images. A source that lacks one gives None."""
    names = [name for each in sources for name in each.others if name not in TARGETS]
    return [name for name in names if all(each.number_type(name) is None for each in sources)]


def _check_keys_agree(readers: Sequence[Reader], keys: list[tuple[str, ...]]) -> None:
    """Refuse sources whose batches differ in keys. A tensor cannot hold None, as a sample can."""
    for reader, own in zip(readers, keys, strict=True):
        if set(own) != set(keys[0]):
            raise UsageError(
                f"Batches of {readers[0].store.location} would hold {options.quoted(keys[0])}, but "
                f"those of {reader.store.location} {options.quoted(own)}.\n"
                "Make them agree: name only the columns that they share, with columns=. Stored "
                "labels and masks still apply."
            )
