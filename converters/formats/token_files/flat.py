"""Tokens end to end, bare or after a header. An end token closes each sample."""

import io
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from shardfmt.converters.files.content import Content
from shardfmt.converters.findings import Finding, Found
from shardfmt.converters.formats.token_files import samples
from shardfmt.converters.options import Options
from shardfmt.converters.source import Chunk, FileSource, Piece, even_ranges
from shardfmt.errors import InputError
from shardfmt.format import arrays
from shardfmt.format.arrays import Array, Ints

# llm.c and the nanoGPT speedruns start with 256 int32: a signature, a version, and the tokens.
_LLM_C = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}
_LLM_C_SIZE = 1024
SIGNATURES = (npy.MAGIC_PREFIX, *_LLM_C)

_CHECK_OPTIONS = "Check --eos-token (eos_token=) and --token-type (token_type=)."
_UNFINISHED = Finding("that ends with its file, and not with the end token")
_PADDING = Finding(
    "of nothing but a row's padding",
    "Rows are cut at each end token. Leave these out with --filter (filter=).",
)
_NO_END = Finding("with no end token, which became one sample", _CHECK_OPTIONS, noun="token file")


class _Header(NamedTuple):
    token_type: np.dtype[Any]
    size: int = 0
    """Its own bytes."""
    tokens: int | None = None
    """How many it promises."""
    width: int | None = None
    """The tokens in each row of a matrix."""


@dataclass(frozen=True)
class FlatFile(FileSource):
    """A file of tokens without an index, or a piece of such a file.

    A piece has the samples that start among its own tokens, so it reads on past its last token.
    """

    content: Content
    header: _Header
    eos_id: int | None
    pad_id: int | None
    start: int = 0
    stop: int | None = None
    """None in the last piece."""

    @classmethod
    def of(cls, content: Content, options: Options) -> "FlatFile":
        name, header = content.file.shown, _header(content, options.token_type)
        if not isinstance(eos_id := options.eos_token, int | None):
            raise InputError(f"{name} holds tokens already. Give the end token by its id.")
        if eos_id is None and header.width is None:
            raise InputError(
                f"{name} does not say where its samples end. Pass the id of the token that ends "
                "each, as in --eos-token 50256 (eos_token=)."
            )
        if eos_id is not None and eos_id > np.iinfo(header.token_type).max:
            raise InputError(
                f"{name} holds {header.token_type.name}, so no token in it is {eos_id}. "
                f"{_CHECK_OPTIONS}"
            )
        pad_id = options.pad_token if isinstance(options.pad_token, int) else None
        source = cls(content.file, content.recognised(), header, eos_id, pad_id)
        if content.is_plain:
            source._check_size(content.file.size - header.size)
        return source

    def split(self, count: int) -> list[Piece]:
        if not self.content.is_plain:
            return [self]
        tokens = (self.file.size - self.header.size) // self.header.token_type.itemsize
        *others, last = even_ranges(tokens, count)
        pieces = [replace(self, start=each.start, stop=each.stop) for each in others]
        return [*pieces, replace(self, start=last.start)]

    def read(self) -> Iterator[Chunk]:
        first = None if self.start else 0
        """Where the open sample starts, once that is one of this piece's."""
        held: list[Array] = []
        stop = math.inf if self.stop is None else self.stop
        for position, tokens, done in self._blocks():
            ends = self._ends(position, tokens)
            if first is None and len(ends):
                first, ends = int(ends[0]), ends[1:]
            if (position + len(tokens) if first is None else first) >= stop:
                return
            if first is None:
                continue
            held.append(tokens[max(0, first - position) :])
            if len(ends := ends[: np.searchsorted(ends, stop) + 1]):
                joined, last = np.concatenate(held), int(ends[-1])
                yield self._chunk(first, ends, joined[: last - first], done)
                held, first = [joined[last - first :]], last
                if first >= stop:
                    return
            elif position + len(tokens) - first > samples.MOST_TOKENS:
                raise InputError(
                    f"{self._place(first)}: no end token follows within "
                    f"{samples.MOST_TOKENS:,} tokens, the most for a sample. {_CHECK_OPTIONS}"
                )
        if first is not None:
            yield self._last_chunk(first, np.concatenate([np.zeros(0, np.uint8), *held]))

    def _blocks(self) -> Iterator[tuple[int, Array, float]]:
        """Tokens from just before the piece on, each block with its position and the progress."""
        kind, position = self.header.token_type, max(0, self.start - 1)
        offset = self.header.size + position * kind.itemsize
        span = (self.stop - position) * kind.itemsize if self.stop else self.file.size - offset
        with self.content.open() as (stream, tell):
            if self.content.is_plain:
                stream.seek(offset)
            else:
                stream.read(offset)
            while data := stream.read(samples.CHUNK_TOKENS * kind.itemsize):
                if len(data) % kind.itemsize:
                    self._check_size(position * kind.itemsize + len(data))
                done = min(1, max(0, tell() - offset) / max(1, span))
                yield position, np.frombuffer(data, kind), done
                position += len(data) // kind.itemsize
        self._check_size(position * kind.itemsize)

    def _ends(self, position: int, tokens: Array) -> Ints:
        """The position after each sample that ends among these tokens."""
        ends = np.zeros(len(tokens), bool) if self.eos_id is None else tokens == self.eos_id
        if width := self.header.width:
            ends[-(position + 1) % width :: width] = True
        return np.flatnonzero(ends) + position + 1

    def _chunk(self, first: int, ends: Ints, tokens: Array, done: float) -> Chunk:
        advice = "The file may be damaged, or hold something else."
        if not self.header.size:
            advice = f"The file may not hold {tokens.dtype.name}. Check --token-type (token_type=)."
        samples.check_tokens(tokens, lambda number: self._place(first + number), advice)
        starts = np.append(first, ends)
        records = {samples.COLUMN: samples.lists(np.diff(starts), tokens)}
        return Chunk(
            arrays.join_struct(records, len(ends)),
            lambda row: self._place(int(starts[row])),
            done,
            findings=self._padding(starts, tokens),
        )

    def _padding(self, edges: Ints, tokens: Array) -> list[Found]:
        """The samples within a matrix's row that start and end with the same end or pad token."""
        if not self.header.width:
            return []
        firsts, lasts = tokens[edges[:-1] - edges[0]], tokens[edges[1:] - edges[0] - 1]
        blanks = [each for each in (self.eos_id, self.pad_id) if each is not None]
        is_padding = (firsts == lasts) & np.isin(firsts, blanks)
        starts = edges[:-1][is_padding & (edges[:-1] % self.header.width > 0)]
        return [Found(_PADDING, self._place(int(starts[0])), len(starts))] if len(starts) else []

    def _last_chunk(self, first: int, tokens: Array) -> Chunk:
        """What follows the last end token. Corpora are often cut into files by size alone."""
        if not len(tokens):
            return self._chunk(first, np.zeros(0, np.int64), tokens, 1)
        found = Found(_UNFINISHED, self._place(first)) if first else Found(_NO_END, self.name)
        chunk = self._chunk(first, np.array([first + len(tokens)]), tokens, 1)
        return replace(chunk, findings=[found])

    def _check_size(self, size: int) -> None:
        """`size` is the bytes after the header."""
        kind, promised = self.header.token_type, self.header.tokens
        if promised is not None and size != promised * kind.itemsize:
            raise InputError(
                f"{self.name} has {size:,} bytes of tokens, but its header says "
                f"{promised * kind.itemsize:,}.\nIt may be cut short, or be several files joined. "
                "Get a whole copy."
            )
        if size % kind.itemsize:
            raise InputError(
                f"{self.name} has {size:,} bytes, which is no whole number of {kind.name}.\n"
                "Check --token-type (token_type=). Otherwise it is cut short: get a whole copy."
            )

    def _place(self, token: int) -> str:
        return f"{self.name}, token {token:,}"


def _header(content: Content, asked: str | None) -> _Header:
    """A file's own header overrules the user's type, as a byte order mark does an encoding."""
    name, head = content.file.shown, content.head()
    if head.startswith(npy.MAGIC_PREFIX):
        return _numpy_header(name, head)
    if kind := _LLM_C.get(head[:8]):
        return _Header(np.dtype(kind), _LLM_C_SIZE, int.from_bytes(head[8:12], "little"))
    if asked is None:
        raise InputError(
            f"{name} is binary, but has no header, and no Megatron index lies beside it. If it "
            "holds bare tokens, name their type, as in --token-type uint16 (token_type=). If it "
            "is text, name its encoding, as in --encoding utf-16-le (encoding=)."
        )
    token_type = np.dtype(asked).newbyteorder("<")
    values = np.frombuffer(head, token_type, len(head) // token_type.itemsize)
    # Wider tokens would pass unnoticed, end tokens and all, but for their tiny upper halves.
    if len(values) >= 64 and 0 <= values[1::2].max() < 8 < len(np.unique(values[::2])):
        raise InputError(
            f"{name} holds a wider type than {asked}: every second number is almost zero. "
            "Correct --token-type (token_type=)."
        )
    return _Header(token_type)


def _numpy_header(name: str, head: bytes) -> _Header:
    """Only the header's literal is parsed, so an array of pickled objects is never loaded."""
    stream = io.BytesIO(head)
    try:
        is_first_version = npy.read_magic(stream) == (1, 0)
        read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, is_by_columns, kind = read(stream)
    except (ValueError, TypeError, SyntaxError, TokenError):
        raise InputError(f"{name} has a damaged NumPy header. Get a whole copy.") from None
    if kind.kind not in "iu" or len(shape) not in (1, 2) or (is_by_columns and min(shape) > 1):
        order = ", stored column by column" if is_by_columns else ""
        raise InputError(
            f"{name} holds {kind.name} in the shape {shape}{order}, but tokens are integers, in "
            "one line or in rows. Save them so, or write other arrays with shardfmt.Writer."
        )
    width = shape[1] if len(shape) == 2 and shape[1] > 1 else None
    return _Header(kind, stream.tell(), math.prod(shape), width)
