"""Seeded property tests of the promises, on real files of many shards and windows."""

import json
import random
from collections import Counter
from dataclasses import dataclass, replace

import pytest
from torch.utils.data import DataLoader

from shardfmt import Pack, Pad, StreamingDataset
from shardfmt.batch import kernel
from tests.support import loader, plain, shrink_blocks, write_tokens

WIDTH = 12


@pytest.fixture(autouse=True)
def numpy_for_some_seeds(seed, monkeypatch):
    """Each layout meets both kernels, as the layouts take turns by sixes."""
    if seed // 6 % 2:
        monkeypatch.setattr(kernel, "compiled", None)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    shrink_blocks(monkeypatch)


@dataclass
class Case:
    data: object
    lengths: list
    ranks: int
    options: dict

    def loaders(self, state=None, **more):
        made = [
            loader(self.data, rank=rank, world_size=self.ranks, **self.options, **more)
            for rank in range(self.ranks)
        ]
        for each in made if state else ():
            each.load_state_dict(json.loads(json.dumps(state)))
        return made

    def run(self, state=None, **more):
        return [plain(list(each)) for each in self.loaders(state, **more)]

    def rows(self, batches):
        """The real rows, each as a tuple of tokens; for plain samples, their position too."""
        found = []
        for batch in batches:
            for tokens, index in zip(batch["input_ids"], batch["__index__"], strict=True):
                if isinstance(index, list):
                    if max(index) >= 0:
                        found.append(tuple(t for t, i in zip(tokens, index, strict=True) if i >= 0))
                elif index >= 0:
                    found.append(tuple(token for token in tokens if token) or (-index - 1,))
        return found

    def expected(self):
        """Each token that the layout keeps, and a negative number for each empty sample."""
        layout, kept, start = self.options["layout"], [], 1
        for index, length in enumerate(self.lengths):
            policy = layout.overlong if layout and length > WIDTH else "split"
            count = {"split": length, "truncate": WIDTH, "drop": 0}[policy]
            kept += range(start, start + count)
            kept += [-index - 1] * (not length and not isinstance(layout, Pack))
            start += length
        return sorted(kept)

    def tokens(self, batches):
        return sorted(token for row in self.rows(batches) for token in row)


def draw(path, seed):
    dice = random.Random(seed)
    longest = dice.choice([1, 5, WIDTH, 40])
    count = [0, 1, 2, 3][seed] if seed < 4 else dice.choice([1, 2, 5, 11, 23, 40, 64])
    lengths = [dice.randint(0, longest) for _ in range(count)]
    shared = {"overlong": dice.choice(["split", "split", "truncate", "drop"]), "with_index": True}
    layouts = [
        None,
        Pad(WIDTH, **shared),
        Pad(max_length=WIDTH, multiple_of=4, group_by_length=dice.choice([False, 5]), **shared),
        *(
            Pack(WIDTH, strategy=strategy, max_samples=dice.choice([None, None, 2]), **shared)
            for strategy in ("best-fit", "in-order", "concat")
        ),
    ]
    options = {
        "layout": layouts[seed % len(layouts)],
        "batch_size": dice.randint(1, 4),
        "tail": dice.choice(["pad", "fill", "drop"]),
        "shuffle": dice.random() < 0.7,
        "seed": dice.randint(0, 99),
        "lanes": dice.choice([None, None, 1, 3, 8]),
        "window_size": dice.choice([1, 2000, 4000, 10**6]),
    }
    data = write_tokens(path, lengths, shard_size=dice.choice([150, 400, 10**6]))
    return Case(data, lengths, dice.randint(1, 5), options)


def joined(ranks):
    return [batch for batches in ranks for batch in batches]


@pytest.mark.parametrize("seed", range(240))
def test_ranks_are_equal_and_each_token_arrives_once(tmp_path, seed):
    case = draw(tmp_path, seed)
    loaders, size = case.loaders(), case.options["batch_size"]
    steps, rows, counts = len(loaders[0]), len(loaders[0].dataset), loaders[0].dataset.plan()
    for _ in range(2):
        ranks = [plain(list(each)) for each in loaders]
        sizes = {tuple(len(batch["input_ids"]) for batch in batches) for batches in ranks}
        assert len(sizes) == 1
        assert (len(ranks[0]), sum(sizes.pop())) == (steps, rows)
        assert {(len(each), len(each.dataset)) for each in loaders} == {(steps, rows)}

        real = len(case.rows(joined(ranks)))
        assert counts["filler_rows"] == rows * case.ranks - real
        assert counts["dropped_rows"] == counts["rows"] - real
        if case.options["tail"] == "drop":
            assert counts["dropped_rows"] < case.ranks * size
            assert not Counter(case.tokens(joined(ranks))) - Counter(case.expected())
        else:
            assert case.tokens(joined(ranks)) == case.expected()
    if case.options["layout"]:
        kept = sum(token > 0 for token in case.expected())
        assert counts["dropped_tokens"] == sum(case.lengths) - kept


@pytest.mark.parametrize("seed", range(36))
def test_workers_and_the_plain_data_loader_give_the_same_batches(tmp_path, seed):
    case = draw(tmp_path, seed)
    rank, workers = seed % case.ranks, 1 + seed % 4
    expected = case.run()[rank]
    assert plain(list(case.loaders(num_workers=workers)[rank])) == expected

    dataset = StreamingDataset(case.data, rank=rank, world_size=case.ranks, **case.options)
    size = case.options["batch_size"]
    by_rows = DataLoader(dataset, batch_size=size, num_workers=workers - 1, collate_fn=plain)
    assert len(by_rows) == len(expected)
    assert [{key: [row[key] for row in rows] for key in rows[0]} for rows in by_rows] == expected


def states_and_batches(each):
    states, batches = [each.state_dict()], []
    for batch in each:
        batches.append(plain(batch))
        states.append(each.state_dict())
    return states, batches


@pytest.mark.parametrize("seed", range(60))
def test_resuming_at_every_step_gives_exactly_the_remaining_batches(tmp_path, seed):
    case = draw(tmp_path, seed)
    states, ranks = zip(*map(states_and_batches, case.loaders()), strict=True)
    assert all(each == states[0] for each in states)
    for step, state in enumerate(states[0]):
        assert case.run(state) == [batches[step:] for batches in ranks]


@pytest.mark.parametrize("seed", range(48))
def test_resuming_at_every_step_on_other_clusters_gives_the_rest_once(tmp_path, seed):
    case, dice = draw(tmp_path, seed), random.Random(seed)
    case.options["tail"] = dice.choice(["pad", "fill"])

    def other_cluster():
        changed = {"batch_size": dice.randint(1, 4), "lanes": dice.choice([None, None, 2, 5])}
        return replace(case, ranks=dice.randint(1, 4), options=case.options | changed)

    states, ranks = zip(*map(states_and_batches, case.loaders()), strict=True)
    for step, state in enumerate(states[0]):
        later_states, later = zip(
            *map(states_and_batches, other_cluster().loaders(state)), strict=True
        )
        stop = dice.randrange(len(later_states[0]))
        last = other_cluster().run(later_states[0][stop])
        assert (
            len({len(batches) for batches in later}) == len({len(batches) for batches in last}) == 1
        )
        seen = [
            *(batches[:step] for batches in ranks),
            *(batches[:stop] for batches in later),
            *last,
        ]
        assert case.tokens(joined(seen)) == case.expected()


@pytest.mark.parametrize("seed", range(4, 34))
def test_fixed_lanes_give_the_same_global_batches_on_every_world_size(tmp_path, seed):
    case = draw(tmp_path, seed)

    def global_batches(ranks):
        cluster = replace(
            case, ranks=ranks, options=case.options | {"lanes": 4, "batch_size": 6 // ranks}
        )
        return [sorted(case.rows(step)) for step in zip(*cluster.run(), strict=True)]

    alone = global_batches(1)
    for ranks in (2, 3, 6):
        shared = global_batches(ranks)
        assert (len(shared), shared[:-2]) == (len(alone), alone[:-2])
