"""Counting a run's steps through all its epochs, legs and clusters."""

from shardfmt.plan.deal import Deal
from shardfmt.plan.history import History, Leg, Progress, Stint, rows_taken
from shardfmt.plan.lanes import Lanes


def dealing(leg: Leg, stint: Stint, epoch: int, progress: Progress) -> tuple[Lanes, Deal]:
    """How a stint's cluster shares out the rest of an epoch."""
    lanes = Lanes(leg.rows_in(epoch), stint.lanes, progress, by_turns=leg.goes_by_turns)
    return lanes, Deal(lanes.taken, lanes.turns, stint.ranks, stint.batch_size, stint.tail)


def step_at(leg: Leg, stint: Stint, epoch: int, progress: Progress) -> int:
    """The steps that the run has done when a stint reaches some place in its leg."""
    size, taken = stint.ranks * stint.batch_size, rows_taken(progress)
    if epoch == stint.epoch:
        return stint.step + -(-(taken - rows_taken(stint.progress)) // size)
    first, whole = _steps_in_epochs(leg, stint)
    return stint.step + first + (epoch - stint.epoch - 1) * whole + -(-taken // size)


def steps_done(history: History, epoch: int, progress: Progress) -> int:
    """The steps up to a place in the last leg, of a run that has a cluster on record."""
    last = history.stints[-1]
    leg = history.legs[last.leg]
    return step_at(leg, last, *(leg.end or (epoch, progress)))


def place_of(leg: Leg, stint: Stint, step: int) -> tuple[int, Progress, int]:
    """The epoch in which a stint has a step, where the stint entered it, and its steps from there.

    If the epochs have no steps, the place is the start of the next one.
    """
    done, (first, whole) = step - stint.step, _steps_in_epochs(leg, stint)
    if done < first:
        return stint.epoch, stint.progress, done
    epochs, done = divmod(done - first, whole) if whole else (0, 0)
    return stint.epoch + 1 + epochs, (), done


def with_stint(history: History, here: Stint) -> tuple[History, int]:
    """The history once a cluster has taken over, and the steps done by then.

    `here` has the place and the cluster. Its step is worked out.
    """
    legs, stints = history.legs, list(history.stints)
    # With no cluster on record, this one is taken to have run from the start.
    last = stints[-1] if stints else _at(here, 0, 0, (), 0)
    step = steps_done(History(legs, (last,)), here.epoch, here.progress)
    if not stints and not history.lacks_start:
        stints.append(last)
    if (
        stints
        and _at(last, here.leg, here.epoch, here.progress, 0) == here
        and last.leg == here.leg
    ):
        return History(legs, tuple(stints), history.lacks_start), step
    if stints and last.step == step:  # It has done no step.
        stints.pop()
    stints.append(_at(here, here.leg, here.epoch, here.progress, step))
    return History(legs, tuple(stints), history.lacks_start), step


def _at(stint: Stint, leg: int, epoch: int, progress: Progress, step: int) -> Stint:
    """The same cluster at another place."""
    return Stint(leg, epoch, progress, step, stint.ranks, stint.batch_size, stint.tail, stint.lanes)


def _steps_in_epochs(leg: Leg, stint: Stint) -> tuple[int, int]:
    """The steps in what a stint has of its first epoch, and in each later one."""
    first = dealing(leg, stint, stint.epoch, stint.progress)[1].steps
    return first, dealing(leg, stint, stint.epoch + 1, ())[1].steps
