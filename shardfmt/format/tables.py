"""Index tables: columns of whole numbers, as one zstd frame around an Arrow stream."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import zstandard

from shardfmt.format import arrays

Table = dict[str, arrays.Array]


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


def decode_table(data: bytes) -> Table:
    """The columns, each in the unsigned type that it was stored in."""
    batch = pa.ipc.open_stream(zstandard.decompress(data)).read_next_batch()
    batch.validate()
    return {name: arrays.to_numpy(batch[name]) for name in batch.schema.names}


def concat_tables(tables: list[tuple[int, Table]]) -> Table:
    """Tables, each with its number of rows, end to end. A missing column counts as zeros."""
    return {
        name: np.concatenate([table.get(name, np.zeros(rows, np.uint8)) for rows, table in tables])
        for name in dict.fromkeys(name for _, table in tables for name in table)
    }
