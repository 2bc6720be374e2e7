"""Counting what the account of a conversion will show: findings, and the tokens with a label."""

from collections.abc import Callable, Iterable, Sequence

import msgspec
import numpy as np
import pyarrow as pa

from shardfmt.converters.findings import Finding
from shardfmt.format import arrays, types
from shardfmt.format.label_columns import USUAL_TOKENS
from shardfmt.format.trained import trained_counts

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
UNEMBEDDED = Finding(
    "with a file's path but not its bytes",
    "To store the files, convert the Hugging Face dataset itself, or load them with --map (map=).",
)
_OTHERS = Finding("of further kinds", noun="finding")
_MOST_KINDS = 100

Example = str | int
"""A place, or a record's number in its unit, whose place is looked up only if it is shown."""


class Count(msgspec.Struct):
    """How often one finding was made, and its first example."""

    finding: Finding
    times: int
    example: Example


class Tally:
    """How often each finding was made, and where it was made first."""

    def __init__(self, counts: Iterable[Count] = ()) -> None:
        self._counts = {count.finding: count for count in counts}

    def add(self, finding: Finding, times: int, example: Callable[[], Example]) -> None:
        """Count a finding. `example` is called only for the first, and `times` may be negative."""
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


def labelled_tokens(
    samples: pa.StructArray, columns: Sequence[str] = ()
) -> tuple[arrays.Ints, arrays.Flags] | None:
    """How many of each sample's tokens have a label, and which samples have tokens but no label.

    `columns` are those that tokenising has made. Without them, the tokens have a usual name.
    None if the samples have no tokens, or have labels or masks that are not one for each token.
    """
    fields = arrays.split_struct(samples)
    lists = [name for name, values in fields.items() if types.is_list(values.type)]
    names = columns or [name for name in USUAL_TOKENS if name in lists][:1]
    if not names or not set(names) <= set(lists):
        return None
    total, has_none = np.zeros(len(samples), np.int64), np.zeros(len(samples), bool)
    for name in names:
        if columns and types.is_list(fields[name].type.value_type):
            total += _tokens_of_texts(fields[name])
            continue
        if (counts := trained_counts(fields, name)) is None:
            return None
        lengths, labelled = counts
        total += labelled
        has_none |= (lengths > 0) & (labelled == 0)
    return total, has_none


def lack_bytes(samples: pa.StructArray) -> arrays.Flags:
    """Which samples have a {bytes, path} without bytes, as Hugging Face's `to_parquet` gives."""
    lacking = np.zeros(len(samples), bool)
    for column in arrays.split_struct(samples).values():
        if pa.types.is_struct(column.type) and {*column.type.names} == {"bytes", "path"}:
            file = arrays.split_struct(column)
            lacking |= arrays.null_mask(file["bytes"]) & ~arrays.null_mask(file["path"])
    return lacking


def _tokens_of_texts(column: pa.Array) -> arrays.Ints:
    """How many tokens each sample has in a column that holds a list of tokenised texts."""
    counts, texts = arrays.split_list(column)
    return np.diff(arrays.offsets_of(arrays.split_list(texts)[0])[arrays.offsets_of(counts)])
