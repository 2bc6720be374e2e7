"""Our entry in the `trainer_state.json` of a Trainer's checkpoint. This imports transformers."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME


class Shardfmt(TrainerCallback):  # type: ignore[misc]
    """The owner of the entry. Trainer files each under a callback's class, and may rebuild that."""


def add_callback(trainer: Any, callback: Any) -> None:
    """Put a callback that writes the entry before all others, in place of any of its class."""
    callbacks = trainer.callback_handler.callbacks
    others = [each for each in callbacks if type(each) not in (type(callback), Shardfmt)]
    callbacks[:] = [callback, Shardfmt(), *others]


def read_entry(state: Any) -> dict[str, Any] | None:
    entry: dict[str, Any] | None = state.stateful_callbacks.get(Shardfmt.__name__)
    return entry


def write_entry(state: Any, entry: dict[str, Any]) -> None:
    state.stateful_callbacks[Shardfmt.__name__] = entry


def state_in(checkpoint: str | Path) -> Any:
    return TrainerState.load_from_json(str(Path(checkpoint, TRAINER_STATE_NAME)))
