"""Refusing a plain Trainer's resume that would lose samples or repeat them.

Trainer resumes by skipping as many batches as its number of steps implies. Those hold the samples
that it has trained on only if the rows, their order and the global batch are the same as before.
So each checkpoint gets an entry on what has been trained on. This imports transformers.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from shardfmt.errors import UsageError
from shardfmt.integrations.autodetect import callers
from shardfmt.integrations.autodetect.sharing import SampleOrder
from shardfmt.integrations.trainer_state import read_entry, write_entry
from shardfmt.models.bounds import keep_samples_apart
from shardfmt.plan.cluster import Cluster
from shardfmt.plan.history import Position
from shardfmt.torch.dataset import RankDataset


class PlainTrainerRun(TrainerCallback):  # type: ignore[misc]
    """Guards the training on one loader. It does nothing in a later run on another."""

    def __init__(self, loader: Any, dataset: RankDataset, order: Callable[[], SampleOrder]) -> None:
        self._loader, self._find_order = loader, order
        self._pipeline, self._lanes = dataset._pipeline, dataset._cluster.lanes
        self._hooks = ExitStack()
        self._order: SampleOrder | None = None

    def on_train_begin(
        self, args: Any, state: Any, control: Any, model: Any, train_dataloader: Any, **_: Any
    ) -> None:
        self._hooks.close()
        self._order = self._find_order() if train_dataloader is self._loader else None
        if self._order is None:
            return
        self._batches = len(self._loader)
        if self._pipeline.steps is not None and state.num_train_epochs > 1:
            raise UsageError(
                f"Trainer would go through this run by steps {state.num_train_epochs} times. Pass "
                "num_train_epochs=1, or a max_steps that the batches last for, or use "
                "shardfmt.TrainerMixin."
            )
        loop = callers.running("_inner_training_loop")
        if loop and state.global_step and not args.ignore_data_skip:
            self._check_resume(args, state, loop.f_locals)
        # Only now is the model on its device.
        self._hooks = keep_samples_apart(model, self._pipeline.layout, turns_cache_off=False)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._order is not None:
            done = round(state.epoch * self._batches)
            place = divmod(done, self._batches) if self._pipeline.steps is None else (0, done)
            write_entry(state, self._entry(*place))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._hooks.close()

    def _entry(self, epoch: int, batches: int) -> dict[str, Any]:
        """What has been trained on after this many batches of an epoch."""
        assert self._order is not None
        share, identity = self._order.share, self._pipeline.identity
        reading = {
            "epoch": epoch,
            "batches done in it": batches,
            **vars(identity),
            "lanes": share.lanes.count,
            "ranks": share.deal.ranks,
            "batch size": share.deal.batch_size,
            "drops the tail": share.deal.tail == "drop",
            **self._order.others,
        }
        if reading.get("sampler") == "random" and (share.deal.ranks, share.deal.tail) == (1, "pad"):
            # One process gets the same rows in the same order, however they are cut into batches.
            del reading["sampler's batch size"]
            reading["rows done"] = reading.pop("batches done in it") * reading.pop("batch size")
        if batches and self._order.others:
            return {"reading": reading}
        # These rows are a stream's first, so `TrainerMixin` can go on from here on any cluster.
        return {"reading": reading, "state": self._pipeline.save(self._position(epoch, batches))}

    def _position(self, epoch: int, batches: int) -> Position:
        assert self._order is not None
        share = self._order.share
        cluster = Cluster(share.deal.batch_size, share.deal.tail, share.lanes.count)
        start = share.start.at_epoch(epoch)
        if not batches:
            return start
        return cluster.share(self._pipeline.blend, start, 0, share.deal.ranks).position_after(
            batches
        )

    def _has_same_rows(self, saved: dict[str, Any], ours: dict[str, Any]) -> bool:
        """Other batches than the saved ones do no harm if they have held the same rows."""
        if "state" not in saved or "state" not in ours:
            return False
        try:
            before, now = (self._pipeline.load(each["state"]) for each in (saved, ours))
        except UsageError:
            return False
        return before == now

    def _check_resume(self, args: Any, state: Any, loop: dict[str, Any]) -> None:
        """`loop` holds the variables of Trainer's loop, and so what it is about to skip."""
        epoch, batches = loop["epochs_trained"], loop["steps_trained_in_current_epoch"]
        checkpoint, saved = loop["resume_from_checkpoint"], read_entry(state)
        if batches == 0 and math.isclose(state.epoch, epoch):  # A new epoch may have any order.
            return
        if saved is None:
            resumed = epoch + batches / self._batches
            changes = self._changes_without_entry(args, state, loop, resumed)
        else:
            ours = self._entry(epoch, batches)
            changes = [] if self._has_same_rows(saved, ours) else _changes(saved, ours)
        if not changes:
            return
        ways_out = ["Resume it as it was saved."]
        if saved is not None and "state" in saved:
            ways_out.append("Under shardfmt.TrainerMixin, the processes and batches may differ.")
        ways_out.append("To begin an epoch afresh, pass TrainingArguments(ignore_data_skip=True).")
        raise UsageError(
            f"Trainer would resume {checkpoint} by skipping other samples than it has trained on, "
            "so some would come twice and some never:\n"
            + "".join(f"  {change}\n" for change in changes)
            + " ".join(ways_out)
        )

    def _changes_without_entry(
        self, args: Any, state: Any, loop: dict[str, Any], resumed: float
    ) -> list[str]:
        """What Trainer's own files show, in a checkpoint that has no entry of ours.

        `resumed` is the epoch, with its fraction, at which Trainer would go on.
        """
        assert self._order is not None
        checkpoint, batch_size = Path(loop["resume_from_checkpoint"]), loop["batch_size"]
        if not math.isclose(state.epoch, resumed):
            return [_change("epoch", round(state.epoch, 6), round(resumed, 6))]
        is_shuffled_by_rank = self._pipeline.identity.shuffle and self._lanes is None
        if not (is_shuffled_by_rank or self._order.others):
            return []
        if state.train_batch_size not in (None, batch_size):
            return [_change("batch size", state.train_batch_size, batch_size)]
        # Each process has saved its random state, but this node may see only some of the files.
        if (checkpoint / f"rng_state_{args.world_size}.pth").exists():
            return [_change("processes", f"over {args.world_size}", args.world_size)]
        if (checkpoint / "rng_state.pth").exists() and args.world_size > 1:
            return [_change("processes", 1, args.world_size)]
        return []


def _changes(saved: dict[str, Any], ours: dict[str, Any]) -> list[str]:
    """How two entries differ."""
    if "reading" not in saved:
        return ["It was saved under shardfmt.TrainerMixin."]
    before, now = saved["reading"], ours["reading"]
    names = [name for name in now | before if before.get(name) != now.get(name)]
    return [_change(name, before.get(name), now.get(name)) for name in names]


def _change(name: str, before: object, now: object) -> str:
    return f"{name}: {before} in the checkpoint, {now} here"
