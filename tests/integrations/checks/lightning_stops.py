"""However Lightning stops and whenever it saves, the run goes on at the next untrained batch."""

import contextlib
import itertools
import pickle
from datetime import timedelta
from unittest import mock

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

import shardfmt
from shardfmt import LightningCallback, StreamingDataLoader, UsageError
from tests.integrations.checks import common
from tests.integrations.checks.common import dataset
from tests.integrations.checks.loops import lightning_trainer


class Counting(lightning.LightningModule):
    """Its weights count how often each sample's gradient has reached them."""

    def __init__(self):
        super().__init__()
        self.counts, self.seen = torch.nn.Parameter(torch.zeros(common.SAMPLES)), []

    def training_step(self, batch):
        self.seen += batch["__index__"].tolist()
        return -self.counts[batch["__index__"]].sum() * self.trainer.accumulate_grad_batches

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)


class AfterBatch(lightning.Callback):
    def __init__(self, number, action):
        self.left, self.action = number, action

    def on_train_batch_end(self, trainer, *_):
        self.left -= 1
        if self.left == 0:
            self.action(trainer)


class SavingEverywhere(lightning.Callback):
    def __init__(self, folder):
        self.folder, self.paths = folder, []

    def save(self, trainer, *_):
        if not trainer.sanity_checking:
            self.paths.append(self.folder / f"{len(self.paths)}.ckpt")
            trainer.save_checkpoint(self.paths[-1])

    on_train_epoch_start = on_train_batch_start = on_train_batch_end = save
    on_validation_end = on_train_epoch_end = save


def fit(folder, batch_size, *callbacks, checkpoint=None, **options):
    module, data = Counting(), dataset(folder, layout=None, batch_size=batch_size)
    trainer = lightning_trainer(*callbacks, devices=1, strategy="auto", **options)
    trainer.fit(module, StreamingDataLoader(data), [0], ckpt_path=checkpoint)
    return module


def stop(trainer):
    trainer.should_stop = True


def fail(trainer):
    raise InterruptedError


def ways_to_stop():
    """Callbacks and options that each stop a run after 3 batches."""
    timer = Timer(timedelta(hours=1))  # What max_time makes.
    late = AfterBatch(3, lambda _: timer.load_state_dict({"time_elapsed": {"train": 3600}}))
    return [([], {"max_steps": 3}), ([AfterBatch(3, stop)], {}), ([late, timer], {})]


def assert_every_stop_resumes(folder, *kinds):
    for number, (stoppers, options) in enumerate(ways_to_stop()):
        saver = ModelCheckpoint(folder / str(number), save_last=True)
        first = fit(folder, 2, *(kind() for kind in kinds), *stoppers, saver, **options)
        assert len(first.seen) == 6
        for size, steps in [(2, -1), (5, 99)]:
            callbacks, options = [kind() for kind in kinds], {"max_epochs": 1, "max_steps": steps}
            rest = fit(folder, size, *callbacks, checkpoint=saver.last_model_path, **options)
            assert sorted(first.seen + rest.seen) == common.ALL, (number, size)


def check_the_callback_resumes_after_max_steps_max_time_and_should_stop(folder):
    assert_every_stop_resumes(folder, LightningCallback)


def check_a_loader_alone_resumes_after_max_steps_max_time_and_should_stop(folder):
    assert_every_stop_resumes(folder)


def check_loaders_side_by_side_resume_after_a_stop(folder):
    class Pairs(Counting):
        def training_step(self, batch):
            return super().training_step(batch[1])

    saver, seen = ModelCheckpoint(folder, save_last=True), []
    for options in ({"max_steps": 3}, {"max_epochs": 1}):
        loaders = [StreamingDataLoader(dataset(folder, layout=None, seed=n)) for n in range(2)]
        module, trainer = Pairs(), lightning_trainer(saver, devices=1, strategy="auto", **options)
        trainer.fit(module, loaders, ckpt_path=saver.last_model_path or None)
        seen += module.seen
    assert sorted(seen) == common.ALL


def check_the_callback_reads_no_call_stack(folder):
    with mock.patch("shardfmt.integrations.autodetect.callers.frames", list):
        assert_every_stop_resumes(folder, LightningCallback)
        saver = ModelCheckpoint(folder / "epochs")
        fit(folder, 5, LightningCallback(), saver, max_epochs=1)
        second = fit(folder, 5, LightningCallback(), checkpoint=saver.best_model_path).seen
        assert second == fit(folder, 5, LightningCallback()).seen[common.SAMPLES :]


def check_a_run_that_estimates_its_steps_resumes(folder):
    def configure_optimizers(module):
        assert module.trainer.estimated_stepping_batches > 0
        return torch.optim.SGD(module.parameters(), 1)

    with mock.patch.object(Counting, "configure_optimizers", configure_optimizers):
        assert_every_stop_resumes(folder / "told", LightningCallback)
        assert_every_stop_resumes(folder / "found")


def check_the_callback_resumes_from_every_hook_with_each_gradient_once(folder):
    options = {"accumulate_grad_batches": 2, "val_check_interval": 0.5}
    saving = SavingEverywhere(folder)
    fit(folder, 5, saving, LightningCallback(), **options)
    others = itertools.cycle([(2, -1), (5, 99), (11, -1), (3, 99), (5, -1), (11, 99), (2, 99)])
    for path in saving.paths:
        for size, steps in itertools.islice(others, 2):
            resumed = fit(
                folder, size, LightningCallback(), checkpoint=path, max_steps=steps, **options
            )
            assert resumed.counts.tolist() == [2] * common.SAMPLES, (path, size, steps)


def check_the_callback_repeats_only_what_a_stop_or_an_error_kept_from_the_weights(folder):
    for action, batches in [(stop, 1), (stop, 3), (fail, 3)]:
        saver = ModelCheckpoint(folder / f"{action.__name__}{batches}", save_last=True)
        saver.save_on_exception, saver._last_global_step_saved = True, -1
        callbacks = LightningCallback(), AfterBatch(batches, action), saver
        with contextlib.suppress(InterruptedError):
            fit(folder, 2, *callbacks, accumulate_grad_batches=2)
        resumed = fit(folder, 3, LightningCallback(), checkpoint=saver.last_model_path)
        assert resumed.counts.tolist() == [2] * common.SAMPLES


def check_the_callback_keeps_to_limit_train_batches(folder):
    saver, options = ModelCheckpoint(folder, save_last=True), {"limit_train_batches": 4}
    whole = fit(folder, 2, LightningCallback(), **options)
    first = fit(folder, 2, LightningCallback(), saver, max_steps=3, **options)
    rest = fit(folder, 2, LightningCallback(), checkpoint=saver.last_model_path, **options)
    assert first.seen + rest.seen == whole.seen


def check_the_callback_survives_spawning_and_refuses_another_loader(folder):
    callback = pickle.loads(pickle.dumps(shardfmt.LightningCallback()))
    assert isinstance(callback, LightningCallback) and isinstance(callback, lightning.Callback)
    trainer = lightning_trainer(callback, devices=1, strategy="auto")
    with pytest.raises(UsageError, match="needs one StreamingDataLoader"):
        trainer.fit(Counting(), DataLoader(dataset(folder, layout=None), 2))


def check_a_stopped_run_that_is_validated_before_it_is_saved_resumes(folder):
    module, data = Counting(), dataset(folder, layout=None, batch_size=4)
    trainer = lightning_trainer(LightningCallback(), devices=1, strategy="auto", max_steps=2)
    trainer.fit(module, StreamingDataLoader(data))
    trainer.validate(module, [0], verbose=False)
    trainer.save_checkpoint(folder / "last.ckpt")
    resumed = fit(folder, 4, LightningCallback(), checkpoint=folder / "last.ckpt")
    assert resumed.counts.tolist() == [2] * common.SAMPLES


def check_the_learning_rate_finder_works(folder):
    module, data = Counting(), dataset(folder, layout=None, batch_size=4)
    module.lr = 1
    trainer = lightning_trainer(devices=1, strategy="auto", default_root_dir=folder)
    options = {"num_training": 4, "update_attr": False, "early_stop_threshold": None}
    found = Tuner(trainer).lr_find(module, StreamingDataLoader(data), **options)
    assert len(found.results["lr"]) == 4


class Accumulating(Counting):
    """It notes the batches in each optimiser step, and its validations."""

    def __init__(self):
        super().__init__()
        self.steps, self.pending, self.validations = [], 0, 0

    def training_step(self, batch):
        self.pending += 1
        return super().training_step(batch)

    def on_before_optimizer_step(self, optimizer):
        self.steps, self.pending = [*self.steps, self.pending], 0

    def on_validation_end(self):
        self.validations += not self.trainer.sanity_checking


def accumulate(folder, *callbacks, checkpoint=None, batch_size=1, steps=None, **options):
    data = dataset(folder, layout=None, batch_size=batch_size, steps=steps)
    options |= {"devices": 1, "strategy": "auto", "accumulate_grad_batches": 4}
    trainer = lightning_trainer(LightningCallback(), *callbacks, **options)
    trainer.fit(module := Accumulating(), StreamingDataLoader(data), [0], ckpt_path=checkpoint)
    return module


def whole_steps(batches):
    return [4] * (batches // 4) + [batches % 4] * bool(batches % 4)


def check_the_last_batch_is_stepped_on_and_validated_after_a_skip_and_a_resume(folder):
    skip = AfterBatch(4, lambda trainer: trainer.train_dataloader.skip(1))
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = accumulate(folder, skip, saver)
    assert whole.steps == whole_steps(common.SAMPLES - 1) + whole_steps(common.SAMPLES)
    assert whole.validations == 2
    resumed = accumulate(folder, checkpoint=folder / "step=2.ckpt")
    assert (resumed.steps, resumed.validations) == (whole.steps[2:], 2)
    assert torch.equal(resumed.counts, whole.counts)


def check_a_run_by_steps_that_ends_within_a_short_epoch_is_stepped_on(folder):
    assert accumulate(folder, steps=15, limit_train_batches=8).steps == [4, 4, 4, 3]


def check_a_resume_with_another_batch_size_starts_with_a_whole_step(folder):
    saver = ModelCheckpoint(folder, save_last=True)
    accumulate(folder, saver, max_steps=1)
    for size in (2, 3):
        resumed = accumulate(folder, checkpoint=folder / "last.ckpt", batch_size=size, max_epochs=1)
        assert resumed.steps == whole_steps(-(-(common.SAMPLES - 4) // size))
        assert resumed.validations == 1
