"""One call of `convert`, from finding what is left to do to the commit."""

import functools
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

import pyarrow as pa
import xxhash

from shardfmt import __version__
from shardfmt.converters.files.inputs import WHOLE, find_inputs
from shardfmt.converters.formats.media.classes import check_append
from shardfmt.converters.options import Options
from shardfmt.converters.rerun.code_hash import state_of
from shardfmt.converters.rerun.recipe import Recipe
from shardfmt.converters.run import dedupe, launcher
from shardfmt.converters.run.account import LOG, Made, give_account
from shardfmt.converters.run.commit import Commit
from shardfmt.converters.run.destination import Destination, refuse_old_splits
from shardfmt.converters.run.results import Contribution, read_result
from shardfmt.converters.run.schedule import Committed, Schedule
from shardfmt.converters.run.tally import DROPS
from shardfmt.converters.run.task import Setup, Task
from shardfmt.converters.run.unit_task import TRAIN, VALIDATION, unit_task
from shardfmt.converters.run.units import Unit, cut_units
from shardfmt.converters.source import Inputs
from shardfmt.converters.tokens.tokenize import check_token_options
from shardfmt.errors import DeniedError, InputError, ShardfmtError, StorageError, UsageError
from shardfmt.format import pending, types
from shardfmt.format.manifest import manifest_file
from shardfmt.format.token_columns import field_of
from shardfmt.format.types import ID
from shardfmt.format.versions import newest_manifest
from shardfmt.options import quoted
from shardfmt.read.dataset import Dataset
from shardfmt.read.dataset import open as open_dataset
from shardfmt.storage import Location, open_store
from shardfmt.storage.ahead import map_ahead
from shardfmt.write.leases import TaskLeases
from shardfmt.write.output import Output
from shardfmt.write.target import Target

# The same append from another process is a rerun or a late rank. From this one, it is meant.
_APPENDS = Counter[tuple[int, str, str]]()


class Job:
    """One process's part in one conversion.

    Any number of processes may make the same call. They meet only through files in the output
    folder, so none has to be first or to stay alive. The price is that a task may run twice.

    1. If each split's manifest shows that the same call made it, there is nothing to do.
    2. Otherwise cut the input into units, and take tasks until each unit has a result.
    3. If asked, remove duplicates in two more rounds of tasks.
    4. Whoever gets the last lease commits the results. The others wait for the manifests.
    5. Open the datasets, and give the account.
    """

    def __init__(self, source: object, out: Location, options: Options) -> None:
        check_token_options(options)
        self._out, self._root, self._options = out, open_store(out), options
        inputs = find_inputs(source, self._root, options)
        self._recipe = Recipe(inputs, options)
        self._inputs = _with_train(inputs) if options.validation else inputs
        splits = [*self._inputs, *([VALIDATION] if options.validation else [])]
        if WHOLE not in splits and self._root.exists(manifest_file(1)):
            raise StorageError(
                f"{self._root.location} holds a dataset without splits.\nChoose another folder."
            )
        self._call = os.getpid(), self._root.location, repr(self._recipe)
        self._repeat = _APPENDS[self._call]
        self._destinations = {
            split: Destination(
                self._root.child(split) if split else self._root,
                options.intent,
                self._recipe,
                self._repeat,
            )
            for split in splits
        }

    def run(self) -> dict[str, Dataset]:
        """Make the datasets, or find them made, and return them by split."""
        options = self._options
        cautions = []
        if not (was_done := self._is_committed()):
            for caution in _on_state(options):
                warnings.warn(caution, stacklevel=3)
            cautions = self._work()
        if options.append and options.version is None:
            _APPENDS[self._call] = self._repeat + 1
        opened = {
            split: open_dataset(self._out, split=split or None, version=options.version)
            for split in self._destinations
        }
        made = [
            Made(each.store, opened[split]._reader.manifest, each.conversion)
            for split, each in self._destinations.items()
        ]
        if was_done:
            self._leases(made[0].conversion.tokens).clear_if_deserted()
            cautions = list(self._on_doing_nothing(made))
        for caution in cautions + give_account(made, self._recipe.source_names):
            warnings.warn(caution, stacklevel=3)
        return opened

    def _is_committed(self) -> bool:
        done = [each.is_done() for each in self._destinations.values()]  # Each has to look.
        return all(done)

    def _on_doing_nothing(self, made: Sequence[Made]) -> Iterator[str]:
        """The warnings for a call that finds its work done."""
        options, location = self._options, self._root.location
        if options.append and options.version is None:
            if not launcher.is_one_of_many():
                yield (
                    f"This input has been appended to {location} already. To append it again, "
                    "name the new version (--version, version=)."
                )
        elif launcher.is_one_of_many() and not options.overwrite:
            LOG.info("%s is ready: another rank or an earlier run has made it.", location)
        else:
            advice = "To convert again, pass --overwrite (overwrite=True)."
            if options.overwrite:
                advice = "Under a launcher, --overwrite keeps it too."
            LOG.info("Nothing was converted: the same call has made %s. %s", location, advice)
        if options.overwrite and all(
            each.is_older_than(launcher.start_time()) for each in self._destinations.values()
        ):
            yield (
                f"{location} is kept in spite of overwrite: this process is one of several ranks, "
                "and the others may be reading it. To convert again, delete it first."
            )
        yield from self._recipe.doubts(made[0].conversion, made[0].manifest, location)

    def _leases(self, tokens: str | None) -> TaskLeases:
        """Those that this call shares with every process, and every earlier run, that made it."""
        replaced = [each.passed_over or 0 for each in self._destinations.values()]
        intent = vars(self._options.intent)
        name = self._recipe.name(tokens, __version__, intent, self._repeat, replaced)
        return TaskLeases(self._root, name, [each.store for each in self._destinations.values()])

    def _work(self) -> list[str]:
        """Take part until the conversion is committed. Returns the warnings that the commit had."""
        options, leases = self._options, self._leases(self._recipe.tokens)
        if options.overwrite and not options.intent.adds:
            refuse_old_splits(self._root, list(self._destinations))
        if options.append and options.map is None:
            self._check_classes()
        claims = f"{pending.CLAIMS}/{leases.name}"
        targets = {split: Target(each.store, claims) for split, each in self._destinations.items()}
        outputs = {split: each.open(targets[split]) for split, each in self._destinations.items()}
        setup = Setup(options, self._recipe.tokenizing, targets, leases.folder)
        units = cut_units(self._inputs, self._recipe.input.stretches, options.map is not None)
        size, cautions = sum(unit.size for unit in units), []
        try:
            with (
                leases.joined(),
                closing(Schedule(setup, leases, size, self._is_committed)) as work,
            ):
                results = _convert_units(work, leases, units)
                if options.deduplicate:
                    results = _deduplicate(work, leases, results)
                work.wait_for_turn("commit")
                cautions = self._commit(leases, results, outputs)
        except (Committed, ShardfmtError) as error:
            # The commit clears away what the others are still reading and writing.
            if not self._is_committed():
                if isinstance(error, InputError) and not leases.done:  # Nothing is worth keeping.
                    leases.clear_if_deserted()
                raise
        leases.clear_if_deserted()
        return cautions

    def _check_classes(self) -> None:
        for split, sources in self._inputs.items():
            store = self._destinations[split].store
            if (base := newest_manifest(store)[1]) is not None:
                check_append(sources, base, store.location)

    def _commit(
        self, leases: TaskLeases, units: dict[str, Unit], outputs: dict[str, Output | None]
    ) -> list[str]:
        commits = {split: Commit(out, leases.folder) for split, out in outputs.items() if out}
        content, columns, mapped = xxhash.xxh3_128(), set[str](), set[str]()
        tokenizing, token_types = self._recipe.tokenizing, _TokenTypes()
        read = functools.partial(read_result, leases.folder)
        results = map_ahead(read, list(units), leases.folder.is_remote)
        for result, unit in zip(results, units.values(), strict=True):
            content.update(result.content)
            columns |= result.columns
            mapped |= result.mapped
            for split in result.contributions.keys() & commits.keys():
                commits[split].add(result.contributions[split], unit)
                if tokenizing and len(tokenizing.columns) > 1:
                    token_types.add(tokenizing.columns, result.contributions[split], unit)
        cautions = self._check(list(commits.values()), columns)
        if not self._options.intent.adds:
            with suppress(DeniedError):
                leases.clear_abandoned()
        splits = tuple(split for split in self._destinations if split != WHOLE)
        call = self._recipe.conversion(content.hexdigest(), splits)
        for split, commit in commits.items():
            if not (destination := self._destinations[split]).is_done():
                if not commit.is_intact():
                    leases.clear()
                    raise StorageError(
                        f"Shards of finished units have gone from {destination.store.location}, "
                        "perhaps through gc.\nRun the conversion again."
                    )
                destination.made = commit.finish(self._recipe, call, mapped)
        leases.clear()
        return cautions

    def _check(self, commits: Sequence[Commit], columns: set[str]) -> list[str]:
        """Catch the mistakes in options that only the whole input can show."""
        if not any(commit.samples for commit in commits):
            if not any(commit.tally.times(DROPS["filtered"]) for commit in commits):
                for commit in (each for each in commits if each.tally.times(DROPS["bad_rows"])):
                    raise InputError(f"Every row is bad. The first is {commit.first_bad_row()}")
            return []
        held, tokenizing = quoted(sorted(columns - {ID})), self._recipe.tokenizing
        known = columns | tokenizing.made if tokenizing else columns
        added = [field.name for field in self._options.schema or () if field.name not in known]
        if missing := [n for n in self._options.columns or () if n not in {*known, *added}]:
            raise InputError(f"No record has the column {quoted(missing)}. Choose from {held}.")
        if added:
            return [
                f"No record has the schema's column {quoted(added)}, so it is null throughout. "
                f"The records have {held}."
            ]
        return []


class _TokenTypes:
    """Refuses a field that is a text in some records and a list of texts in others.

    A step can see that only within one chunk.
    """

    def __init__(self) -> None:
        self._first: dict[str, pa.DataType] = {}

    def add(self, columns: Sequence[str], contribution: Contribution, unit: Unit) -> None:
        for name in columns if contribution.shards else ():
            kind = contribution.kind[name].type
            is_mixed = not types.is_list(kind) or types.is_json(kind.value_type)
            if is_mixed or self._first.setdefault(name, kind) != kind:
                raise InputError(
                    f"{unit.name} or a file after it: {field_of(name)!r} is a text in some records "
                    "and a list in others. Make it a list in all of them with --map (map=)."
                )


def _convert_units(work: Schedule, leases: TaskLeases, units: list[Unit]) -> dict[str, Unit]:
    """Returns the units and their slices in the order of the input, by the names of their tasks."""
    whole = {f"unit-{number}": unit for number, unit in enumerate(units)}
    slices: dict[str, dict[str, Unit]] = {}

    def slice_tasks(name: str) -> list[Task]:
        if name not in whole or whole[name].most_slices < 2:
            return []
        result = read_result(leases.folder, name)
        found = whole[name].slices(result.cuts, result.piece_lengths)
        slices[name] = {f"{name}-slice-{number}": each for number, each in enumerate(found)}
        return [unit_task(*each) for each in slices[name].items()]

    work.run([unit_task(*each) for each in whole.items()], slice_tasks)
    in_order: dict[str, Unit] = {}
    for name, unit in whole.items():
        in_order |= {name: unit, **slices.get(name, {})}
    return in_order


def _deduplicate(work: Schedule, leases: TaskLeases, units: dict[str, Unit]) -> dict[str, Unit]:
    """Returns the same units, by the names of the tasks that removed their duplicates."""
    leases.look()
    work.run(searches := dedupe.search_tasks({name: leases.done[name] for name in units}))
    work.run(rewrites := dedupe.rewrite_tasks(units, searches))
    return {task.name: unit for task, unit in zip(rewrites, units.values(), strict=True)}


def _on_state(options: Options) -> Iterator[str]:
    """The warnings for functions that seem to keep something from one record to the next."""
    for option, function in (("filter", options.filter), ("map", options.map)):
        if names := state_of(function):
            yield (
                f"The {option} function keeps state in {quoted(names)}. Each worker has its own "
                "copy, so unless that is a cache, the result depends on the workers. To drop "
                "repeats, pass --deduplicate (deduplicate=True)."
            )


def _with_train(inputs: Inputs) -> Inputs:
    if WHOLE in inputs:
        return {TRAIN: inputs[WHOLE]}
    if TRAIN not in inputs or VALIDATION in inputs:
        raise UsageError(
            "validation takes its samples from a split 'train' and puts them in a new one, "
            f"'validation', but the source has the splits {quoted(inputs)}."
        )
    return inputs
