"""One call of `train` under `TrainerMixin`: where it starts, how long it runs, and what it saves.

Trainer works out its place from the number of steps done, which holds only while the global batch
stays the same. So it is told to skip nothing, and gets the steps and passes that are really left.
"""

import math
from contextlib import ExitStack
from typing import Any

from transformers import TrainerCallback

from shardfmt.errors import UsageError
from shardfmt.integrations import trainer_state
from shardfmt.integrations.changes import Changes
from shardfmt.integrations.trainer_loader import TrainerLoader
from shardfmt.models.bounds import keep_samples_apart
from shardfmt.plan.history import Position


class TrainerRun(TrainerCallback):  # type: ignore[misc]
    """Keeps the loader's place in Trainer's state, and Trainer's epoch in step with the loader."""

    def __init__(self, args: Any, checkpoint: str | None, changes: Changes, callbacks: Any) -> None:
        self._checkpoint, self._changes, self._callbacks = checkpoint, changes, callbacks
        self._resumed = None if checkpoint is None else trainer_state.state_in(checkpoint)
        self.ignores_data_skip = args.ignore_data_skip
        """The user's own setting."""
        self.hooks = ExitStack()

    def start(self, loader: TrainerLoader, args: Any, max_steps: int) -> tuple[int, int]:
        """Move the loader to the checkpoint's place, and give Trainer's last epoch and step.

        `max_steps` is what Trainer has counted for a run from the beginning.
        """
        self._loader, accumulated = loader, args.gradient_accumulation_steps
        per_epoch = max(1, math.ceil(loader.whole_epoch / accumulated))
        done = 0
        if self._resumed is not None:
            done = self._resumed.global_step
            self._resume(loader)
        epoch, left = loader._cursor.epoch, math.ceil(len(loader) / accumulated)
        if not loader._has_epochs:
            max_steps = _last_step(args, done, left, loader.whole_epoch)
        elif args.max_steps <= 0:  # The run is counted in epochs, which may now take other steps.
            max_steps = done + max(0, max_steps - ((epoch + 1) * per_epoch - left))
        steps = max_steps - done
        passes = 1 + math.ceil(max(0, steps - left) / per_epoch) if steps > 0 else 0
        self._epochs = epoch + passes
        return done // per_epoch + passes, max_steps  # Trainer's count starts at the quotient.

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        args.ignore_data_skip = self.ignores_data_skip  # Trainer has read it, and will save it.
        state.num_train_epochs = self._epochs
        # Callbacks may read the loader that they are given, and must not move the training's place.
        self._callbacks.train_dataloader = self._loader._twin()
        self.hooks.close()  # After running out of memory, Trainer may begin again.
        self.hooks = keep_samples_apart(model, self._loader._layout)
        self._note_place(state)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._note_place(state)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        loader, cursor = self._loader, self._loader._cursor
        if loader._has_epochs and not (control.should_training_stop or loader.end_of_dataloader):
            # A callback has ended the epoch early.
            cursor.load(cursor.position.at_epoch(cursor.epoch + 1))
            self._note_place(state)

    def _note_place(self, state: Any) -> None:
        """Write the loader's place into Trainer's state.

        Call it only between optimiser steps, since Trainer fetches all batches of a step
        beforehand.
        """
        loader, position = self._loader, self._loader._position
        trainer_state.write_entry(state, {"state": loader._saved(position)})
        state.epoch = position.epoch + 1 - loader._batches_after(position) / loader.whole_epoch

    def _resume(self, loader: TrainerLoader) -> None:
        assert self._resumed is not None
        if self.ignores_data_skip:
            loader._cursor.load(Position(int(self._resumed.epoch) if loader._has_epochs else 0))
            return
        entry = trainer_state.read_entry(self._resumed) or {}
        afresh = "To start its epoch afresh, pass TrainingArguments(ignore_data_skip=True)."
        if "state" not in entry:
            raise UsageError(
                f"{self._checkpoint} does not say which samples it has been trained on. Resume it "
                f"as it was saved, without TrainerMixin. {afresh}"
            )
        try:
            loader._load(entry["state"], self._changes)
        except UsageError as error:
            where = "Under Trainer, the options of load_state_dict go to trainer.train()."
            raise UsageError(f"{self._checkpoint}: {error}\n{where} {afresh}") from None


def _last_step(args: Any, done: int, left: int, batches: int) -> int:
    """The step at which a run by steps ends: with its batches, or at `max_steps`."""
    if args.max_steps > done + left:
        raise UsageError(
            f"max_steps is {args.max_steps:,}, but the dataset's steps={batches:,} last for only "
            f"{done + left:,}. They count batches, and Trainer takes "
            f"{args.gradient_accumulation_steps} a step. Raise steps, or leave out max_steps."
        )
    return int(args.max_steps) if args.max_steps > 0 else done + left
