"""A folder that is about to hold a dataset: claiming it, and committing to it."""

import functools
import re
from typing import Any

import pyarrow as pa

from shardfmt.errors import StorageError
from shardfmt.format import manifest as manifests
from shardfmt.format.manifest import Manifest, Shard, Tokenizer, manifest_file
from shardfmt.format.shard import EncodedShard
from shardfmt.format.types import ID, unify
from shardfmt.format.versions import newest_number, read_manifest
from shardfmt.storage.local import DRAFT_PATTERN
from shardfmt.storage.store import Store
from shardfmt.write.index import IndexWriter

_OUR_FILE = re.compile(f"{manifests.FILE_PATTERN}|{DRAFT_PATTERN}")


class Output:
    """Collects shards in order. Until `commit`, readers see the folder as it was."""

    def __init__(self, store: Store, *, overwrite: bool) -> None:
        self.store = store
        self._leftovers = _claim(store, overwrite)
        self._number = newest_number(store) + 1
        self._index = IndexWriter(store)
        self._shards: list[Shard] = []

    def add(self, shard: EncodedShard) -> None:
        self._shards.append(shard.entry)
        self._index.add(shard)

    def commit(
        self, kind: pa.StructType, made_with: dict[str, Any], tokenizer: Tokenizer | None = None
    ) -> None:
        """Publish the shards, which hold samples that were given as `kind`."""
        schema = self._schema(kind)
        lists = self._index.finish(schema)
        encoded_schema = schema.serialize().to_pybytes()
        manifest = Manifest(
            fingerprint=manifests.fingerprint(encoded_schema, self._shards),
            schema=encoded_schema,
            tokenizer=tokenizer,
            made_with={name: value for name, value in made_with.items() if value is not None},
            lists=lists,
            runs=self._index.runs,
            lengths=self._index.lengths,
            shards=self._shards,
        )
        name, data = manifest_file(self._number), manifests.encode_manifest(manifest)
        # A name that is taken may hold this very manifest, if the reply to an attempt was lost.
        if not self.store.create(name, data) and not self._holds(data):
            raise StorageError(
                f"Another writer published a different dataset in {self.store.location} first, "
                "and that one stands.\nGive each writer a folder of its own."
            )
        self._remove_replaced(manifest)

    def _holds(self, data: bytes) -> bool:
        return manifests.encode_manifest(read_manifest(self.store, self._number)) == data

    def _schema(self, kind: pa.StructType) -> pa.Schema:
        # The stored types show where integers are too large to be read as floats.
        schemas = dict.fromkeys(shard.schema for shard in self._shards)
        kinds = (pa.struct(manifests.decode_schema(schema)) for schema in schemas)
        stored = functools.reduce(unify, kinds, pa.struct([]))
        return pa.schema(field for field in unify(kind, stored, exact=False) if field.name != ID)

    def _remove_replaced(self, manifest: Manifest) -> None:
        for number in range(1, self._number):
            self.store.put(manifest_file(number), manifests.encode_manifest(None))
        for name in self._leftovers.difference(manifest.files()):
            self.store.delete(name)


def _claim(store: Store, overwrite: bool) -> set[str]:
    """Check that the folder may be written to, and list what earlier writers left in it."""
    leftovers = set()
    for name in store.files():
        if _OUR_FILE.fullmatch(name):
            leftovers.add(name)
        elif not overwrite:
            fault, effect = f"is not empty: it holds {name!r}", "write beside its files"
            if store.exists(manifest_file(1)):
                fault, effect = "already holds a dataset", "replace it"
            raise StorageError(
                f"{store.location} {fault}.\n"
                f"Choose another folder, or pass --overwrite (overwrite=True) to {effect}."
            )
    return leftovers
