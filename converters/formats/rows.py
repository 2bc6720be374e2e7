"""Parsing rows one by one into a chunk, and what becomes of those that fail."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import pyarrow as pa

from shardfmt.converters.source import BadRow, Chunk
from shardfmt.errors import InputError, RecordError
from shardfmt.format.from_python import from_records

_Row = TypeVar("_Row")


def shown(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def decoded(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise RecordError(not_utf8(error)) from None


def not_utf8(error: UnicodeDecodeError) -> str:
    return (
        f"byte {error.start + 1} is not UTF-8. Save the file as UTF-8, or name its encoding, "
        "as in --encoding cp1252 (encoding=)."
    )


def set_aside(row: BadRow, skip: bool) -> BadRow:
    """The row, if bad rows are skipped. Otherwise it stops the run."""
    if not skip:
        raise InputError(f"{row.place}: {row.reason}") from None
    return row


@dataclass(frozen=True)
class Parser(Generic[_Row]):
    parse: Callable[[_Row], dict[str, Any]]
    """Raises `RecordError`."""
    show: Callable[[_Row], str]
    skip: bool

    def chunk(self, rows: Sequence[_Row], place: Callable[[int], str], done: float) -> Chunk:
        """`place` says where each of `rows` came from."""
        records, faults = {}, {}
        for number, row in enumerate(rows):
            try:
                records[number] = self.parse(row)
            except RecordError as error:
                faults[number] = str(error)
                if not self.skip:
                    raise InputError(f"{place(number)}: {error}") from None
        try:
            array = _array(records, place)
        except InputError:
            if not self.skip:
                raise
            faults |= _unstorable(records)
            records = {number: records[number] for number in records if number not in faults}
            array = _array(records, place)  # What fails now is no one row's fault.
        kept = list(records) or [0]
        bad = [BadRow(place(n), faults[n], self.show(rows[n])) for n in sorted(faults)]
        return Chunk(array, lambda row: place(kept[row]), done, bad, list(records.values()))


def _array(records: dict[int, dict[str, Any]], place: Callable[[int], str]) -> pa.StructArray:
    try:
        return from_records(list(records.values()))
    except RecordError as error:
        raise InputError(f"{place(list(records)[error.row])}: {error}") from None


def _unstorable(records: dict[int, dict[str, Any]]) -> dict[int, str]:
    faults = {}
    for number, record in records.items():
        try:
            from_records([record])
        except RecordError as error:
            faults[number] = str(error)
    return faults
