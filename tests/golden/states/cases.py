"""Runs that have been changed several times, whose states of version 2 and next batches are fixed.

`python -m tests.golden.states.cases` wrote `expected.json`. Never run it once a release has
version 2: the record is the test.
"""

import hashlib
import json
from pathlib import Path

import shardfmt
from shardfmt import Budget, Mix, Pack, Pad
from tests.batch.steering import Job

EXPECTED = Path(__file__).parent / "expected.json"
_TOKENS, _OTHER = (
    shardfmt.open(EXPECTED.parents[1] / "streams" / n) for n in ("tokens", "labelled")
)
_VIEWS = [_TOKENS.select(range(70)), _TOKENS.select(range(5, 83, 2))]


def _pack(width, **options):
    return {"layout": Pack(width, with_index=True, **options)}


_PAD = {"layout": Pad(30, overlong="split", keys=["input_ids"], with_index=True)}
_SCHEDULED = Mix(
    {_VIEWS[1]: 1, _OTHER: 2}, by="tokens", schedule={1500: {_OTHER: 1}}, max_repeats={_VIEWS[1]: 1}
)
CHAINS = {
    "by steps": [
        (_VIEWS[0], {"steps": 9, "ranks": 3, **_pack(16, strategy="concat")}),
        (Mix({_VIEWS[1]: 3, _OTHER: 1}), {"steps": 9, "lanes": 1, **_pack(24, balance=True)}),
        (_SCHEDULED, {"steps": 24, "ranks": 2, "batch_size": 2, **_pack(40)}),
    ],
    "by epochs": [
        (Mix({_TOKENS: 1, _OTHER: 2}, by="repeats"), {"ranks": 2, **_pack(24)}),
        (Mix({_VIEWS[0]: 1, _OTHER: 1}), {"ranks": 3, "batch_size": Budget(90), **_PAD}),
        (Mix({_TOKENS: 1, _OTHER: 3}, per_batch=True), {"ranks": 2, "batch_size": 4, **_PAD}),
    ],
}


def _job(source, options):
    return Job(source, seed=5, window_size=9000, **options)


def rest(name, state):
    """A digest of the batches after the state, and of the samples in each step before it."""
    job = _job(*CHAINS[name][-1]).load(state, _VIEWS, allow_changes=False)
    trace = job.trace()
    past = [trace.samples_at(step) for step in range(trace.steps_done)]
    past = [piece | {"dataset": None} for step in past for piece in step]
    return hashlib.sha256(json.dumps([past, job.run()]).encode()).hexdigest()


def _record(name):
    state = None
    for source, options in CHAINS[name]:
        job = _job(source, options)
        (job.load(state, _VIEWS) if state else job).skip(4)
        state = job.state()
    return {"state": state, "rest": rest(name, state)}


if __name__ == "__main__":
    EXPECTED.write_text(json.dumps({name: _record(name) for name in CHAINS}, indent=1) + "\n")
