"""Index tables: columns of whole numbers, as one zstd frame around an Arrow stream."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import zstandard

from shardfmt.format import arrays

IndexTable = dict[str, arrays.Array]

MAX_TABLE_SIZE = 2**31
"""Before compression. The lengths of the largest shard's samples take less."""


def encode_table(table: Mapping[str, arrays.Array]) -> bytes:
    narrow = {
        name: arrays.from_numpy(values.astype(np.min_scalar_type(values.max(initial=0))))
        for name, values in table.items()
    }
    batch = pa.RecordBatch.from_arrays(list(narrow.values()), list(narrow))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return zstandard.compress(sink.getvalue())


def decode_table(data: bytes) -> IndexTable:
    """The columns, each in the unsigned type that it was stored in. Raises `ValueError`."""
    if not 0 <= (size := zstandard.frame_content_size(data)) <= MAX_TABLE_SIZE:
        raise ValueError("it states a table of more than 2 GiB, or of no known size")
    reader = pa.ipc.open_stream(zstandard.decompress(data))
    if not all(pa.types.is_unsigned_integer(field.type) for field in reader.schema):
        raise ValueError("its table holds more than whole numbers")
    if (batch := next(iter(reader), None)) is None:
        raise ValueError("its table is missing")
    batch.validate()
    if batch.nbytes > size or any(column.null_count for column in batch.columns):
        raise ValueError("its table holds nulls, or more than its size allows")
    return {name: arrays.to_numpy(batch[name]) for name in batch.schema.names}


def concat_tables(tables: list[tuple[int, IndexTable]]) -> IndexTable:
    """Tables, each with its number of rows, end to end. A missing column counts as zeros."""
    return {
        name: np.concatenate([table.get(name, np.zeros(rows, np.uint8)) for rows, table in tables])
        for name in dict.fromkeys(name for _, table in tables for name in table)
    }
