"""What a state does under another recipe, case by case. `test_changes.py` has random chains."""

import json
from collections import Counter

import pyarrow.compute as pc
import pytest

import shardfmt
from shardfmt import Budget, Mix, Pack, Pad, UsageError
from shardfmt.batch.trace import trace_of
from tests.batch.steering import SAMPLE, SOURCE, Job, numbered, tokens_in, tokens_of
from tests.golden.states import cases
from tests.support import write

LENGTHS = [3, 17, 8, 1, 12, 5] * 5


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("resuming")
    return [numbered(path, n, LENGTHS) for n in range(2)]


def concat(width):
    return Pack(width, strategy="concat", with_index=True)


def begun(source, steps_done=5, **options):
    """The tokens of a first job's steps, and its state."""
    first = Job(source, **{"ranks": 2, "layout": concat(7), **options})
    return tokens_in(first.run(steps_done)), first.state()


def test_an_epoch_ends_with_exactly_the_tokens_that_are_left_and_the_next_is_whole(tmp_path):
    before, state = begun(numbered(tmp_path, 0, LENGTHS))
    view = numbered(tmp_path, 0, [4] * 6).select(range(2, 34))
    second, fresh = (Job(view, ranks=3, layout=Pack(16, with_index=True)) for _ in range(2))
    assert sorted(tokens_in(second.load(state).run())) == sorted(tokens_of(view) - set(before))
    fresh.skip(fresh.share().deal.steps)
    assert second.run() == fresh.run()


def test_whole_repeats_stay_whole_in_the_epoch_of_a_change(data):
    mix = Mix({data[0]: 3, data[1]: 1}, by="repeats")
    before, state = begun(mix, 30)
    uses = Counter(before + tokens_in(Job(mix, batch_size=9, layout=concat(11)).load(state).run()))
    assert uses == dict.fromkeys(tokens_of(data[0]), 3) | dict.fromkeys(tokens_of(data[1]), 1)


@pytest.mark.parametrize("widths", [(16, 2), (2, 16)])
@pytest.mark.parametrize("repeats", [1, 2])
def test_a_recipe_that_takes_no_step_leaves_the_epoch_as_it_was(data, widths, repeats):
    mix = Mix({data[0]: repeats}, by="repeats")
    before, state = begun(mix, 1, layout=concat(widths[0]))
    idle = Job(mix, layout=concat(widths[1])).load(state)
    rest = tokens_in(Job(mix, batch_size=9, layout=concat(11)).load(idle.state()).run())
    assert Counter(before + rest) == dict.fromkeys(tokens_of(data[0]), repeats)


def test_the_unfinished_passes_of_a_source_that_comes_back_count_as_its_repeats(data):
    mix = Mix({data[0]: 3, data[1]: 1}, by="repeats")
    before, state = begun(mix, 2, ranks=3, lanes=3)
    without = Job(Mix({data[1]: 1}, by="repeats"), layout=concat(7)).load(state)
    before += tokens_in(without.run(1))
    uses = Counter(before + tokens_in(Job(mix, layout=concat(7)).load(without.state()).run()))
    assert uses == dict.fromkeys(tokens_of(data[0]), 3) | dict.fromkeys(tokens_of(data[1]), 1)


@pytest.mark.parametrize("epochs_before", [0, 2])
@pytest.mark.parametrize("meanwhile", [None, 0, 1])
def test_passes_finished_in_the_epoch_count_as_repeats_after_any_changes(
    data, meanwhile, epochs_before
):
    mix = Mix({data[0]: 3, data[1]: 1}, by="repeats")
    first = Job(mix, layout=concat(7))
    first.skip(epochs_before * (steps := first.share().deal.steps))
    before = tokens_in(first.run(steps // 2))
    weights = {data[1]: 1} if meanwhile is None else {data[0]: meanwhile, data[1]: 1}
    second = Job(Mix(weights, by="repeats"), layout=concat(7)).load(first.state())
    before += tokens_in(second.run(1))
    uses = Counter(before + tokens_in(Job(mix, layout=concat(9)).load(second.state()).run()))
    assert uses == dict.fromkeys(tokens_of(data[0]), 3) | dict.fromkeys(tokens_of(data[1]), 1)


def test_what_was_dropped_comes_back_but_not_the_tail_of_what_was_truncated(data):
    for policy in ("drop", "truncate"):
        before, state = begun(data[0], 9, layout=Pad(8, overlong=policy, with_index=True))
        rest = tokens_in(Job(data[0], layout=Pad(with_index=True), batch_size=30).load(state).run())
        done = {token // SAMPLE for token in before}
        assert sorted(rest) == sorted(t for t in tokens_of(data[0]) if t // SAMPLE not in done)


def test_another_world_size_keeps_a_budgets_batches(data):
    options = {"batch_size": Budget(40), "layout": Pad(with_index=True)}
    first = Job(data[0], ranks=2, **options)
    first.run(1)
    other = Job(data[0], ranks=3, **options).load(first.state(), allow_changes=False)
    batches = [sorted(b for step in each.run() for b in step if b) for each in (first, other)]
    assert batches[0] == batches[1] != []


def test_a_change_is_refused_without_the_flag_and_logged_with_it(data, caplog):
    _, state = begun(data[0], steps=9)
    second = Job(Mix({data[1]: 1, data[0].select(range(20)): 1}), layout=concat(9), steps=9)
    with pytest.raises(UsageError, match=r"(?s)layout: .Pack\(7.*Pack\(9.*allow_changes=True"):
        second.load(state, allow_changes=False)
    second.load(state)
    for text in ("Pack(9", "1: added", "0: another selection"):
        assert text in caplog.text
    assert data[0].fingerprint not in caplog.text


@pytest.mark.parametrize(
    ("weights", "options", "lines"),
    [
        ((3, 1), {}, ["0: 75% of the rows (was 50%)", "1: 25% of the rows (was 50%)"]),
        ((1,), {}, [": removed", "0: 100% of the rows (was 50%)"]),
        ((1, 1), {"schedule": (1, 0)}, ["0: 50% then 100% of", "1: 50% then 0% of"]),
        ((1, 1), {"max_repeats": 4}, ["max_repeats", "0: 2", "1: 2"]),
        ((1, 1), {"per_batch": True}, ["per_batch: False in the state", "0: 2", "1: 2"]),
    ],
)
def test_the_log_says_how_a_mix_has_changed(data, caplog, weights, options, lines):
    _, state = begun(Mix(dict.fromkeys(data, 1)), layout=Pad(with_index=True), steps=9)
    if "schedule" in options:
        options = {"schedule": {1000: dict(zip(data, options["schedule"], strict=True))}}
    mix = Mix(dict(zip(data, weights, strict=False)), **options)
    Job(mix, layout=Pad(with_index=True), steps=9).load(state)
    for text, line in zip(lines, caplog.messages[-1].splitlines()[1:], strict=True):
        assert text in line


@pytest.mark.parametrize(("lengths", "is_warned"), [(LENGTHS, True), (LENGTHS[1:], False)])
def test_the_log_warns_that_a_dataset_written_anew_starts_over(
    tmp_path, data, caplog, lengths, is_warned
):
    Job(numbered(tmp_path, 2, lengths), layout=concat(7)).load(begun(data[0])[1])
    assert ("starts from its beginning" in caplog.text) == is_warned


def test_the_log_warns_that_a_dataset_which_is_split_or_reunited_repeats_samples(data, caplog):
    halves = [data[0].select(range(start, start + 15)) for start in (0, 15)]
    whole, split = data[0], Mix(dict.fromkeys(halves, 1))
    for old, new, count in (whole, split, 1), (split, whole, 1), (whole, halves[0], 0):
        Job(new, layout=concat(7), steps=9).load(begun(old, steps=9)[1], halves)
        assert caplog.messages[-1].count("can come again") == count


def test_the_log_says_that_a_source_at_its_cap_gives_none_of_an_append(tmp_path, data, caplog):
    def mix(source):
        return Mix({source: 1, data[1]: 1}, max_repeats={source: 1})

    _, state = begun(mix(numbered(tmp_path, 0, [5])), steps=9)
    rest = Job(mix(numbered(tmp_path, 0, [5])), layout=concat(7), steps=9).load(state).run()
    assert {token // SOURCE for token in tokens_in(rest)} == {1}
    assert "no more rows under max_repeats" in caplog.text


def test_fewer_steps_than_are_done_get_a_warning(data, caplog):
    _, state = begun(data[0], 5, steps=9)
    assert Job(data[0], layout=concat(7), steps=5).load(state).run() == []
    assert not caplog.messages
    assert Job(data[0], layout=concat(7), steps=4).load(state).run() == []
    assert "has done 5 steps, so steps=4 leaves none" in caplog.text


@pytest.mark.parametrize("balance", [False, True])
def test_an_earlier_selection_is_needed_only_while_its_pass_is_unfinished(data, balance):
    old, new = data[0].select(range(20)), data[0].select(range(10, 30))
    _, state = begun(old, steps=99)
    options = {"layout": Pack(7, balance=balance, with_index=True), "steps": 99, "batch_size": 4}
    with pytest.raises(UsageError, match=r"allow_changes"):
        Job(new, **options).load(state, allow_changes=False)
    missing = rf"(?s){old._reader.selection.digest}.*earlier=\[view\]"
    with pytest.raises(UsageError, match=missing):
        Job(new, **options).load(state)
    second = Job(new, **options).load(state, [old])
    second.skip(1)
    with pytest.raises(UsageError, match=missing):
        Job(new, **options).load(second.state(), allow_changes=False)
    second.skip(12)
    third = Job(new, **options).load(second.state(), allow_changes=False)
    assert third.run(2) == second.run(2)
    with pytest.raises(UsageError, match=missing):
        third.trace().samples_at(0)
    assert third.trace([old]).samples_at(0)


def test_two_views_of_one_dataset_each_go_on_with_their_own_pass(data):
    low, high = data[0].select(range(15)), data[0].select(range(15, 30))
    before, state = begun(Mix({low: 1, high: 1}, by="repeats"))
    fewer = data[0].select(range(16, 30))
    rest = tokens_in(Job(fewer, layout=concat(7), batch_size=9).load(state, [high]).run())
    assert sorted(rest) == sorted(tokens_of(fewer) - set(before))


def test_half_a_sample_is_refused_where_rows_are_whole_samples(data):
    with pytest.raises(UsageError, match=r"cannot be honoured: sample \d+ of .* delivered in part"):
        Job(data[0]).load(begun(data[0])[1])


def test_a_joined_column_of_scores_selects_from_the_same_source(data, tmp_path):
    scores = write(
        tmp_path, [{"__id__": s["__id__"], "score": s["__index__"] % 3} for s in data[0]]
    )
    before, state = begun(data[0])
    view = data[0].join(scores).select(pc.field("score") > 0)
    rest = tokens_in(Job(view, layout=concat(9), batch_size=9).load(state).run())
    assert sorted(rest) == sorted(tokens_of(view) - set(before))
    only_scores = Job(scores)
    only_scores.skip(2)
    with pytest.raises(UsageError, match="has read a join in the order of"):
        Job(view, layout=concat(9)).load(only_scores.state())


def test_a_version_that_is_no_append_is_refused_in_the_middle_of_a_pass(tmp_path):
    first = numbered(tmp_path, 0, LENGTHS)
    appended = numbered(tmp_path, 0, [2])
    with pytest.raises(UsageError, match=r"read version @2 of .*, and @1 is not that with appends"):
        Job(first, layout=concat(7)).load(begun(appended)[1])
    between_epochs = begun(appended, None, batch_size=30)[1]
    rest = Job(first, batch_size=30).load(between_epochs).run()
    assert sorted(tokens_in(rest)) == sorted(tokens_of(first))


def test_a_damaged_history_is_refused(data):
    _, state = begun(data[0])
    other = begun(data[1])[1]["progress"]
    text = state["progress"]
    for progress in (
        text[:-8],
        text[:40] + text[44:],
        "[]",
        "",
        other,
        "[[2,999]] " + text.split()[1],
    ):
        with pytest.raises(UsageError, match="not a state"):
            Job(data[0], layout=concat(7)).load(state | {"progress": progress})


def as_version_1(state):
    return state | {"plan_version": 1, "progress": json.loads(state["progress"].split()[0])}


@pytest.mark.parametrize("layout", [None, Pad(9, overlong="split", with_index=True), concat(7)])
def test_a_state_of_version_1_takes_changes_but_cannot_tell_its_clusters(data, layout):
    before, state = begun(Mix({data[0]: 1, data[1]: 1}, by="repeats"), layout=layout)
    second = Job(data[1], layout=Pack(32, with_index=True), batch_size=20).load(as_version_1(state))
    rest = tokens_in(second.run())
    assert sorted(rest + [t for t in before if t > SOURCE]) == sorted(tokens_of(data[1]))
    with pytest.raises(UsageError, match="cannot be traced"):
        second.trace().samples_at(0)
    with pytest.raises(UsageError, match="does not record"):
        trace_of(as_version_1(state), [])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", cases.CHAINS)
def test_a_saved_state_of_version_2_gives_the_same_batches_for_good(name):
    saved = json.loads(cases.EXPECTED.read_text())[name]
    assert cases.rest(name, saved["state"]) == saved["rest"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("strategy", ["best-fit", "concat"])
def test_a_state_of_the_release_gives_the_same_tokens_in_longer_rows(strategy):
    streams = cases.EXPECTED.parents[1] / "streams"
    state = json.loads((streams / "expected.json").read_text())[f"pack {strategy} split"]["state"]
    data, rests = shardfmt.open(streams / "columns"), []
    for width in (24, 100):
        layout = Pack(width, strategy=strategy, with_index=True, pad_id=0)
        job = Job(data, layout=layout, seed=5, window_size=9000, batch_size=64)
        rests.append(sorted(tokens_in(job.load(state, allow_changes=width != 24).run())))
    assert rests[0] == rests[1] and 0 < len(rests[0]) < sum(len(s["input_ids"]) for s in data)
