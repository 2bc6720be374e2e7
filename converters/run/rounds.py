"""The rounds of tasks that lead up to a commit."""

import functools
from collections.abc import Mapping, Sequence

from shardfmt.converters.run import dedupe as duplicates
from shardfmt.converters.run.results import read_result
from shardfmt.converters.run.schedule import Schedule
from shardfmt.converters.run.units import Advance, Finish, Task, Unit
from shardfmt.converters.run.worker import Call
from shardfmt.write.leases import Board


def run_rounds(
    schedule: Schedule, board: Board, units: Mapping[str, Unit], deduplicate: bool
) -> list[str]:
    """Return the names of the tasks that have the units' final results."""
    schedule.run([Call(name, functools.partial(_convert, unit)) for name, unit in units.items()])
    return _deduplicate(schedule, board, list(units)) if deduplicate else list(units)


def _convert(unit: Unit, task: Task, advance: Advance) -> Finish:
    return task.convert(unit, advance)


def _deduplicate(schedule: Schedule, board: Board, units: list[str]) -> list[str]:
    board.look()
    ranges = duplicates.slot_ranges(sum(board.done[unit] for unit in units))
    searches = {f"search-{n}": slots for n, slots in enumerate(ranges)}
    schedule.run([Call(n, functools.partial(_search, units, s)) for n, s in searches.items()])
    rewrites = [
        Call(f"kept-{number}", functools.partial(_rewrite, unit, number, list(searches)))
        for number, unit in enumerate(units)
    ]
    schedule.run(rewrites)
    return [call.name for call in rewrites]


def _search(units: Sequence[str], slots: tuple[int, int], task: Task, _: Advance) -> Finish:
    found = duplicates.find_repeats(task.folder, units, slots)
    return lambda: found


def _rewrite(unit: str, number: int, searches: Sequence[str], task: Task, _: Advance) -> Finish:
    result = read_result(task.folder, unit)
    repeats = duplicates.repeats_in(task.folder, searches, number)
    for index, (split, target) in enumerate(task.targets.items()):
        if split in result.shares:
            places = repeats["place"][repeats["split"] == index]
            share = duplicates.without(result.shares[split], places, target, task.shard_size)
            result.shares[split] = share
    return lambda: [result.encode()]
