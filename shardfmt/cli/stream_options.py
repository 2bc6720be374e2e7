"""The options of a `StreamingDataset`, for the commands that work out what a run would get."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from shardfmt.cli.arguments import Split, Version
from shardfmt.errors import UsageError

if TYPE_CHECKING:
    from shardfmt.batch.pipeline import Pipeline
    from shardfmt.plan.budget import Budget
    from shardfmt.plan.cluster import Share
    from shardfmt.plan.layouts import Layout
    from shardfmt.plan.mix import Mix

_OF_PACK = ("strategy", "max_samples", "balance")
_OF_PAD = ("max_length", "multiple_of", "target")
_OF_BOTH = ("overlong", "column", "loss_mask", "ignore")


@dataclasses.dataclass(frozen=True)
class StreamOptions:
    """Each field is an option of the commands that `with_stream_options` decorates."""

    folders: Annotated[list[str], Argument(metavar="DIR...", help="A dataset, or several to mix.")]
    world_size: Annotated[int, Option(min=1, metavar="N", help="The number of ranks.")] = 1
    batch_size: Annotated[
        int | None, Option(min=1, metavar="N", help="The rows in a rank's batch.")
    ] = None
    budget: Annotated[
        float | None,
        Option(metavar="LIMIT", help="Instead: the most that rows times the longest may be."),
    ] = None
    budget_column: Annotated[
        str | None, Option(metavar="NAME", help="What the budget counts.  [default: tokens]")
    ] = None
    steps: Annotated[
        int | None, Option(min=1, metavar="N", help="A run of N steps, instead of an epoch.")
    ] = None

    seq_len: Annotated[
        int | None,
        Option(metavar="N", help="Pack rows of N tokens. Without it, a row is a sample."),
    ] = None
    strategy: Annotated[
        str | None, Option(metavar="NAME", help="best-fit (the default), in-order or concat.")
    ] = None
    max_samples: Annotated[
        int | None, Option(metavar="N", help="The most samples in a packed row.")
    ] = None
    balance: Annotated[
        bool, Option("--balance", help="Even out the cost of attention among the ranks.")
    ] = False
    pad: Annotated[
        bool, Option("--pad", help="Pad each sample to --seq-len, or to its batch's longest.")
    ] = False
    max_length: Annotated[
        list[str] | None,
        Option(metavar="[COLUMN=]N", help="With --pad: the limit for all columns, or for one."),
    ] = None
    multiple_of: Annotated[
        int | None, Option(metavar="N", help="With --pad: round each batch's width up.")
    ] = None
    overlong: Annotated[
        str | None, Option(metavar="POLICY", help="split, truncate, drop or error.")
    ] = None
    column: Annotated[
        list[str] | None, Option(metavar="NAME", help="A column of tokens. --pad takes several.")
    ] = None
    target: Annotated[
        str | None, Option(metavar="NAME", help="With --pad: the tokens that become the labels.")
    ] = None
    loss_mask: Annotated[
        str | None, Option(metavar="NAME", help="A column that is 0 for tokens without a label.")
    ] = None
    ignore: Annotated[
        list[str] | None, Option(metavar="NAME", help="A column that is not to decide labels.")
    ] = None

    shuffle: Annotated[bool, Option(help="Unlike StreamingDataset, it shuffles by default.")] = True
    seed: Annotated[int, Option(metavar="N", help="It can change the costs, but no count.")] = 0
    tail: Annotated[str, Option(metavar="NAME", help="pad, fill or drop.")] = "pad"
    lanes: Annotated[int | None, Option(metavar="N", help="As in StreamingDataset.")] = None
    replication: Annotated[int, Option(metavar="N", help="Ranks that share each batch.")] = 1
    window_size: Annotated[
        str | None, Option(metavar="SIZE", help="The data shuffled together.  [default: 32MiB]")
    ] = None

    weight: Annotated[
        list[float] | None, Option(metavar="W", help="In a mix: one for each DIR, in order.")
    ] = None
    by: Annotated[
        str, Option(metavar="UNIT", help="What the weights mean: samples, tokens or repeats.")
    ] = "samples"
    size: Annotated[
        float | None, Option(metavar="N", help="The samples or tokens in an epoch of a mix.")
    ] = None
    schedule: Annotated[
        list[str] | None,
        Option(metavar="START=W,W...", help="Other weights from START samples or tokens on."),
    ] = None
    max_repeats: Annotated[
        list[float] | None,
        Option(metavar="N", help="The most passes: once for all, or for each DIR (inf for any)."),
    ] = None
    per_batch: Annotated[
        bool, Option("--per-batch", help="Draw each step from one dataset of the mix.")
    ] = False

    split: Split = None
    version: Version = None

    def open(self) -> "tuple[Pipeline, Share]":
        """The pipeline, and rank 0's share of its first epoch or of its steps."""
        from shardfmt.batch.pipeline import Pipeline
        from shardfmt.plan.cluster import Cluster, without_replicas
        from shardfmt.plan.history import Position
        from shardfmt.plan.planner import Order
        from shardfmt.plan.windows import WINDOW_SIZE
        from shardfmt.read.opening import open_reader

        layout, budget, mix = self._layout(), self._budget(), self._mix()
        cluster = Cluster.of(self.batch_size or 1, self.tail, self.lanes)
        ranks = without_replicas(0, self.world_size, self.replication)
        order = Order.of(self.shuffle, self.seed, self.window_size or WINDOW_SIZE)
        readers = [open_reader(each, self.split, None, self.version) for each in self.folders]
        pipeline = Pipeline(readers, mix, layout, order, steps=self.steps, budget=budget)
        return pipeline, cluster.share(pipeline.blend, Position(), *ranks)

    def _budget(self) -> "Budget | None":
        from shardfmt.plan.budget import Budget

        if (self.batch_size is None) == (self.budget is None):
            raise UsageError("Pass one of --batch-size and --budget.")
        if self.budget is None:
            self._refuse(("budget_column",), "needs --budget.")
            return None
        return Budget(self.budget, column=self.budget_column)

    def _layout(self) -> "Layout":
        from shardfmt.plan.layouts import Pack, Pad

        settings = self._given((*_OF_PACK, *_OF_PAD, *_OF_BOTH))
        if self.column and len(self.column) == 1:
            settings["column"] = self.column[0]
        if self.max_length:
            settings["max_length"] = _limits(self.max_length)
        if self.pad:
            self._refuse(_OF_PACK, "applies to packing. Leave it or --pad out.")
            return Pad(self.seq_len, **settings)
        self._refuse(_OF_PAD, "needs --pad.")
        if self.seq_len is None:
            self._refuse(_OF_PACK, "needs --seq-len.")
            self._refuse(_OF_BOTH, "needs --seq-len or --pad.")
            return None
        return Pack(self.seq_len, **settings)

    def _mix(self) -> "Mix | None":
        """Its sources are the datasets' places in the command, since one may be named twice."""
        from shardfmt.plan.mix import Mix

        settings = self._given(("size", "schedule", "max_repeats", "per_batch"))
        count, weights = len(self.folders), self.weight or []
        if count == 1 and not (weights or settings):
            return None
        if len(weights) != count:
            raise UsageError("To plan a mix, pass one --weight for each dataset, in their order.")
        if self.schedule:
            settings["schedule"] = _stages(self.schedule, count)
        if caps := self.max_repeats:
            if len(caps) not in (1, count):
                raise UsageError("Pass --max-repeats once, or once for each dataset.")
            each = enumerate(caps * (count // len(caps)))
            settings["max_repeats"] = {n: cap for n, cap in each if cap != float("inf")}
        return Mix(dict(enumerate(weights)), **settings | self._given(("by",)))

    def _given(self, names: tuple[str, ...]) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in names}
        return {name: v for name, v in values.items() if v is not None and v is not False}

    def _refuse(self, names: tuple[str, ...], fault: str) -> None:
        for name in self._given(names):
            raise UsageError(f"--{name.replace('_', '-')} {fault}")


def with_stream_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command all the options of `StreamOptions`, in place of its first parameter."""
    shared = inspect.signature(StreamOptions).parameters
    own = list(inspect.signature(command).parameters.values())[1:]
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*shared.values(), *own)]

    @functools.wraps(command)
    def with_options(**values: Any) -> None:
        command(StreamOptions(**{name: values.pop(name) for name in shared}), **values)

    vars(with_options)["__signature__"] = inspect.Signature(parameters)
    with_options.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_options


def _limits(texts: list[str]) -> int | dict[str, int]:
    parts = [text.rpartition("=") for text in texts]
    names = [name for name, _, _ in parts]
    is_named = all(names) and len(set(names)) == len(names)
    if not (is_named or names == [""]) or not all(limit.isdecimal() for _, _, limit in parts):
        raise UsageError(
            "--max-length takes one number, or COLUMN=N for each column that has a limit, "
            f"not {' '.join(texts)!r}."
        )
    return {name: int(limit) for name, _, limit in parts} if is_named else int(texts[0].strip("="))


def _stages(texts: list[str], sources: int) -> dict[float, dict[int, float]]:
    stages: dict[float, dict[int, float]] = {}
    for text in texts:
        where, _, listed = text.partition("=")
        try:
            start, weights = float(where), [float(each) for each in listed.split(",")]
        except ValueError:
            start, weights = 0, []
        if len(weights) != sources:
            example = ",".join(["1"] * sources)
            raise UsageError(
                f"--schedule takes a start and a weight for each dataset, such as 2e9={example}, "
                f"not {text!r}."
            )
        if start in stages:
            raise UsageError(f"Two stages of --schedule start at {where}. Leave one out.")
        stages[start] = dict(enumerate(weights))
    return stages
