"""Streams whose batches and states a release has fixed, and the program that recorded them.

`python -m tests.golden.streams.cases` writes the datasets and `expected.json`. It was run with the
release that has plan version 1 on the path. Never run it with a later one: the record is the test.
"""

import hashlib
import json
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
from torch.utils.data import DataLoader

import shardfmt
from shardfmt import Mix, Pack, Pad

FOLDER = Path(__file__).parent
SAVED_AFTER = 2
"""The step after which a state is saved."""

ALL_KEYS = ["input_ids", "attention_mask", "position_ids", "labels"]
EXTRAS = ["weight", "label", "score", "title", "vector", "rejected"]


def _cases():
    for strategy in ("best-fit", "in-order", "concat"):
        for overlong in ("split", "truncate", "drop"):
            layout = Pack(24, strategy=strategy, overlong=overlong, with_index=True, pad_id=7)
            yield f"pack {strategy} {overlong}", "columns", {"layout": layout}
        capped = Pack(24, strategy=strategy, max_samples=2)
        yield f"pack {strategy} capped", "tokens", {"layout": capped, "tail": "fill"}
        plain = Pack(24, strategy=strategy)
        yield f"pack {strategy} unshuffled", "tokens", {"layout": plain, "shuffle": False}
        yield f"pack {strategy} chats", "chats", {"layout": Pack(96, strategy=strategy)}
        wide = {"layout": Pack(2048, strategy=strategy), "window_size": "3MB", "batch_size": 8}
        yield f"pack {strategy} many", "many", wide
    yield "pack labels", "labelled", {"layout": Pack(24), "lanes": 5}
    yield "pack keys", "tokens", {"layout": Pack(24, keys=["input_ids"]), "tail": "drop"}
    for attention in ("cu_seqlens", "flash", "segment_ids", "causal_mask"):
        yield f"pack {attention}", "tokens", {"layout": Pack(24, attention=attention)}
    yield "pad", "columns", {"layout": Pad(), "tail": "fill"}
    yield "pad columns", "columns", {"layout": Pad(with_index=True, pad_id=7), "columns": EXTRAS}
    fixed = Pad(24, overlong="split", keys=ALL_KEYS, with_index=True, mark_filler=True)
    yield "pad split", "columns", {"layout": fixed, "columns": EXTRAS, "tail": "fill"}
    grouped = Pad(max_length=24, multiple_of=8, overlong="truncate", group_by_length=True)
    yield "pad grouped", "tokens", {"layout": grouped}
    yield "pad drop", "tokens", {"layout": Pad(24, overlong="drop"), "shuffle": False}
    yield "pad labels", "labelled", {"layout": Pad(keys=ALL_KEYS), "tail": "fill"}
    yield "pad chats", "chats", {"layout": Pad()}
    yield "pad many", "many", {"layout": Pad(), "window_size": "3MB", "batch_size": 32}
    yield "plain", "columns", {"tail": "fill"}
    yield "plain unshuffled", "columns", {"shuffle": False, "columns": ["title", "input_ids"]}
    yield "plain large", "large", {"window_size": "200kB", "tail": "fill"}
    two = {"tokens": 2, "labelled": 1}
    yield "mix pack", two, {"layout": Pack(24, with_index=True), "tail": "fill"}
    yield "mix pad", two, {"layout": Pad(keys=ALL_KEYS, with_index=True), "lanes": 3}
    yield "mix chats", {"chats": 1, "tokens": 1}, {"layout": Pack(96, strategy="concat")}
    yield "mix plain", {"columns": 3, "tokens": 1, "large": 1}, {"tail": "fill"}


CASES = {name: (source, options) for name, source, options in _cases()}
BY_ROWS = ["pack best-fit split", "pack concat capped", "pad split", "plain", "mix pack", "mix pad"]
"""The cases that are also read through the map view and through torchdata's loader."""


def dataset(name, **changes):
    source, options = CASES[name]
    if isinstance(source, dict):
        source = Mix({FOLDER / each: weight for each, weight in source.items()})
    else:
        source = FOLDER / source
    usual = {"batch_size": 3, "shuffle": True, "seed": 5, "window_size": 9000, "cache": False}
    return shardfmt.StreamingDataset(source, **usual | options | changes)


def loader(name, rank, ranks, **changes):
    return shardfmt.StreamingDataLoader(dataset(name, rank=rank, world_size=ranks, **changes))


def stateful_loader(name, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    rows = dataset(name, rank=1, world_size=2)
    rows.set_epoch(1)
    return StatefulDataLoader(rows, batch_size=3, num_workers=workers, collate_fn=list)


def digest(batches):
    """Of the values, their types and shapes, and the order of the keys."""

    def exact(value):
        if isinstance(value, dict):
            return [[key, exact(item)] for key, item in value.items()]
        if isinstance(value, list):
            return [exact(item) for item in value]
        if hasattr(value, "dtype"):
            value = [str(value.dtype), tuple(value.shape), np.asarray(value).tobytes()]
            return [*value[:2], hashlib.sha256(value[2]).hexdigest()]
        return repr(value)

    batches = list(batches)
    text = json.dumps(exact(batches)).encode()
    return f"{len(batches)}:{hashlib.sha256(text).hexdigest()[:16]}"


def epochs(name):
    """Two epochs on each of two ranks."""
    return [digest(each) for each in (loader(name, 0, 2), loader(name, 1, 2)) for _ in range(2)]


def state_of(loader):
    batches = iter(loader)
    for _ in range(SAVED_AFTER):
        next(batches)
    return json.loads(json.dumps(loader.state_dict()))


def resumed(loader, state):
    loader.load_state_dict(state)
    return digest(loader)


def rests(name, state):
    """The rest of the epoch on the same cluster, and on another."""
    other = loader(name, 2, 3, batch_size=2)
    return [resumed(loader(name, 1, 2), state), resumed(other, state)]


def view(name):
    """In order, in batches; and then backwards, row by row."""
    rows = dataset(name, rank=0, world_size=2).as_map()
    rows.set_epoch(1)
    backwards = (rows[number] for number in reversed(range(len(rows))))
    return [digest(DataLoader(rows, batch_size=3, collate_fn=list)), digest(backwards)]


def _write(name, records, **options):
    with shardfmt.Writer(FOLDER / name, **options) as writer:
        for record in records:
            writer.write(record)


def _write_datasets():
    random = np.random.RandomState(0)

    def tokens(most=300):
        return random.randint(1, most, random.choice([0, 1, 3, 9, 17, 24, 25, 60]))

    def with_columns(n):
        ids = tokens()
        return {
            "input_ids": ids,
            "weight": (ids / 8).astype(np.float32),
            "label": n % 3,
            "score": None if n == 11 else n / 2,
            "title": f"sample {n}",
            "vector": np.array([n, -n], np.float32),
            "rejected": random.randint(1, 300, 61 + n % 5),
        }

    def labelled():
        ids = tokens()
        mask = np.arange(len(ids)) < 20
        return {"input_ids": ids, "labels": np.where(ids % 3, ids, -100), "attention_mask": mask}

    _write("tokens", ({"input_ids": tokens(200 + n**3)} for n in range(83)), shard_size=2000)
    _write("columns", map(with_columns, range(61)), shard_size=7000)
    _write("labelled", (labelled() for _ in range(47)), shard_size=2500)
    lengths = random.lognormal(6.5, 1, 1800).astype(int)
    _write("many", ({"input_ids": 300 + (np.arange(size) + size) % 64} for size in lengths))
    large = ({"image": bytes([n]) * 20_000, "label": n} for n in range(29))
    _write("large", large, shard_size=150_000)
    turns = (
        [{"role": "user", "content": "Why?" * (n % 9)}, {"role": "assistant", "content": f"{n}."}]
        for n in range(41)
    )
    shardfmt.convert(
        pa.Table.from_pylist([{"messages": each} for each in turns]),
        FOLDER / "chats",
        tokenizer="bytes",
        chat_field="messages",
        chat_template="chatml",
        workers=1,
    )


def _record(name):
    state = state_of(loader(name, 0, 2))
    record = {"epochs": epochs(name), "state": state, "rests": rests(name, state)}
    if name in BY_ROWS:
        states = [state_of(stateful_loader(name, workers)) for workers in (0, 2)]
        record["view"] = view(name)
        record["torchdata"] = [
            {
                "workers": workers,
                "state": each,
                "rest": resumed(stateful_loader(name, workers), each),
            }
            for workers, each in zip((0, 2), states, strict=True)
        ]
    return record


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    _write_datasets()
    lines = (f"{json.dumps(name)}: {json.dumps(_record(name))}" for name in CASES)
    (FOLDER / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
