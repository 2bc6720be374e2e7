"""A dataset's columns: their types, how often they are null, and a chart of their values."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types as pt

from shardfmt.format import arrays, types
from shardfmt.format.arrays import Array
from shardfmt.format.casts import conform
from shardfmt.format.label_columns import LABELS
from shardfmt.format.trained import stating_columns
from shardfmt.read import large
from shardfmt.read.reader import Reader
from shardfmt.report.facts import class_names, token_columns
from shardfmt.report.histograms import Bar, Histogram, histogram
from shardfmt.report.survey import Survey
from shardfmt.wording import size

MOST_COLUMNS = 200
_MOST_CHARTS = 24
_MOST_INDEXED = 2**20
"""Up to this many samples, the lengths of all of them are read from the index."""
_MOST_CLASSES, _LONGEST_CLASS, _CLASSES_SHOWN = 50, 80, 6


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    null_share: float


@dataclass(frozen=True)
class Chart:
    """A histogram, or for a column of a few different texts or of booleans, the commonest."""

    name: str
    measure: str
    """What is counted of each value, such as "characters"."""
    histogram: Histogram | None = None
    classes: tuple[Bar, ...] = ()

    @property
    def constant(self) -> str | None:
        """The only value, if there is nothing else to draw."""
        if self.histogram and not self.histogram.not_finite:
            return self.histogram.figures.get("always")
        return None


def columns_of(reader: Reader, survey: Survey) -> list[Column]:
    weights, found = _weights(survey), []
    for field in islice(reader.schema, MOST_COLUMNS):
        column = _surveyed(reader, survey, field.name)
        share = float(weights[_nulls(column)].sum() / weights.sum()) if len(weights) else 0
        found.append(Column(field.name, types.describe(field.type), share))
    return found


def charts_of(reader: Reader, survey: Survey) -> list[Chart]:
    """The columns of number lists come first, as their lengths decide the batches."""
    if not len(reader):
        return []
    masks = {name for tokens in token_columns(reader.manifest) for name in stating_columns(tokens)}
    masks.discard(LABELS)  # These may have lengths of their own.
    names = [name for name in reader.schema.names[:MOST_COLUMNS] if name not in masks]
    names.sort(key=lambda name: name not in reader.manifest.lists)
    charts = chain.from_iterable(_of_column(reader, survey, name) for name in names)
    return list(islice(charts, _MOST_CHARTS))


def _of_column(reader: Reader, survey: Survey, name: str) -> Iterator[Chart]:
    column = _surveyed(reader, survey, name)
    is_indexed = name in reader.manifest.lists and not _nulls(column).any()  # It has 0 for null.
    if is_indexed and survey.samples < len(reader) <= _MOST_INDEXED:
        lengths = reader.all_lengths(name)
        yield Chart(name, "length (exact)", histogram(lengths, np.ones(len(lengths))))
    elif (names := class_names(reader.manifest).get(name)) and pt.is_integer(column.type):
        named = pa.array([names.get(number, str(number)) for number in column.to_pylist()])
        yield Chart(name, "class", classes=_commonest(named, _weights(survey)))
    else:
        yield from _of_values(name, column, _weights(survey))


def _of_values(name: str, column: pa.Array, weights: Array) -> Iterator[Chart]:
    """A struct gets a chart for each of its fields. Some types, such as dates, get none."""
    kind, is_given = column.type, ~_nulls(column)
    if not is_given.any():
        return
    column, weights = column.filter(arrays.from_numpy(is_given)), weights[is_given]
    if types.is_references(kind):
        yield Chart(name, "stored size", histogram(_stored_sizes(column), weights, size))
    elif pt.is_struct(kind):
        for field, values in arrays.split_struct(column).items():
            yield from _of_values(f"{name}.{field}", values, weights)
    elif pt.is_boolean(kind) or (types.is_text(kind) and _names_classes(column)):
        yield Chart(name, "value", classes=_commonest(column, weights))
    elif types.is_number(kind):
        yield Chart(name, "value", histogram(arrays.to_numpy(column), weights))
    elif types.is_text(kind):
        yield Chart(name, "characters", histogram(arrays.to_numpy(pc.utf8_length(column)), weights))
    elif types.is_bytes(kind):
        sizes = arrays.to_numpy(pc.binary_length(column))
        yield Chart(name, "size", histogram(sizes, weights, size))
    elif types.is_list(kind):
        yield Chart(name, "length", histogram(arrays.split_list(column)[0], weights))


def _surveyed(reader: Reader, survey: Survey, name: str) -> pa.Array:
    """A column of all the stretches in one type, which is that of references if it is large."""
    field = reader.schema.field(name)
    kind = large.held_type(reader, types.with_large_offsets(pa.struct([field])))[0].type
    parts = [conform(pa.nulls(0), kind)]
    for table in (each.table for each in survey.stretches):
        chunks = table[name].chunks if name in table.column_names else [pa.nulls(len(table))]
        parts += [conform(chunk, kind) for chunk in chunks]
    return arrays.concat(parts)


def _weights(survey: Survey) -> Array:
    stretches = survey.stretches
    return np.repeat([each.weight for each in stretches], [len(each.table) for each in stretches])


def _nulls(column: pa.Array) -> arrays.Flags:
    if not types.is_references(column.type):
        return arrays.null_mask(column)
    nulls, inline = arrays.split_references(column)
    nulls[nulls] = arrays.null_mask(inline)
    return nulls


def _stored_sizes(references: pa.Array) -> Array:
    """A large column's small values lie in their blocks, and the others apart."""
    sizes = large.sizes(references)
    is_inline, inline = arrays.split_references(references)
    sizes[is_inline] = arrays.value_sizes(inline)
    return sizes


def _names_classes(texts: pa.Array) -> bool:
    """Whether a few short texts come again and again, as languages or labels do."""
    if arrays.byte_lengths(texts).max() > _LONGEST_CLASS:
        return False
    return len(texts.unique()) <= min(_MOST_CLASSES, len(texts) // 2)


def _commonest(column: pa.Array, weights: Array) -> tuple[Bar, ...]:
    encoded = column.dictionary_encode()
    shares = np.bincount(arrays.to_numpy(encoded.indices), weights) / weights.sum()
    by_value = Counter(dict(zip(encoded.dictionary.to_pylist(), shares.tolist(), strict=True)))
    bars = [Bar(str(value), share) for value, share in by_value.most_common()]
    if len(rest := bars[_CLASSES_SHOWN - 1 :]) > 1:
        bars[_CLASSES_SHOWN - 1 :] = [Bar(f"({len(rest)} others)", sum(b.share for b in rest))]
    return tuple(bars)
