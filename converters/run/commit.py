"""Joining the units' results into a version."""

import json
from collections import Counter
from collections.abc import Iterable

import msgspec
import pyarrow as pa

from shardfmt.converters.rerun.recipe import Recipe
from shardfmt.converters.run.results import Share
from shardfmt.errors import InputError
from shardfmt.format import history
from shardfmt.format.checksums import digest
from shardfmt.format.history import Conversion
from shardfmt.format.manifest import digest_of
from shardfmt.format.types import unify
from shardfmt.storage.store import Store
from shardfmt.write.output import Output


class Commit:
    """Takes the units' shares of one dataset in order."""

    def __init__(self, output: Output, folder: Store) -> None:
        self._output, self._folder = output, folder
        self._kind, self._guess = pa.struct([]), pa.struct([])
        self._logical = b""
        self._bad_rows: list[str] = []
        self._shards: set[str] = set()
        self.dropped, self.samples = Counter[str](), 0

    def add(self, share: Share, source: str) -> None:
        try:
            if share.shards:
                self._kind = unify(self._kind, share.kind, exact=False)
            else:  # Its types count only if no unit has a sample.
                self._guess = unify(self._guess, share.kind, exact=False)
        except InputError as error:
            raise InputError(f"{source} or a file after it: {error}") from None
        if share.shards and not self._logical:
            self._logical = share.logical
        for shard in share.shards:
            self._output.add(shard.decoded())
            self._shards.add(shard.entry.name)
            self.samples += shard.entry.samples
        self.dropped.update(share.dropped)
        self._bad_rows += [share.bad_rows] if share.bad_rows else []

    def is_intact(self) -> bool:
        """Units may have been finished long ago."""
        target = self._output.target
        claimed = set(target.store.child(target.claims or "").files())
        stored = set(map(digest_of, target.store.child("shards").files()))
        return self._shards <= claimed & stored

    def first_bad_row(self) -> str:
        with self._folder.open(self._bad_rows[0]) as file:
            return "{place}: {reason}".format_map(json.loads(file.readline()))

    def finish(self, recipe: Recipe, content: str, splits: tuple[str, ...]) -> Conversion:
        tokenizing, id_fields = recipe.tokenizing, recipe.settings.get("id_fields")
        dropped = dict(sorted(self.dropped.items()))
        made = Conversion(
            recipe.settings, content, recipe.tokens, recipe.tokens_asked, dropped, splits=splits
        )
        if self._bad_rows:  # Not named by its content, which has the sources' paths.
            name = history.bad_rows_file(digest(msgspec.json.encode(made)))
            made = msgspec.structs.replace(made, bad_rows=name)
            self._join(self._bad_rows, name)
        made_with = (tokenizing.made_with if tokenizing else {}) | {
            "id_fields": id_fields,
            "class_labels": recipe.class_labels or None,
        }
        self._output.finish(
            self._kind if self.samples else self._guess,
            made_with | {history.KEY: msgspec.to_builtins([made])},
            tokenizing.facts if tokenizing else None,
            self._logical,
        )
        return made

    def _join(self, parts: Iterable[str], name: str) -> None:
        draft = self._output.target.draft()
        try:
            for part in parts:
                with self._folder.open(part) as file:
                    while data := file.read(2**20):
                        draft.write(data)
            if upload := self._output.target.publish(draft, name):
                upload.result()
        finally:
            draft.discard()
