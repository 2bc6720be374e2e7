"""Runs by steps, schedules, caps on repeats, and one source a step."""

from collections import Counter

import numpy as np
import pytest

import shardfmt
from shardfmt import Budget, Mix, Pack, Pad, UsageError
from tests.batch.steering import SOURCE, Job, numbered, tokens_in, tokens_of


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Sources of 12, 40 and 25 samples of one token, and an empty one."""
    path = tmp_path_factory.mktemp("steps")
    return [numbered(path, n, [1] * size) for n, size in enumerate([12, 40, 25, 0])]


def job(source, **options):
    return Job(source, window_size=10**6, **options)


def sources_in(steps):
    return Counter(token // SOURCE for token in tokens_in(steps))


def test_a_run_has_full_batches_and_goes_through_its_source_in_a_new_order_each_time(data):
    steps = job(data[0], steps=9, ranks=2, batch_size=2).run()
    assert [[len(batch) for batch in step] for step in steps] == [[2, 2]] * 9
    passes = [tuple(tokens_in(steps[n : n + 3])) for n in (0, 3, 6)]
    assert all(sorted(each) == sorted(tokens_of(data[0])) for each in passes)
    assert len(set(passes)) == 3


def test_the_length_and_the_batch_size_change_without_a_flag_or_another_order(data):
    mix = Mix({data[0]: 1, data[1]: 2})
    first = job(mix, steps=3, ranks=2, batch_size=2)
    steps = first.run()
    second = job(mix, steps=7, ranks=2, batch_size=5).load(first.state(), allow_changes=False)
    steps += second.run()
    assert len(steps) == 7 and second.run() == []
    whole = job(mix, steps=26, ranks=2).run()
    for rank in range(2):
        assert [row for s in steps for row in s[rank]] == [s[rank][0] for s in whole]
    assert job(mix, steps=5).load(second.state(), allow_changes=False).run() == []


def test_fixed_lanes_give_the_same_global_batches_on_any_ranks(data):
    mix = Mix({data[0]: 1, data[1]: 2})
    runs = [job(mix, steps=5, ranks=n, batch_size=4 // n, lanes=4).run() for n in (1, 4)]
    assert [sorted(tokens_in([s])) for s in runs[0]] == [sorted(tokens_in([s])) for s in runs[1]]


def test_weights_do_not_change_a_sources_own_order(data):
    orders = []
    for weight in (1, 4):
        steps = job(Mix({data[0]: weight, data[1]: 1}), steps=10, batch_size=10).run()
        orders.append([token for token in tokens_in(steps) if token // SOURCE == 1][:15])
    assert orders[0] == orders[1]


@pytest.mark.parametrize("layout", [None, Pack(1, balance=True, with_index=True)])
def test_all_ranks_enter_a_stage_at_the_same_step_even_after_a_ramp(data, layout):
    mix = Mix({data[0]: 1}, schedule={20: {data[1]: 1}, 4e1: {data[0]: 1, data[2]: 2}})
    first = job(mix, steps=2, ranks=3, layout=layout)
    steps = first.run()
    second = job(mix, steps=12, ranks=3, batch_size=2, layout=layout)
    steps += second.load(first.state(), allow_changes=False).run()
    # The steps start at the samples 0, 3, 6, 12, 18, 24, 30, 36, 42 and so on.
    assert [set(sources_in([step])) for step in steps[:8]] == [{0}] * 5 + [{1}] * 3
    assert sources_in(steps[8:]) == pytest.approx({0: 8, 2: 16}, abs=2)


def test_a_schedule_counts_the_whole_run_through_a_change(data):
    def mix(weight):
        return Mix({data[0]: 1, data[1]: weight}, by="tokens", schedule={30: {data[2]: 1}})

    first = job(mix(1), steps=10, layout=Pack(1, with_index=True))
    first.run()
    second = job(mix(3), steps=30, ranks=2, layout=Pack(1, with_index=True)).load(first.state())
    assert [2 in sources_in([step]) for step in second.run()] == [False] * 10 + [True] * 10


def test_the_summary_has_the_stages_that_the_run_then_gives(data):
    run = job(Mix({data[0]: 1, data[1]: 3}, schedule={50: {data[0]: 1}}), steps=20, ranks=4)
    summary, steps = run.pipeline.summary(run.share()), run.run()
    assert [(s["start"], s["first_step"], s["steps"]) for s in summary["stages"]] == [
        (0, 0, 13),
        (50, 13, 7),
    ]
    for part, found in zip(
        [*summary["stages"], summary], [steps[:13], steps[13:], steps], strict=True
    ):
        rows = sources_in(found)
        assert [each["rows"] for each in part["sources"]] == [rows[0], rows[1]]
        assert part["sources"][0]["repeats"] == pytest.approx(rows[0] / 12)


def test_a_cap_holds_through_changes_and_the_others_take_over(data):
    state, steps = None, []
    for length, ranks, weight in [(4, 2, 1), (12, 3, 2), (30, 2, 5)]:
        mix = Mix({data[0]: weight, data[1]: 1}, max_repeats={data[0]: 2})
        run = job(mix, steps=length, ranks=ranks, batch_size=2)
        steps += (run.load(state) if state else run).run()
        state = run.state()
    uses = Counter(token for token in tokens_in(steps) if token < SOURCE)
    assert uses == dict.fromkeys(tokens_of(data[0]), 2) and len(steps) == 30


def test_a_cap_limits_an_epoch_and_keeps_its_size(data):
    run = job(Mix({data[0]: 3, data[1]: 1}, max_repeats=1.5), batch_size=52)
    assert sources_in(run.run()) == {0: 18, 1: 34}


def test_a_run_that_its_caps_cannot_fill_is_refused_before_the_first_batch(data):
    mix = Mix({data[0]: 1, data[1]: 1}, max_repeats=1)
    assert len(set(tokens_in(job(mix, steps=13, batch_size=4).run()))) == 52
    with pytest.raises(UsageError, match=r"14 steps, but after 13 every source .* max_repeats"):
        job(mix, steps=14, batch_size=4).run(1)


@pytest.mark.parametrize("steps", [None, 36])
@pytest.mark.parametrize(
    ("ranks", "batch_size", "layout"),
    [(1, 11, None), (2, 4, None), (3, 2, Pack(1, balance=True, with_index=True))],
)
def test_per_batch_has_one_source_and_no_sample_twice_in_a_step(
    data, steps, ranks, batch_size, layout
):
    mix = Mix({data[0]: 3, data[2]: 1}, per_batch=True, size=250)
    found = job(mix, steps=steps, ranks=ranks, batch_size=batch_size, layout=layout).run()
    for step in found:
        assert len(sources_in([step])) == 1
        assert len(set(tokens_in([step]))) == ranks * batch_size
    shares, uses = sources_in(found), Counter(tokens_in(found))
    assert shares[0] / shares.total() == pytest.approx(0.75, abs=0.04)
    counts = [uses[token] for token in tokens_of(data[0])]
    assert max(counts) - min(counts) <= 1


def test_per_batch_has_no_sample_twice_in_a_step_of_a_budget(data):
    mix = Mix({data[1]: 1}, per_batch=True)
    for step in job(mix, steps=60, ranks=3, batch_size=Budget(3)).run():
        assert max(Counter(tokens_in([step])).values()) == 1


@pytest.mark.parametrize("steps", [None, 30])
def test_skipping_lands_where_reading_does_and_a_trace_sees_ahead(data, steps):
    reading, skipping = (job(data[2], steps=steps, ranks=2, batch_size=3) for _ in range(2))
    ahead = skipping.trace().samples_at(12, rank=1)
    found = []
    while len(found) < 13:
        found += reading.run(13 - len(found))
    skipping.skip(12)
    assert skipping.run(1) == found[12:] and skipping.state() == reading.state()
    assert [[data[2][piece["index"]]["input_ids"][0]] for piece in ahead] == found[12][1]


def test_a_trace_refuses_steps_and_ranks_that_do_not_exist(data):
    trace = job(data[0], steps=4, ranks=2).trace()
    for step, rank, message in [(4, 0, "no step 4"), (0, 2, "no rank 2"), (-1, 0, "0 or more")]:
        with pytest.raises(UsageError, match=message):
            trace.samples_at(step, rank)


def test_bad_steps_schedules_and_caps_are_refused(data):
    a, b, _, empty = data
    again = shardfmt.open(a._reader.store.location)
    for make, message in [
        (lambda: Mix({a: 1}, schedule={9: {b: 1}, 5: {a: 1}}), "out of order: 5 comes after 9"),
        (lambda: Mix({a: 1}, schedule={0.5: {b: 1}}), "whole number"),
        (lambda: Mix({a: 1}, schedule={5: {b: 0}}), "weights at 5 in the schedule are 0"),
        (lambda: Mix({a: 1}, schedule=[{b: 1}]), "dict from starts to weights"),
        (lambda: Mix({a: 1}, by="repeats", schedule={5: {b: 1}}), 'cannot go by="repeats"'),
        (lambda: Mix({a: 1}, max_repeats=0), "above 0"),
        (lambda: Mix({a: 1}, max_repeats={b: 2}), "not a key"),
        (lambda: job(Mix({a: 1}, schedule={5: {b: 1}})), "needs a run by steps"),
        (lambda: job(Mix({a: 1}, schedule={5: {again: 1}}), steps=1), "by another key"),
        (lambda: job(Mix({a: 1}, schedule={5: {empty: 1}}), steps=1), "gives no rows"),
        (lambda: job(empty, steps=1), "gives no rows"),
        (lambda: job(a, steps=0), "steps must be a whole number"),
    ]:
        with pytest.raises(UsageError, match=message):
            make()


@pytest.mark.parametrize(
    ("start", "warning"), [(3, "counts samples, not steps"), (4, None), (36, None), (37, "never")]
)
def test_a_stage_that_starts_at_once_or_never_gets_a_warning(data, start, warning):
    run = job(Mix({data[0]: 1}, schedule={start: {data[1]: 1}}), steps=10, ranks=2, batch_size=2)
    found = run.pipeline.warnings(run.share())
    assert [warning in each for each in found] == ([True] if warning else [])
    assert (1 in sources_in(run.run())) == (warning != "never")


@pytest.mark.parametrize(("ranks", "warnings"), [(3, 0), (4, 1)])
def test_a_source_that_cannot_fill_a_step_of_its_own_gets_a_warning(data, ranks, warnings):
    run = job(Mix({data[0]: 1, data[1]: 1}, per_batch=True), ranks=ranks, batch_size=4)
    found = run.pipeline.warnings(run.share())
    assert ["0 is smaller than a global batch" in each for each in found] == [True] * warnings


@pytest.mark.parametrize(("repeats", "missed"), [(1, 3), (1.1, 0)])
def test_rows_that_a_limit_rounds_off_get_a_warning(tmp_path, repeats, missed):
    large, small = (numbered(tmp_path, n, [1] * size) for n, size in enumerate([99, 19]))
    mix = Mix({large: 1, small: 5}, per_batch=True, max_repeats={small: repeats})
    run = job(mix, steps=20, batch_size=4, layout=None)
    found = run.pipeline.warnings(run.share())
    assert ["1 never gives its last 3 rows" in each for each in found] == [True] * bool(missed)
    assert len(tokens_of(small).difference(tokens_in(run.run()))) == missed


SORTED_BY_COST = [
    {"layout": Pack(24, balance=True, with_index=True)},
    {"layout": Pad(with_index=True), "batch_size": Budget(40)},
]


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Sources whose passes have fewer rows than are sorted by cost together."""
    path, random = tmp_path_factory.mktemp("varied"), np.random.default_rng(0)
    return [numbered(path, n, random.integers(1, 20, size)) for n, size in enumerate([90, 30])]


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("options", SORTED_BY_COST)
def test_an_epochs_worth_of_balanced_steps_has_every_token(varied, options, ranks):
    steps = len(job(varied[0], ranks=ranks, **options).run())
    run = job(varied[0], steps=steps, ranks=ranks, **options).run()
    assert set(tokens_in(run)) == tokens_of(varied[0])


@pytest.mark.parametrize("options", SORTED_BY_COST)
def test_balance_finishes_each_pass_before_the_next_also_after_a_change(varied, options):
    first = job(Mix({varied[0]: 1, varied[1]: 1}), steps=150, **options)
    steps = first.run(37)
    steps += job(Mix({varied[0]: 3, varied[1]: 1}), steps=150, **options).load(first.state()).run()
    for number, source in enumerate(varied):
        own, whole = [t for t in tokens_in(steps) if t // SOURCE == number], tokens_of(source)
        starts = range(0, len(own) - len(whole), len(whole))
        assert len(starts) > 1
        assert all(set(own[start : start + len(whole)]) == whole for start in starts)


@pytest.mark.parametrize("options", SORTED_BY_COST, ids=["balance", "Budget"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_plan_counts_the_rows_that_a_balance_has_moved_past_the_end(tmp_path, options, ranks):
    data = [numbered(tmp_path, n, [1 + k % (6 + 14 * n) for k in range(300)]) for n in range(2)]
    mix = Mix(dict.fromkeys(data, 1), schedule={40: {data[0]: 3, data[1]: 1}})
    run = job(mix, steps=41, ranks=ranks, **options)
    planned = run.pipeline.summary(run.share())
    given = Counter(rows[0][0] // SOURCE for step in run.run() for rows in step)
    assert [each["rows"] for each in planned["sources"]] == [given[0], given[1]]
    stages = [[each["rows"] for each in stage["sources"]] for stage in planned["stages"]]
    assert list(map(sum, zip(*stages, strict=True))) == [given[0], given[1]]
