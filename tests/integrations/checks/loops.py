"""Accelerate, Lightning and torchdata, where the user writes the step."""

import copy

import lightning
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import shardfmt
from shardfmt import Pad, StreamingDataLoader
from tests.integrations.checks import common
from tests.integrations.checks.common import assert_resumed, dataset, gathered, llama
from tests.support import plain

CAUSAL = Pad(keys=["input_ids", "attention_mask", "labels"], with_index=True)


def loss_of(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    count = shardfmt.global_count(batch["labels"])
    return shardfmt.lm_loss(logits, batch["labels"], label_count=count)


def step(model, batch):
    loss_of(model, batch).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.zero_grad()


def check_accelerate_resumes(folder):
    saved = {}

    def run(stop):
        accelerator, model = Accelerator(cpu=True), llama()
        seen, done = common.watch(model), stop or 0
        if stop:
            model.load_state_dict(saved[stop])
        view = dataset(folder, layout=CAUSAL).as_map()
        shared, loader = accelerator.prepare(model, DataLoader(view, batch_size=2))
        for epoch in range(done // len(loader), 2):
            loader.set_epoch(epoch)
            for batch in accelerator.skip_first_batches(loader, done % len(loader)):
                step(shared, batch)
                done += 1
                saved.setdefault(done, copy.deepcopy(model.state_dict()))
        return common.weights(model), seen

    assert_resumed(run, 2, 6, 8)


def check_accelerates_stateful_loader_resumes_a_view(folder):
    def prepared():
        config = DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator = Accelerator(cpu=True, dataloader_config=config)
        loader = accelerator.prepare(DataLoader(dataset(folder).as_map(), batch_size=2))
        loader.set_epoch(1)
        return loader

    stopped, resumed = prepared(), prepared()
    batches = iter(stopped)
    before = [next(batches), next(batches)]
    resumed.load_state_dict(stopped.state_dict())
    list(batches)
    assert gathered(plain([*before, *resumed]) == plain(list(prepared()))) == [True, True]


def check_a_prepared_loader_moves_to_the_next_epoch_in_spawned_workers(folder):
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}
    view = dataset(folder, batch_size=5).as_map()
    loader = Accelerator(cpu=True).prepare(DataLoader(view, batch_size=2, **options))
    common.assert_two_shuffled_epochs([batch["input_ids"] for _ in range(2) for batch in loader])


def check_stateful_data_loader_resumes(folder):
    def run(stop):
        model, data = llama(), dataset(folder, layout=Pad(8, keys=CAUSAL.keys))
        loader = StatefulDataLoader(data, batch_size=2, num_workers=workers)
        seen, first = common.watch(model), 0
        if stop:
            first, weights, state = saved[stop - 1]
            model.load_state_dict(weights)
            loader.load_state_dict(state)
        shared = torch.nn.parallel.DistributedDataParallel(model)
        for epoch in range(first, 2):
            data.set_epoch(epoch)
            for batch in loader:
                step(shared, batch)
                saved.append(copy.deepcopy((epoch, model.state_dict(), loader.state_dict())))
        return common.weights(model), seen

    for workers in (2, 0):  # noqa: B007
        saved = []
        assert_resumed(run, 3, 6, 8)
    other = StatefulDataLoader(dataset(folder, layout=Pad(8), batch_size=3), batch_size=3)
    other.load_state_dict(saved[0][2])
    with pytest.raises(shardfmt.UsageError, match=r"batches of 2.*batches of 3"):
        list(other)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = llama()
        self.seen = common.watch(self.model)

    def training_step(self, batch):
        return loss_of(self.model, batch)

    def predict_step(self, batch):
        return batch["__index__"][shardfmt.real_mask(batch)].tolist()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def lightning_trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    cluster = {"accelerator": "cpu", "devices": 2, "strategy": "ddp"}
    saves = any(isinstance(each, ModelCheckpoint) for each in callbacks)
    defaults = {"max_epochs": 2, "enable_checkpointing": saves, **cluster, **quiet}
    return lightning.Trainer(callbacks=list(callbacks), **defaults | options)


def lightning_runs(folder, saving, workers=0, **options):
    def run(stop):
        module = Module()
        saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)
        loader = StreamingDataLoader(dataset(folder, layout=CAUSAL), num_workers=workers)
        trainer = lightning_trainer(saver, **options)
        trainer.fit(module, loader, ckpt_path=stop and folder / f"step={stop}.ckpt")
        return common.weights(module), module.seen

    return run


def check_lightning_resumes_within_and_between_epochs(folder):
    assert_resumed(lightning_runs(folder / "steps", {"every_n_train_steps": 2}), 2, 6, 8)
    assert_resumed(lightning_runs(folder / "epochs", {}, workers=1), 6)


def check_lightning_shuffles_anew_after_an_epoch_that_it_cut_short(folder):
    run = lightning_runs(folder, {}, limit_train_batches=3)
    (trained, seen), (resumed, _) = run(None), run(3)
    samples = [common.samples_in(tokens) for tokens in seen]
    assert gathered((samples[:3] != samples[3:], trained == resumed)) == [(True, True)] * 2


def check_fabrics_count_of_passes_does_not_move_a_loaded_place(folder):
    loader = StreamingDataLoader(dataset(folder))
    state, first = loader.state_dict(), plain(list(loader))
    wrapped = lightning.Fabric(accelerator="cpu", devices=1).setup_dataloaders(loader)
    second = plain(list(wrapped))
    loader.load_state_dict(state)
    assert gathered(plain(list(wrapped)) == first != second) == [True, True]


def check_lightning_predicts_each_sample_once_from_any_loader(folder):
    data = dataset(folder, layout=Pad(8, with_index=True))
    for loader in (StreamingDataLoader(data), DataLoader(data, 2), DataLoader(data.as_map(), 2)):
        ranks = gathered(lightning_trainer().predict(Module(), loader))
        assert sorted(index for rank in ranks for batch in rank for index in batch) == common.ALL
