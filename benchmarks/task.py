"""What every contender is asked to deliver."""

from dataclasses import dataclass

BATCH_SIZE = 8
SEQ_LEN = 2048
IGNORE = -100


@dataclass(frozen=True)
class Task:
    """One shuffled epoch of the dataset at `location`, whose tokens have the NumPy type `dtype`.

    `pad_id` is in no sample, so that padding can be told from tokens in the delivered batches.
    `cache` is the folder for downloads, if `location` is a URL.
    """

    location: str
    dtype: str
    pad_id: int
    seed: int = 0
    cache: str | None = None
