"""A folder that is about to get a version: checking it, and committing to it."""

import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import pyarrow as pa

from shardfmt.errors import DamageError, StorageError, UsageError
from shardfmt.format import history, pending
from shardfmt.format import manifest as manifests
from shardfmt.format.combine import combine, logical_schema
from shardfmt.format.manifest import Manifest, Shard, Tokenizer, manifest_file
from shardfmt.format.pending import PartGroup
from shardfmt.format.shard import EncodedShard
from shardfmt.format.versions import (
    newest_manifest,
    newest_number,
    read_manifest,
    version_label,
    version_name,
)
from shardfmt.storage.local import DRAFT_PATTERN
from shardfmt.storage.store import Store
from shardfmt.write import gc, parts
from shardfmt.write.index import IndexWriter, with_few_run_files
from shardfmt.write.leases import TaskLeases
from shardfmt.write.target import Target

OUR_FILE = re.compile(f"{gc.FILE_PATTERN}|{DRAFT_PATTERN}|{pending.PATTERN}")


@dataclass(frozen=True)
class Intent:
    """What the user wants done to the folder."""

    version: str | None
    append: bool
    overwrite: bool

    @classmethod
    def of(cls, version: str | int | None, append: bool, overwrite: bool) -> "Intent":
        name = None if version is None else version_name(version)
        if name is not None and name.startswith("@"):
            raise UsageError(f"A version cannot be named {name!r}: @ marks a version's number.")
        if append and overwrite and name is None:
            raise UsageError(
                "Pass append to add to the dataset or overwrite to replace it, not both."
            )
        return cls(name, bool(append), bool(overwrite))

    @property
    def adds(self) -> bool:
        """Whether the versions that are there stay."""
        return self.append or self.version is not None


class Output:
    """Collects shards in order. Until `commit`, readers see the folder as it was."""

    def __init__(
        self,
        store: Store,
        intent: Intent,
        part: int = 0,
        job: PartGroup | None = None,
        target: Target | None = None,
    ) -> None:
        """`target` is for a writer that shares its claims with others."""
        self.store, self._intent, self._part = store, intent, part
        # A dataset that is to be replaced need not be readable.
        self._base_number, base = (
            newest_manifest(store) if intent.adds else (newest_number(store), None)
        )
        self._leftovers = [] if base else _check_folder(store, intent, self._base_number)
        self._check_name(base)
        named = base.names.get(intent.version or "", 0) if base else 0
        replaces = named if intent.version else self._base_number
        self._job = job = job and replace(job, purpose=f" {replaces} {intent.append}")
        writer = f"{job.folder}/{part}" if job else secrets.token_hex(8)
        is_alone = not (job or intent.adds or self._base_number)
        self.target = target or Target(store, None if is_alone else f"{pending.CLAIMS}/{writer}")
        if job:
            parts.reopen_part(
                store, job, part, is_repeatable=bool(intent.version) or not intent.append
            )
        self._index = IndexWriter(self.target)
        self._shards: list[Shard] = []

    def add(self, shard: EncodedShard) -> None:
        self._shards.append(shard.entry)
        self._index.add(shard)

    def finish(
        self,
        kind: pa.StructType,
        made_with: dict[str, Any],
        tokenizer: Tokenizer | None = None,
        likely: bytes = b"",
    ) -> None:
        """Commit the shards, which hold samples that were given as `kind`.

        `likely` is the encoded schema as a writer had it. Decoding renames the entries of a map,
        which would change the fingerprint.
        """
        schema = logical_schema(kind, self._shards)
        lists = self._index.finish(schema)
        encoded = schema.serialize().to_pybytes()
        if likely and manifests.decode_schema(likely).serialize().to_pybytes() == encoded:
            encoded = likely
        self.commit(
            Manifest(
                fingerprint=manifests.fingerprint(encoded, self._shards),
                schema=encoded,
                tokenizer=tokenizer,
                made_with={name: value for name, value in made_with.items() if value is not None},
                lists=lists,
                runs=self._index.runs,
                lengths=self._index.lengths,
                shards=self._shards,
            )
        )

    def commit(self, manifest: Manifest) -> None:
        """Publish a version, or a part of one; whoever sees all parts closed publishes them."""
        spare = self.target.check_claims(manifest.files()) - history.digests(manifest)
        whole: Manifest | None = manifest
        if self._job:
            parts.record_part(self.store, self._job, self._part, manifest)
            self.target.release()
            whole = parts.gather_parts(self.store, self._job)
        if whole is None:
            return
        number = self._publish(whole)
        if self._job:
            parts.clear_parts(self.store, self._job)
        self.target.release()
        if not self._intent.adds and (number > 1 or self._leftovers):
            self.store.delete_all([n for n in self._leftovers if re.fullmatch(DRAFT_PATTERN, n)])
            TaskLeases(self.store, "", [self.store]).clear_abandoned()
            gc.collect(self.store, set(range(1, number)), gc.GRACE_HOURS)
        elif spare and not self._job:
            gc.collect(self.store, set(), gc.GRACE_HOURS)

    def abort(self) -> None:
        """Let `gc` have what was written. If the store has just failed, that can wait."""
        if not isinstance(sys.exc_info()[1], StorageError):
            with suppress(StorageError):
                self.target.release()

    @contextmanager
    def aborting_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abort()
            raise

    def _publish(self, ours: Manifest) -> int:
        intent, number = self._intent, self._base_number
        base = read_manifest(self.store, number) if number and intent.adds else None
        while True:
            number += 1
            if self._create(number, base, ours):
                return number
            base = read_manifest(self.store, number)
            # Another part got there first, or the reply to our own attempt was lost.
            if base and self._is_ours(base, number, ours):
                return number
            if not intent.adds:
                raise StorageError(
                    f"Another writer published a different dataset in {self.store.location} "
                    "first, and that one stands.\nGive each writer a folder or version of its own."
                )

    def _create(self, number: int, base: Manifest | None, ours: Manifest) -> bool:
        name = manifest_file(number)
        if self.store.exists(name):
            return False
        self._check_name(base)
        try:
            return self.store.create(
                name, manifests.encode_manifest(self._following(base, ours, number))
            )
        except DamageError:
            if self.store.exists(name):  # Its writer has cleared away the parts' own run tables.
                return False
            raise

    def _following(self, base: Manifest | None, ours: Manifest, number: int) -> Manifest:
        names = dict(base.names) if base else {}
        if self._intent.version is not None:
            names[self._intent.version] = number
        if base and self._intent.append:
            appended = history.appended(base, ours)
            ours = combine({self.store.location: base, "The data to append": ours})
            ours.made_with.update(appended)
        return msgspec.structs.replace(with_few_run_files(ours, self.target), names=names)

    def _is_ours(self, found: Manifest, number: int, ours: Manifest) -> bool:
        if version_label(number, found) != (self._intent.version or f"@{number}"):
            return False
        if self._intent.append:
            return found.shards[len(found.shards) - len(ours.shards) :] == ours.shards
        return (found.fingerprint, found.tokenizer) == (ours.fingerprint, ours.tokenizer)

    def _check_name(self, base: Manifest | None) -> None:
        version = self._intent.version
        number = base.names.get(version or "") if base else None
        if number and not self._intent.overwrite and read_manifest(self.store, number):
            raise StorageError(
                f"{self.store.location} already has a version {version!r}.\nChoose another "
                "name, or pass --overwrite (overwrite=True) to give the name to the new one."
            )


def _check_folder(store: Store, intent: Intent, newest: int) -> list[str]:
    """Check that the folder may be written to, and list what earlier writers left in it."""
    if newest and not intent.overwrite:
        raise StorageError(
            f"{store.location} already holds a dataset.\nChoose another folder, or pass "
            "--overwrite, --append or --version (overwrite=True, append=True or version=)."
        )
    leftovers = []
    for name in store.files():
        if OUR_FILE.fullmatch(name):
            leftovers.append(name)
        elif not intent.overwrite and not (intent.adds and store.exists(manifest_file(1))):
            raise StorageError(
                f"{store.location} is not empty: it holds {name!r}.\nChoose another folder, "
                "or pass --overwrite (overwrite=True) to write beside its files."
            )
    return leftovers
