"""What a section works with: the corpora, and each contender's copy of the datasets."""

import json
import math
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import corpus, texts
from benchmarks.columns import BYTES, TEXT, TOKENS, values
from benchmarks.contenders import MDS_ZSTD, Contender
from benchmarks.harness import BenchmarkError
from benchmarks.suite.data import Data, tables
from benchmarks.suite.sessions import Session, Sessions
from benchmarks.task import Task
from benchmarks.verify import Tally, tally_samples

_FEWEST_RECORDS = 16
_NUMBERED = 2_000_000
_NUMBERED_STEP = 80_000  # Eight ranks get equally many of WebDataset's shards.


@dataclass(frozen=True)
class Bench:
    """`files` are the "short" and the "long" corpus. All that is made is kept in `home`."""

    files: dict[str, Path]
    tokenizer: str
    home: Path
    scale: float
    repeats: int
    sessions: Sessions

    def scaled(self, size: float, least: int = 1) -> int:
        return max(least, round(size * self.scale))

    def facts(self, kind: str) -> dict[str, Any]:
        """A corpus's `samples`, `tally`, `dtype` and `pad_id`."""
        folder = corpus.once(self.home / "corpora" / kind, partial(self._tokenise, kind))
        return json.loads((folder / "facts.json").read_text())

    def tokens(self, kind: str, copies: int = 1) -> Data:
        name = kind if copies == 1 else f"{kind}-{copies}"
        samples, parquet = self.facts(kind)["samples"], self.home / "corpora" / kind
        return Data(name, TOKENS, samples * copies, str(parquet / "corpus.parquet"), copies)

    def text(self) -> Data:
        parquet = self.home / "corpora" / "short" / "text.parquet"
        return Data("text", TEXT, self.facts("short")["samples"], str(parquet))

    def blobs(self) -> Data:
        return Data("blobs", BYTES, self.scaled(10_000, 64), "")

    def numbered(self) -> Data:
        samples = self.scaled(_NUMBERED / _NUMBERED_STEP) * _NUMBERED_STEP
        return Data("numbered", BYTES, samples, self.text().parquet)

    def tally(self, data: Data) -> Tally:
        if data.column == TOKENS:
            return sum([Tally(**self._facts_of(data)["tally"])] * data.copies, Tally())
        found = (value for table in tables(data) for value in values(table, data.column))
        return Tally(**self.kept(data, "tally", lambda: asdict(tally_samples(found))))

    def folder(self, data: Data, contender: Contender) -> Path:
        return self.home / data.name / (contender.files or contender.module)

    def task(self, data: Data, contender: Contender, **fields: Any) -> dict[str, Any]:
        facts, location = self._facts_of(data), str(self.folder(data, contender))
        task = Task(location, facts["dtype"], facts["pad_id"], column=data.column)
        return asdict(task) | fields

    def write(self, data: Data, contenders: Iterable[Contender]) -> None:
        """Each contender's copy, unless an earlier run left it."""

        def write(session: Session, each: Contender, out: Path) -> None:
            # MDS with zstd is what sizes are compared with, so it stores all that shardfmt does.
            options = {"compress": each.compress, "all_columns": each.is_ours or each == MDS_ZSTD}
            session.call("trials.write", module=each.module, data=asdict(data), out=out, **options)

        self.side_by_side(
            [each for each in contenders if not self.folder(data, each).exists()],
            lambda session, each: corpus.once(
                self.folder(data, each), partial(write, session, each)
            ),
        )

    def side_by_side(
        self, contenders: list[Contender], work: Callable[[Session, Contender], object]
    ) -> None:
        """For what is not timed: the libraries work at once."""

        def in_turn(package: str) -> None:
            for each in contenders:
                if each.package == package:
                    with self.sessions.open(each) as session:
                        work(session, each)

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(in_turn, {each.package for each in contenders}))

    def record(self, data: Data, name: str) -> Path:
        return self.home / data.name / f"{name}.json"

    def kept(self, data: Data, name: str, find: Callable[[], Any]) -> Any:
        """A fact about a dataset, found once."""
        path = self.record(data, name)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(find()))
        return json.loads(path.read_text())

    def _facts_of(self, data: Data) -> dict[str, Any]:
        return self.facts("long" if data.name == "long" else "short")

    def _tokenise(self, kind: str, out: Path) -> None:
        out.mkdir()
        kept = list(islice(texts.records(self.files[kind]), 0, None, math.ceil(1 / self.scale)))
        if len(kept) < _FEWEST_RECORDS:
            raise BenchmarkError(
                f"At a scale of {self.scale:g}, {self.files[kind]} gives {len(kept)} of the "
                f"{_FEWEST_RECORDS} records that are needed. Raise --scale, or pass a larger file."
            )
        source = out / "source.jsonl"
        source.write_bytes(b"\n".join(line for line, _ in kept))
        made = corpus.prepare([source], out, self.tokenizer)
        pq.write_table(pa.table({TEXT: [text for _, text in kept]}), out / "text.parquet")
        facts = {key: asdict(made)[key] for key in ("samples", "tally", "dtype", "pad_id")}
        (out / "facts.json").write_text(json.dumps(facts))
        shutil.rmtree(made.dataset)
        source.unlink()


def cache_pages(folder: Path) -> None:
    """Reads the files, so that no contender waits for the disk."""
    buffer = bytearray(2**20)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
