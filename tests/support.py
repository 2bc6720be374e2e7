"""Helpers that tests of several packages share."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shardfmt

ROOT = Path(__file__).parent.parent
PUBLIC_DATA = ROOT.parent / "shared" / "data"
"""Files from other projects' test suites. Tests that need them are skipped without."""


def public_files(pattern):
    found = sorted(PUBLIC_DATA.glob(pattern))
    skipped = pytest.param(None, marks=pytest.mark.skip(reason="no public test files"))
    return [pytest.param(path, id=path.name) for path in found] or [skipped]


def write(path, records, **options):
    with shardfmt.Writer(path, **options) as writer:
        for record in records:
            writer.write(record)
    return shardfmt.open(path)


def write_tokens(path, lengths, **options):
    """A dataset whose tokens count up from 1, so that each names its own place."""
    ends = np.cumsum([1, *lengths])
    records = ({"input_ids": np.arange(a, a + n)} for a, n in zip(ends, lengths, strict=False))
    return write(path, records, **options)


def shrink_blocks(monkeypatch, block=40, stretch=500, run=2500):
    """Give tiny datasets the shape of large ones: many blocks in a run, dealt to many windows."""
    monkeypatch.setattr("shardfmt.format.shard.BLOCK_SIZE", block)
    monkeypatch.setattr("shardfmt.format.shard.RUN_SIZE", run)
    monkeypatch.setattr("shardfmt.plan.windows._STRETCH", stretch)


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def user_columns(samples):
    return [{k: v for k, v in s.items() if k not in ("__id__", "__index__")} for s in samples]


def plain(value):
    """Arrays and tensors as lists, and NaN as text, so that values can be compared."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist") and not isinstance(value, np.datetime64 | np.timedelta64):
        return plain(value.tolist())
    return "NaN" if isinstance(value, float) and math.isnan(value) else value


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def loader(source, *, num_workers=0, collate_fn=None, torch_options=None, **options):
    dataset = shardfmt.StreamingDataset(source, **options)
    return shardfmt.StreamingDataLoader(
        dataset, num_workers=num_workers, collate_fn=collate_fn, **(torch_options or {})
    )


def python(*arguments, check=True, **options):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def cli(*arguments, **options):
    return python("-m", "shardfmt", *arguments, **options)


def torchrun(ranks, script, *arguments):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return python(*launcher, f"--nproc-per-node={ranks}", script, *arguments)
