"""Making chunks of Python records, and what becomes of the rows that fail."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shardfmt.converters.source import BadRow, Chunk, even_ranges
from shardfmt.errors import InputError, RecordError
from shardfmt.format import types
from shardfmt.format.from_python import from_records

Record = dict[str, Any]
_Row = TypeVar("_Row")

_MOST_CELLS = 2**21


def shown(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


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


@dataclass
class ChunkMaker:
    """Turns some rows of a source into chunks. Rows go by their numbers."""

    place: Callable[[int], str]
    """Says where a row came from."""
    show: Callable[[int], str]
    """A row as its source has it."""
    skip_bad_rows: bool
    done: float = 0
    _bad: dict[int, BadRow] = field(default_factory=dict)

    def reject(self, number: int, error: RecordError, text: str | None = None) -> None:
        row = BadRow(self.place(number), str(error), self.show(number) if text is None else text)
        self._bad[number] = set_aside(row, self.skip_bad_rows)

    def parse(self, rows: Iterable[_Row], parse: Callable[[_Row], Record]) -> Iterator[Chunk]:
        """Parse rows into chunks. `parse` must raise `RecordError` for a bad row."""
        records = {}
        for number, row in enumerate(rows):
            try:
                records[number] = parse(row)
            except RecordError as error:
                self.reject(number, error)
        return self.chunks(list(records.values()), list(records))

    def chunks(self, records: list[Record], numbers: Sequence[int]) -> Iterator[Chunk]:
        """Turn records into one or more chunks, which also carry the rows rejected so far."""
        # Every record gets a cell for each key of any other, so many keys call for few records.
        keys = min(len(set[str]().union(*records)), types.MAX_FIELDS)
        for span in even_ranges(len(records), len(records) * keys // _MOST_CELLS + 1):
            part = slice(span.start, span.stop)
            try:
                chunk = self._chunk(records[part], numbers[part])
            except InputError:
                if not self.skip_bad_rows:
                    raise
                pairs = zip(numbers[part], records[part], strict=True)
                kept = {n: record for n, record in pairs if self._can_store(n, record)}
                chunk = self._chunk([*kept.values()], [*kept])  # What fails now is no row's fault.
            yield chunk

    def _chunk(self, records: list[Record], numbers: Sequence[int]) -> Chunk:
        def place(row: int) -> str:
            return self.place(numbers[row] if numbers else 0)

        try:
            array = from_records(records)
        except RecordError as error:
            raise InputError(f"{place(error.row)}: {error}") from None
        bad = [self._bad.pop(number) for number in sorted(self._bad)]
        return Chunk(array, place, self.done, bad, records)

    def _can_store(self, number: int, record: Record) -> bool:
        try:
            from_records([record])
        except RecordError as error:
            self.reject(number, error)
        return number not in self._bad
