"""A folder that is about to get a version: checking it, and committing to it."""

import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa

from shardfmt.errors import DamageError, DeniedError, StorageError
from shardfmt.format import history, pending
from shardfmt.format import manifest as manifests
from shardfmt.format.combine import logical_schema
from shardfmt.format.manifest import Declared, Manifest, Shard, Tokenizer, manifest_file
from shardfmt.format.pending import PartGroup
from shardfmt.format.shard import EncodedShard
from shardfmt.storage.deadline import try_briefly
from shardfmt.storage.local import DRAFT_PATTERN
from shardfmt.storage.store import Store
from shardfmt.write import gc
from shardfmt.write.index import IndexWriter
from shardfmt.write.intent import Intent
from shardfmt.write.leases import TaskLeases
from shardfmt.write.parts import Part
from shardfmt.write.publisher import Publisher
from shardfmt.write.target import Target

OUR_FILE = re.compile(f"{gc.FILE_PATTERN}|{DRAFT_PATTERN}|{pending.PATTERN}")


class Output:
    """A version that is being written. Until its commit, readers see the folder as it was.

    Shards are written under their final names, so committing moves no data. The price is that a
    writer that dies leaves files behind, for the next writer or `gc` to remove.

    1. The constructor checks that the folder may be written to.
    2. `add` takes each finished shard, in order.
    3. `finish` writes the index files and commits the manifest.
    """

    def __init__(
        self,
        store: Store,
        intent: Intent,
        part: int = 0,
        group: PartGroup | None = None,
        target: Target | None = None,
    ) -> None:
        """`target` is for a writer that shares its claims with others."""
        self.store, self._intent = store, intent
        self._publisher = Publisher(store, intent)
        newest = self._publisher.newest
        self._leftovers = [] if newest and intent.adds else _check_folder(store, intent, newest)
        self._part = Part(self._publisher, group, part) if group else None
        claims_folder = None  # A dataset's first and only writer needs none.
        if self._part:
            claims_folder = self._part.claims_folder
        elif intent.adds or newest:
            claims_folder = f"{pending.CLAIMS}/{secrets.token_hex(8)}"
        self.target = target or Target(store, claims_folder)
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
        declared: Declared | None = None,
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
                declared=declared,
                made_with={name: value for name, value in made_with.items() if value is not None},
                lists=lists,
                runs=self._index.runs,
                blocks=self._index.blocks,
                lengths=self._index.lengths,
                shards=self._shards,
            )
        )

    def commit(self, manifest: Manifest) -> None:
        """Publish a version, or a part of one; whoever sees all parts closed publishes them."""
        spare = self.target.check_claims(manifest.files()) - history.digests(manifest)
        if self._part:
            number = self._part.close(manifest, self._publish)
        else:
            number = self._publish(manifest)
        self.target.release()
        if number is None:
            return
        if not self._intent.adds and (number > 1 or self._leftovers):
            self.store.delete_all([n for n in self._leftovers if re.fullmatch(DRAFT_PATTERN, n)])
            TaskLeases(self.store, "", [self.store]).clear_abandoned()
            gc.collect(self.store, set(range(1, number)), gc.GRACE_HOURS)
        elif spare and not self._part:
            # With an older manifest lost or refused, nobody can tell what is spare. But the commit
            # stands, and an error would have the user append the same samples again.
            with suppress(DamageError, DeniedError):
                gc.collect(self.store, set(), gc.GRACE_HOURS)

    def abort(self) -> None:
        """Let `gc` have what was written. If the store has just failed, that can wait."""
        if not isinstance(sys.exc_info()[1], StorageError):
            try_briefly(self.target.release)

    @contextmanager
    def aborting_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abort()
            raise

    def _publish(self, manifest: Manifest) -> int:
        return self._publisher.publish(manifest, self.target)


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
