"""Counting what the account of a conversion will show: findings, and the tokens with a label."""

from collections.abc import Callable, Iterable

import msgspec
import numpy as np
import pyarrow as pa

from shardfmt.converters.findings import Finding
from shardfmt.format import arrays, types
from shardfmt.format.label_columns import IGNORE, LABELS, MASKS, PADDING, USUAL_TOKENS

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
    tokens = [fields[name] for name in USUAL_TOKENS if name in fields]
    tokens = [each for each in tokens if types.is_list(each.type)]
    if not tokens:
        return None
    lengths = arrays.split_list(tokens[0])[0]
    kept: arrays.Flags | None = None
    for name in (*MASKS, PADDING, LABELS):
        if name not in fields or fields[name].null_count == len(samples):
            continue
        if (flags := _flags(fields[name], lengths, IGNORE if name == LABELS else 0)) is None:
            return None
        kept = flags if kept is None else kept & flags
    if kept is None:
        return lengths, np.zeros(len(samples), bool)
    labelled, has_tokens = np.zeros_like(lengths), lengths > 0
    starts = arrays.offsets_of(lengths)[:-1][has_tokens]
    labelled[has_tokens] = np.add.reduceat(kept.view(np.uint8), starts, dtype=np.uint32)
    return labelled, has_tokens & (labelled == 0)


def _flags(column: pa.Array, lengths: arrays.Ints, unlabelled: int) -> arrays.Flags | None:
    """Which tokens a column of labels or a mask leaves a label. A null list takes none away."""
    if not types.is_list(column.type):
        return None
    own_lengths, values = arrays.split_list(column)
    is_stated = ~arrays.null_mask(column)
    is_numeric = types.is_number(values.type) or pa.types.is_null(values.type)
    if not is_numeric or (own_lengths != lengths)[is_stated].any():
        return None
    stated: arrays.Flags = arrays.to_numpy(values) != unlabelled
    if not column.null_count:
        return stated
    flags = np.ones(lengths.sum(), bool)
    flags[is_stated.repeat(lengths)] = stated
    return flags
