"""`TrainerMixin`: the way into Hugging Face's Trainer, and into TRL's trainers."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from shardfmt.errors import UsageError
from shardfmt.integrations.changes import Changes
from shardfmt.integrations.trainer_loader import TrainerLoader
from shardfmt.models.bounds import keep_samples_apart
from shardfmt.models.releases import release_of, spelled
from shardfmt.read.dataset import Dataset
from shardfmt.torch.dataset import RankDataset

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer

    from shardfmt.integrations.trainer_run import TrainerRun
else:
    _Trainer = object  # The user's class supplies the trainer, so nothing here imports one.

_OLDEST = (4, 57)
_ARGUMENTS = ("model", "args", "data_collator", "train_dataset", "eval_dataset")
"""The first arguments of both trainers."""


class TrainerMixin(_Trainer):  # type: ignore[misc]
    """A base class that lets Trainer and TRL's trainers take a `StreamingDataset`.

        class Trainer(shardfmt.TrainerMixin, transformers.Trainer): ...

    Each checkpoint holds the stream's place, and resumes there on any number of processes, with
    any batch size. The model gets the bounds of packed samples, whatever its attention kernel.
    The workers are those of the trainer's arguments, and so are the batch sizes, except under a
    `Budget`. Other datasets are left to the trainer.

    The `train_dataloader` that callbacks are given has a place of its own, so they may read it.
    """

    train_dataset: Any
    eval_dataset: Any
    _shardfmt_run: "TrainerRun | None" = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        earlier = cls.__mro__[: cls.__mro__.index(TrainerMixin)]
        if any(each.__module__ == "transformers.trainer" for each in earlier):
            raise UsageError(
                f"The mixin must come first: class {cls.__name__}(shardfmt.TrainerMixin, Trainer)."
            )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if (found := release_of("transformers")) and found < _OLDEST:
            raise UsageError(
                f"TrainerMixin needs transformers {spelled(_OLDEST)} or later, but this is "
                f"{spelled(found)}. Upgrade it, or give a plain Trainer dataset.as_map()."
            )
        self._is_trl = any(each.__module__.startswith("trl.") for each in type(self).__mro__)
        super().__init__(
            *map(self._accepted, args), **{k: self._accepted(v) for k, v in kwargs.items()}
        )
        self.train_dataset = _streams(self.train_dataset)
        self.eval_dataset = _streams(self.eval_dataset)
        given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
        self._default_collator = None if given.get("data_collator") else self.data_collator

    def train(
        self,
        resume_from_checkpoint: Any = None,
        *args: Any,
        allow_changes: bool = False,
        earlier: Iterable[Dataset] = (),
        **kwargs: Any,
    ) -> Any:
        """Train as Trainer does. The added options are `StreamingDataLoader.load_state_dict`'s."""
        if not isinstance(self.train_dataset, RankDataset):
            return super().train(resume_from_checkpoint, *args, **kwargs)
        from transformers.trainer_utils import get_last_checkpoint

        from shardfmt.integrations import trainer_state
        from shardfmt.integrations.trainer_run import TrainerRun

        checkpoint = resume_from_checkpoint or None
        if checkpoint is True:  # If there is none, Trainer says so.
            checkpoint = get_last_checkpoint(self.args.output_dir)
        changes = Changes(allow_changes=allow_changes, earlier=earlier)
        run = self._shardfmt_run = TrainerRun(self.args, checkpoint, changes, self.callback_handler)
        trainer_state.add_callback(self, run)
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self.args.ignore_data_skip = run.ignores_data_skip
            self.remove_callback(run)
            self._shardfmt_run = None
            run.hooks.close()

    def set_initial_training_values(self, args: Any, dataloader: Any, *others: Any) -> Any:
        epochs, *values, max_steps = super().set_initial_training_values(args, dataloader, *others)
        if self._shardfmt_run is not None:
            if not isinstance(dataloader, TrainerLoader):
                raise UsageError(
                    "TrainerMixin can save the stream's place only from its own loader. Have "
                    "get_train_dataloader return what super().get_train_dataloader() gives."
                )
            epochs, max_steps = self._shardfmt_run.start(dataloader, args, max_steps)
            args.ignore_data_skip = True
        return epochs, *values, max_steps

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, RankDataset):
            return super().get_train_dataloader()
        sharers = self.accelerator.num_processes if self.accelerator.split_batches else 1
        if self._train_batch_size % sharers:
            raise UsageError(
                f"With split_batches, the batch size must be a multiple of the {sharers} "
                f"processes, but it is {self._train_batch_size}."
            )
        return self._streaming_loader(self.train_dataset, self._train_batch_size // sharers, True)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = _streams(self.eval_dataset[dataset] if isinstance(dataset, str) else dataset)
        if not isinstance(dataset, RankDataset):
            return super().get_eval_dataloader(eval_dataset)
        return self._streaming_loader(dataset, self.args.eval_batch_size, False)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, RankDataset):
            return super().get_test_dataloader(test_dataset)
        blend = test_dataset._pipeline.blend
        if blend.rules.reorders and not (blend.rules.shares_rows or blend.order.shuffle):
            warnings.warn(
                "A Budget and group_by_length sort the samples by length, so the predictions are "
                "not in the dataset's order. To match them with it, predict without those.",
                stacklevel=3,
            )
        return self._streaming_loader(test_dataset, self.args.eval_batch_size, False)

    def num_examples(self, dataloader: Any) -> Any:
        if isinstance(dataloader, TrainerLoader):
            return dataloader.rows
        return super().num_examples(dataloader)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().evaluate(self._accepted(eval_dataset), *args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, TrainerLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        # Each real row counts with its batch's loss, so that must be a mean over its batch alone.
        averages = self.args.average_tokens_across_devices
        self.args.average_tokens_across_devices = False
        batch_size = self.args.per_device_eval_batch_size
        if dataloader._dataset._pipeline.budget is not None:  # Trainer repeats each loss by it.
            self.args.per_device_eval_batch_size = 1
        self.gather_function = dataloader.gather
        try:
            with keep_samples_apart(self.model, dataloader._layout):
                return super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.args.average_tokens_across_devices = averages
            self.args.per_device_eval_batch_size = batch_size
            self.gather_function = self.accelerator.gather_for_metrics

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """Skip TRL's tokenising and packing for a stream, whose layout has done both."""
        if isinstance(_streams(dataset), RankDataset):
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def _accepted(self, argument: Any) -> Any:
        """An argument as the trainer accepts it. TRL takes only a `datasets.Dataset`."""

        def stand_in(dataset: Any) -> Any:
            if not (self._is_trl and isinstance(dataset, RankDataset)):
                return dataset
            from shardfmt.integrations.trl import TrlStandIn

            return TrlStandIn(dataset, self)

        return _each_dataset(stand_in, argument)

    def _streaming_loader(
        self, dataset: RankDataset, batch_size: int, is_training: bool
    ) -> TrainerLoader:
        if self._is_trl:
            from shardfmt.integrations.trl_loaders import own_loader

            if (loader := own_loader(self, dataset, batch_size, is_training)) is not None:
                return loader
        # A layout's batches are whole. The trainer's own choice of collator could only spoil them.
        is_whole = dataset._pipeline.layout and self.data_collator is self._default_collator
        collator = None if is_whole else self.data_collator
        return TrainerLoader(
            self, dataset, batch_size, collator, is_training=is_training, needs_labels=self._is_trl
        )


def _streams(argument: Any) -> Any:
    """The argument, with each of TRL's stand-ins replaced by its `StreamingDataset`."""
    return _each_dataset(lambda each: getattr(each, "_shardfmt_stream", each), argument)


def _each_dataset(change: Callable[[Any], Any], argument: Any) -> Any:
    """Change a dataset, or each in a dict of them. A dict in which nothing changes stays itself."""
    if not isinstance(argument, Mapping):
        return change(argument)
    changed = {name: change(each) for name, each in argument.items()}
    return argument if all(changed[name] is each for name, each in argument.items()) else changed
