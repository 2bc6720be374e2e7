"""Reading the user's JSONL files, and tokenising them once for all contenders."""

import hashlib
import json
import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import shardfmt
from benchmarks.harness import BenchmarkError
from benchmarks.harness.columns import TEXT, TOKENS, token_arrays
from benchmarks.harness.verify import Tally, tally_samples

_FEWEST_RECORDS = 16


@dataclass(frozen=True)
class Corpus:
    """Tokenised records, from which each contender writes its own datasets."""

    folder: Path
    samples: int
    tally: Tally = field(hash=False)
    dtype: str
    pad_id: int

    @classmethod
    def load(cls, folder: Path) -> "Corpus":
        fields = json.loads((folder / "corpus.json").read_text())
        return cls(folder, **fields | {"tally": Tally(**fields["tally"])})

    def read(self, column: str | None = None) -> pa.Table:
        """`TEXT` or `TOKENS`; by default all that `shardfmt.convert` would store."""
        name = "text.parquet" if column == TEXT else "corpus.parquet"
        return pq.read_table(self.folder / name, columns=[column] if column else None)


def tokenise(files: Sequence[Path], tokenizer: str, share: float, out: Path) -> None:
    """Write a corpus of that share of the files' records."""
    kept = list(islice(chain(*map(records, files)), 0, None, math.ceil(1 / share)))
    if len(kept) < _FEWEST_RECORDS:
        raise BenchmarkError(
            f"At a scale of {share:g}, {', '.join(map(str, files))} gives {len(kept)} of the "
            f"{_FEWEST_RECORDS} records that are needed. Raise --scale, or pass a larger file."
        )
    out.mkdir()
    source = out / "source.jsonl"
    source.write_bytes(b"\n".join(line for line, _ in kept))
    table = shardfmt.convert(source, out / "dataset", tokenizer=tokenizer).to_arrow()
    used = pc.unique(pc.list_flatten(table[TOKENS])).to_numpy()
    pad_id = int(np.setdiff1d(np.arange(len(used) + 1), used)[0])
    dtype = "uint16" if max(used.max(), pad_id) < 2**16 else "uint32"
    narrow = table[TOKENS].cast(pa.list_(pa.from_numpy_dtype(dtype)))
    table = table.set_column(table.schema.get_field_index(TOKENS), TOKENS, narrow)
    pq.write_table(table, out / "corpus.parquet")
    pq.write_table(pa.table({TEXT: [text for _, text in kept]}), out / "text.parquet")
    tally = asdict(tally_samples(token_arrays(table)))
    fields = {"samples": len(table), "tally": tally, "dtype": dtype, "pad_id": pad_id}
    (out / "corpus.json").write_text(json.dumps(fields))
    shutil.rmtree(out / "dataset")
    source.unlink()


def records(path: Path) -> Iterator[tuple[bytes, str]]:
    """Each line that is not blank, and its text."""
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if line := line.strip():
                yield line, _text(line, f"{path}, line {number}")


def check(path: Path) -> None:
    """Refuse a bad file before the work starts, since later errors would name a scratch copy."""
    if not sum(len(text) for _, text in records(path)):
        raise BenchmarkError(f"{path} has no text.")


def name_for(files: Sequence[Path], *settings: object) -> str:
    """A name for what is made from the files' contents with these settings."""
    digest = hashlib.sha256(repr(settings).encode())
    for path in files:
        with path.open("rb") as file:
            while data := file.read(2**20):
                digest.update(data)
        digest.update(b"\0")
    return digest.hexdigest()[:12]


def _text(line: bytes, place: str) -> str:
    try:
        record = json.loads(line)
    except ValueError:
        raise BenchmarkError(f"{place} is no JSON. Pass uncompressed JSON Lines.") from None
    if not isinstance(record, dict) or not isinstance(text := record.get(TEXT), str):
        raise BenchmarkError(f'{place} needs a field "{TEXT}" that holds a string.')
    return text
