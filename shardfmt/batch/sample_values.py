"""Columns with a value for each sample, from the form in which they are held to Python values."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, repeat
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.batch.rows import ByHeld
from shardfmt.format import types
from shardfmt.format.casts import conform
from shardfmt.format.to_python import column_values
from shardfmt.read import large
from shardfmt.read.late import Unread, completed
from shardfmt.read.reader import Reader
from shardfmt.read.samples import compact_type


def held_type(reader: Reader, names: Iterable[str]) -> pa.StructType:
    """The type in which to hold these columns of many samples. An empty dataset lacks them."""
    kind = pa.struct(reader.schema.field(name) for name in names if name in reader.schema.names)
    return compact_type(reader, types.with_large_offsets(kind))


def read_now(reader: Reader, name: str, held: pa.Array) -> pa.Array:
    """A held column, with its values in the place of any references to large ones."""
    return large.resolved(reader, name, held) if types.is_references(held.type) else held


def in_own_type(reader: Reader, name: str, held: pa.Array) -> pa.Array:
    """A held column with integers as wide as plain samples have them. References stay."""
    if types.is_references(held.type):
        return held
    return conform(held, types.with_large_offsets(reader.schema.field(name).type))


def python_values(
    name: str, pieces: ByHeld, readers: Sequence[Reader], parts: Sequence[pa.Array]
) -> Iterator[Any]:
    """A value for each piece, in the pieces' own order. Large ones are read as they are taken.

    `readers` and `parts` have the reader and the held column for each part of `pieces`.
    """
    lie_apart = [types.is_references(part.type) for part in parts]
    pairs = zip(parts, lie_apart, strict=True)
    values = pieces.objects([[None] * len(p) if apart else column_values(p) for p, apart in pairs])
    if not any(lie_apart):
        return values
    owners = pieces.array([np.full(len(part), number) for number, part in enumerate(parts)])
    unread = [
        Unread(readers[number], name, parts[number], np.flatnonzero(owners == number))
        for number in np.flatnonzero(lie_apart).tolist()
    ]
    return (sample[name] for sample in completed(({name: each} for each in values), unread))


def in_lists(values: Iterator[Any], sizes: Iterable[int]) -> Iterator[list[Any]]:
    """Lists of these sizes. Each takes its values only when it is asked for."""
    return map(list, map(islice, repeat(values), sizes))
