"""What every contender is asked to deliver."""

from dataclasses import dataclass

from benchmarks.columns import TOKENS

BATCH_SIZE = 8
SEQ_LEN = 2048
IGNORE = -100


@dataclass(frozen=True)
class Task:
    """One shuffled epoch of the dataset at `location`, whose tokens have the NumPy type `dtype`.

    `pad_id` is in no sample, so that padding can be told from tokens in the delivered batches.
    `cache` is the folder for downloads, if `location` is a URL. `group` is the size of a batch of
    plain samples. `window_size` is shardfmt's option, and `buffer` is WebDataset's.
    """

    location: str
    dtype: str
    pad_id: int
    seed: int = 0
    cache: str | None = None
    column: str = TOKENS
    workers: int = 0
    group: int = 32
    rank: int = 0
    ranks: int = 1
    window_size: str | None = None
    buffer: int = 1000
