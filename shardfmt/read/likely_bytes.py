"""Fetching a block before its shard's block table says where it is, to save a round trip."""

from dataclasses import dataclass

from shardfmt.format.manifest import FORMAT
from shardfmt.read.reader import Reader
from shardfmt.read.spans import Spans

# In blocks, to either side: a sample may lie at one end of its block, and samples differ in size.
_REACH = 1.5
_OLD_BLOCK_SIZE = 2**18  # The run table of formats 1 and 2 does not count a run's blocks.
_MOST_RUNS = 2**17  # A larger run table, of several MB, takes longer than the trips that it saves.


@dataclass(frozen=True)
class LikelyBytes:
    """Unchecked bytes of a shard."""

    offset: int
    data: bytes

    def of(self, spans: Spans, number: int) -> bytes | None:
        start, size = int(spans.offset[number]) - self.offset, int(spans.size[number])
        return self.data[start : start + size] if 0 <= start <= len(self.data) - size else None


def is_worth_guessing(reader: Reader, shard: int) -> bool:
    return (
        reader.store.is_remote
        and not reader.has_cached_blocks(shard)
        and sum(each.runs for each in reader.manifest.shards) <= _MOST_RUNS
    )


def fetch_around(reader: Reader, index: int) -> LikelyBytes:
    """The bytes that hold a sample's block if the samples of its run are about equally large."""
    runs = reader.runs
    run = int(runs.first_sample.searchsorted(index, side="right")) - 1
    first, stop = runs.first_sample[run], runs.first_sample[run] + runs.samples[run]
    middle = (index - first + 0.5) / (stop - first)
    shard = reader.manifest.shards[runs.shard[run]]
    blocks = (
        reader.run_blocks[run] if shard.format == FORMAT else runs.raw_size[run] / _OLD_BLOCK_SIZE
    )
    reach = _REACH / max(1, min(blocks, stop - first))
    start, end = (
        int(runs.offset[run] + runs.size[run] * share)
        for share in (max(0, middle - reach), min(1, middle + reach))
    )
    return LikelyBytes(start, reader.store.read(shard.file, start, end - start))
