"""A pass owns its position: nested, abandoned and failing passes never move one another."""

import copy
import os
import random
from dataclasses import dataclass
from functools import partial
from itertools import islice

import pytest
from torch.utils.data import DataLoader, IterableDataset, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

from shardfmt import Pack, StreamingDataLoader, StreamingDataset
from tests.support import plain, write_tokens

pytestmark = pytest.mark.usefixtures("no_leaked_threads")

SAMPLES, STEPS = 19, 5
WORKERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent workers": {"num_workers": 2, "persistent_workers": True},
}
with_any_workers = pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("data"), [3] * SAMPLES, shard_size=500)


class Flaky(Exception):
    pass


def index_unless_marked(marker, row):
    """Fails once for each time that the marker is made, in whichever process sees it first."""
    try:
        os.unlink(marker)
    except FileNotFoundError:
        return row["__index__"]
    raise Flaky


def only_index(row):
    return row["__index__"]


def shuffled(data, transform=only_index):
    return StreamingDataset(data, batch_size=4, shuffle=True, transform=transform)


def listing(dataset, **options):
    return StreamingDataLoader(dataset, collate_fn=list, **options)


@pytest.fixture(scope="module")
def unbroken(data):
    """The batches of each epoch, and the state after each number of them, from a plain loop."""
    batches, states, loader = {}, {}, listing(shuffled(data))
    for epoch in range(40):
        batches[epoch], states[epoch, 0] = [], loader.state_dict()
        for batch in loader:
            batches[epoch].append(batch)
            states[epoch, len(batches[epoch])] = loader.state_dict()
    assert len(batches[0]) == STEPS and batches[0] != batches[1]
    return batches, states


@dataclass(eq=False)
class ModelPass:
    start: tuple
    step: int
    is_open: bool = True

    @property
    def is_under_way(self):
        return self.is_open and self.step < STEPS

    @property
    def taken(self):
        return self.step - self.start[1]


class Model:
    """A loader as docs/loader.md describes it. A place is an epoch and the steps done in it."""

    def __init__(self):
        self.kept = (0, 0)
        self.asked = None
        self.by_last_yield = []

    @property
    def start(self):
        return self.kept if self.asked in (None, self.kept[0]) else (self.asked, 0)

    @property
    def state(self):
        for last in self.by_last_yield[-1:]:
            if last.is_under_way or self.asked is None or last.start == self.start:
                return last.start[0], last.step
        return self.start

    @property
    def is_in_mid_epoch(self):
        return self.start[1] > 0 or any(each.is_under_way for each in self.by_last_yield)

    def load(self, place):
        self.kept, self.asked, self.by_last_yield = place, place[0], []

    def take(self, run):
        """The place of the pass's next batch, or None at its end."""
        if not run.is_open:
            return None
        if run.step == STEPS:
            run.is_open = False
            if not run.taken:
                self.move_on(run)
            if run in self.by_last_yield[-1:]:
                self.by_last_yield = []
            return None
        self.by_last_yield = [each for each in self.by_last_yield if each is not run] + [run]
        run.step += 1
        if run.step == STEPS:
            self.move_on(run)
        return run.start[0], run.step - 1

    def move_on(self, run):
        if self.asked is None or run.start == self.start:
            self.kept, self.asked = (run.start[0] + 1, 0), None

    def leave(self, run):
        was_open, run.is_open = run.is_open, False
        still_open = [each for each in self.by_last_yield if each.is_open]
        if was_open and still_open and run in self.by_last_yield[-1:]:
            outer = still_open[-1]
            if run.taken == 1 or (run.start == outer.start and run.step <= outer.step):
                self.by_last_yield = still_open


class Machine:
    """Two loaders on one dataset, each with its model. Every public method is an operation."""

    def __init__(self, data, unbroken, marker, seed, workers):
        self._dice, self._marker = random.Random(seed), marker
        self._batches, self._states = unbroken
        self._dataset = shuffled(data, partial(index_unless_marked, marker))
        self._pairs = [
            (listing(self._dataset, **workers), Model()),
            (listing(self._dataset), Model()),
        ]
        self._passes = []

    def begin(self, loader, model):
        if len(self._passes) == 3:
            self.leave(loader, model)
        self._passes.append((iter(loader), ModelPass(model.start, model.start[1]), model))

    def take(self, loader, model):
        if not self._passes:
            self.begin(loader, model)
        self._take(*self._dice.choice(self._passes), self._dice.choice([1, 1, 2, 3, STEPS + 1]))

    take_more = take_still_more = take

    def leave(self, loader, model):
        if self._passes:
            batches, run, owner = self._passes.pop(self._dice.randrange(len(self._passes)))
            if self._dice.random() < 0.5:  # Otherwise it is only dropped.
                batches.close()
            owner.leave(run)

    def look(self, loader, model):
        run = ModelPass(model.start, model.start[1])
        self._take(iter(loader), run, model, self._dice.choice([1, 1, 2]))
        model.leave(run)

    def fail_soon(self, loader, model):
        self._marker.touch()

    def set_on_dataset(self, loader, model):
        self._dataset.set_epoch(epoch := self._dice.randrange(3))
        for _, each in self._pairs:
            each.asked = epoch

    def set_on_loader(self, loader, model):
        self._dice.choice([loader, loader.sampler]).set_epoch(epoch := self._dice.randrange(3))
        for _, each in self._pairs:
            if each is model or not each.is_in_mid_epoch:
                each.asked = epoch

    def load(self, loader, model):
        place = self._dice.choice([model.state, (self._dice.randrange(3), STEPS), (1, 2)])
        loader.load_state_dict(self._states[place])
        model.load(place)

    def count_and_copy(self, loader, model):
        assert len(loader) == STEPS
        assert copy.deepcopy(loader)._cursor.start == loader._cursor.start

    def _take(self, batches, run, model, count):
        for _ in range(count):
            while True:
                try:
                    batch = next(batches, None)
                    break
                except Flaky:
                    self._check()
            place = model.take(run)
            assert batch == (place and self._batches[place[0]][place[1]])
            self._check()

    def _check(self):
        for loader, model in self._pairs:
            assert loader.state_dict() == self._states[model.state]

    def _run(self, operations):
        names = sorted(name for name in vars(Machine) if not name.startswith("_"))
        for _ in range(operations):
            getattr(self, self._dice.choice(names))(*self._dice.choices(self._pairs, [3, 1])[0])
            self._check()


@pytest.mark.parametrize(
    ("workers", "seeds"), [("no workers", 30), ("workers", 1), ("persistent workers", 3)]
)
def test_any_chain_of_operations_follows_the_model(data, unbroken, tmp_path, workers, seeds):
    for seed in range(seeds):
        Machine(data, unbroken, tmp_path / f"{seed}", seed, WORKERS[workers])._run(50)


def look_at_one_batch(loader):
    next(iter(loader))


def look_at_two_batches(loader):
    list(islice(loader, 2))


def evaluate_with_a_second_loader(loader):
    second = listing(loader.dataset)
    second.set_epoch(0)
    list(second)


@with_any_workers
@pytest.mark.parametrize(
    "interruption", [look_at_one_batch, look_at_two_batches, evaluate_with_a_second_loader]
)
def test_an_interruption_moves_neither_the_pass_nor_its_state_nor_the_next_epoch(
    data, unbroken, workers, interruption
):
    (batches, states), loader = unbroken, listing(shuffled(data), **workers)
    loader.set_epoch(2)
    for step, batch in enumerate(loader, 1):
        if step == 3 or (step == STEPS and interruption is look_at_one_batch):
            interruption(loader)
        assert (batch, loader.state_dict()) == (batches[2][step - 1], states[2, step])
    assert (step, loader.state_dict()) == (STEPS, states[3, 0])
    assert list(loader) == batches[3]


def test_an_iterator_that_is_kept_after_a_look_does_not_hold_the_state(data, unbroken):
    loader = listing(shuffled(data))
    next(kept := iter(loader))
    list(islice(loader, 3))
    assert loader.state_dict() == unbroken[1][0, 3]
    list(loader)
    assert loader.state_dict() == unbroken[1][1, 0]
    assert next(kept) == unbroken[0][0][1]


def test_one_loaders_set_epoch_reaches_the_dataset_and_its_idle_loaders(data, unbroken):
    dataset = shuffled(data)
    first, second = listing(dataset), listing(dataset)
    list(second)
    first.set_epoch(5)
    rows = DataLoader(dataset, batch_size=4, collate_fn=list)
    assert list(first) == list(second) == list(rows) == unbroken[0][5]


def test_persistent_workers_outlive_looks_and_epochs(data):
    loader = listing(shuffled(data, lambda row: os.getpid()), **WORKERS["persistent workers"])
    seen = {pid for batch in loader for pid in batch}
    for batch in loader:
        seen.update(batch, next(iter(loader)))
    assert len(seen) == 2


def test_passes_side_by_side_over_bundled_tokens_get_the_same_batches(tmp_path):
    dataset = StreamingDataset(write_tokens(tmp_path, [7] * 90), batch_size=1, layout=Pack(8))
    loader = StreamingDataLoader(dataset, **WORKERS["persistent workers"])
    first = iter(loader)
    begun = list(islice(first, 37))
    rest, second = zip(*zip(first, loader, strict=False), strict=True)
    expected = plain(list(StreamingDataLoader(dataset)))
    assert (plain([*begun, *rest]), plain(second)) == (expected, expected[:53])


@with_any_workers
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_pass_over_a_view_keeps_its_epoch_round_another(data, unbroken, workers, is_wrapped):
    view = shuffled(data).as_map()
    rows = Subset(view, range(len(view))) if is_wrapped else view
    options = {"batch_size": 4, "collate_fn": list}
    outer = DataLoader(rows, **options, **workers, **({"prefetch_factor": 1} if workers else {}))
    for epoch in (1, 2):
        view.set_epoch(epoch)
        seen = []
        for batch in outer:
            seen.append(batch)
            if len(seen) == 2:
                view.set_epoch(7)
                assert list(DataLoader(rows, **options)) == unbroken[0][7]
        assert seen == unbroken[0][epoch]


def test_a_pass_over_a_prepared_view_keeps_its_epoch_round_another(data, unbroken):
    from accelerate.data_loader import prepare_data_loader

    view = DataLoader(shuffled(data).as_map(), batch_size=4, collate_fn=list)
    loader, seen = prepare_data_loader(view, num_processes=1, process_index=0), []
    for batch in loader:
        seen.append(batch)
        if len(seen) == 1:
            assert list(loader) == unbroken[0][0]
    assert seen == unbroken[0][0]


def failing_on(index, error, row):
    if row["__index__"] == index:
        raise error
    return row["__index__"]


@with_any_workers
def test_a_lasting_error_is_raised_again_and_never_ends_the_epoch(data, unbroken, workers):
    batches, states = unbroken
    loader = listing(shuffled(data, partial(failing_on, batches[0][2][1], Flaky)), **workers)
    current = iter(loader)
    assert list(islice(current, 2)) == batches[0][:2]
    for _ in range(2):
        with pytest.raises(Flaky):
            next(current)
        assert loader.state_dict() == states[0, 2]


@pytest.mark.parametrize("error", [Flaky, KeyboardInterrupt])
@pytest.mark.parametrize("reader", ["rows", "torch", "ours"])
def test_after_a_passing_error_every_sample_still_arrives_once(data, unbroken, reader, error):
    expected = [index for batch in unbroken[0][0] for index in batch]
    bad = {expected[5], expected[-1]}

    def once(row):
        if row["__index__"] in bad:
            bad.remove(row["__index__"])
            raise error
        return row["__index__"]

    dataset = shuffled(data, once)
    readers = {"rows": dataset, "torch": DataLoader(dataset, 4, collate_fn=list)}
    current, seen = iter(readers.get(reader) or listing(dataset)), []
    for _ in range(2):
        with pytest.raises(error):
            seen.extend(current)
    seen.extend(current)
    assert seen == (expected if reader == "rows" else unbroken[0][0])


class Yielding(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        yield from self.dataset


class Mapping(Yielding):
    def __iter__(self):
        return map(int, self.dataset)


class Returning(Yielding):
    def __iter__(self):
        return iter(self.dataset)


@pytest.mark.parametrize(("workers", "size"), [(0, 4), (0, None), (2, 4)])
@pytest.mark.parametrize("wrapper", [Yielding, Mapping, Returning])
@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
def test_torchdata_resumes_a_dataset_inside_another_in_place(data, wrapper, workers, size):
    def stateful():
        return StatefulDataLoader(
            wrapper(shuffled(data)), size, num_workers=workers, collate_fn=str
        )

    stopped, resumed = stateful(), stateful()
    current = iter(stopped)
    assert len(list(islice(current, 2))) == 2
    resumed.load_state_dict(stopped.state_dict())
    rest = list(current)
    assert list(resumed) == rest
    assert len(rest) == (STEPS if size else SAMPLES) - 2
