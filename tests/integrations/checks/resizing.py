"""A run stops in mid-epoch on 2 processes, and ends on 1, and again on 3.

Each check runs on all three in turn, in the same folder.
"""

import json

import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint

import shardfmt
from shardfmt import Pack, Pad
from tests.integrations.checks import common
from tests.integrations.checks.common import SFT, StopAt, arguments, dataset, llama, tokenizer
from tests.integrations.checks.loops import Module, lightning_trainer

CAUSAL = Pad(keys=["input_ids", "attention_mask", "labels"])


class SFTTrainer(shardfmt.TrainerMixin, trl.SFTTrainer):
    pass


def is_stopping():
    return dist.get_world_size() == 2


def assert_each_sample_once_an_epoch(folder, batches, epochs=2):
    """`batches` are this rank's. Those of the run that stopped are kept in the folder."""
    ranks = common.gathered([common.samples_in(tokens) for tokens in batches])
    seen = [sample for step in zip(*ranks, strict=True) for own in step for sample in own]
    kept = folder / "seen.json"
    if is_stopping():
        assert len(seen) % common.SAMPLES, "It has not stopped in mid-epoch."
        if dist.get_rank() == 0:
            kept.write_text(json.dumps(seen))
        return
    seen, size = json.loads(kept.read_text()) + seen, common.SAMPLES
    orders = [seen[start : start + size] for start in range(0, len(seen), size)]
    assert [sorted(order) for order in orders] == [common.ALL] * epochs, orders
    assert orders[0] != orders[1]


def run_trainer(folder, kind, data, stop, args, **options):
    model = llama()
    seen = common.watch(model)
    if is_stopping():
        kind(model, args, train_dataset=data, callbacks=[StopAt(stop)], **options).train()
        return seen, None
    trainer = kind(model, args, train_dataset=data, **options)
    trainer.train(resume_from_checkpoint=True)
    return seen, trainer


def check_trainer_resumes_on_another_number_of_processes(folder):
    args = arguments(folder, gradient_accumulation_steps=2, dataloader_num_workers=1)
    seen, trainer = run_trainer(folder, common.Trainer, dataset(folder, layout=CAUSAL), 1, args)
    assert_each_sample_once_an_epoch(folder, seen)
    if trainer:
        # 13 samples were left of the first epoch, and a step takes 4 on each process.
        steps = {1: 1 + 4 + 6, 3: 1 + 2 + 2}[dist.get_world_size()]
        assert (trainer.state.global_step, trainer.state.max_steps) == (steps, steps)
        assert (trainer.state.epoch, trainer.lr_scheduler.get_last_lr()[0]) == (2, 0)


def check_trainer_resumes_a_run_by_max_steps_in_its_second_epoch(folder):
    # It stops after 6 + 2 steps, with 13 samples left of the second epoch, and 21 of the third.
    steps = {2: 99, 1: 8 + 7 + 11, 3: 8 + 3 + 4}[dist.get_world_size()]
    args = arguments(folder, max_steps=steps)
    seen, _ = run_trainer(folder, common.Trainer, dataset(folder, layout=CAUSAL), 8, args)
    assert_each_sample_once_an_epoch(folder, seen, epochs=3)


def check_trl_resumes_on_another_number_of_processes(folder):
    data, args = dataset(folder, layout=Pack(8)), arguments(folder, **SFT)
    seen, _ = run_trainer(folder, SFTTrainer, data, 1, args, processing_class=tokenizer())
    assert_each_sample_once_an_epoch(folder, seen)


def check_accelerate_resumes_on_another_number_of_processes(folder):
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), llama()
    seen = common.watch(model)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    loader = shardfmt.AccelerateLoader(accelerator, dataset(folder, layout=CAUSAL))
    if not is_stopping():
        accelerator.load_state(folder / "state")
    for _ in range(loader.epoch, 2):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(shardfmt.lm_loss(model(**batch).logits, batch["labels"]))
                optimizer.step()
                optimizer.zero_grad()
            if is_stopping() and len(seen) == 3:
                accelerator.save_state(folder / "state")
                # The third batch has not reached the weights.
                return assert_each_sample_once_an_epoch(folder, seen[:2])
        assert accelerator.sync_gradients, "The epoch's last batches were left in the gradients."
    assert_each_sample_once_an_epoch(folder, seen)


def run_lightning(folder, *callbacks):
    module, loader = Module(), shardfmt.StreamingDataLoader(dataset(folder, layout=CAUSAL))
    options = {"devices": dist.get_world_size(), "accumulate_grad_batches": 2}
    if is_stopping():
        saver = ModelCheckpoint(folder, save_last=True)
        lightning_trainer(saver, *callbacks, max_steps=1, **options).fit(module, loader)
    else:
        trainer = lightning_trainer(*callbacks, **options)
        trainer.fit(module, loader, ckpt_path=folder / "last.ckpt")
    assert_each_sample_once_an_epoch(folder, module.seen)


def check_lightning_resumes_on_another_number_of_processes(folder):
    run_lightning(folder, shardfmt.LightningCallback())


def check_lightning_resumes_on_another_number_of_processes_without_the_callback(folder):
    run_lightning(folder)


def run_view(folder, data, **options):
    """A plain Trainer. On 2 processes, it stops after two steps of 2 rows on each."""
    args = arguments(folder, **options)
    seen, _ = run_trainer(folder, transformers.Trainer, data.as_map(), 2, args)
    assert_each_sample_once_an_epoch(folder, seen)


def check_a_view_is_refused_on_another_cluster_and_the_mixin_takes_over(folder):
    data = dataset(folder, layout=CAUSAL)
    if is_stopping():
        return run_view(folder, data)
    with pytest.raises(shardfmt.UsageError, match=r"(?s)ranks: 2 in the checkpoint.*TrainerMixin"):
        run_view(folder, data, per_device_train_batch_size=4)
    seen, _ = run_trainer(folder, common.Trainer, data, None, arguments(folder))
    assert_each_sample_once_an_epoch(folder, seen)


def check_a_view_with_fixed_lanes_resumes_the_same_global_batch(folder):
    data = dataset(folder, layout=CAUSAL, lanes=2)
    if dist.get_world_size() == 3:
        with pytest.raises(shardfmt.UsageError, match="skipping other samples"):
            run_view(folder, data)
    else:
        run_view(folder, data, gradient_accumulation_steps=2 // dist.get_world_size())


def check_a_checkpoint_without_our_entry_is_refused_on_another_cluster(folder):
    data = dataset(folder, layout=CAUSAL)
    if is_stopping():
        run_view(folder, data)
        if dist.get_rank() == 0:
            common.remove_our_entry(folder / "out/checkpoint-2")
        return
    for options in ({"per_device_train_batch_size": 4}, {"gradient_accumulation_steps": 2}):
        with pytest.raises(shardfmt.UsageError, match="skipping other samples"):
            run_view(folder, data, **options)
