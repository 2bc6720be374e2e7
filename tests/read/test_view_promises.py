"""Seeded chains of `select`, `exclude` and `join`, read in every way and compared with a list."""

import json
import pickle
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pytest

import shardfmt
from shardfmt import Mix, Pack, Pad, StreamingDataset
from shardfmt.format import shard
from tests.support import loader, plain, write

COUNT, WIDTH = 150, 16
OWN = ("__id__", "__index__")


@dataclass
class Sources:
    """Datasets with the same ids, cut in different places, and all that they hold."""

    base: shardfmt.Dataset
    others: list
    records: list
    folder: Path


def write_small(path, records, **options):
    """With several blocks in a run, and several runs in a shard."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shard, "BLOCK_SIZE", 600)
        patch.setattr(shard, "RUN_SIZE", 2000)
        write(path, records, **options)
    return shardfmt.open(path, cache=path.parent / "cache")


def only(records, *names):
    return [{name: each[name] for name in names} for each in records]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, dice = tmp_path_factory.mktemp("sources"), random.Random(0)

    def blob(n):
        return None if n % 11 == 3 else dice.randbytes(20 if n % 7 == 2 else 9000)

    def tokens(n, first):
        """Each token names its sample and its place."""
        return [first + 100 * n + place for place in range(dice.randint(1, 24))]

    records = [
        {"n": n, "input_ids": tokens(n, 1), "image": blob(n), "score": dice.random()}
        | {"vector": [n / 2, 1.5], "other_ids": tokens(n, 10**6), "sound": blob(n + 1)}
        | {"__id__": dice.randbytes(16).hex(), "__index__": n}
        for n in range(COUNT)
    ]
    parts = {
        ("n", "input_ids", "image"): {"shard_size": "400kB"},
        ("score", "vector"): {"compression": "none"},
        ("other_ids", "sound"): {"shard_size": "250kB"},
    }
    base, *others = (
        write_small(folder / names[0], only(records, "__id__", *names), **options)
        for names, options in parts.items()
    )
    assert base._reader.large_columns == {"image"} and len(base._reader.runs) > 5
    return Sources(base, others, records, folder)


def draw(sources, seed):
    """A view, and the samples that it must have."""
    dice, view, kept = random.Random(seed), sources.base, sources.records
    unjoined = dice.sample(sources.others, 2)
    for _ in range(dice.randint(1, 5)):
        share = dice.choice([0.1, 0.6, 0.9])
        places = sorted(dice.sample(range(len(kept)), max(1, int(share * len(kept)))))
        chosen = [kept[place] for place in places]
        step = dice.choice(["mask", "positions", "range", "expression", "exclude", "join", "join"])
        if step == "mask":
            view = view.select(np.isin(np.arange(len(kept)), places))
        elif step == "positions":
            view = view.select(dice.sample(places, len(places)))
        elif step == "range":
            view, chosen = view.select(slice(places[0], None)), kept[places[0] :]
        elif step == "expression":
            name = "score" if "score" in view.schema.names else dice.choice(["n", *OWN])
            view = view.select(pc.field(name).isin([each[name] for each in chosen]))
        elif step == "exclude":
            view = view.exclude(each["__id__"] for each in sources.records if each not in chosen)
        else:
            chosen = kept
            if unjoined:
                view = view.join(draw_other(sources, unjoined.pop(), kept, dice))
        kept = chosen
    return pickle.loads(pickle.dumps(view)), only(kept, *view.schema.names, *OWN)


def draw_other(sources, other, kept, dice):
    """All of `other`, or the same selection of it, or a dataset of just those samples."""
    kind = dice.choice(["whole", "selected", "written"])
    if kind == "written" and "score" in other.schema.names:
        path = sources.folder / str(dice.random())
        return write_small(path, only(kept, "__id__", "score", "vector"), overwrite=True)
    return other.select([each["n"] for each in kept]) if kind == "selected" else other


@pytest.mark.parametrize("seed", range(12))
def test_a_view_has_its_samples_in_every_way_of_random_access(sources, seed):
    view, expected = draw(sources, seed)
    dice = random.Random(seed)
    assert len(view) == len(expected) and plain(list(view)) == expected
    places = dice.choices(range(-len(view), len(view)), k=20)
    names = dice.sample(view.schema.names, dice.randint(0, 2))
    assert plain(view.take(places)) == [expected[place] for place in places]
    assert plain(view.take(places, columns=names)) == only(plain(view.take(places)), *names, *OWN)
    assert view.to_arrow(columns=names, ids=True).to_pylist() == only(expected, *names, "__id__")
    for name in (dice.choice(view.schema.names), *OWN):
        slices = [plain(view.column(name, rank=rank, world_size=3)) for rank in range(3)]
        assert [value for each in slices for value in each] == [each[name] for each in expected]
    for record in dice.sample(sources.records, 3):
        found = [each for each in expected if each["n"] == record["n"]]
        assert plain(view.find(record["__id__"])) == (found[0] if found else None)


def epoch_with_a_resume(source, dice, **options):
    """An epoch's batches, which are broken off on some ranks and go on on another number."""
    options |= {"batch_size": dice.randint(1, 4), "shuffle": dice.random() < 0.8}
    options |= {"window_size": dice.choice([1500, 6000, 10**6])}
    before, after, batches = dice.randint(1, 3), dice.randint(1, 3), []
    ranks = [loader(source, rank=rank, world_size=before, **options) for rank in range(before)]
    assert len({len(each) for each in ranks}) == 1
    steps = dice.randrange(len(ranks[0]))
    for each in ranks:
        batches += [batch for _, batch in zip(range(steps), each, strict=False)]
    state, counts = json.dumps(ranks[0].state_dict()), set()
    for rank in range(after):
        resumed = loader(source, rank=rank, world_size=after, **options)
        resumed.load_state_dict(json.loads(state))
        batches += (rest := list(resumed))
        counts.add(len(rest))
    assert len(counts) == 1
    return batches


def real(samples):
    return sorted((s for s in plain(samples) if s["__index__"] >= 0), key=lambda s: s["__index__"])


@pytest.mark.parametrize("seed", range(12))
def test_a_view_streams_each_of_its_samples_once(sources, seed):
    view, expected = draw(sources, seed)
    dice = random.Random(seed)
    names = dice.sample(view.schema.names, dice.randint(1, len(view.schema.names)))
    batches = epoch_with_a_resume(view, dice, columns=names, collate_fn=list)
    assert real([each for batch in batches for each in batch]) == only(expected, *names, *OWN)
    rows = StreamingDataset(view, batch_size=2, shuffle=True, columns=names).as_map()
    assert real([rows[n] for n in range(len(rows))]) == only(expected, *names, *OWN)


@pytest.mark.parametrize("seed", range(16))
def test_a_layout_gives_each_token_of_a_view_once(sources, seed):
    view, expected = draw(sources, seed)
    dice = random.Random(seed)
    column = "other_ids" if "other_ids" in view.schema.names and seed % 3 else "input_ids"
    shared = {"column": column, "with_index": True, "overlong": "split"}
    packs = [Pack(WIDTH, strategy=each, **shared) for each in ("best-fit", "in-order", "concat")]
    layout = [Pad(WIDTH, **shared), *packs][seed % 4]
    others = [name for name in view.schema.names if "_ids" not in name] * (seed % 4 == 0)
    by_index, found = {each["__index__"]: each for each in expected}, []
    for batch in plain(epoch_with_a_resume(view, dice, layout=layout, columns=[column, *others])):
        rows = zip(batch["input_ids"], batch["__index__"], strict=True)
        for row, (tokens, index) in enumerate(rows):
            indices = np.broadcast_to(index, WIDTH).tolist()
            found += [pair for pair in zip(indices, tokens, strict=True) if pair[0] >= 0 < pair[1]]
            for name in others if indices[0] >= 0 else ():
                assert batch[name][row] == pytest.approx(by_index[index][name])
    assert sorted(found) == [(each["__index__"], t) for each in expected for t in each[column]]


@pytest.mark.parametrize("seed", range(3))
def test_views_of_one_dataset_mix_like_different_datasets(sources, seed):
    (first, once), (second, twice) = draw(sources, seed), draw(sources, seed + 6)
    mix = Mix({first: 1, second: 2}, by="repeats")
    batches = epoch_with_a_resume(mix, random.Random(seed), columns=["n", "image"], collate_fn=list)
    samples = real([each for batch in batches for each in batch])
    for source, expected in enumerate([once, real(twice * 2)]):
        ours = [each for each in samples if each["__source__"] == source]
        assert only(ours, "n", "image") == only(expected, "n", "image")


def test_workers_give_the_same_batches_of_a_view(sources):
    view = sources.base.join(sources.others[0]).select(pc.field("score") > 0.5)
    options = {"batch_size": 4, "shuffle": True, "window_size": 3000, "collate_fn": list}
    found = plain(list(loader(view, num_workers=2, **options)))
    assert found == plain(list(loader(view, **options)))
    assert len(real([each for batch in found for each in batch])) == len(view)
