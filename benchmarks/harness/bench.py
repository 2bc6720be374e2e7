"""What a section works with: the options, the datasets, and each contender's copy of them."""

import argparse
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any, TypeVar

from benchmarks.contenders import BASELINE, NUMPY, Contender
from benchmarks.harness import note
from benchmarks.harness.columns import BYTES, TEXT, TOKENS, values
from benchmarks.harness.corpus import Corpus, tokenise
from benchmarks.harness.data import Data
from benchmarks.harness.report import Figures
from benchmarks.harness.sessions import Sessions
from benchmarks.harness.task import Task
from benchmarks.harness.verify import Tally, tally_samples

Key = TypeVar("Key")

_NUMBERED = 2_000_000
_NUMBERED_STEP = 80_000  # Eight ranks get equally many of WebDataset's shards.


@dataclass(frozen=True)
class Bench:
    """Makes datasets on first use, and keeps them in `home` for later runs."""

    options: argparse.Namespace
    home: Path
    sessions: Sessions
    repeats: int = 5

    @property
    def references(self) -> list[Contender]:
        """shardfmt without its kernel, and from the other checkout if one was given."""
        return [NUMPY, BASELINE] if self.options.baseline else [NUMPY]

    def scaled(self, size: float, least: int = 1) -> int:
        return max(least, round(size * self.options.scale))

    def corpus(self, name: str) -> Corpus:
        """That of the "short" file, the "long" file, or "all" files."""
        files = self.options.files
        chosen = {"short": files[:1], "long": files[1:], "all": files}[name]
        make = partial(tokenise, chosen, self.options.tokenizer, self.options.scale)
        return Corpus.load(once(self.home / "corpora" / name, make))

    def tokens(self, corpus: str, copies: int = 1) -> Data:
        name, source = corpus if copies == 1 else f"{corpus}-{copies}", self.corpus(corpus)
        return Data(name, TOKENS, source.samples * copies, source, copies)

    def text(self) -> Data:
        return replace(self.tokens("short"), name="text", column=TEXT)

    def blobs(self) -> Data:
        return Data("blobs", BYTES, self.scaled(10_000, 64), self.corpus("short"))

    def jpegs(self) -> Data:
        return Data("jpegs", BYTES, self.scaled(2048, 64), self.corpus("short"))

    def numbered(self) -> Data:
        samples = self.scaled(_NUMBERED / _NUMBERED_STEP) * _NUMBERED_STEP
        return Data("numbered", BYTES, samples, self.corpus("short"))

    def tally(self, data: Data) -> Tally:
        """What an epoch of the dataset must add up to."""
        if data.column == TOKENS:
            return sum([data.corpus.tally] * data.copies, Tally())
        found = (value for table in data.tables() for value in values(table, data.column))
        return Tally(**self.remembered(data, "tally", lambda: asdict(tally_samples(found))))

    def folder(self, data: Data, each: Contender) -> Path:
        return self.home / data.name / (each.files or each.module)

    def stored_bytes(self, data: Data, each: Contender) -> int:
        return sum(path.stat().st_size for path in files_in(self.folder(data, each)))

    def task(self, data: Data, each: Contender, **fields: Any) -> Task:
        location, corpus = str(self.folder(data, each)), data.corpus
        return replace(Task(location, corpus.dtype, corpus.pad_id, column=data.column), **fields)

    def write(self, data: Data, contenders: Iterable[Contender], all_columns: bool = False) -> None:
        """Have the contenders write their copies. Only shardfmt always stores all columns."""

        def write(each: Contender, out: Path) -> None:
            self.sessions.call(each, _write, data, out, each.compress, all_columns or each.is_ours)

        # Of those that read the same files, the first writes them.
        writers = {self.folder(data, each): each for each in reversed(list(contenders))}
        side_by_side(lambda folder: once(folder, partial(write, writers[folder])), writers)

    def remembered(self, data: Data, name: str, find: Callable[[], Any]) -> Any:
        """Something about a dataset that is found only once, and kept beside it as JSON."""
        path = self.home / data.name / f"{name}.json"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(find()))
        return json.loads(path.read_text())

    def cache_pages(self, data: Data, each: Contender) -> None:
        """Read a contender's files, so that it need not wait for the disk."""
        buffer = bytearray(2**20)
        for path in files_in(self.folder(data, each)):
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass


def in_turn(
    keys: Iterable[Key], repeats: int, measure: Callable[[Key, int], Mapping[str, float]]
) -> dict[Key, Figures]:
    """Call `measure(key, repeat)` for all keys and repeats, and collect each key's figures.

    The keys take turns, and another goes first in each repeat, so that drift hits all alike.
    """
    found: dict[Key, Figures] = {key: defaultdict(list) for key in keys}
    order = list(found)
    for repeat in range(repeats):
        first = repeat % len(order)
        for key in order[first:] + order[:first]:
            for name, value in measure(key, repeat).items():
                found[key][name].append(value)
    return {key: dict(figures) for key, figures in found.items()}


def side_by_side(work: Callable[[Key], object], keys: Iterable[Key]) -> None:
    """Do work that is not timed, for several keys at once."""
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(work, keys))


def once(folder: Path, make: Callable[[Path], None]) -> Path:
    """Make a folder unless it exists. It gets its name only when it is whole."""
    if not folder.exists():
        note(f"Writing {folder}")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent) as scratch:
            make(Path(scratch, "out"))
            Path(scratch, "out").rename(folder)
    return folder


def files_in(folder: Path) -> Iterable[Path]:
    return filter(Path.is_file, folder.rglob("*"))


def _write(library: ModuleType, data: Data, out: Path, compress: bool, all_columns: bool) -> None:
    library.write(data.tables(all_columns), str(out), compress)
