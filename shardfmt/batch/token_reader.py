"""Copying a window's columns out of its blocks, into one narrow array for each."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardfmt.batch.columns import TokenColumns
from shardfmt.errors import UsageError
from shardfmt.format import arrays, types
from shardfmt.format.arrays import Array, Ints
from shardfmt.format.label_columns import PADDING, POSITIONS
from shardfmt.format.manifest import manifest_file
from shardfmt.read import large
from shardfmt.read.memory import window_array
from shardfmt.read.reader import Reader
from shardfmt.read.samples import as_struct, compact_type

_TOKENS_BETWEEN_RELEASES = 50_000_000  # About four windows. After each, it would cost a tenth.


@dataclass(frozen=True)
class TokenSamples:
    """The columns of some samples, as a `TokenReader` has copied them."""

    lengths: Ints
    per_token: dict[str, Array]
    """For each column, all the samples' values end to end."""
    per_sample: pa.StructArray | None

    def lists(self, name: str) -> tuple[Ints, Array]:
        """A column of `per_sample`: the length of each list, and all their numbers."""
        assert self.per_sample is not None
        return arrays.split_numbers(self.per_sample.field(name))


class TokenReader:
    """Reads the columns that a layout needs of one dataset."""

    def __init__(self, columns: TokenColumns) -> None:
        reader, tokens = self._reader, self._tokens = columns.reader, columns.tokens
        per_token, per_sample = columns.per_token, columns.per_sample
        kinds = dict(zip(reader.schema.names, reader.schema.types, strict=True))
        if tokens not in reader.manifest.lists:  # No sample has a token.
            kinds[tokens] = pa.list_(pa.int64())

        def as_stored(names: Iterable[str]) -> pa.StructType:
            kind = pa.struct({name: kinds[name] for name in names})
            return compact_type(reader, types.with_large_offsets(kind))

        lists = types.without_references(as_stored(per_token))
        self._dtypes = {each.name: types.numpy_type(each.type.value_type) for each in lists}
        self._per_sample = as_stored(per_sample) if per_sample else None
        self._unreleased = 0

    def read(self, tables: Iterable[pa.Table], tokens: int) -> TokenSamples:
        """The samples in `tables`, which should have this many tokens in all."""
        per_token = {name: window_array(tokens, dtype) for name, dtype in self._dtypes.items()}
        lengths, structs, ends = [], [], dict.fromkeys(per_token, 0)
        for table in tables:
            for name, values in per_token.items():
                has_column = table.schema.get_field_index(name) >= 0
                for block in table[name].chunks if has_column else [pa.nulls(len(table))]:
                    if name in self._reader.large_columns:  # Long lists of floats lie apart.
                        block = large.resolved(self._reader, name, block)
                    counts, items = arrays.split_numbers(block)
                    start, ends[name] = ends[name], ends[name] + len(items)
                    self._expect(ends[name] <= tokens)
                    values[start : ends[name]] = items
                    if name == self._tokens:
                        lengths.append(counts)
            if self._per_sample is not None:
                structs += [as_struct(block, self._per_sample) for block in table.to_batches()]
        self._release_scratch(tokens)
        joined = np.concatenate(lengths)
        self._expect(set(ends.values()) == {tokens} and joined.min(initial=0) >= 0)
        per_token = {name: signed(self._reader, name, each) for name, each in per_token.items()}
        for name in {PADDING, POSITIONS}.intersection(per_token):
            per_token[name] = whole_numbers(self._reader, name, per_token[name])
        # Even one array is joined, which copies it, or it would keep its whole run in memory.
        return TokenSamples(joined, per_token, pa.concat_arrays(structs) if structs else None)

    def _expect(self, is_so: bool) -> None:
        if not is_so:
            manifest = manifest_file(self._reader.number)
            raise self._reader.store.damage(manifest, "does not match its shards")

    def _release_scratch(self, tokens: int) -> None:
        """Now and then, free the pages that Arrow's allocator keeps.

        In a long run they would grow to several times what decoding needs.
        """
        self._unreleased += tokens
        if self._unreleased >= _TOKENS_BETWEEN_RELEASES:
            self._unreleased = 0
            pa.default_memory_pool().release_unused()


def whole_numbers(reader: Reader, name: str, values: Array) -> Array:
    """A mask or positions as integers, which models need. Some tools store them as floats."""
    if values.dtype.kind != "f":
        return values
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int32)
    if not np.array_equal(whole, values):
        raise UsageError(
            f"{name!r} in {reader.store.location} holds {values[whole != values][0]}, "
            f"which is no whole number.\nMend the data, or give the layout ignore=[{name!r}]."
        )
    return whole


def signed(reader: Reader, name: str, values: Array) -> Array:
    """`values`, in a type that widens to int64 without changing any."""
    if values.dtype != np.uint64:
        return values
    if (largest := int(values.max(initial=0))) >= 2**63:
        raise UsageError(
            f"{name!r} in {reader.store.location} holds {largest}, which is too large for an int64 "
            "tensor.\nLeave the column out with columns=, or read plain samples (layout=None)."
        )
    return values.view(np.int64)
