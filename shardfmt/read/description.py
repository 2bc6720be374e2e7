"""A description of a dataset, from its metadata and, for chats, a few of its runs."""

from typing import Any

import msgspec
import numpy as np

from shardfmt.format import types
from shardfmt.format.label_columns import USUAL_TOKENS
from shardfmt.format.token_columns import is_mask
from shardfmt.format.versions import version_label
from shardfmt.read.reader import Reader
from shardfmt.read.trained_share import trained_shares

# Bins end at powers of two, as rows do, so that users can read off how many samples would fit.
_BIN_ENDS = np.array([0, *(2**power for power in range(33))])


def describe_dataset(reader: Reader) -> dict[str, Any]:
    manifest = reader.manifest
    lists = [name for name in manifest.lists if len(reader) and not is_mask(name)]
    trained = trained_shares(reader)
    usual = [trained.pop(name) for name in USUAL_TOKENS if name in trained]
    large = {name: int(reader.run_large(name).sum()) for name in sorted(reader.large_columns)}
    return {
        "format": manifest.format,
        "version": version_label(reader.number, manifest),
        "fingerprint": manifest.fingerprint,
        "samples": len(reader),
        "shards": len(manifest.shards),
        "stored_bytes": manifest.stored_size,
        "raw_bytes": int(reader.runs.raw_size.sum()) + sum(large.values()),
        "large_bytes": large,
        "compression": sorted({shard.compression for shard in manifest.shards}),
        "columns": {field.name: types.describe(field.type) for field in reader.schema},
        "tokenizer": msgspec.to_builtins(manifest.tokenizer),
        "made_with": manifest.made_with,
        "lengths": {name: _lengths(reader, name) for name in lists},
        **({"trained": usual[0]} if usual else {}),
        **({"trained_by_column": trained} if trained else {}),
    }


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
