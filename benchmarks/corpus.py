"""Tokenising JSONL files once, for all contenders, and keeping what is made from them."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import shardfmt
from benchmarks.columns import TOKENS, token_arrays
from benchmarks.harness import note
from benchmarks.verify import Tally, tally_samples


@dataclass(frozen=True)
class Corpus:
    """The same columns as a shardfmt `dataset` and as a `parquet` file for the peers' writers."""

    name: str
    dataset: Path
    parquet: Path
    samples: int
    tally: Tally
    dtype: str
    pad_id: int


def prepare(sources: Sequence[Path], folder: Path, tokenizer: str) -> Corpus:
    dataset, parquet = folder / "shardfmt", folder / "corpus.parquet"
    table = shardfmt.convert(sources, dataset, tokenizer=tokenizer).to_arrow()
    used = pc.unique(pc.list_flatten(table[TOKENS])).to_numpy()
    pad_id = int(np.setdiff1d(np.arange(len(used) + 1), used)[0])
    dtype = "uint16" if max(used.max(), pad_id) < 2**16 else "uint32"
    narrow = table[TOKENS].cast(pa.list_(pa.from_numpy_dtype(dtype)))
    table = table.set_column(table.schema.get_field_index(TOKENS), TOKENS, narrow)
    pq.write_table(table, parquet)
    tally = tally_samples(token_arrays(table))
    name = ", ".join(source.name for source in sources)
    return Corpus(name, dataset, parquet, len(table), tally, dtype, pad_id)


def stored_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def name_for(files: Sequence[Path], *settings: object) -> str:
    """A name for what is made from the files' contents with these settings."""
    digest = hashlib.sha256(repr(settings).encode())
    for path in files:
        with path.open("rb") as file:
            while data := file.read(2**20):
                digest.update(data)
        digest.update(b"\0")
    return digest.hexdigest()[:12]


def once(folder: Path, make: Callable[[Path], None]) -> Path:
    """The folder gets its name only when it is whole, so an interrupted run leaves none."""
    if not folder.exists():
        note(f"Writing {folder}")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent) as scratch:
            make(Path(scratch, "out"))
            Path(scratch, "out").rename(folder)
    return folder
