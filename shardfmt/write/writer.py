"""`Writer`: a dataset from records that a program makes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import TracebackType
from typing import Any

import pyarrow as pa

from shardfmt.errors import InputError, RecordError, UsageError
from shardfmt.format.from_python import from_records
from shardfmt.format.shard import MAX_SAMPLE_SIZE, TOO_LARGE
from shardfmt.storage import Location, open_store
from shardfmt.write import columns
from shardfmt.write.intent import Intent
from shardfmt.write.output import Output
from shardfmt.write.parts import group_of
from shardfmt.write.samples import id_field_names, with_ids
from shardfmt.write.shards import SHARD_SIZE, ShardWriter, compression_of, shard_size_of
from shardfmt.write.snapshot import snapshot

_BUFFER_SIZE = 2**20


class Writer:
    """Writes a dataset from records that your program makes. Use it in a `with` block.

    Records are buffered and written as shards while you go, but nothing appears until the block
    ends without an error. A writer works in the calling process. To use more cores, give `convert`
    a `Builder`, or let several processes each write a `part`.

    Args:
        out: The folder or URL. Without `version`, `append` or `overwrite`, it must be empty.
        version: Add a version of this name, and keep the others.
        part: Which of `parts` this writer is. The version appears when the last one closes.
        attempt: The same for all the parts of one run, and new for each restart, so that a dead
            run's parts are never used. By default, what torchrun or Slurm says.
        append: Put the newest version's samples before these.
        id_fields: Take each record's id from these fields rather than from all of them.
        shard_size: The size of a shard before compression.
        compression: "zstd", or "none" to spend disk on faster reading.
        overwrite: Replace the dataset once the new one is whole; with `version`, only that name.
    """

    def __init__(
        self,
        out: Location,
        *,
        version: str | int | None = None,
        part: int = 0,
        parts: int = 1,
        attempt: str | int | None = None,
        append: bool = False,
        id_fields: Iterable[str] | None = None,
        shard_size: int | str = SHARD_SIZE,
        compression: str = "zstd",
        overwrite: bool = False,
    ) -> None:
        self._id_fields = id_field_names(id_fields)
        size, intent = shard_size_of(shard_size), Intent.of(version, append, overwrite)
        compression = compression_of(compression)
        group = group_of(intent.version, part, parts, attempt)
        self._output = Output(open_store(out), intent, int(part), group)
        self._shards = ShardWriter(self._output.target, size, self._output.add, compression)
        self._buffer: list[dict[str, Any]] = []
        self._buffer_size = 0
        self._written = 0
        self._state = "open"

    def write(self, record: Mapping[str, Any]) -> None:
        """Add one record. It is copied, so its arrays may be reused."""
        self._check_open()
        try:
            if not isinstance(record, Mapping):
                raise InputError(f"a record must be a dict, not a {type(record).__name__}.")
            copy, size = snapshot(record)
            if size > MAX_SAMPLE_SIZE:
                raise InputError(TOO_LARGE)
        except InputError as error:
            raise self._located(error, self._written + len(self._buffer)) from None
        self._buffer.append(copy)
        self._buffer_size += size
        if self._buffer_size >= _BUFFER_SIZE:
            with self._all_or_nothing():
                self._flush()

    def write_batch(self, batch: Mapping[str, Any] | pa.Table | pa.RecordBatch) -> None:
        """Add many records: an Arrow table, or a dict of equally long lists or arrays."""
        self._check_open()
        try:
            table = columns.as_table(batch)
        except InputError as error:
            raise self._located(error, self._written + len(self._buffer)) from None
        with self._all_or_nothing():
            self._flush()
            for part in columns.batches_of(table):
                for records in columns.from_batch(part):
                    self._add(records)

    def close(self) -> None:
        """Publish the records, or this part of them."""
        if self._state == "closed":
            return
        self._check_open()
        with self._all_or_nothing():
            self._flush()
            self._shards.finish()
            self._shards.uploads.wait()
        self._state = "failed"  # Until the commit is through.
        with self._output.aborting_on_error():
            self._output.finish(self._shards.kind, {"id_fields": self._id_fields})
        self._state = "closed"

    def __enter__(self) -> "Writer":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.close()
        else:
            self._abort()

    def _flush(self) -> None:
        if self._buffer:
            self._add(from_records(self._buffer))
            self._buffer, self._buffer_size = [], 0

    def _add(self, records: pa.StructArray) -> None:
        self._shards.add(with_ids(records, self._id_fields))
        self._written += len(records)

    def _check_open(self) -> None:
        if self._state != "open":
            raise UsageError(
                f"The writer of {self._output.store.location} has {self._state}, and takes "
                "nothing more. Start a new Writer."
            )

    def _abort(self) -> None:
        if self._state == "open":
            self._state = "failed"
            self._shards.abort()
            self._output.abort()

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """An error here may have lost accepted records, so the rest must not be published."""
        try:
            yield
        except BaseException as error:
            self._abort()
            if isinstance(error, InputError):
                raise self._located(error, self._written) from None
            raise

    def _located(self, error: InputError, first: int) -> InputError:
        number = first + (error.row if isinstance(error, RecordError) else 0)
        return InputError(f"{self._output.store.location}, record {number}: {error}")
