"""The libraries under test, a module each. Only a contender's own process imports its module.

A reader's module has these functions. Each that takes a task builds the library's objects anew.

- `write(tables, out, compress)` writes a dataset.
- `samples(task)` gives the bare values of one column. The iterator is not yet started, so that each
  forked worker can start it and get its own share. `batching` makes batches of these samples.
- A function named for a `task.Form` gives that form, where the library can make it by itself.
- `by_index(task)` gives random access, for the sections on S3.
- `at(task, starts, count)` gives the numbers of `count` samples from each of those places in the
  epoch, where a library is too slow to read all that lies between.

A converter's module has a function for each input that it converts, `records` or `chats`, which
does the untimed set-up and returns the timed part. `count_records` and `chat_ids` read the output.
"""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Contender:
    """One library in one set-up. shardfmt's targets are set against those in the role of "peer".

    `files` names the folder that it reads, if that is not its module's name. `settings` are
    environment variables.
    """

    module: str
    label: str
    package: str
    role: Literal["ours", "numpy", "baseline", "peer", "custom", "floor"] = "peer"
    files: str | None = None
    compress: bool = False
    settings: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        return self.label

    @property
    def is_ours(self) -> bool:
        """Whether it works on shardfmt's own files, in shardfmt's environment."""
        return self.package == "shardfmt"


OURS = Contender("ours", "shardfmt", "shardfmt", "ours", compress=True)
OURS_UNCOMPRESSED = replace(
    OURS, label="shardfmt, uncompressed", files="ours_uncompressed", compress=False
)
NUMPY = replace(
    OURS, label="shardfmt's NumPy path", role="numpy", settings=(("SHARDFMT_KERNEL", "numpy"),)
)
BASELINE = replace(OURS, label="shardfmt's baseline", role="baseline", files="ours_baseline")
FLOOR = Contender("floor", "The floor: zstd and three int64 writes", "shardfmt", "floor", "ours")
DECODE = Contender("decode", "zstd alone", "shardfmt", "floor", "ours")

MDS = Contender("mds", "MDS", "mosaicml-streaming")
MDS_ZSTD = replace(MDS, label="MDS with zstd", files="mds_zstd", compress=True)
LITDATA = Contender("lit", "LitData", "litdata")
LITDATA_ZSTD = replace(LITDATA, label="LitData with zstd", files="lit_zstd", compress=True)
TOKENS_LOADER = Contender("lit_tokens", "LitData TokensLoader", "litdata")
WEBDATASET = Contender("wds", "WebDataset", "webdataset")
HF_ARROW = Contender("hf_arrow", "HF Arrow", "datasets")
HF_PARQUET = Contender("hf_parquet", "HF streaming Parquet", "datasets")
HF_CUSTOM = Contender(
    "hf_custom", "HF Arrow, coarse shuffle (no peer)", "datasets", "custom", "hf_arrow"
)
PEERS = (MDS, LITDATA, WEBDATASET, HF_ARROW, HF_PARQUET)

# The converters. Ours imports no torch, which would count as the memory of a conversion.
_ONE_THREAD = (("TOKENIZERS_PARALLELISM", "false"), ("OMP_NUM_THREADS", "1"))
OURS_CONVERT = replace(OURS, module="ours_convert", settings=_ONE_THREAD)
BASELINE_CONVERT = replace(BASELINE, module="ours_convert", settings=_ONE_THREAD)
MDS_CONVERT = Contender("mds_convert", "MDSWriter", MDS.package, settings=_ONE_THREAD)
HF_CONVERT = Contender("hf_convert", "datasets.map", "datasets", settings=_ONE_THREAD)
