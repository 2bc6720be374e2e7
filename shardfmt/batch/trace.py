"""`Trace`: which samples were in which step, worked out from a run's history without replay."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from shardfmt import options
from shardfmt.batch.library import Library
from shardfmt.errors import UsageError
from shardfmt.format.arrays import Ints, offsets_of, ranges
from shardfmt.format.types import ID
from shardfmt.plan import state as states
from shardfmt.plan.course import Course
from shardfmt.plan.deal import Deal
from shardfmt.plan.epoch import Epoch
from shardfmt.plan.grouping import groups_of
from shardfmt.plan.history import Position, Progress, Stint
from shardfmt.plan.ranges import NOTHING, Ranges
from shardfmt.plan.stints import dealing, place_of, step_at
from shardfmt.read.dataset import Dataset
from shardfmt.read.ids import IdSet, positions_of
from shardfmt.read.join import with_selection
from shardfmt.read.reader import Reader

Piece = dict[str, Any]
"""A sample, or the part of one that is in a row: its step, rank and row, its source (by its place
in that step's mix), dataset, index and id, and the start and length of its tokens."""


class Trace:
    """Tells which samples were in which step, without replaying the run.

    It knows the steps that are done, and those that the run's last cluster would do next.

    Args:
        position: Where the run stands. Its `earlier` and the library must have the data.
        most_steps: The length of a run by steps, if it is known.
    """

    def __init__(self, position: Position, library: Library, most_steps: int | None = None) -> None:
        self._position, self._library, self._most_steps = position, library, most_steps
        self._legs, self._stints = position.history.legs, position.history.stints
        if not self._stints:
            raise UsageError(
                "The state does not record on which cluster the run's steps were done. It was "
                "saved before the first step, or by an earlier release of shardfmt."
            )
        self._course = Course(self._legs, partial(library.planned, position.earlier), {})
        last = self._stints[-1]
        end = self._legs[last.leg].end or (position.epoch, position.progress)
        self.steps_done = step_at(self._legs[last.leg], last, *end)

    def samples_at(self, step: int, rank: int | None = None) -> list[Piece]:
        """The pieces of one rank's batch, or of all ranks'."""
        stint = self._stint_of(step := options.whole("step", step, 0))
        if rank is not None and options.whole("rank", rank, 0) >= stint.ranks:
            raise UsageError(f"Step {step:,} has no rank {rank}: it was done by {stint.ranks:,}.")
        number, progress, done = place_of(self._legs[stint.leg], stint, step)
        lanes, deal = dealing(self._legs[stint.leg], stint, number, progress)
        epoch = self._course.epoch(stint.leg, number)
        first, stop = deal.taken(done + np.arange(2))
        if done >= deal.steps or stop > epoch.draws.end:
            raise UsageError(f"There is no step {step:,}: the run's data ends before it.")
        turns = np.arange(first, stop)
        turns = turns if rank is None else turns[turns % deal.ranks == rank]
        places = np.stack([np.full_like(turns, step), *_ranks_and_rows(turns, first, deal)], axis=1)
        return self._pieces(epoch, lanes.positions(turns), places, None)

    def steps_of(self, sample_id: str) -> Iterator[Piece]:
        """The pieces of the samples with this id in the steps done so far, in order."""
        ids, found = IdSet([sample_id]), dict[str, list[int]]()
        stops = [*(stint.step for stint in self._stints[1:]), self.steps_done]
        for stint, stop in zip(self._stints, stops, strict=True):
            leg, step = self._legs[stint.leg], stint.step
            while step < stop:
                number, progress, _ = place_of(leg, stint, step)
                steps = min(stop - step, dealing(leg, stint, number, progress)[1].steps)
                done = range(step, step := step + steps)
                yield from _in_order(self._in_epoch(stint, number, progress, done, ids, found))

    def _stint_of(self, step: int) -> Stint:
        if step < self._stints[0].step:
            raise UsageError(
                f"The steps before {self._stints[0].step:,} cannot be traced. They were done under "
                "an earlier release of shardfmt, whose states do not record the cluster."
            )
        stint = [each for each in self._stints if each.step <= step][-1]
        has_ended = stint.leg < len(self._legs) - 1 or (self._most_steps or np.inf) <= step
        if step >= self.steps_done and has_ended:
            end = max(self.steps_done, self._most_steps or 0)
            raise UsageError(f"There is no step {step:,}. The run has {end:,}, counted from 0.")
        return stint

    def _in_epoch(
        self,
        stint: Stint,
        number: int,
        progress: Progress,
        steps: range,
        ids: IdSet,
        found: dict[str, list[int]],
    ) -> Iterator[Piece]:
        """The pieces with these ids in the steps that a stint did of one epoch."""
        epoch = self._course.epoch(stint.leg, number)
        lanes, deal = dealing(epoch.leg, stint, number, progress)
        end = lanes.progress(int(deal.taken(np.array(len(steps)))))
        for source, series in enumerate(epoch.series):
            taken = _taken_between(epoch, source, progress, end)
            name = series.source.data.fingerprint
            if taken.count and name not in found:
                found[name] = self._indices(epoch, source, ids)
            for index in found.get(name, ()):
                own = np.concatenate([np.zeros(0, np.int64), *series.turns_with(index, taken)])
                if not len(own):
                    continue
                positions = epoch.positions_of(source, own)
                turns = lanes.turns_of(positions)
                done = (turns - deal.start) // deal.global_batch
                done += turns >= deal.taken(done + 1)  # The last step may take rows from this one.
                places = [steps.start + done, *_ranks_and_rows(turns, deal.taken(done), deal)]
                yield from self._pieces(epoch, positions, np.stack(places, axis=1), index)

    def _indices(self, epoch: Epoch, source: int, ids: IdSet) -> list[int]:
        """The stored positions of the samples with these ids."""
        data = epoch.leg.sources[source].data
        reader = self._library.dataset(self._position.earlier, data) or self._reader(epoch, source)
        return [int(n) for some in positions_of(with_selection(reader, None), ids) for n in some]

    def _pieces(self, epoch: Epoch, positions: Ints, places: Ints, only: int | None) -> list[Piece]:
        """The pieces of the rows at some positions, whose step, rank and row are in `places`."""
        slots, rows = epoch.locate(positions)
        pieces = list[Piece]()
        for number, here in groups_of(slots):
            source, slot = epoch.slot(number)
            planned = epoch.series[source].planned()
            lengths = planned.lengths_of(slot.blocks)
            arranged = slot.arrange(lengths)
            cut, counts = arranged.pieces, arranged.count[rows[here]]
            used = arranged.order[ranges(arranged.first[rows[here]], counts)]
            own = places[here].repeat(counts, axis=0)
            if not planned.plan.rules.shares_rows:  # A budget's batch has a row for each piece.
                own[:, 2] += ranges(np.zeros_like(counts), counts)
            starts = offsets_of(cut.length)[used] - offsets_of(lengths)[cut.sample[used]]
            table = np.column_stack([own, slot.indices[cut.sample[used]], starts, cut.length[used]])
            table = table if only is None else table[table[:, 3] == only]
            pieces += self._described(epoch, source, table)
        return _in_order(pieces)

    def _described(self, epoch: Epoch, source: int, table: Ints) -> Iterator[Piece]:
        """`table` has a line for each piece, with the numbers in the order of a `Piece`."""
        reader = self._reader(epoch, source)
        has_tokens = epoch.series[source].planned().plan.rules.has_tokens
        samples = Dataset(reader)._stored(table[:, 3], [])
        for line, sample in zip(table.tolist(), samples, strict=True):
            step, rank, row, index, start, length = line
            yield {
                "step": step,
                "rank": rank,
                "row": row,
                "source": source,
                "dataset": reader.store.location,
                "index": index,
                "id": sample[ID],
                "start": start if has_tokens else None,
                "length": length if has_tokens else None,
            }

    def _reader(self, epoch: Epoch, source: int) -> Reader:
        leg = epoch.leg
        data, twin = leg.sources[source].data, leg.twins_before(source)
        return self._library.planned(self._position.earlier, leg.setup, data, twin).whole


def trace_of(state: Mapping[str, Any], readers: Sequence[Reader]) -> Trace:
    """From a saved state alone, and the datasets and views that its run has used, in any order."""
    position = replace(states.read(state)[1], earlier=tuple(readers))
    states.check_place(position, 2**62)
    return Trace(position, Library(None, []))


def _in_order(pieces: Iterable[Piece]) -> list[Piece]:
    return sorted(pieces, key=itemgetter("step", "rank", "row"))


def _taken_between(epoch: Epoch, source: int, start: Progress, end: Progress) -> Ranges:
    """The turns of a source that were taken between two places in an epoch."""
    taken = NOTHING
    for group in range(epoch.series[source].fresh_group + 1):
        before, after = (epoch.taken(source, group, each, exact=False) for each in (start, end))
        if after.count > before.count:
            taken += epoch.taken(source, group, end) - epoch.taken(source, group, start)
    return taken


def _ranks_and_rows(turns: Ints, firsts: Ints, deal: Deal) -> tuple[Ints, Ints]:
    """The rank of each turn and its row in that rank's batch. `firsts` start the turns' steps."""
    return turns % deal.ranks, (turns - firsts) // deal.ranks
