"""`AccelerateLoader`: the way into a loop that is written with Accelerate."""

import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

from shardfmt.errors import UsageError
from shardfmt.integrations.changes import Changes
from shardfmt.integrations.prepared import PreparedLoader, for_accelerator
from shardfmt.models.bounds import keep_samples_apart
from shardfmt.plan.cluster import Share
from shardfmt.read.dataset import Dataset
from shardfmt.torch.dataset import RankDataset


class AccelerateLoader(PreparedLoader):
    """A streaming loader for Accelerate, in place of `accelerator.prepare(DataLoader(...))`.

    `accelerator.save_state` saves its place, and `load_state` resumes there on any number of
    processes. The Hugging Face models that the accelerator has prepared get the bounds of packed
    samples. Each whole pass moves to the next epoch.

    It puts each batch on the device, and has `accelerator.accumulate` end a step with the epoch's
    last batch. The models' hooks last as long as the loader.

    Args:
        resumes: Pass False for an evaluation set, to keep its place out of the checkpoints.
        allow_changes: With `earlier`, the options by which `load_state` loads the place. See
            `StreamingDataLoader.load_state_dict`.
        **loader_options: Those of `StreamingDataLoader`.
    """

    def __init__(
        self,
        accelerator: Any,
        dataset: RankDataset,
        *,
        resumes: bool = True,
        allow_changes: bool = False,
        earlier: Iterable[Dataset] = (),
        **loader_options: Any,
    ) -> None:
        if not isinstance(dataset, RankDataset):
            raise UsageError(
                f"AccelerateLoader needs a StreamingDataset, not a {type(dataset).__name__}."
            )
        super().__init__(accelerator, for_accelerator(dataset, accelerator), **loader_options)
        self._stepped = self._position
        """The place after the last batch whose gradient has reached the weights."""
        self._changes = Changes(allow_changes=allow_changes, earlier=earlier)
        self._hooked: weakref.WeakSet[Any] = weakref.WeakSet()
        if resumes:
            accelerator.register_for_checkpointing(self)

    @property
    def epoch(self) -> int:
        """The epoch of the next pass. After `load_state`, start your loop over epochs here."""
        return self._cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Naming the epoch of a loaded state keeps its place."""
        self._loader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last optimiser step, as a `StreamingDataLoader`'s state.

        A checkpoint holds no gradients, so batches that have only been accumulated come again.
        """
        return self._saved(self._position if self._accelerator.sync_gradients else self._stepped)

    def load_state_dict(
        self,
        state: Mapping[str, Any],
        *,
        allow_changes: bool = False,
        earlier: Iterable[Dataset] = (),
    ) -> None:
        """Resume from a state. Options that are left out are as the loader was made."""
        changes = Changes(
            allow_changes=allow_changes or self._changes["allow_changes"],
            earlier=earlier or self._changes["earlier"],
        )
        self._load(state, changes)
        self._stepped = self._position
        # Accelerate restores its count of accumulated batches, but not on ranks that are new.
        self._accelerator.step = 0

    def skip(self, steps: int) -> None:
        """Pass over the next batches without reading them, as in `StreamingDataLoader`."""
        self._loader.skip(steps)

    def samples_at(
        self, step: int, *, rank: int | None = None, earlier: Iterable[Dataset] = ()
    ) -> list[dict[str, Any]]:
        """The samples in a step, as in `StreamingDataLoader`. A step is always one batch."""
        return self._loader.samples_at(step, rank=rank, earlier=earlier or self._changes["earlier"])

    def __len__(self) -> int:
        """The batches in a whole epoch, or in the whole run by steps, on every rank."""
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for model in self._accelerator._models:
            if model not in self._hooked:
                self._hooked.add(model)
                hooks = keep_samples_apart(model, self._layout)
                # Not only for the pass: a loop may fetch several batches before it runs them.
                weakref.finalize(self, hooks.close)
        return super().__iter__()

    @property
    def dataset(self) -> NoReturn:
        """An error, since `skip_first_batches` would build a torch loader round it."""
        raise AttributeError(
            "An AccelerateLoader has no dataset to build another loader from. It needs no "
            "skip_first_batches: accelerator.load_state moves it to the next batch."
        )

    @property
    def remainder(self) -> int:  # type: ignore[override]
        """Always 0. `gather_for_metrics` asks for it, and gets a warning if there is filler."""
        share, turns = self._step or (None, ())
        if share and len(turns) < share.deal.ranks * self._rows:
            warnings.warn(
                "gather_for_metrics cannot leave out the filler of an epoch's last batch. For "
                "values of single rows, call the AccelerateLoader's gather instead.",
                stacklevel=4,
            )
        return 0

    def _pass_state(self) -> dict[str, Any]:
        return super()._pass_state() | {"_stepped": self._stepped}

    def _note_step(self, share: Share, step: int) -> None:
        if self._accelerator.sync_gradients:
            self._stepped = share.position_after(step)
        super()._note_step(share, step)
