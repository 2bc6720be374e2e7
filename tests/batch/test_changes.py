"""Random chains of changes on resuming, with every token traced."""

import json
import random
from collections import Counter, defaultdict

import numpy as np
import pytest

from shardfmt import Budget, Mix, Pack, Pad, UsageError
from shardfmt.batch.trace import trace_of
from shardfmt.plan import relayout
from tests.batch.steering import SAMPLE, SOURCE, Job, numbered, tokens_in, tokens_of
from tests.support import shrink_blocks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Chain:
    """A run whose recipe and cluster change at random, and an account of all that it delivers."""

    def __init__(self, path, seed, kinds):
        self.path, self.dice, self.kinds = path, random.Random(seed), kinds
        sizes = [self.dice.choice([2, 15, 60]), 40, 90]
        self.data = [numbered(path, n, self._lengths(size)) for n, size in enumerate(sizes)]
        self.views, self.earlier = list(self.data), []
        self.options, self.state, self.steps = {}, None, []
        self.delivered = defaultdict(set)
        """For each source and pass, its tokens so far."""
        self.offered = defaultdict(list)
        """For each source and pass, the tokens of each view since the pass last delivered."""
        for change in (self._mix, self._layout, self._cluster, self._order):
            change()

    def change(self):
        changes = [self._mix, self._layout, self._cluster, self._select, self._append, self._order]
        for change in self.dice.sample(changes, self.dice.choice([0, 1, 1, 2, 6])):
            change()

    def go(self, steps):
        """Resume with the present options, and check what comes."""
        job = self._job(steps)
        offered = {number: tokens_of(self.views[number]) for number in self.weights}
        for (number, _), views in self.offered.items():
            views += [offered[number]] if number in offered else []
        while steps:
            passes, done = self._passes(job, steps), job.run(steps)
            steps -= len(done)
            self.steps += done
            rows = [batch for step in done for batch in step]
            if job.pipeline.budget:  # One row of the plan is a whole batch.
                rows = [[[t for row in batch for t in row]] if batch else [] for batch in rows]
            for row, number in zip((row for batch in rows for row in batch), passes, strict=True):
                key = row[0] // SOURCE, number
                assert self.delivered[key].isdisjoint(row) and len(set(row)) == len(row)
                assert offered[key[0]].issuperset(row)
                self.delivered[key].update(row)
                self.offered[key] = [offered[key[0]]]
            for step in done if self.mixing.get("per_batch") else ():
                assert len({token // SOURCE for token in tokens_in([step])}) == 1
        self.state = job.state()
        return job

    def finish(self):
        """Run until the passes that have begun must be over, and check that each is whole."""
        begun = list(self.delivered)
        self.weights, self.mixing = dict.fromkeys(range(3), 1), {"by": "repeats"}
        self.limit = None
        self.options |= {"ranks": 1, "batch_size": 64, "lanes": None, "by_steps": True}
        for _ in range(40):
            self.go(2)
            if all(any(view <= self.delivered[key] for view in self.offered[key]) for key in begun):
                return
        raise AssertionError("Some tokens were skipped.")

    def _job(self, steps):
        options = dict(self.options)
        length = len(self.steps) + steps + 1 if options.pop("by_steps") else None
        weights = {self.views[number]: weight for number, weight in self.weights.items()}
        mixing = self.mixing if length else self.mixing | {"schedule": None}
        if mixing["by"] == "tokens" and options["layout"] is None:
            mixing = mixing | {"by": "samples"}
        if mixing.get("schedule"):
            stages = mixing["schedule"].items()
            mixing = mixing | {
                "schedule": {k: dict(zip(weights, w, strict=False)) for k, w in stages}
            }
        if self.limit and len(weights) > 1:  # The first has none, so that the run can go on.
            mixing = mixing | {"max_repeats": dict.fromkeys(list(weights)[1:], self.limit)}
        source = Mix(weights, **mixing) if len(weights) > 1 else next(iter(weights))
        job = Job(source, steps=length, **options)
        return job.load(self.state, self.earlier) if self.state else job

    def _passes(self, job, steps):
        """The number of the pass that each real row of the next steps is from."""
        numbers, shares = [], [job.share(rank) for rank in range(job.ranks)]
        epoch = job.pipeline.blend.epoch(shares[0].start)
        for step in range(min(steps, shares[0].deal.steps)):
            for share in shares:
                positions, filler = share.rows(np.array([step]))
                for source, turn in zip(*epoch.find(positions[~filler]), strict=True):
                    series = epoch.series[source]
                    numbers.append(series._pass_at(int(series.passes_of(turn[None])[0][0])).number)
        return numbers

    def _lengths(self, count):
        return [self.dice.randint(1, 20) for _ in range(count)]

    def _mix(self):
        dice = self.dice
        self.weights = {
            n: dice.choice([1, 2, 0.3]) for n in dice.sample(range(3), dice.randint(1, 3))
        }
        self.mixing = {"by": dice.choice(["samples", "tokens", "repeats"])}
        self.mixing["per_batch"] = dice.random() < 0.4
        self.limit = dice.choice([None, None, 1, 1.5])
        if self.mixing["by"] != "repeats" and dice.random() < 0.4:
            starts = sorted(dice.sample(range(1, 400), 2))
            self.mixing["schedule"] = {start: [1, *dice.choices([0, 3], k=2)] for start in starts}
        self.options["by_steps"] = dice.random() < 0.6

    def _layout(self):
        self.options["layout"], self.budget = self.dice.choice(self.kinds)(self.dice)
        self.options["batch_size"] = self.budget or self.dice.randint(1, 3)

    def _cluster(self):
        dice = self.dice
        self.options |= {"ranks": dice.randint(1, 4), "lanes": dice.choice([None, None, 1, 6])}
        self.options |= {"batch_size": self.budget or dice.randint(1, 3)}
        self.options["tail"] = dice.choice(["pad", "fill"])

    def _order(self):
        dice = self.dice
        self.options |= {"shuffle": dice.random() < 0.8, "seed": dice.randint(0, 1)}
        self.options["window_size"] = dice.choice([300, 700, 10**6])

    def _select(self):
        number = self.dice.randrange(3)
        data = self.data[number]
        self.earlier.append(self.views[number])
        kept = self.dice.sample(range(len(data)), -(-len(data) * self.dice.choice([2, 3, 4]) // 4))
        self.views[number] = data.select(kept) if self.kinds is not CONCAT else data

    def _append(self):
        number = self.dice.randrange(3)
        self.earlier.append(self.views[number])
        self.data[number] = self.views[number] = numbered(self.path, number, self._lengths(7))


def packed(dice):
    strategy = dice.choice(["best-fit", "in-order", "concat"])
    options = {"strategy": strategy, "balance": dice.random() < 0.3, "with_index": True}
    return Pack(dice.choice([8, 13, 32]), **options), None


def padded(dice):
    layout = Pad(max_length=dice.choice([9, 24]), overlong="split", with_index=True)
    return dice.choice([layout, Pad(with_index=True)]), dice.choice([None, Budget(40)])


def whole(dice):
    layout = dice.choice([None, Pad(with_index=True), Pack(24, with_index=True)])
    return layout, None if isinstance(layout, Pack) else dice.choice([None, Budget(50)])


CUTTING, WHOLE = [packed, packed, padded], [whole]
CONCAT = [lambda dice: (Pack(dice.choice([3, 8, 13]), strategy="concat", with_index=True), None)]


def check_trace(chain, dice):
    """The state alone tells every step's tokens, and the steps that held a sample."""
    trace = trace_of(chain.state, [each._reader for each in (*chain.views, *chain.earlier)])
    assert trace.steps_done == len(chain.steps)
    folders = {data._reader.store.location: number for number, data in enumerate(chain.data)}

    def places(pieces):
        found = Counter()
        for p in pieces:
            number = folders[p["dataset"]]
            sample = chain.data[number][p["index"]]
            assert p["id"] == sample["__id__"]
            tokens = sample["input_ids"][p["start"] :][: p["length"]]
            found.update((p["step"], p["rank"], p["row"], int(token)) for token in tokens)
        return found

    seen = Counter(
        (step, rank, row, token)
        for step, batches in enumerate(chain.steps)
        for rank, batch in enumerate(batches)
        for row, tokens in enumerate(batch)
        for token in tokens
    )
    for step in dice.sample(range(len(chain.steps)), min(4, len(chain.steps))):
        assert places(trace.samples_at(step)) == {k: 1 for k in seen if k[0] == step}
    number, index = divmod(dice.choice(sorted(seen))[3] // SAMPLE, SOURCE // SAMPLE)
    expected = {k: 1 for k in seen if k[3] // SAMPLE == number * SOURCE // SAMPLE + index}
    assert places(trace.steps_of(chain.data[number][index]["__id__"])) == expected


@pytest.mark.parametrize("seed", range(15))
def test_no_token_comes_twice_in_a_pass_or_is_skipped(tmp_path, seed, monkeypatch):
    kinds = [CUTTING, WHOLE, CONCAT][seed % 3]
    if kinds is CONCAT:  # As for a dataset that is too large to count.
        monkeypatch.setattr(relayout, "MOST_COUNTED", 0)
    if seed % 2:
        shrink_blocks(monkeypatch)
    chain = Chain(tmp_path, seed, kinds)
    for _ in range(7):
        chain.go(chain.dice.choice([0, 1, 3, 8, 14]))
        chain.change()
    chain.go(2)
    check_trace(chain, chain.dice)
    chain.budget = None
    chain.finish()


@pytest.mark.parametrize(
    "before",
    [{"layout": Pack(64, with_index=True)}, {"batch_size": Budget(40)}],
    ids=["Pack", "Budget"],
)
@pytest.mark.parametrize("done", [5, 10, 11])
def test_steps_of_one_source_go_on_in_padded_rows_of_any_length(tmp_path, before, done):
    dice = random.Random(0)
    data = [numbered(tmp_path, n, [dice.randint(1, 20) for _ in range(200)]) for n in range(2)]
    mix = Mix(dict.fromkeys(data, 1), per_batch=True)
    options = {"layout": Pad(with_index=True), "batch_size": 4, "window_size": 10**6}
    first = Job(mix, steps=done, **options | before)
    steps = first.run()
    steps += Job(mix, steps=130, **options).load(first.state()).run()
    for number, each in enumerate(data):
        own = [token for token in tokens_in(steps) if token // SOURCE == number]
        assert sorted(own[: len(tokens_of(each))]) == sorted(tokens_of(each))


@pytest.mark.parametrize("steps", [None, 1000], ids=["by epochs", "by steps"])
@pytest.mark.parametrize("done", [6, 12, 17])
def test_a_balanced_group_may_end_within_a_step_of_one_source(tmp_path, steps, done):
    """Groups are of 16 rows here, and steps of 3."""
    data = [numbered(tmp_path, n, [1 + k % 8 for k in range(100)]) for n in range(2)]
    mix = Mix(dict.fromkeys(data, 1), per_batch=True)
    options = {"batch_size": 3, "steps": steps, "window_size": 300}
    first = Job(mix, layout=Pack(8, balance=True, with_index=True), **options)
    before = first.run(done)
    after = Job(mix, layout=Pack(9, with_index=True), **options).load(first.state()).run(60)
    for number, each in enumerate(data):
        own = [token for token in tokens_in(before + after) if token // SOURCE == number]
        assert sorted(own[: len(tokens_of(each))]) == sorted(tokens_of(each))


def test_the_state_is_small_after_100_changes(tmp_path):
    data = [numbered(tmp_path, n, [9] * 6) for n in range(4)]
    dice, state, views = random.Random(0), None, []
    for change in range(101):
        views.append(data[0].select(dice.sample(range(6), 5)))
        mix = Mix({each: 1 + dice.random() for each in (views[-1], *data[1:])})
        job = Job(mix, layout=Pack(9 + change), steps=10**6, ranks=dice.randint(1, 2))
        (job.load(state, views[-4:]) if state else job).skip(dice.randint(40, 50))
        state = job.state()
    assert len(json.dumps(state)) < 20_000


@pytest.mark.parametrize("change", [{"ranks": 2}, {"seed": 1}, {"layout": Pad(with_index=True)}])
@pytest.mark.parametrize("steps", [None, 99], ids=["by epochs", "by steps"])
def test_a_selection_is_not_needed_once_its_pass_has_ended(tmp_path, change, steps):
    data = numbered(tmp_path, 0, [1] * 20)
    old, new = data.select(range(18)), data.select(range(2, 20))
    options = {"batch_size": 2, "steps": steps}
    (first := Job(old, **options)).run(4)
    second = Job(new, **options).load(first.state(), [old])
    second.run(6)
    second.run(2)
    expected = Job(new, **options | change).load(second.state(), [old]).run(5)
    assert Job(new, **options | change).load(second.state()).run(5) == expected


def test_the_same_exclusion_after_an_append_needs_no_earlier_view(tmp_path):
    data = numbered(tmp_path, 0, [3] * 20)
    bad = [data[3]["__id__"]]
    first = Job(data.exclude(bad), batch_size=2)
    steps = first.run(4)
    grown = numbered(tmp_path, 0, [3] * 10)
    steps += Job(grown.exclude(bad), batch_size=2).load(first.state()).run()
    assert sorted(tokens_in(steps)) == sorted(tokens_of(grown.exclude(bad)))
    with pytest.raises(UsageError, match="earlier="):
        Job(grown.exclude([data[4]["__id__"]]), batch_size=2).load(first.state())
