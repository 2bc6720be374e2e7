"""A run by steps ends on 2 processes, and goes on further on 1 with a changed recipe.

Each check runs on both in turn, in the same folder. The two parts take each sample once.
"""

import json
from functools import partial

import pytest
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint

import shardfmt
from shardfmt import LightningCallback, Pad, StreamingDataLoader, UsageError
from tests.integrations.checks import common
from tests.integrations.checks.common import arguments, dataset, llama
from tests.integrations.checks.loops import Module, lightning_trainer
from tests.integrations.checks.resizing import assert_each_sample_once_an_epoch

KEYS = ["input_ids", "attention_mask", "labels"]
FIRST_STEPS, ALL_STEPS = 2, 8


def is_first_part():
    return dist.get_world_size() == 2


def run_of(folder):
    if is_first_part():
        return dataset(folder, layout=Pad(8, keys=KEYS), steps=FIRST_STEPS)
    return dataset(folder, layout=Pad(12, keys=KEYS), steps=ALL_STEPS)


def assert_no_sample_twice(folder, batches):
    """`batches` are this rank's. Those of the first part are kept in the folder."""
    ranks = common.gathered([n for tokens in batches for n in common.samples_in(tokens)])
    seen, kept = [n for rank in ranks for n in rank], folder / "seen.json"
    if not is_first_part():
        seen += json.loads(kept.read_text())
    elif dist.get_rank() == 0:
        kept.write_text(json.dumps(seen))
    assert len(seen) == len(set(seen)) == (8 if is_first_part() else 20), seen


def check_trainer(folder):
    seen = common.watch(model := llama())
    args = partial(arguments, folder, gradient_accumulation_steps=2, save_strategy="steps")
    trainer = common.Trainer(model, args(), train_dataset=run_of(folder))
    if is_first_part():
        trainer.train()
    else:
        with pytest.raises(UsageError, match=r"(?s)allow_changes.*trainer\.train"):
            trainer.train(True)
        too_long = common.Trainer(model, args(max_steps=5), train_dataset=run_of(folder))
        with pytest.raises(UsageError, match="last for only 4"):
            too_long.train(True, allow_changes=True)
        trainer.train(True, allow_changes=True)
    steps = trainer.train_dataset._pipeline.steps
    assert (trainer.state.global_step, trainer.state.epoch) == (steps // 2, 1)
    assert_no_sample_twice(folder, seen)


def check_a_plain_trainer_goes_through_a_run_once(folder):
    data = dataset(folder, layout=Pad(8, keys=KEYS), steps=3)
    with pytest.raises(UsageError, match="through this run by steps 2 times"):
        common.OwnLoader(llama(), arguments(folder), train_dataset=data).train()
    if is_first_part():
        return

    def train(steps, checkpoint=None):
        seen = common.watch(model := llama())
        args = arguments(folder, num_train_epochs=1, save_strategy="steps")
        data = dataset(folder, layout=Pad(8, keys=KEYS), steps=steps)
        transformers.Trainer(model, args, train_dataset=data).train(checkpoint)
        return [n for tokens in seen for n in common.samples_in(tokens)]

    seen = train(3) + train(5, True)
    assert len(seen) == len(set(seen)) == 10


def check_accelerate(folder):
    accelerator = Accelerator(cpu=True)
    loader = shardfmt.AccelerateLoader(accelerator, run_of(folder), allow_changes=True)
    if is_first_part():
        seen = [batch["input_ids"] for batch in loader]
        accelerator.save_state(folder / "saved")
    else:
        accelerator.load_state(folder / "saved")
        seen = [next(iter(loader))["input_ids"], *(batch["input_ids"] for batch in loader)]
        accelerator.load_state(folder / "saved")
        ends = []
        for _ in loader:
            ends.append(loader.end_of_dataloader)
            loader.skip(4 * (len(ends) == 1))
        assert ends == [False, True]
        assert [each["index"] for each in loader.samples_at(2)] == common.samples_in(seen[0])
    assert (list(loader), loader.epoch) == ([], 0)
    assert_no_sample_twice(folder, seen)


class Validated(Module):
    def __init__(self):
        super().__init__()
        self.validated = []

    def validation_step(self, batch):
        self.validated.append(batch["__index__"].tolist())


def check_lightning(folder):
    module, first = Validated(), is_first_part()
    callbacks = LightningCallback(allow_changes=True), ModelCheckpoint(folder, "last")
    cluster = {} if first else {"devices": 1, "strategy": "auto", "val_check_interval": 4}
    trainer = lightning_trainer(*callbacks, max_epochs=-1 if first else 1, **cluster)
    validation = StreamingDataLoader(dataset(folder, layout=None, steps=2))
    loader, checkpoint = StreamingDataLoader(run_of(folder)), folder / "last.ckpt"
    trainer.fit(module, loader, validation, ckpt_path=None if first else checkpoint)
    assert trainer.global_step == len(loader)
    assert module.validated[-4:] == module.validated[:2] * 2
    assert_no_sample_twice(folder, module.seen)


def check_lightnings_short_epochs_go_on_through_a_run(folder):
    class Reloading(Module):
        def train_dataloader(self):
            return StreamingDataLoader(dataset(folder, layout=Pad(8, keys=KEYS), steps=5))

    cluster = {} if is_first_part() else {"devices": 1, "strategy": "auto"}
    options = {"limit_train_batches": 2, "reload_dataloaders_every_n_epochs": 1, **cluster}
    seen = []
    for epochs, checkpoint in ((1, None), (9, folder / "last.ckpt")):
        saver = ModelCheckpoint(folder, "last", enable_version_counter=False)
        trainer = lightning_trainer(saver, max_epochs=epochs, **options)
        trainer.fit(module := Reloading(), ckpt_path=checkpoint)
        seen += [tokens.tolist() for tokens in module.seen]
    assert seen == [batch["input_ids"].tolist() for batch in module.train_dataloader()]


def changed_epochs(folder):
    """A run by epochs, whose rows and seed change in mid-epoch."""
    length, seed = (8, 0) if is_first_part() else (12, 1)
    return dataset(folder, layout=Pad(length, keys=KEYS), seed=seed)


def check_trainer_takes_changes_within_an_epoch(folder):
    seen, callbacks = common.watch(model := llama()), [common.StopAt(2)] * is_first_part()
    data = changed_epochs(folder)
    trainer = common.Trainer(model, arguments(folder), train_dataset=data, callbacks=callbacks)
    trainer.train(not is_first_part(), allow_changes=True)
    assert_each_sample_once_an_epoch(folder, seen)


def check_lightning_takes_changes_within_an_epoch(folder):
    module, first = Module(), is_first_part()
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2 * first)
    options = {"max_steps": 2} if first else {"devices": 1, "strategy": "auto"}
    trainer = lightning_trainer(LightningCallback(allow_changes=True), saver, **options)
    loader = StreamingDataLoader(changed_epochs(folder))
    trainer.fit(module, loader, ckpt_path=None if first else folder / "step=2.ckpt")
    assert_each_sample_once_an_epoch(folder, module.seen)
