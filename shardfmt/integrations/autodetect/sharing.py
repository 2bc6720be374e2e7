"""How Accelerate, or a Trainer on top of it, is about to share out a map view."""

from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal

from torch.utils.data import RandomSampler, SequentialSampler

from shardfmt.errors import UsageError
from shardfmt.integrations.autodetect import callers
from shardfmt.plan.cluster import Share

Purpose = Literal["training", "evaluation", "unknown"]

_PURPOSES: dict[str, Purpose] = {"get_batch_samples": "training", "evaluation_loop": "evaluation"}


@dataclass(frozen=True)
class Sharing:
    batch_size: int
    """Of one rank."""
    ranks: int
    drop_last: bool
    sampler: Literal["sequential", "random", "other"]
    purpose: Purpose
    takes_short_batches: bool
    """Whether the ranks' batches may differ in size, so that filler can be left out."""


@dataclass(frozen=True)
class SampleOrder:
    """What decides, besides the dataset and the epoch, which rows a loader's first batches hold."""

    share: Share
    others: dict[str, Any]
    """Whatever keeps the batches from being the share's own, such as a random sampler."""


def calling_loader(view: object) -> tuple[Any, bool]:
    """The prepared loader that is asking a view or a stream, if any, and whether in a pass."""
    loader, is_in_pass = None, False
    for caller, method in callers.methods_in(callers.ACCELERATE):
        dataset = getattr(vars(caller).get("base_dataloader"), "dataset", None)
        if view is dataset or view is getattr(dataset, "_view", None):
            loader, is_in_pass = caller, is_in_pass or method == "__iter__"
    return loader, is_in_pass


def sharing_of(loader: Any) -> Sharing | None:
    """None if the loader's batches have no fixed size."""
    if getattr(vars(loader).get("state"), "num_processes", 1) > 1:
        raise UsageError(
            "With dispatch_batches, one process would read for all, and join batches of different "
            "widths. Leave it unset: the view gives each process its own share."
        )
    wrappers = [loader.batch_sampler]
    while hasattr(wrappers[-1], "batch_sampler"):
        wrappers.append(wrappers[-1].batch_sampler)
    size, sampler = (getattr(wrappers[-1], name, None) for name in ("batch_size", "sampler"))
    if size is None:
        return None
    ranks = max(getattr(each, "num_processes", 1) for each in wrappers)
    is_split = any(getattr(each, "split_batches", False) for each in wrappers)
    drop_last = getattr(wrappers[-1], "drop_last", False)
    own_size = size // ranks if is_split else size
    kind, (purpose, frame) = _kind_of(sampler), trainers_purpose()
    # Nothing is gathered in training.
    takes_short_batches = purpose == "training" or (
        kind == "sequential" and _is_own_evaluation(frame, loader, ranks)
    )
    return Sharing(own_size, ranks, drop_last, kind, purpose, takes_short_batches)


def trainers_purpose() -> tuple[Purpose, FrameType | None]:
    """With the method that shows it, which goes by name, as a subclass may have overridden it."""
    if callers.is_within(callers.TRAINER):
        for frame in callers.frames():
            if purpose := _PURPOSES.get(frame.f_code.co_name):
                return purpose, frame
    return "unknown", None


def _is_own_evaluation(frame: FrameType | None, loader: Any, ranks: int) -> bool:
    """Whether Trainer's own loop gathers a batch from each process, as `evaluation` expects."""
    if frame is None or not callers.is_in(frame, callers.TRAINER):
        return False
    processes = frame.f_locals["self"].accelerator.num_processes
    return frame.f_locals.get("dataloader") is loader and processes == ranks


def _kind_of(sampler: Any) -> Literal["sequential", "random", "other"]:
    if isinstance(sampler, SequentialSampler):
        return "sequential"
    # torchdata has a RandomSampler of its own.
    is_random = isinstance(sampler, RandomSampler) or type(sampler).__name__ == "RandomSampler"
    return "random" if is_random else "other"
