"""Counting what the account of a conversion will show: findings, and the tokens with a label."""

from collections.abc import Callable, Iterable

import msgspec
import numpy as np
import pyarrow as pa

from shardfmt.converters.findings import Finding
from shardfmt.format import arrays, types

TOKENS = "input_ids"
_LABELS, _IGNORE = "labels", -100
_MASKS = (types.LOSS_MASK, "completion_mask", "assistant_masks", "loss_mask", "attention_mask")

# The reasons for which a record is left out, by their keys in a manifest. They need no `what`.
DROPS = {
    "filtered": Finding("", noun="filtered record"),
    "duplicates": Finding("", noun="duplicate"),
    "bad_rows": Finding("", noun="bad row"),
}
UNLABELLED = Finding(
    "without any label",
    "Nothing is learnt from such a sample. Check its labels and masks, or a chat's roles.",
)
_OTHERS = Finding("of further kinds", noun="finding")
_MOST_KINDS = 100

Example = str | int
"""A place, or a record's number in its unit, whose place is looked up only if it is shown."""


class Count(msgspec.Struct):
    finding: Finding
    times: int
    example: Example


class Tally:
    """How often each finding was made, and where it was made first."""

    def __init__(self, counts: Iterable[Count] = ()) -> None:
        self._counts = {count.finding: count for count in counts}

    def add(self, finding: Finding, times: int, example: Callable[[], Example]) -> None:
        """`example` is called only for the first of a kind. `times` may take some back."""
        if len(self._counts) >= _MOST_KINDS and finding.what and finding not in self._counts:
            finding = _OTHERS
        if finding in self._counts:
            self._counts[finding].times += times
        elif times > 0:
            self._counts[finding] = Count(finding, times, example())

    def times(self, finding: Finding) -> int:
        return self._counts[finding].times if finding in self._counts else 0

    def counts(self) -> list[Count]:
        return [count for count in self._counts.values() if count.times]


def labelled_tokens(samples: pa.StructArray) -> tuple[arrays.Ints, arrays.Flags] | None:
    """How many of each sample's tokens have a label, and which samples have tokens but no label.

    None if the samples have no tokens, or have labels or masks that are not one for each token.
    """
    fields = arrays.split_struct(samples)
    if TOKENS not in fields or not types.is_list(fields[TOKENS].type):
        return None
    lengths = arrays.split_list(fields[TOKENS])[0]
    kept: arrays.Flags | None = None
    for name in (*_MASKS, _LABELS):
        if name not in fields or fields[name].null_count == len(samples):
            continue
        if not types.is_list(fields[name].type):
            return None
        own_lengths, values = arrays.split_list(fields[name])
        is_stated = ~arrays.null_mask(fields[name])
        is_numeric = types.is_number(values.type) or values.null_count == len(values)
        if not is_numeric or (own_lengths != lengths)[is_stated].any():
            return None
        flags = np.ones(lengths.sum(), bool)
        numbers = arrays.to_numpy(values)
        flags[is_stated.repeat(lengths)] = numbers != (_IGNORE if name == _LABELS else 0)
        kept = flags if kept is None else kept & flags
    if kept is None:
        return lengths, np.zeros(len(samples), bool)
    labelled = np.diff(np.flatnonzero(kept).searchsorted(arrays.offsets_of(lengths)))
    return labelled, (labelled == 0) & (lengths > 0)
