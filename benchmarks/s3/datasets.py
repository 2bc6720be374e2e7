"""Writing each contender's dataset, unless an earlier run left it in the work folder."""

import hashlib
import json
import math
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow.parquet as pq

import shardfmt
from benchmarks import harness
from benchmarks.contenders import LITDATA, MDS, OURS, Contender
from benchmarks.corpus import prepare, stored_bytes
from benchmarks.s3.copies import shuffled_copies
from benchmarks.verify import Tally

CONTENDERS = (OURS, MDS, LITDATA)
PROGRAM = "benchmarks.s3.worker"
_MARGIN = 1.005  # Copies differ a little in size.


@dataclass(frozen=True)
class Datasets:
    """`folder` has a subfolder for each contender, with the samples that `tally` adds up."""

    folder: Path
    copies: int
    samples: int
    tally: Tally
    dtype: str
    pad_id: int

    def of(self, contender: Contender) -> Path:
        return self.folder / contender.module


def ensure(files: Sequence[Path], tokenizer: str, size: int, work: Path, python: Path) -> Datasets:
    inputs = [tokenizer, *(_digest(path) for path in files)]
    home = work / f"s3-{hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:12]}"
    _once(home / "corpus", partial(_tokenise, files, tokenizer))
    parquet = home / "corpus" / "corpus.parquet"
    facts = json.loads((home / "corpus" / "facts.json").read_text())
    copies = math.ceil(_MARGIN * size / facts["stored_bytes"])
    tally = sum([Tally(**facts["tally"])] * copies, Tally())
    folder, samples = home / f"{copies}-copies", copies * facts["samples"]
    datasets = Datasets(folder, copies, samples, tally, facts["dtype"], facts["pad_id"])

    def write(contender: Contender) -> None:
        writer = _write_ours if contender.is_ours else partial(_write_peer, contender, python)
        _once(datasets.of(contender), partial(writer, parquet, copies))

    with ThreadPoolExecutor(len(CONTENDERS)) as threads:
        list(threads.map(write, CONTENDERS))
    if (stored := stored_bytes(datasets.of(OURS))) < size:
        raise harness.BenchmarkError(
            f"{datasets.of(OURS)} has {stored:,} bytes, not {size:,}. Delete {home} and run again."
        )
    return datasets


def _once(folder: Path, make: Callable[[Path], None]) -> None:
    """The folder gets its name only when it is whole, so an interrupted run leaves none."""
    harness.note(f"{'Reusing' if folder.exists() else 'Writing'} {folder}")
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent) as scratch:
            make(Path(scratch, "out"))
            Path(scratch, "out").rename(folder)


def _tokenise(files: Sequence[Path], tokenizer: str, out: Path) -> None:
    out.mkdir()
    corpus = prepare(files, out, tokenizer)
    _write_ours(corpus.parquet, 1, out / "copy")
    facts = asdict(corpus) | {"stored_bytes": stored_bytes(out / "copy")}
    for key in ("dataset", "parquet"):
        del facts[key]
    (out / "facts.json").write_text(json.dumps(facts))
    for folder in (corpus.dataset, out / "copy"):
        shutil.rmtree(folder)


def _write_ours(parquet: Path, copies: int, out: Path) -> None:
    with shardfmt.Writer(out) as writer:
        for table in shuffled_copies(pq.read_table(parquet), copies):
            writer.write_batch(table)


def _write_peer(contender: Contender, python: Path, parquet: Path, copies: int, out: Path) -> None:
    with harness.start(contender, python, out.parent, PROGRAM) as worker:
        worker.ask("write_copies", parquet=parquet, copies=copies, out=out)


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while data := file.read(2**20):
            digest.update(data)
    return digest.hexdigest()
