"""`shardfmt trace`: which samples a run's steps held, from a saved state and without replay."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from shardfmt.cli import binary
from shardfmt.cli.arguments import AsJson, Split, Version
from shardfmt.cli.cat import as_json, decoder_of, marked_text
from shardfmt.cli.display import say
from shardfmt.errors import UsageError

if TYPE_CHECKING:
    from shardfmt.batch.trace import Trace
    from shardfmt.converters.tokens.decode import Decoder, Sequence
    from shardfmt.read.dataset import Dataset

Piece = dict[str, Any]


def trace(
    state: Annotated[
        Path,
        Argument(metavar="STATE", help="A loader's state as JSON, or a Trainer's checkpoint."),
    ],
    folders: Annotated[
        list[str], Argument(metavar="DIR...", help="The run's datasets, in any order.")
    ],
    steps: Annotated[
        list[int] | None,
        Option("--step", min=0, metavar="N", help="Show this step; the first is 0. Repeatable."),
    ] = None,
    ids: Annotated[
        list[str] | None,
        Option("--id", metavar="ID", help="Find the steps that held this sample. Repeatable."),
    ] = None,
    rank: Annotated[
        int | None, Option(min=0, metavar="N", help="Show only this rank.  [default: all]")
    ] = None,
    decode: Annotated[
        bool, Option("--decode", help="Add each piece's text, or the record if it has no tokens.")
    ] = False,
    tokenizer: Annotated[
        str | None,
        Option(metavar="NAME", help="Decode with this tokeniser.  [default: the dataset's]"),
    ] = None,
    exclude: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Ids that the run once excluded, one a line. Repeatable."),
    ] = None,
    select: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="A .npy mask or positions that it once selected. Repeatable."),
    ] = None,
    split: Split = None,
    version: Version = None,
    prints_json: AsJson = False,
) -> None:
    """Show the samples in a step of a run, or find the steps that held a sample.

    It prints a line for each piece of a row. A step is one batch on every rank.
    """
    from shardfmt.batch.trace import trace_of
    from shardfmt.read.dataset import open as open_dataset

    if bool(steps) == bool(ids):
        raise UsageError("Pass --step to see a step's samples, or --id to find a sample's steps.")
    saved = _state_in(state)
    datasets = [open_dataset(each, split=split, version=version) for each in folders]
    views = [*datasets, *_selecting(datasets, select or [])]
    views += _excluding(views, exclude or [])
    run = trace_of(saved, [each._reader for each in views])

    contents = _Contents(datasets, tokenizer) if decode or tokenizer is not None else None
    for piece in _pieces(run, steps or [], ids or [], rank):
        if prints_json:
            say(as_json(piece | (contents.fields(piece) if contents else {}), binary.in_base64))
        elif contents:
            say(contents.shown(f"--- {_line(piece)}", piece))
        else:
            say(_line(piece))


def _pieces(run: "Trace", steps: list[int], ids: list[str], rank: int | None) -> Iterator[Piece]:
    try:
        for step in steps:
            yield from run.samples_at(step, rank)
        for wanted in ids:
            found = [each for each in run.steps_of(wanted) if rank in (None, each["rank"])]
            if not found:
                say(f"No step so far has held the id {wanted}.", error=True)
            yield from found
    except UsageError as error:
        if "earlier=" not in str(error):
            raise
        raise UsageError(
            f"{str(error).splitlines()[0]}\nName each of the run's datasets as a DIR, and each of "
            "its views with --exclude or --select."
        ) from None


def _line(piece: Piece) -> str:
    line = "Step {step}, rank {rank}, row {row}: sample {index} of {dataset}, id {id}"
    if piece["start"] is None:
        return line.format(**piece)
    return line.format(**piece) + f", tokens {piece['start']}:{piece['start'] + piece['length']}"


class _Contents:
    """What the pieces hold: text where a dataset has tokens, and else the stored record."""

    def __init__(self, datasets: list["Dataset"], tokenizer: str | None) -> None:
        self._datasets = {each._reader.store.location: each for each in datasets}
        self._tokenizer = tokenizer
        self._decoder = cache(self._load_decoder)

    def shown(self, title: str, piece: Piece) -> str:
        if (decoder := self._decoder(piece["dataset"])) is None:
            return f"{title}\n{as_json(self._record(piece), binary.abbreviated)}"
        sequences = self._sequences(piece, decoder)
        if len(decoder.columns) == 1:
            return marked_text(title, sequences[0], decoder)
        return "\n".join([title, *(marked_text(f"-- {s.name}", s, decoder) for s in sequences)])

    def fields(self, piece: Piece) -> dict[str, Any]:
        import numpy as np

        if (decoder := self._decoder(piece["dataset"])) is None:
            return {"sample": self._record(piece)}
        texts = {
            name: "".join(text for text, _ in decoder.stretches(ids, np.zeros(len(ids), bool)))
            for name, ids, _ in self._sequences(piece, decoder)
        }
        return {"text": next(iter(texts.values()))} if len(texts) == 1 else {"texts": texts}

    def _record(self, piece: Piece) -> dict[str, Any]:
        record = self._datasets[piece["dataset"]][piece["index"]]
        return {
            name: value for name, value in record.items() if name not in ("__id__", "__index__")
        }

    def _sequences(self, piece: Piece, decoder: "Decoder") -> list["Sequence"]:
        """A sample with one column of tokens is cut to the piece. Others are never split."""
        from shardfmt.converters.tokens.decode import Sequence, sequences_of

        sequences = list(sequences_of(self._record(piece), decoder.columns))
        if piece["start"] is None or len(decoder.columns) > 1:
            return sequences
        (name, ids, trained), span = (
            sequences[0],
            slice(piece["start"], piece["start"] + piece["length"]),
        )
        return [Sequence(name, ids[span], None if trained is None else trained[span])]

    def _load_decoder(self, location: str) -> "Decoder | None":
        data = self._datasets[location]
        has_tokeniser = data._reader.manifest.tokenizer is not None or self._tokenizer is not None
        return decoder_of(data, self._tokenizer) if has_tokeniser else None


def _state_in(path: Path) -> Any:
    file = path / "trainer_state.json" if (path / "trainer_state.json").is_file() else path
    advice = "Save the state with json.dump(loader.state_dict(), file), and name that file."
    if file.is_dir():
        raise UsageError(f"{path} is a folder, but no checkpoint of Trainer's. {advice}")
    try:
        state = json.loads(file.read_bytes())
    except ValueError as error:  # Other checkpoints are pickles, which could run any code.
        raise UsageError(f"{file} is not JSON: {error}. {advice}") from None
    if not (isinstance(state, dict) and "stateful_callbacks" in state):
        return state
    if "state" not in (entry := state["stateful_callbacks"].get("Shardfmt", {})):
        raise UsageError(
            f"{file} does not say which samples it was trained on. Use shardfmt.TrainerMixin."
        )
    return entry["state"]


def _excluding(datasets: list["Dataset"], files: Iterable[Path]) -> list["Dataset"]:
    """Each list is tried on each dataset, alone and with the lists before it.

    The state's digests tell which of these views the run used.
    """
    views, so_far = list["Dataset"](), list[str]()
    for file in files:
        content = file.read_bytes()
        ids = content.decode(json.detect_encoding(content), "replace").split()
        views += _fitting(datasets, file, methodcaller("exclude", ids))
        if so_far:
            views += _fitting(datasets, file, methodcaller("exclude", so_far + ids))
        so_far += ids
    return views


def _selecting(datasets: list["Dataset"], files: Iterable[Path]) -> Iterator["Dataset"]:
    import numpy as np

    for file in files:
        try:
            with file.open("rb") as stream:
                where = np.lib.format.read_array(stream, allow_pickle=False)
        except ValueError as error:
            raise UsageError(f"{file} is not an array as numpy.save writes it: {error}") from None
        yield from _fitting(datasets, file, methodcaller("select", where))


def _fitting(
    datasets: list["Dataset"], file: Path, view_of: Callable[["Dataset"], "Dataset"]
) -> list["Dataset"]:
    """The views of the datasets that a file fits. It is an error if it fits none."""
    views, faults = [], []
    for data in datasets:
        try:
            views.append(view_of(data))
        except UsageError as error:
            faults.append(error)
    if not views:
        raise UsageError(f"{file}: {faults[0]}")
    return views
