"""Writing each contender's dataset, unless an earlier run left it in the work folder."""

import json
import math
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq

import shardfmt
from benchmarks import harness
from benchmarks.contenders import LITDATA, MDS, OURS, Contender
from benchmarks.copies import shuffled_copies
from benchmarks.corpus import name_for, once, prepare, stored_bytes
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
    home = work / f"s3-{name_for(files, tokenizer)}"
    once(home / "corpus", partial(_tokenise, files, tokenizer))
    parquet = home / "corpus" / "corpus.parquet"
    facts = json.loads((home / "corpus" / "facts.json").read_text())
    copies = math.ceil(_MARGIN * size / facts["stored_bytes"])
    tally = sum([Tally(**facts["tally"])] * copies, Tally())
    folder, samples = home / f"{copies}-copies", copies * facts["samples"]
    datasets = Datasets(folder, copies, samples, tally, facts["dtype"], facts["pad_id"])

    def write(contender: Contender) -> None:
        writer = _write_ours if contender.is_ours else partial(_write_peer, contender, python)
        once(datasets.of(contender), partial(writer, parquet, copies))

    with ThreadPoolExecutor(len(CONTENDERS)) as threads:
        list(threads.map(write, CONTENDERS))
    if (stored := stored_bytes(datasets.of(OURS))) < size:
        raise harness.BenchmarkError(
            f"{datasets.of(OURS)} has {stored:,} bytes, not {size:,}. Delete {home} and run again."
        )
    return datasets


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
