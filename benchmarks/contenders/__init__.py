"""The libraries under test, a module each. Only a contender's own process imports its module.

A module has `write(tables, out, compress)`, and a function for each job in `benchmarks.jobs` that
it does by itself. Each builds the library's objects anew and returns an epoch. `samples(task)`
gives the bare values of one column, from an iterator that is not yet started, so that each forked
worker can start it and get its own share.

`by_index(task)` gives random access. `at(task, starts, count)` gives the numbers of `count` samples
from each of those places in the epoch, where a library is too slow to read all that lies between.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Contender:
    """A "reference" or "floor" is shown beside the peers, but no target is set against it.

    `files` names the folder that it reads, if that is not its module's name.
    """

    module: str
    label: str
    package: str
    role: Literal["ours", "peer", "reference", "floor"] = "peer"
    files: str | None = None
    compress: bool = False

    @property
    def is_ours(self) -> bool:
        """Whether it reads shardfmt's own files, in shardfmt's environment."""
        return self.package == "shardfmt"


OURS = Contender("ours", "shardfmt", "shardfmt", "ours")
MDS = Contender("mds", "MDS", "mosaicml-streaming")
MDS_ZSTD = Contender("mds", "MDS with zstd", MDS.package, files="mds_zstd", compress=True)
LITDATA = Contender("lit", "LitData", "litdata")
TOKENS_LOADER = Contender("lit_tokens", "LitData TokensLoader", "litdata")
WEBDATASET = Contender("wds", "WebDataset", "webdataset")
HF_ARROW = Contender("hf_arrow", "HF Arrow", "datasets")
HF_PARQUET = Contender("hf_parquet", "HF streaming Parquet", "datasets")
HF_CUSTOM = Contender("hf_custom", "HF Arrow, coarse shuffle", "datasets", "reference", "hf_arrow")
FLOOR = Contender("floor", "The floor: zstd and three int64 writes", "shardfmt", "floor", "ours")
DECODE = Contender("decode", "zstd alone", "shardfmt", "floor", "ours")

PEERS = (MDS, LITDATA, WEBDATASET, HF_ARROW, HF_PARQUET)
