"""Finding the trainer or loader that is calling, on the stack.

Trainers tell a dataset nothing about how they will share it out, and may lose its data without a
word. The stack is the one place that shows it, and a forked worker keeps its parent's. Nothing here
imports a trainer.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

ACCELERATE = "accelerate.data_loader"
TRAINER = "transformers.trainer"
LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")


def frames() -> Iterator[FrameType]:
    """From the innermost outwards."""
    frame = sys._getframe().f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def methods_in(modules: str | tuple[str, ...]) -> Iterator[tuple[Any, str]]:
    """The object and name of each running method from modules whose names start like this."""
    for frame in frames():
        if is_in(frame, modules) and "self" in frame.f_locals:
            yield frame.f_locals["self"], frame.f_code.co_name


def running(function: str) -> FrameType | None:
    """The innermost call of a function with this name, in any module: it may be overridden."""
    return next((frame for frame in frames() if frame.f_code.co_name == function), None)


def fetcher() -> object | None:
    """The object through which a torch loader is reading. Each pass has one in each process."""
    return next((each for each, _ in methods_in("torch.utils.data._utils.fetch")), None)


def trainer() -> Any:
    """The Hugging Face Trainer that is running, if any."""
    return next((each for each, _ in methods_in(TRAINER) if hasattr(each, "accelerator")), None)


def trainers_epoch() -> int | None:
    """The epoch of the Hugging Face Trainer that is running, if any."""
    epochs = (frame.f_locals.get("epoch") for frame in frames() if is_in(frame, TRAINER))
    return next((epoch for epoch in epochs if isinstance(epoch, int)), None)


def is_within(modules: str | tuple[str, ...]) -> bool:
    return any(is_in(frame, modules) for frame in frames())


def is_in(frame: FrameType, modules: str | tuple[str, ...]) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(modules)
