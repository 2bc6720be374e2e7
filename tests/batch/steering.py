"""A cluster of pipelines without torch, and datasets in which every token names itself."""

import json

import numpy as np

import shardfmt
from shardfmt.batch.pipeline import Pipeline
from shardfmt.plan.budget import split_batch_size
from shardfmt.plan.cluster import Cluster
from shardfmt.plan.history import Position
from shardfmt.plan.planner import Order
from shardfmt.storage.activity import Activity

SOURCE, SAMPLE = 1_000_000, 100
"""Token t of sample i of source s is `s * SOURCE + i * SAMPLE + t + 1`."""


def numbered(path, number, lengths):
    """Writes a source, or appends to it."""
    folder = path / str(number)
    first = len(shardfmt.open(folder)) if folder.exists() else 0
    with shardfmt.Writer(folder, shard_size=600, append=bool(first)) as writer:
        for index, length in enumerate(lengths, first):
            writer.write({"input_ids": number * SOURCE + index * SAMPLE + 1 + np.arange(length)})
    return shardfmt.open(folder)


def tokens_of(data):
    return {int(token) for sample in data for token in sample["input_ids"]}


def rows_of(batch):
    """Each row's tokens, without padding and without filler."""
    if isinstance(batch, list):
        return [list(map(int, row["input_ids"])) for row in batch if row["__index__"] >= 0]
    is_real = np.reshape(batch["__index__"], (len(batch["input_ids"]), -1)).max(axis=1) >= 0
    return [[token for token in row if token] for row in batch["input_ids"][is_real].tolist()]


class Job:
    """All the ranks of one job, from a state to wherever it is stopped."""

    def __init__(
        self, source, *, ranks=1, batch_size=1, layout=None, steps=None, lanes=None, **options
    ):
        mix = source if isinstance(source, shardfmt.Mix) else None
        readers = [each._reader for each in (mix._sources if mix else [source])]
        options = {"shuffle": True, "seed": 0, "window_size": 700, "tail": "pad", **options}
        rows, budget = split_batch_size(batch_size)
        self.cluster, self.ranks = Cluster.of(rows, options.pop("tail"), lanes), ranks
        self.pipeline = Pipeline(
            readers, mix, layout, Order.of(**options), None, budget, steps=steps
        )
        self.position = Position()

    def share(self, rank=0):
        return self.cluster.share(self.pipeline.blend, self.position, rank, self.ranks)

    def state(self):
        return json.loads(json.dumps(self.pipeline.save(self.position)))

    def load(self, state, earlier=(), allow_changes=True):
        readers = [each._reader for each in earlier]
        self.position = self.pipeline.load(state, allow_changes=allow_changes, earlier=readers)
        return self

    def skip(self, steps):
        self.position = self.cluster.after(self.pipeline.blend, self.position, steps, self.ranks)

    def trace(self, earlier=()):
        return self.pipeline.trace(self.share(), [each._reader for each in earlier])

    def run(self, most=None):
        """For each step that is left of the epoch or run, up to `most`: each rank's rows."""
        shares = [self.share(rank) for rank in range(self.ranks)]
        streams = [self.pipeline.stream(share, Activity(), narrow=False) for share in shares]
        steps = shares[0].deal.steps if most is None else min(most, shares[0].deal.steps)
        batches = [[next(stream) for stream in streams] for _ in range(steps)]
        for stream in streams:
            assert steps < shares[0].deal.steps or next(stream, None) is None
            stream.close()
        for step in batches if self.pipeline.budget is None else ():
            assert len({len(b if isinstance(b, list) else b["input_ids"]) for b in step}) == 1
        states = [self.pipeline.save(share.position_after(steps)) for share in shares]
        assert all(state == states[0] for state in states)
        self.skip(steps)
        return [list(map(rows_of, step)) for step in batches]


def tokens_in(steps):
    return [token for step in steps for rows in step for row in rows for token in row]
