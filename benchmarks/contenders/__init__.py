"""The libraries under test, a module each. Only a contender's own process imports its module.

Every module has `batches(task)`, which builds the library's objects anew and returns an epoch.
A peer's also has `write(table, out, compress)`, and `samples(task)` for its unpacked samples.
Those that are read from S3 have `write_all(tables, out, compress)` too.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Contender:
    """A "reference" or "floor" is shown beside the peers, but no target is set against it."""

    module: str
    label: str
    package: str
    role: Literal["ours", "peer", "reference", "floor"] = "peer"

    @property
    def is_ours(self) -> bool:
        """Whether it reads shardfmt's own files, in shardfmt's environment."""
        return self.package == "shardfmt"


OURS = Contender("ours", "shardfmt", "shardfmt", "ours")
MDS = Contender("mds", "MDS", "mosaicml-streaming")
LITDATA = Contender("lit", "LitData", "litdata")
CONTENDERS = (
    OURS,
    MDS,
    LITDATA,
    Contender("hf_parquet", "HF datasets, streaming Parquet", "datasets"),
    Contender("hf_arrow", "HF datasets, memory-mapped Arrow", "datasets"),
    Contender("hf_custom", "HF Arrow with a custom, coarse shuffle", "datasets", "reference"),
    Contender("floor", "The floor: zstd and three int64 writes, unshuffled", "shardfmt", "floor"),
)
