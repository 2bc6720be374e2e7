"""`LightningCallback`: the way into Lightning's Trainer.

Lightning saves and loads a `StreamingDataLoader`'s state by itself, but goes by counts of its own,
which are wrong in four cases. The callback corrects them:

- A run that stops in mid-epoch, as by `max_steps`, counts that epoch as finished.
- On another number of processes, the batches done and the batches left no longer make an epoch.
- Batches whose gradients have only been accumulated count as done, though no checkpoint holds them.
- After a skip, or at the end of a run by steps, the last batch comes before Lightning expects it,
  so the optimiser would not step on it.

To Lightning, a run by steps is one epoch that is never finished, since it may be made longer.
"""

import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any, TypeGuard

from shardfmt.errors import UsageError
from shardfmt.integrations.changes import Changes
from shardfmt.models.bounds import keep_samples_apart
from shardfmt.plan.history import Position
from shardfmt.read.dataset import Dataset
from shardfmt.torch.attention import has_bounds
from shardfmt.torch.loader import BatchLoader
from shardfmt.torch.ranks import Ranks

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_STAGES = ("ready", "started", "processed", "completed")
_BATCHES = "epoch_loop.batch_progress"


class _Callback:
    """Becomes a `Callback` of whichever of Lightning's two packages the program has imported."""

    def __new__(cls, **options: Any) -> Any:
        bases = tuple(sys.modules[name].Callback for name in _PACKAGES if name in sys.modules)
        if not bases:
            raise UsageError(f"Import lightning before you make a {cls.__name__}.")
        return _instance((cls, *bases))

    def __reduce__(self) -> tuple[Any, ...]:
        return _instance, (type(self).__bases__,), vars(self)


def _instance(bases: tuple[type, ...]) -> Any:
    return object.__new__(_subclass(bases))


@cache
def _subclass(bases: tuple[type, ...]) -> type:
    return type(bases[0].__name__, bases, {"__module__": bases[0].__module__})


class ResumingCallback(_Callback):
    """Makes every checkpoint resume at the first batch that has not reached the weights."""

    def __init__(self) -> None:
        self._stepped: tuple[dict[str, Any], int, int] | None = None
        """After the last optimiser step: the loader's state, the epoch's batches, and the run's."""

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if loop := checkpoint.get("loops", {}).get("fit_loop"):
            settle_epoch(loop)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if (loader := _training_loader(trainer)) is None:
            return
        loop, begun_at = trainer.fit_loop, loader._cursor.start
        self._load(loop, loader)
        if loader._cursor.epoch < trainer.current_epoch:
            loader._cursor.set_epoch(trainer.current_epoch)
        if loader._cursor.start is not begun_at:  # It has begun a pass already.
            iter(loop._data_fetcher)
        progress, done = loop.epoch_loop.batch_progress, 0
        if loop.restarting and progress.current.ready:
            done = _batches_done(trainer, loader, progress)
            _count_as_ready(progress, done)
        self._note_step(trainer, done)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        loader = _training_loader(trainer)
        # With `reload_dataloaders_every_n_epochs`, this may be a new loader.
        if _goes_by_steps(loader) and self._stepped and loader._cursor.start == Position():
            loader.load_state_dict(self._stepped[0])
        self._note_step(trainer, 0)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if _is_over(_training_loader(trainer)):  # Or Lightning would go through empty epochs.
            trainer.should_stop = True

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        """Each validation by steps gets the same batches."""
        for loader in filter(_goes_by_steps, _flattened(trainer.val_dataloaders)):
            loader._cursor.load(Position())

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        loader, loop = _training_loader(trainer), trainer.fit_loop
        # A step that takes `dataloader_iter` has not fetched its batch yet.
        is_fetched = type(loop._data_fetcher).__name__ != "_DataLoaderIterDataFetcher"
        if loader is not None and is_fetched and loader._cursor.gave_last_batch:
            _count_as_ready(loop.epoch_loop.batch_progress, int(trainer.num_training_batches))
            loop.epoch_loop.batch_progress.is_last_batch = True

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if _ends_step(trainer, batch_idx + 1):
            self._note_step(trainer, batch_idx + 1)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        loop = checkpoint["loops"]["fit_loop"]
        batches = loop[_BATCHES]
        ready, processed = batches["current"]["ready"], batches["current"]["processed"]
        is_settled = ready == processed and _ends_step(trainer, ready)
        if self._stepped and (not is_settled or _is_over(_training_loader(trainer))):
            state, done, total = self._stepped
            loop["state_dict"]["combined_loader"] = [state]
            batches["total"] = dict.fromkeys(_STAGES, total)
            batches["current"] = dict.fromkeys(_STAGES, done)
            batches["is_last_batch"] = False
            _reopen(loop["epoch_progress"])
        elif self._stepped and not loop["state_dict"].get("combined_loader"):
            loop["state_dict"]["combined_loader"] = [self._stepped[0]]  # `validate` has dropped it.

    def _load(self, loop: Any, loader: BatchLoader) -> None:
        """Load the checkpoint's state where Lightning has not."""
        # It forgets to if `estimated_stepping_batches` has had the loader set up early.
        loop._load_combined_loader_states()
        # Between epochs it does not mean to, and the next epoch may then have any data.
        states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
        for state in states:
            with suppress(*([] if _goes_by_steps(loader) else [UsageError])):
                loader.load_state_dict(state)

    def _note_step(self, trainer: Any, batches: int) -> None:
        loader = _training_loader(trainer)
        total = trainer.fit_loop.epoch_loop.batch_progress.total.ready
        self._stepped = None if loader is None else (loader.state_dict(), batches, total)


class LightningCallback(ResumingCallback):
    """A callback that makes Lightning resume a `StreamingDataLoader` exactly, on any cluster.

        lightning.Trainer(callbacks=[shardfmt.LightningCallback()])

    It also hands the bounds of packed samples to the Hugging Face models inside the module.
    Its options are those of `StreamingDataLoader.load_state_dict`, for the checkpoint's state.

    A validation set that goes by steps gives the same batches each time.
    """

    def __init__(self, *, allow_changes: bool = False, earlier: Iterable[Dataset] = ()) -> None:
        super().__init__()
        self._changes = Changes(allow_changes=allow_changes, earlier=earlier)
        self._withheld: list[dict[str, Any]] = []
        """The checkpoint's state, which Lightning would load without the options."""
        self._hooks: ExitStack | None = None

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        loop = checkpoint.get("loops", {}).get("fit_loop")
        if loop and trainer.state.fn == "fit" and any(self._changes.values()):
            self._withheld = loop["state_dict"].pop("combined_loader", [])

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        _check_loader(trainer)
        super().on_train_start(trainer, pl_module)
        self._hook(pl_module, trainer.train_dataloader)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_validation_start(trainer, pl_module)
        self._hook(pl_module, trainer.val_dataloaders)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._hook(pl_module, trainer.test_dataloaders)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._hook(pl_module, trainer.predict_dataloaders)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._unhook()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._unhook()

    def _load(self, loop: Any, loader: BatchLoader) -> None:
        super()._load(loop, loader)
        while self._withheld:
            loader.load_state_dict(self._withheld.pop(), **self._changes)

    def _hook(self, module: Any, loaders: Any) -> None:
        for loader in _flattened(loaders):
            if self._hooks is None and isinstance(loader, BatchLoader):
                layout = loader._dataset._pipeline.layout
                self._hooks = keep_samples_apart(module, layout) if has_bounds(layout) else None

    def _unhook(self) -> None:
        if self._hooks is not None:
            self._hooks.close()
            self._hooks = None


def settle_epoch(loop: dict[str, Any]) -> None:
    """Make a fit loop's state from between two epochs say where training goes on.

    That is in the earlier epoch if it was stopped before its last batch, and else in the later.
    """
    epochs, batches = loop["epoch_progress"], loop[_BATCHES]
    is_between = epochs["current"]["processed"] == epochs["current"]["started"]
    states = loop["state_dict"].get("combined_loader", [])
    if not is_between or not any("plan_version" in state for state in states):
        return
    if batches["current"]["ready"] and not batches["is_last_batch"]:
        _reopen(epochs)
        return
    # Lightning may take the earlier epoch's batches for the later one's, and so skip that.
    batches.update(current=dict.fromkeys(_STAGES, 0), is_last_batch=False)
    for counts in epochs.values():
        counts.update(dict.fromkeys(_STAGES, counts["processed"]))


def _reopen(epochs: dict[str, dict[str, int]]) -> None:
    """Count the epoch that began last as unfinished."""
    for counts in epochs.values():
        begun = counts["started"]
        counts.update(ready=begun, processed=begun - 1, completed=begun - 1)


def _count_as_ready(progress: Any, batches: int) -> None:
    """Move Lightning's counts of the epoch's batches. How they differ tells it the latest hook."""
    shift = batches - progress.current.ready
    for stage in _STAGES:
        setattr(progress.current, stage, getattr(progress.current, stage) + shift)


def _batches_done(trainer: Any, loader: BatchLoader, progress: Any) -> int:
    """The count that leaves Lightning room for the batches left, and starts an optimiser step."""
    whole = int(trainer.num_training_batches)
    left = loader._dataset._share(loader._cursor.start).deal.steps
    if progress.is_last_batch or not left:
        return whole
    if whole < len(loader):  # limit_train_batches
        left = min(left, max(1, whole - progress.current.ready))
    return whole - left - (whole - left) % int(trainer.accumulate_grad_batches)


def _goes_by_steps(loader: Any) -> TypeGuard[BatchLoader]:
    return isinstance(loader, BatchLoader) and loader._dataset._pipeline.steps is not None


def _is_over(loader: BatchLoader | None) -> bool:
    """Whether a run by steps has had its last batch."""
    return _goes_by_steps(loader) and not loader._dataset._share(loader._cursor.start).deal.steps


def _ends_step(trainer: Any, batches: int) -> bool:
    """Whether the optimiser steps once an epoch has had this many batches."""
    return bool(batches % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch)


def _check_loader(trainer: Any) -> None:
    if (loader := _training_loader(trainer)) is None:
        found = ", ".join(type(each).__name__ for each in _flattened(trainer.train_dataloader))
        raise UsageError(
            f"LightningCallback needs one StreamingDataLoader to train on, but found: {found}. "
            "To train on several datasets, use shardfmt.Mix."
        )
    ranks, replicas = loader._dataset._ranks, trainer.distributed_sampler_kwargs
    if ranks == Ranks(None, None, 1) and replicas and replicas["num_replicas"] < trainer.world_size:
        raise UsageError(
            f"The dataset is shared among all {trainer.world_size} ranks, but Lightning's strategy "
            "needs the same batches on some. Pass the dataset its data-parallel group, as in "
            'data_parallel=trainer.strategy.device_mesh["data_parallel"].'
        )


def _training_loader(trainer: Any) -> BatchLoader | None:
    """The loader that Lightning trains on, if it has only one, and that is ours."""
    first, *others = _flattened(trainer.train_dataloader) or [None]
    return first if isinstance(first, BatchLoader) and not others else None


def _flattened(loaders: Any) -> list[Any]:
    """Lightning takes a loader, or lists and dicts of them."""
    if not isinstance(loaders, dict | list | tuple):
        return [loaders]
    groups = loaders.values() if isinstance(loaders, dict) else loaders
    return [loader for group in groups for loader in _flattened(group)]
