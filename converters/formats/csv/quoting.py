"""Whether a line of a CSV file starts inside a quoted cell, without reading all that is before it.

A line starts either inside quotes or outside them. Going back block by block, both cases are
parsed, until the two agree or one proves not to be CSV. That seldom takes more than one block.
"""

from collections import deque
from collections.abc import Iterator
from typing import BinaryIO

from shardfmt.converters.formats.csv.dialect import MAX_ROW_SIZE, CsvError, Dialect

_BLOCK = 2**18


def starts_inside_quotes(stream: BinaryIO, first: int, position: int, dialect: Dialect) -> bool:
    """Right for any table that is well formed from its `first` byte up to `position`.

    Another is refused by the piece that reads the fault.
    """
    outcomes = {False: False, True: True}  # From the state at a block's start to that at the end.
    unquoted = 0
    for block in _blocks_backwards(stream, first, position):
        if b'"' in block:
            ends = {state: _state_after(block, state, dialect) for state in (False, True)}
            outcomes = {state: outcomes[end] for state, end in ends.items() if end in outcomes}
            unquoted = 0
        else:
            unquoted += len(block)
        if len(set(outcomes.values())) < 2:
            return any(outcomes.values())
        if unquoted > MAX_ROW_SIZE:  # No cell is that long.
            break
    return outcomes[False]


def _blocks_backwards(stream: BinaryIO, first: int, end: int) -> Iterator[bytes]:
    size = _BLOCK
    while end > first:
        start = stream.seek(max(first, end - size))
        data = stream.read(end - start)
        if start == first:
            yield data
            return
        if cut := data.find(b"\n", 0, -1) + 1:
            yield data[cut:]
            end, size = start + cut, min(2 * size, 16 * _BLOCK)
        elif size > MAX_ROW_SIZE:
            return
        else:
            size *= 2


def _state_after(block: bytes, is_inside: bool, dialect: Dialect) -> bool | None:
    """None if the block is not CSV when read that way."""
    has_run_out = False

    def lines() -> Iterator[str]:
        nonlocal has_run_out
        for line in (b'"' * is_inside + block).splitlines(keepends=True):
            yield line.decode("latin-1")
        has_run_out = True

    try:
        deque(dialect.rows(lines()), 0)
    except CsvError:
        return True if has_run_out else None
    return False
