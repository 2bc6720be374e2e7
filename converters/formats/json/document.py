"""JSON documents, streamed: one array of objects, or objects one after another.

Only quotes, brackets and commas are followed here, to cut the text into items for the parser.
"""

from collections.abc import Iterator
from contextlib import closing
from itertools import accumulate, pairwise

import numpy as np

from shardfmt.converters.files.lines import Lines, OpenRecord, text_file
from shardfmt.converters.formats.format import Format, Rank
from shardfmt.converters.formats.json.layout import json_layout
from shardfmt.converters.formats.json.values import (
    TOO_DEEP,
    noting_a_wrapper,
    object_chunks,
    parse_object,
)
from shardfmt.converters.source import Chunk
from shardfmt.errors import InputError, RecordError

_IS_MARK = bytes(byte in b'"[]{},' for byte in range(256))
_STEP = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
# An item that is only somewhat too deep is found by the parser, and can be skipped.
_DEEPEST = 10**6
_MOST_EXPLAINED = 2**22


class _Scanner:
    """Finds where items end, in one block of text after another."""

    def __init__(self, in_array: bool) -> None:
        self._in_array = in_array
        self.depth = 0
        self.is_closed = False
        self._in_string = self._is_escaped = False

    def ends(self, block: bytes) -> list[int]:
        """Where each item's closing bracket lies, or in an array the mark that follows it."""
        text = b"_" + block[1:] if self._is_escaped else block
        text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._is_escaped = text.endswith(b"\\")
        places = np.flatnonzero(np.frombuffer(text.translate(_IS_MARK), bool))
        if not len(places):
            return []
        marks = np.frombuffer(text, np.uint8)[places]
        quoted = np.logical_xor.accumulate(marks == ord('"')) ^ self._in_string
        steps = _STEP[marks] * ~quoted
        depths = steps.cumsum(dtype=np.int32) + self.depth
        self._in_string, self.depth = bool(quoted[-1]), int(depths[-1])
        if not self._in_array:
            return list(places[(steps < 0) & (depths <= 0)].tolist())
        is_end = (marks == ord(",")) & ~quoted & (depths == 0)
        if depths.min() < 0:
            last = int((depths < 0).argmax())
            self.is_closed, is_end[last], is_end[last + 1 :] = True, True, False
        return list(places[is_end].tolist())


class _Items:
    """The texts of a document's items, a block at a time, each with the line it starts on."""

    def __init__(self, lines: Lines, held: OpenRecord) -> None:
        self._lines, self._held = lines, held
        self._line = 0
        """Where the held text starts."""

    def __iter__(self) -> Iterator[tuple[list[bytes], list[int]]]:
        block = self._skip_space(self._lines.read())
        in_array = block.startswith(b"[")
        scanner, block = _Scanner(in_array), block[in_array:] or self._lines.read()
        while block:
            ends = scanner.ends(block)
            cuts = pairwise([-1, *ends])
            texts = [block[start + 1 : end + (not in_array)] for start, end in cuts]
            if texts:
                self._lines.hold(self._held, texts[0], self._line)
                texts[0], closing_mark = self._held.take(), block[ends[-1]]
                block = block[ends[-1] + 1 :]
                if scanner.is_closed and not texts[-1].strip():  # As in [] or after a last comma.
                    yield self._located(texts[:-1])
                    self._line += texts[-1].count(b"\n")
                else:
                    yield self._located(texts)
                if scanner.is_closed:
                    self._check_end(closing_mark, block)
                    return
            if scanner.depth > _DEEPEST:
                raise self._fault(TOO_DEEP)
            block = block if self._held.size else self._without_space(block)
            self._lines.hold(self._held, block, self._line)
            block = self._lines.read()
        self._check_rest(in_array)

    def _located(self, texts: list[bytes]) -> tuple[list[bytes], list[int]]:
        *starts, self._line = accumulate((text.count(b"\n") for text in texts), initial=self._line)
        return texts, starts

    def _skip_space(self, block: bytes) -> bytes:
        while not (rest := self._without_space(block)) and (block := self._lines.read()):
            pass
        return rest

    def _without_space(self, block: bytes) -> bytes:
        self._line += _leading_lines(block)
        return block.lstrip()

    def _check_end(self, mark: int, block: bytes) -> None:
        if mark != ord("]"):
            raise self._fault("this is not JSON: a } closes nothing. Fix the brackets.")
        if self._skip_space(block):
            raise self._fault(
                "more follows the end of the array. A file must hold one array of objects, or one "
                'object a line, such as {"messages": [...]}.'
            )

    def _check_rest(self, in_array: bool) -> None:
        fault = "the file ends inside this record or its array, so it may be cut short."
        if self._held.size <= _MOST_EXPLAINED:
            if not (rest := self._held.take()).strip() and not in_array:
                return
            try:
                parse_object(rest.strip() or b"{}")
            except RecordError as error:
                fault = f"{fault} As it stands, {error}"
        raise self._fault(fault)

    def _fault(self, fault: str) -> InputError:
        return InputError(f"{self._lines.place(self._line)}: {fault}")


def _read(lines: Lines) -> Iterator[Chunk]:
    passed = 0
    waiting: list[Chunk] = []  # The latest item may prove to be the only one.
    with closing(OpenRecord()) as held:
        for texts, starts in _Items(lines, held):
            yield from waiting
            waiting = list(_chunks(lines, texts, starts, passed))
            passed += len(texts)
    for chunk in waiting:
        yield noting_a_wrapper(lines.file.shown, chunk) if passed == 1 else chunk


def _chunks(lines: Lines, texts: list[bytes], starts: list[int], passed: int) -> Iterator[Chunk]:
    def place(row: int) -> str:
        if not texts:
            return lines.file.shown
        line = starts[row] + _leading_lines(texts[row])
        return f"{lines.place(line)}, record {passed + row + 1}"

    stripped = list(map(bytes.lstrip, texts))
    return object_chunks(stripped, place, lines.done, lines.skip_bad_rows)


def _leading_lines(text: bytes) -> int:
    return text.count(b"\n", 0, len(text) - len(text.lstrip()))


JSON = Format(
    lambda content, options: text_file(content, _read, options.skip_bad_rows, None),
    endings=(".json",),
    rank=Rank.DOCUMENTS,
    is_text=True,
    recognises=lambda content, suggested: json_layout(content, suggested) == "json",
)
