"""A description of a dataset, from its metadata and, for chats, a few of its runs."""

from typing import Any

import msgspec
import numpy as np

from shardfmt.format import arrays, types
from shardfmt.format.versions import version_label
from shardfmt.read.reader import Reader

# Bins end at powers of two, as rows do, so that users can read off how many samples would fit.
_BIN_ENDS = np.array([0, *(2**power for power in range(33))])
_SAMPLED_RUNS = 8


def describe_dataset(reader: Reader) -> dict[str, Any]:
    manifest = reader.manifest
    lists = [name for name in manifest.lists if len(reader) and name != types.LOSS_MASK]
    has_mask = len(reader) and types.LOSS_MASK in manifest.lists
    return {
        "format": manifest.format,
        "version": version_label(reader.number, manifest),
        "fingerprint": manifest.fingerprint,
        "samples": len(reader),
        "shards": len(manifest.shards),
        "stored_bytes": sum(shard.size for shard in manifest.shards),
        "raw_bytes": int(reader.runs.raw_size.sum()),
        "columns": {field.name: types.describe(field.type) for field in reader.schema},
        "tokenizer": msgspec.to_builtins(manifest.tokenizer),
        "made_with": manifest.made_with,
        "lengths": {name: _lengths(reader, name) for name in lists},
        **({"trained": _trained(reader)} if has_mask else {}),
    }


def _trained(reader: Reader) -> dict[str, Any]:
    """The share of tokens that the mask marks, in runs from all over the samples that have one."""
    tokens = reader.run_tokens(types.LOSS_MASK)
    runs = np.flatnonzero(tokens)
    count = min(len(runs), _SAMPLED_RUNS)
    chosen = runs[(2 * np.arange(count) + 1) * len(runs) // max(1, 2 * count)].tolist()
    marked = 0
    for run, data in zip(chosen, reader.fetch_runs(chosen), strict=True):
        for masks in reader.decode(reader.runs, run, data)[types.LOSS_MASK].chunks:
            marked += int(np.count_nonzero(arrays.to_numpy(arrays.split_list(masks)[1])))
    return {"share": marked / max(1, int(tokens[chosen].sum())), "exact": count == len(runs)}


def _lengths(reader: Reader, column: str) -> dict[str, Any]:
    totals = reader.manifest.lists[column]
    counts, shortest = np.zeros(len(_BIN_ENDS), np.int64), totals.longest
    for lengths in reader.lengths(column):
        counts += np.bincount(np.searchsorted(_BIN_ENDS, lengths), minlength=len(counts))
        shortest = min(shortest, int(lengths.min()))
    first, last = np.searchsorted(_BIN_ENDS, [shortest, totals.longest])
    return {
        "total": totals.tokens,
        "min": shortest,
        "max": totals.longest,
        "mean": totals.tokens / len(reader),
        "histogram": [
            {"min": int(end // 2 + 1) if end else 0, "max": int(end), "samples": int(count)}
            for end, count in zip(
                _BIN_ENDS[first : last + 1], counts[first : last + 1], strict=True
            )
        ],
    }
