"""Fetching a block before its shard's block table says where it is, to save a round trip."""

from dataclasses import dataclass

from shardfmt.format.shard import BLOCK_SIZE
from shardfmt.read.reader import Reader, Spans

# In blocks, to either side: a sample may lie at one end of its block, and samples differ in size.
_REACH = 1.5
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
    first, stop = runs.first_sample[run : run + 2].tolist()
    middle = (index - first + 0.5) / (stop - first)
    reach = _REACH * max(BLOCK_SIZE / max(1, runs.raw_size[run]), 1 / (stop - first))
    start, end = (
        int(runs.offset[run] + runs.size[run] * share)
        for share in (max(0, middle - reach), min(1, middle + reach))
    )
    file = reader.manifest.shards[runs.shard[run]].file
    return LikelyBytes(start, reader.store.read(file, start, end - start))
