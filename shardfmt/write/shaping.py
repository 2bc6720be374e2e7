"""Choosing the size of blocks, and the columns whose large values lie apart.

Both trade small reads against compression, which needs long stretches to find repeats in. Both are
decided from the samples and never from zstd's output, which must not affect the fingerprint.
Bytes that are too varied to have repeats, such as those of a JPEG, are called *noise* here.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pyarrow import types as pt

from shardfmt.format import arrays, shard, types
from shardfmt.format.shard import Staged

_SMALL_BLOCKS_A_BLOCK, _TINY_BLOCKS_A_BLOCK = 4, 8
_NEARLY_ALL = 0.9
_BLOCK_BYTES_A_COLUMN = 1024  # Each column adds about 50 bytes to every block's header.

# A value that is compressed alone has only its own bytes to find repeats in. From the second size
# on, that costs text less than 5%. Noise, such as JPEG, loses only the bytes of its reference.
_LARGE_NOISE, _LARGE_VALUE = 8 * 1024, 90 * 1024
_PLACEHOLDER_SIZE = 64  # Nulls and empty lists say nothing about the size of a column's values.

_SAMPLED_BYTES, _LONGEST_HEADER = 4096, 1024
# Two bytes of text are equal about once in 15 times, of random floats once in 50, and of JPEG once
# in 200.
_LEAST_VARIETY, _LEAST_FLOAT_VARIETY = 64, 32

# References weigh a little for their values, so that a block is not a large share of a dataset.
_LARGE_BYTES_A_BYTE = 1024


class LargeColumns:
    """Finds the columns whose large values should lie apart, from the samples that it is shown.

    Such a column has most of its bytes in large values of noise, or else most of its values are
    large. So a few long documents do not cost a column of text a request each.
    """

    def __init__(self) -> None:
        self._bytes, self._large_noise = Counter[str](), Counter[str]()
        self._values, self._large_values = Counter[str](), Counter[str]()

    def add(self, samples: pa.StructArray) -> dict[str, int]:
        """Take note of more samples, and return the columns to set apart.

        Each comes with the size from which its values count as large.
        """
        found = {}
        for name, values in arrays.split_struct(samples).items():
            if not _may_lie_apart(values.type):
                continue
            sizes = arrays.value_sizes(values)
            self._bytes[name] += int(sizes.sum())
            self._values[name] += int(np.count_nonzero(sizes > _PLACEHOLDER_SIZE))
            self._large_values[name] += int(np.count_nonzero(sizes >= _LARGE_VALUE))
            if sizes.max() >= _LARGE_NOISE and 2 * _media_size(values) > sizes.sum():
                self._large_noise[name] += int(sizes[sizes >= _LARGE_NOISE].sum())
            if 2 * self._large_noise[name] > self._bytes[name]:
                found[name] = _LARGE_NOISE
            elif 2 * self._large_values[name] > self._values[name]:
                found[name] = _LARGE_VALUE
        return found


def block_weights(staged: Staged) -> arrays.Ints:
    """What each sample counts towards the size of its block."""
    # `even_cuts` may fill a block half as much again, and its ids must still lie in one piece.
    least = 2 * shard.BLOCK_SIZE // shard.MOST_BLOCK_SAMPLES
    weights: arrays.Ints = np.maximum(arrays.value_sizes(staged.samples), least)
    for name, counts in staged.counts.items():
        if name.startswith(shard.LARGE):
            weights += counts // _LARGE_BYTES_A_BYTE
    return weights


def block_size(samples: pa.StructArray) -> int:
    """The size of block that suits these samples.

    Small blocks make `take` cheap, but compress less well. That costs noise nothing, and vectors or
    references little.
    """
    columns, size = arrays.split_struct(samples), int(arrays.value_sizes(samples).sum())
    leaves = [leaf for name in columns if name != types.ID for leaf in _long_leaves(columns[name])]
    noise = list(map(_noise_size, leaves))
    noise_or_floats = sum(
        len(_bytes_of(leaf)) if pt.is_floating(leaf.type) else each
        for leaf, each in zip(leaves, noise, strict=True)
    )
    has_references = any(types.is_references(field.type) for field in samples.type)
    if sum(noise) > _NEARLY_ALL * size:
        small = shard.BLOCK_SIZE // _TINY_BLOCKS_A_BLOCK
    elif 2 * noise_or_floats > size or (has_references and size < len(samples) * 1024):
        small = shard.BLOCK_SIZE // _SMALL_BLOCKS_A_BLOCK
    else:
        return shard.BLOCK_SIZE
    return min(max(small, len(columns) * _BLOCK_BYTES_A_COLUMN), shard.BLOCK_SIZE)


def _may_lie_apart(kind: pa.DataType) -> bool:
    """Lists of whole numbers never do: they may be tokens, which windows must hold."""
    if kind == types.ID_TYPE:
        return False
    if isinstance(kind, pa.BaseExtensionType):
        return True
    if types.is_list(kind):
        return bool(pt.is_floating(kind.value_type)) or _may_lie_apart(kind.value_type)
    if pt.is_struct(kind):
        return any(_may_lie_apart(field.type) for field in kind)
    return types.is_bytes(kind) or types.is_text(kind) or bool(pt.is_map(kind))


def _media_size(values: pa.Array) -> int:
    """A column's noise, but for floats. Vectors are read in bulk, so they stay in their blocks."""
    return sum(_noise_size(leaf) for leaf in _long_leaves(values) if not pt.is_floating(leaf.type))


def _noise_size(leaf: pa.Array) -> int:
    """How many of these values' bytes are too varied to have repeats."""
    data = _bytes_of(leaf)
    sampled = data[:: len(data) // _SAMPLED_BYTES | 1]
    equal_pairs = int((np.bincount(sampled) ** 2).sum())
    variety = _LEAST_FLOAT_VARIETY if pt.is_floating(leaf.type) else _LEAST_VARIETY
    if equal_pairs * variety >= len(sampled) ** 2:
        return 0
    return max(0, len(data) - _header_size(leaf) * len(leaf))


def _header_size(values: pa.Array) -> int:
    """How many bytes the first and the last value both start with. That is most of a tiny JPEG."""
    if len(values) < 2 or not types.is_bytes(values.type):
        return 0
    first, last = (_bytes_of(values.slice(row, 1)) for row in (0, len(values) - 1))
    size = min(len(first), len(last), _LONGEST_HEADER)
    return int(np.append(first[:size] != last[:size], True).argmax())


def _long_leaves(values: pa.Array, is_in_list: bool = False) -> Iterator[pa.Array]:
    """The bytes within `values`, and the floats and 8-bit integers within its lists."""
    kind = values.type
    if isinstance(kind, pa.BaseExtensionType):
        yield from _long_leaves(values.storage, is_in_list)
    elif pt.is_struct(kind):
        for field in arrays.split_struct(values).values():
            yield from _long_leaves(field, is_in_list)
    elif types.is_list(kind) or pt.is_map(kind):
        yield from _long_leaves(arrays.split_list(values)[1], is_in_list=True)
    elif types.is_bytes(kind) or (
        is_in_list and (pt.is_floating(kind) or kind in (pa.int8(), pa.uint8()))
    ):
        yield values


def _bytes_of(values: pa.Array) -> arrays.Array:
    """The bytes of some strings of bytes or numbers, end to end and without a copy."""
    kind, buffers = values.type, values.buffers()
    if not len(values) or buffers[-1] is None:
        return np.zeros(0, np.uint8)
    if pt.is_binary(kind) or pt.is_large_binary(kind):
        offsets = np.frombuffer(buffers[1], "i4" if pt.is_binary(kind) else "i8")
        start, stop = offsets[values.offset], offsets[values.offset + len(values)]
    else:
        start, stop = (kind.byte_width * n for n in (values.offset, values.offset + len(values)))
    return np.frombuffer(buffers[-1], np.uint8)[start:stop]
