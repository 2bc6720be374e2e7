"""What every contender is asked to deliver."""

from dataclasses import dataclass
from typing import Literal

from benchmarks.harness.columns import TOKENS

BATCH_SIZE = 8
SEQ_LEN = 2048
IGNORE = -100

Form = Literal["samples", "groups", "images", "packed", "concat", "padded"]
"""What an epoch yields:

- "samples": the bare values of one column, and "groups": lists of them.
- "images": a tensor with a group of decoded pictures.
- "packed": `input_ids`, `position_ids` and `labels`, each `BATCH_SIZE` x `SEQ_LEN`.
- "concat": `input_ids` of that shape, with samples cut anywhere.
- "padded": `input_ids` and `attention_mask` for a group of samples, as wide as the longest.
"""


@dataclass(frozen=True)
class Task:
    """One shuffled epoch of the dataset at `location`, whose tokens have the NumPy type `dtype`.

    `pad_id` is in no sample, so that padding can be told from tokens in the delivered batches.
    `cache` is the folder for downloads, if `location` is a URL. `group` is the number of samples in
    a group. `window_size` is shardfmt's option, and `buffer` is WebDataset's.
    """

    location: str
    dtype: str
    pad_id: int
    form: Form = "packed"
    seed: int = 0
    cache: str | None = None
    column: str = TOKENS
    workers: int = 0
    group: int = 32
    rank: int = 0
    ranks: int = 1
    window_size: str | None = None
    buffer: int = 1000
