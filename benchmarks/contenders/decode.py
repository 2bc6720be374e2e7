"""Only the zstd decoding of shardfmt's blocks, from memory, by the faster of its two decoders."""

import functools
import timeit
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import zstandard

from benchmarks.harness import internals
from benchmarks.harness.task import Task


class Block(NamedTuple):
    frame: bytes
    raw_size: int
    tokens: int


def packed(task: Task) -> Iterator[tuple[Any, int]]:
    """Each block's bytes, and its number of tokens."""
    blocks, decode = _loaded(task.location)
    return ((decode(block), block.tokens) for block in blocks)


@functools.cache
def _loaded(location: str) -> tuple[list[Block], Callable[[Block], Any]]:
    """The blocks and the decoder, which the untimed first epoch finds."""
    blocks = [Block(*each) for each in internals.blocks(location)]
    ours, arrows = zstandard.ZstdDecompressor(), pa.Codec("zstd")
    decoders: list[Callable[[Block], Any]] = [
        lambda block: ours.decompress(block.frame),
        lambda block: arrows.decompress(block.frame, block.raw_size),
    ]

    def seconds(decode: Callable[[Block], Any]) -> float:
        return min(timeit.repeat(lambda: all(map(decode, blocks[:32])), number=1, repeat=7))

    return blocks, min(decoders, key=seconds)
