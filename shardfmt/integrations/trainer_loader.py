"""The loader that `TrainerMixin` gives Trainer: what goes into its batches, and what stays out."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from shardfmt.batch.columns import BUILT
from shardfmt.batch.labels import STARTS
from shardfmt.errors import UsageError
from shardfmt.format.label_columns import IGNORE
from shardfmt.integrations.loss_needs import LossNeeds
from shardfmt.integrations.prepared import PreparedLoader, for_accelerator
from shardfmt.plan.history import Position
from shardfmt.torch.attention import BOUNDS, MEANT_TO_MIX, has_bounds
from shardfmt.torch.dataset import RankDataset

Collator = Callable[[list[Any]], Any]


class TrainerLoader(PreparedLoader):
    """The loader for a Trainer, from which it takes its batch size, its ranks and its workers.

    Args:
        collator: None where a layout's batches go to the model as they are.
        needs_labels: Whether to label every token of rows that have no labels, as TRL does.
    """

    def __init__(
        self,
        trainer: Any,
        dataset: RankDataset,
        batch_size: int,
        collator: Collator | None,
        *,
        is_training: bool,
        needs_labels: bool,
    ) -> None:
        args = trainer.args
        self._is_training, self._needs_labels = is_training, needs_labels
        self._keys = self._kept_keys(trainer)
        self._is_collated = collator is not None
        self._loss = LossNeeds.of(trainer)
        if is_training and not self._is_collated and dataset._transform.function is None:
            self._loss.check(dataset._pipeline)
        tail = "drop" if args.dataloader_drop_last else dataset._cluster.tail
        budget = dataset._pipeline.budget
        cluster = {"batch_size": 1 if budget else batch_size, "tail": tail}
        super().__init__(
            trainer.accelerator,
            for_accelerator(dataset, trainer.accelerator, trainer.get_tp_size(), **cluster),
            collate_fn=collator and _Collating(collator, self._keys),
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
            persistent_workers=args.dataloader_persistent_workers and is_training,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
            # For the workers' seeds. The global generator must stay as a checkpoint restores it.
            generator=torch.Generator().manual_seed(args.seed + args.process_index),
        )
        self._cursor.load(Position())
        self.rows = self._dataset._share(Position()).deal.end
        """The real rows of all ranks in an epoch."""
        if budget is not None:
            blend = dataset._pipeline.blend
            self.rows = blend.total([plan.kept_samples for plan in blend.plans])
        self.whole_epoch = len(self._loader)
        if is_training and not self.whole_epoch:
            raise UsageError(
                f"The training set has {dataset._pipeline.blend.rows} rows, which make no batch. "
                'Leave out tail="drop" and dataloader_drop_last, or take smaller batches.'
            )

    def __len__(self) -> int:
        """The batches of the next pass, which are fewer than an epoch's after resuming."""
        return self._batches_after(self._cursor.start)

    def _kept_keys(self, trainer: Any) -> frozenset[str] | None:
        """The keys of a row that the trainer is to get; None for all."""
        return _model_keys(trainer) if trainer.args.remove_unused_columns else None

    def _finished(self, batch: Any) -> Any:
        if isinstance(batch, Mapping):
            if not self._is_collated:
                batch = self._for_model(batch)
            if has_bounds(self._layout) and not batch.keys() & {"position_ids", *BOUNDS}:
                raise UsageError(
                    "The collator drops position_ids, or the model's forward cannot take them, so "
                    "packed samples would attend to each other. Keep them, or use Pad. "
                    + MEANT_TO_MIX
                )
        if self._dataset._pipeline.budget is not None:
            from transformers.trainer_pt_utils import find_batch_size

            self._budgeted_rows = find_batch_size(batch) or 1
        return self._without_filler(batch)

    def _gather_uneven(self, tensor: torch.Tensor) -> torch.Tensor:
        """A batch's one loss counts for each of its rows."""
        is_loss = tensor.shape == (1,)
        return super()._gather_uneven(tensor.repeat(self._budgeted_rows) if is_loss else tensor)

    def _for_model(self, batch: Mapping[str, Any]) -> Any:
        """What Trainer's default collator would make of a layout's rows."""
        kept = dict(batch)
        if "label" in kept:
            kept.setdefault("labels", kept.pop("label"))
        if self._needs_labels and "labels" not in kept:
            if "attention_mask" not in kept:
                raise UsageError("SFTTrainer needs 'labels'. Add them to the layout's keys.")
            kept["labels"] = kept["input_ids"].masked_fill(kept["attention_mask"] == 0, IGNORE)
        if self._loss.decoder_inputs and "labels" in kept and "decoder_input_ids" not in kept:
            kept["decoder_input_ids"] = self._loss.decoder_inputs(labels=kept["labels"])
        return _only(self._keys, kept)

    def _without_filler(self, batch: Any) -> Any:
        """The batch without its filler, which comes last, unless its tokens' labels are -100.

        A row's own label of -100 is not enough: only cross-entropy skips it.
        """
        rows, real = self._rows, self._real_rows
        is_marked = self._dataset._pipeline.filler_is_ignored
        if real == rows or (is_marked and not _has_labels_of_rows(batch)):
            return batch
        columns = batch.values() if isinstance(batch, Mapping) else [None]
        if real and all(_has_rows(column, rows) for column in columns):
            return {key: column[:real] for key, column in batch.items()}
        if self._is_training and (self._loss.counts_every_label or not is_marked):
            what = "a row whose target is -100" if is_marked else "a copy of a sample"
            warnings.warn(
                f"Trainer will train on {what}. It fills a batch that it cannot be left out of, "
                'and has no label that the loss ignores. Pass tail="drop".',
                stacklevel=2,
            )
        return batch


@dataclass(frozen=True)
class _Collating:
    """A collator that gets only the keys that the model takes, as under Trainer itself."""

    data_collator: Collator
    keys: frozenset[str] | None

    def __call__(self, rows: list[Any]) -> Any:
        return self.data_collator([_only(self.keys, row) for row in rows])


def _model_keys(trainer: Any) -> frozenset[str]:
    """The keys that `remove_unused_columns` keeps. Unlike Trainer, it keeps a layout's bounds."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    model = getattr(model, "_orig_mod", model)  # Compiled.
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT.
    parameters = inspect.signature(model.forward).parameters
    keys = {*parameters, "label", "label_ids", STARTS, *trainer.label_names}
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        keys |= {*BUILT, *BOUNDS}
    return frozenset(keys)


def _only(keys: frozenset[str] | None, values: Any) -> Any:
    if keys is None or not isinstance(values, Mapping):
        return values
    return {key: value for key, value in values.items() if key in keys}


def _has_labels_of_rows(batch: Any) -> bool:
    """Whether a batch's labels are other than one for each token."""
    pair = [batch.get(key) for key in ("labels", "input_ids")] if isinstance(batch, Mapping) else []
    return len({each.shape for each in pair if isinstance(each, torch.Tensor)}) > 1


def _has_rows(column: Any, rows: int) -> bool:
    if isinstance(column, torch.Tensor):
        return column.shape[:1] == (rows,)
    return isinstance(column, list) and len(column) == rows
