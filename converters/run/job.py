"""One call of `convert`, from finding what is left to do to the commit."""

import functools
import os
import warnings
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace

import xxhash

from shardfmt import __version__, options
from shardfmt.converters.files.inputs import WHOLE, find_inputs
from shardfmt.converters.options import Options
from shardfmt.converters.rerun.recipe import Recipe
from shardfmt.converters.run.commit import Commit
from shardfmt.converters.run.destination import Destination, is_one_of_many, warn_of_bad_rows
from shardfmt.converters.run.results import read_result
from shardfmt.converters.run.rounds import run_rounds
from shardfmt.converters.run.schedule import Committed, Schedule
from shardfmt.converters.run.splits import refuse_old_splits
from shardfmt.converters.run.steps import Steps
from shardfmt.converters.run.units import TRAIN, VALIDATION, Task, cut_units
from shardfmt.converters.source import Inputs
from shardfmt.errors import DeniedError, InputError, ShardfmtError, StorageError, UsageError
from shardfmt.format import pending
from shardfmt.format.manifest import manifest_file
from shardfmt.format.types import ID
from shardfmt.storage.ahead import map_ahead
from shardfmt.storage.store import Store
from shardfmt.write.leases import Board
from shardfmt.write.output import Output
from shardfmt.write.target import Target

# The same append from another process is a rerun or a late rank. From this one, it is meant.
_APPENDS = Counter[tuple[int, str, str]]()


class Job:
    def __init__(self, source: object, root: Store, order: Options) -> None:
        inputs = find_inputs(source, root, order)
        recipe = Recipe(inputs, order)
        self._root, self._order, self._recipe = root, order, recipe
        self._inputs = _with_train(inputs) if order.validation else inputs
        self.splits = [*self._inputs, *([VALIDATION] if order.validation else [])]
        if WHOLE not in self.splits and root.exists(manifest_file(1)):
            raise StorageError(
                f"{root.location} holds a dataset without splits.\nChoose another folder."
            )
        self._key = os.getpid(), root.location, repr(recipe.settings)
        self._repeat = _APPENDS[self._key]
        self._destinations = {
            split: Destination(
                root.child(split) if split else root, order.intent, recipe, self._repeat
            )
            for split in self.splits
        }

    def run(self) -> None:
        intent = self._order.intent
        is_append = intent.append and intent.version is None
        if not self._is_committed():
            self._work()
        else:
            made = self._destinations[self.splits[0]].made
            self._board(made.tokens if made else None).clear_if_deserted()
            if is_append and not is_one_of_many():
                warnings.warn(
                    f"This input has been appended to {self._root.location} already. To append it "
                    "again, name the new version (--version, version=).",
                    stacklevel=3,
                )
        if is_append:
            _APPENDS[self._key] = self._repeat + 1
        for destination in self._destinations.values():
            warn_of_bad_rows(destination)

    def _is_committed(self) -> bool:
        done = [each.is_done() for each in self._destinations.values()]  # Each has to look.
        return all(done)

    def _board(self, tokens: str | None) -> Board:
        intent, old = self._order.intent, [d.passed_over or 0 for d in self._destinations.values()]
        name = self._recipe.job(tokens, __version__, vars(intent), self._repeat, old)
        return Board(self._root, name, [each.store for each in self._destinations.values()])

    def _steps(self) -> Steps:
        """Loads the tokeniser, which a call that finds its work done is spared."""
        return replace(Steps.of(self._order), tokenizing=self._recipe.tokenizing)

    def _work(self) -> None:
        order, board = self._order, self._board(self._recipe.tokens)
        if order.intent.overwrite and not order.intent.adds:
            refuse_old_splits(self._root, self.splits)
        Steps.of(order).warn_of_state()
        claims = f"{pending.CLAIMS}/{board.name}"
        targets = {split: Target(each.store, claims) for split, each in self._destinations.items()}
        outputs = {split: each.open(targets[split]) for split, each in self._destinations.items()}
        steps = self._steps()
        task = Task(
            board.folder, targets, order.shard_size, steps, order.validation, order.deduplicate
        )
        units = {
            f"unit-{n}": u for n, u in enumerate(cut_units(self._inputs, self._recipe.stretches))
        }
        sizes = {name: unit.size for name, unit in units.items()}
        try:
            with (
                board.joined(),
                closing(Schedule(task, board, order, sizes, self._is_committed)) as schedule,
            ):
                results = run_rounds(schedule, board, units, order.deduplicate)
                schedule.wait_for_turn("commit")
                self._commit(board, results, outputs)
        except (Committed, ShardfmtError) as error:
            # The commit clears away what the others are still reading and writing.
            if not self._is_committed():
                if isinstance(error, InputError) and not board.done:  # Nothing is worth keeping.
                    board.clear_if_deserted()
                raise
        board.clear_if_deserted()

    def _commit(self, board: Board, tasks: list[str], outputs: dict[str, Output | None]) -> None:
        commits = {split: Commit(out, board.folder) for split, out in outputs.items() if out}
        content, columns = xxhash.xxh3_128(), set[str]()
        read = functools.partial(read_result, board.folder)
        for result in map_ahead(read, tasks, board.folder.is_remote):
            content.update(result.content)
            columns |= result.columns
            for split in result.shares.keys() & commits.keys():
                commits[split].add(result.shares[split], result.source)
        self._check(list(commits.values()), columns)
        if not self._order.intent.adds:
            with suppress(DeniedError):
                board.clear_abandoned()
        splits = tuple(split for split in self.splits if split != WHOLE)
        for split, commit in commits.items():
            if not (destination := self._destinations[split]).is_done():
                if not commit.is_intact():
                    board.clear()
                    raise StorageError(
                        f"Shards of finished units have gone from {destination.store.location}, "
                        "perhaps through gc.\nRun the conversion again."
                    )
                destination.made = commit.finish(self._recipe, content.hexdigest(), splits)
        board.clear()

    def _check(self, commits: list[Commit], columns: set[str]) -> None:
        """Catch the mistakes in options that only the whole input can show."""
        if not any(commit.samples or commit.dropped["filtered"] for commit in commits):
            for commit in (commit for commit in commits if commit.dropped["bad_rows"]):
                raise InputError(f"Every row is bad. The first is {commit.first_bad_row()}")
        if any(commit.samples for commit in commits):
            self._check_names(columns)

    def _check_names(self, columns: set[str]) -> None:
        steps = self._steps()
        held, known = options.quoted(sorted(columns - {ID})), columns | steps.made
        added = [field.name for field in steps.schema if field.name not in known]
        if missing := [name for name in steps.columns or () if name not in {*known, *added}]:
            raise InputError(
                f"No record has the column {options.quoted(missing)}. Choose from {held}."
            )
        if added:
            warnings.warn(
                f"No record has the schema's column {options.quoted(added)}, so it is null "
                f"throughout. The records have {held}.",
                stacklevel=6,
            )


def _with_train(inputs: Inputs) -> Inputs:
    if WHOLE in inputs:
        return {TRAIN: inputs[WHOLE]}
    if TRAIN not in inputs or VALIDATION in inputs:
        raise UsageError(
            "validation takes its samples from a split 'train' and puts them in a new one, "
            f"'validation', but the source has the splits {options.quoted(inputs)}."
        )
    return inputs
