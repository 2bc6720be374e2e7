"""Joining the units' results into a version."""

import functools
import json
from collections.abc import Sequence

import msgspec
import pyarrow as pa

from shardfmt.converters.rerun.recipe import Recipe
from shardfmt.converters.run.results import Contribution
from shardfmt.converters.run.tally import DROPS, Count, Example, Tally
from shardfmt.converters.run.units import Unit
from shardfmt.errors import InputError
from shardfmt.format import history
from shardfmt.format.checksums import digest
from shardfmt.format.history import Conversion, Counted
from shardfmt.format.manifest import digest_of
from shardfmt.format.types import unify
from shardfmt.storage.store import Store
from shardfmt.write.output import Output


class Commit:
    """Takes the units' contributions to one dataset in order, and publishes its manifest."""

    def __init__(self, output: Output, folder: Store) -> None:
        """`folder` holds the units' results."""
        self.samples, self.tally = 0, Tally()
        self._output, self._folder = output, folder
        self._kind, self._kind_if_empty = pa.struct([]), pa.struct([])
        self._logical = b""
        self._trained: list[int | None] = []
        self._bad_rows: list[str] = []
        self._files: set[str] = set()

    def add(self, contribution: Contribution, unit: Unit) -> None:
        try:
            if contribution.shards:
                self._kind = unify(self._kind, contribution.kind, exact=False)
                self._logical = self._logical or contribution.logical
            else:
                self._kind_if_empty = unify(self._kind_if_empty, contribution.kind, exact=False)
        except InputError as error:
            raise InputError(f"{unit.name} or a file after it: {error}") from None
        for shard in contribution.shards:
            self._output.add(shard.decoded())
            self._files.update(file.path for file in shard.entry.files())
            self.samples += shard.entry.samples
        for count in contribution.counts:
            self.tally.add(
                count.finding, count.times, functools.partial(_place, count.example, unit)
            )
        self._trained.append(contribution.trained)
        if contribution.bad_rows:
            self._bad_rows.append(contribution.bad_rows)

    def is_intact(self) -> bool:
        """Whether the shards are all still there. Units may have been finished long ago."""
        target = self._output.target
        folders = {file.partition("/")[0] for file in self._files}
        stored = {digest_of(name) for each in folders for name in target.store.child(each).files()}
        return set(map(digest_of, self._files)) <= target.claimed_digests() & stored

    def first_bad_row(self) -> str:
        with self._folder.open(self._bad_rows[0]) as file:
            return "{place}: {reason}".format_map(json.loads(file.readline()))

    def finish(self, recipe: Recipe, call: Conversion, mapped: set[str]) -> Conversion:
        """Publish the manifest, and return `call` as this dataset's manifest records it."""
        dropped = {reason: self.tally.times(DROPS[reason]) for reason in sorted(DROPS)}
        made = msgspec.structs.replace(
            call,
            dropped={reason: count for reason, count in dropped.items() if count},
            trained=None if None in self._trained else sum(filter(None, self._trained)),
            findings=tuple(_stored(each, recipe.source_names) for each in self.tally.counts()),
        )
        if self._bad_rows:  # Not named by its content, which has the sources' paths.
            name = history.bad_rows_file(digest(msgspec.json.encode(made)))
            made = msgspec.structs.replace(made, bad_rows=name)
            self._join_bad_rows(name)
        kind = self._kind if self.samples else self._kind_if_empty
        tokenizer, declared = recipe.inherited.tokens(kind.names, *recipe.declared_tokens)
        if recipe.tokenizing:
            tokenizer, declared = recipe.tokenizing.tokenizer, None
        own = {key: value for key, value in recipe.made_with(mapped).items() if value is not None}
        made_with = recipe.inherited.made_with | own | {history.KEY: msgspec.to_builtins([made])}
        self._output.finish(kind, made_with, tokenizer, self._logical, declared)
        return made

    def _join_bad_rows(self, name: str) -> None:
        draft = self._output.target.draft()
        try:
            for part in self._bad_rows:
                with self._folder.open(part) as file:
                    while data := file.read(2**20):
                        draft.write(data)
            if upload := self._output.target.publish(draft, name):
                upload.result()
        finally:
            draft.discard()


def _place(example: Example, unit: Unit) -> str:
    return example if isinstance(example, str) else unit.place_of(example)


def _stored(count: Count, sources: Sequence[str]) -> Counted:
    """A source goes by its number, so that the manifest does not depend on where it lay."""
    finding, place = count.finding, str(count.example)
    named = [number for number, name in enumerate(sources) if place.startswith(name)]
    source = max(named, key=lambda number: len(sources[number]), default=None)
    if source is not None:
        place = place.removeprefix(sources[source])
    place = place.encode(errors="backslashreplace").decode()
    return Counted(finding.noun, count.times, finding.what, finding.advice, source, place)
