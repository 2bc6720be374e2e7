"""The loaders that `TrainerMixin` gives TRL's trainers of pairs and of prompts."""

import copy
import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

from shardfmt.errors import UsageError
from shardfmt.integrations.prepared import PreparedLoader
from shardfmt.integrations.trainer_loader import TrainerLoader
from shardfmt.integrations.trl_pairs import PairExamples
from shardfmt.integrations.trl_trainers import check_suits, kind_of
from shardfmt.plan.history import Position
from shardfmt.torch.dataset import RankDataset
from shardfmt.torch.ranks import Ranks


def own_loader(
    trainer: Any, dataset: RankDataset, batch_size: int, is_training: bool
) -> TrainerLoader | None:
    """The loader for one of TRL's trainers; None for `SFTTrainer`, which needs none of its own."""
    check_suits(trainer, dataset._pipeline)
    if (kind := kind_of(trainer)) == "tokens":
        return None
    loader = PromptLoader if kind == "prompts" else PairLoader
    return loader(trainer, dataset, batch_size, is_training)


class PairLoader(TrainerLoader):
    """Gives rows of pairs to the trainer's own collator, as the examples that it expects."""

    def __init__(
        self, trainer: Any, dataset: RankDataset, batch_size: int, is_training: bool
    ) -> None:
        self._example = PairExamples.for_trainer(trainer, trainer.args, dataset._pipeline)
        self._collator = trainer.data_collator
        super().__init__(
            trainer, dataset, batch_size, None, is_training=is_training, needs_labels=False
        )

    def gather(self, tensors: Any) -> Any:
        """A model's outputs are those of the chosen sequences, and then those of the rejected."""
        from accelerate.utils import recursively_apply

        of_rows = super().gather

        def of_sides(tensor: torch.Tensor) -> Any:
            is_loss = tensor.ndim == 1
            return of_rows(tensor) if is_loss else torch.cat(of_rows(list(tensor.chunk(2))))

        return recursively_apply(of_sides, tensors)

    def _finished(self, batch: Mapping[str, Any]) -> Any:
        rows = (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))
        examples = list(map(self._example, rows))
        if not self._is_training and self._real_rows:
            # A blank pair moves no gradient, but a copy of a real one moves a mean loss least.
            examples = list(islice(cycle(examples[: self._real_rows]), len(examples)))
        return self._collator(examples)


class PromptLoader(TrainerLoader):
    """The loader for GRPO and RLOO, which repeats prompts and batches as their own sampler does.

    The trainer expects each prompt once for each of its completions, in a run that may span
    several ranks. Those ranks read the same prompts, and each takes its part of the copies. It
    generates from the first of several equal batches, and trains on the results in the others.
    """

    def __init__(
        self, trainer: Any, dataset: RankDataset, batch_size: int, is_training: bool
    ) -> None:
        args, accelerator = trainer.args, trainer.accelerator
        if dataset._ranks != Ranks(None, None, 1) or trainer.get_tp_size() > 1:
            raise UsageError(
                f"{type(trainer).__name__} shares its prompts among all processes. Leave out "
                "tensor parallelism, and the dataset's rank, replication and data_parallel."
            )
        if is_training:
            self._copies, completions = (
                trainer.num_generations,
                batch_size * args.steps_per_generation,
            )
            self._repeats: int = trainer.num_iterations * args.steps_per_generation
        else:
            self._copies, completions, self._repeats = trainer.num_generations_eval, batch_size, 1
        self._sharers = self._copies // math.gcd(completions, self._copies)
        self._trainer = trainer if is_training else None
        self._before_batch: Position | None = None
        """The place before the latest batch, while that has repeats to come."""

        dataset = copy.copy(dataset)
        dataset._ranks = Ranks(accelerator.process_index, accelerator.num_processes, self._sharers)
        if is_training and dataset._cluster.tail == "pad":  # A short batch makes no whole steps.
            dataset._cluster = replace(dataset._cluster, tail="fill")
        prompts = completions * self._sharers // self._copies
        super().__init__(
            trainer, dataset, prompts, list, is_training=is_training, needs_labels=False
        )
        self.whole_epoch *= self._repeats

    def __iter__(self) -> Iterator[Any]:
        if self._trainer is not None:
            # Or it would take its place among the repeats from its steps, as if they were skipped.
            self._trainer._step, self._trainer._buffered_inputs = 0, []
        self._before_batch, before = None, self._cursor.start
        for batch in super().__iter__():
            is_last = self.end_of_dataloader
            for left in reversed(range(self._repeats)):
                self._before_batch = before if left else None
                self.end_of_dataloader = is_last and not left
                yield batch
            before = self._cursor.position

    def gather(self, tensors: Any) -> Any:
        """All ranks' values for the real prompts of the latest batch, one for each completion."""
        from accelerate.utils import recursively_apply

        assert self._step is not None
        share, turns = self._step
        prompts = turns % share.deal.ranks * share.deal.batch_size
        prompts += (turns - turns[0]) // share.deal.ranks
        places = (prompts[:, None] * self._copies + np.arange(self._copies)).ravel()
        return recursively_apply(lambda each: self._accelerator.gather(each)[places], tensors)

    @property
    def _position(self) -> Position:
        """A checkpoint holds no completions, so a batch that is not used up comes again."""
        return super()._position if self._before_batch is None else self._before_batch

    def _batches_after(self, position: Position) -> int:
        return super()._batches_after(position) * self._repeats

    def _twin(self) -> PreparedLoader:
        twin = super()._twin()
        vars(twin)["_trainer"] = None
        return twin

    def _kept_keys(self, trainer: Any) -> None:
        """Reward functions get all of a sample."""

    def _finished(self, batch: list[Any]) -> list[Any]:
        if self._is_training and self._real_rows < len(batch):
            warnings.warn(
                "The last batch of each epoch is filled up with copies of its own prompts, which "
                'are trained on. To drop that batch, as TRL does, pass tail="drop".',
                stacklevel=2,
            )
            batch = list(islice(cycle(batch[: self._real_rows or 1]), len(batch)))
        part = self._accelerator.process_index % self._sharers
        own = np.split(np.arange(len(batch)).repeat(self._copies), self._sharers)[part]
        return [copy.deepcopy(batch[place]) for place in own.tolist()]
