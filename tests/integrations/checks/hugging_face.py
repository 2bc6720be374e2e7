from unittest import mock

import pytest
import torch
import transformers
import trl

import shardfmt
from shardfmt import Pack, Pad
from tests.integrations.checks import common
from tests.integrations.checks.common import (
    SFT,
    arguments,
    assert_resumed,
    dataset,
    llama,
    tokenizer,
)

CAUSAL = Pad(keys=["input_ids", "attention_mask", "labels"])


def runs(folder, make, **options):
    def run(stop):
        model = llama()
        seen = common.watch(model)
        saving = {} if stop else {"save_strategy": "steps", "save_steps": 1}
        trainer = make(model, arguments(folder, **options, **saving))
        trainer.train(resume_from_checkpoint=stop and str(folder / f"out/checkpoint-{stop}"))
        torch.distributed.barrier()
        return common.weights(model), seen

    return run


def trainer_of(data, **options):
    return lambda model, args: transformers.Trainer(model, args, train_dataset=data(), **options)


def with_noise(row):
    return row | {"labels": torch.randint_like(row["labels"], common.VOCABULARY)}


def check_trainer_resumes_a_random_transform_within_and_between_epochs(folder):
    noisy = {"transform": with_noise, "seed_transform": True}
    make = trainer_of(lambda: dataset(folder, layout=CAUSAL, **noisy).as_map())
    assert_resumed(runs(folder, make), 2, 6, 8)


def check_trainer_reads_only_its_share(folder):
    samples = [{"input_ids": [5] * 16, "pad": f"{i:01000}"} for i in range(240)]
    data = dataset(folder, samples, layout=CAUSAL, batch_size=8, window_size=20_000)
    reader, fetched = data._pipeline.readers[0], []
    fetch_each = type(reader).fetch_each

    def counting(self, spans, numbers):
        fetched.extend(spans.raw_size[numbers].tolist())
        return fetch_each(self, spans, numbers)

    args = arguments(folder, num_train_epochs=1, per_device_train_batch_size=8)
    with mock.patch.object(type(reader), "fetch_each", counting):
        transformers.Trainer(llama(), args, train_dataset=data.as_map()).train()
    shares = common.gathered(sum(fetched) / reader.runs.raw_size.sum())
    assert all(0.4 < share < 0.6 for share in shares), shares


def check_trainer_resumes_packed_rows_with_persistent_workers(folder):
    make = trainer_of(lambda: dataset(folder, layout=Pack(8)).as_map())
    workers = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}
    assert_resumed(runs(folder, make, **workers), 1)


def check_the_default_sampler_and_another_batch_size_give_each_sample_once(folder):
    make = trainer_of(lambda: dataset(folder, layout=CAUSAL, batch_size=5).as_map())
    assert_resumed(runs(folder, make, train_sampling_strategy="random"), 8)


def check_the_epoch_reaches_a_seeded_transform_under_the_default_sampler(folder):
    labels = []

    def collate(rows):
        labels.extend((int(row["input_ids"][0]), row["labels"].tolist()) for row in rows)
        return transformers.default_data_collator(rows)

    layout = Pad(8, keys=CAUSAL.keys)
    view = dataset(folder, layout=layout, transform=with_noise, seed_transform=True).as_map()
    args = arguments(folder, train_sampling_strategy="random")
    transformers.Trainer(llama(), args, collate, view).train()
    real = {repr(pair) for rank in common.gathered(labels) for pair in rank if pair[0]}
    assert len(real) == 2 * common.SAMPLES


def check_trainers_other_ways_to_form_batches_give_each_sample_once(folder):
    for options in [
        {"gradient_accumulation_steps": 4},
        {"accelerator_config": {"split_batches": True}, "per_device_train_batch_size": 6},
        {"train_sampling_strategy": "group_by_length"},
    ]:
        model, view = llama(), dataset(folder, layout=CAUSAL).as_map()
        seen = common.watch(model)
        transformers.Trainer(model, arguments(folder, **options), train_dataset=view).train()
        common.assert_two_shuffled_epochs(seen)
    args = arguments(
        folder, train_sampling_strategy="group_by_length", per_device_train_batch_size=5
    )
    with pytest.raises(shardfmt.UsageError, match="batch_size=5"):
        transformers.Trainer(model, args, train_dataset=view).train()

    model = llama()
    seen, args = common.watch(model), arguments(folder, dataloader_drop_last=True)
    transformers.Trainer(model, args, train_dataset=view).train()
    first, second = common.gathered(common.samples_in(torch.cat([t[:, :1] for t in seen[:5]])))
    assert (len(seen), len(set(first + second))) == (10, 20)


def check_evaluating_the_training_view_does_not_disturb_its_epoch(folder):
    view, model = dataset(folder, layout=CAUSAL).as_map(), llama()
    seen = common.watch(model)
    args = arguments(folder, eval_strategy="steps", eval_steps=4, per_device_eval_batch_size=8)
    transformers.Trainer(model, args, train_dataset=view, eval_dataset=view).train()
    common.assert_two_shuffled_epochs(seen)


def sft_trainer(folder, layout):
    def make(model, args):
        rows = dataset(folder, layout=layout).as_trl()
        return trl.SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer())

    return make


def check_sft_trainer_resumes(folder):
    assert_resumed(runs(folder, sft_trainer(folder, Pad()), **SFT, dataloader_num_workers=1), 8)
    assert_resumed(runs(folder, sft_trainer(folder, Pack(8)), **SFT), 1, 4)


def check_sft_trainer_gets_the_rows_bounds_and_labels(folder):
    trainer = sft_trainer(folder, Pack(8))(llama(), arguments(folder, **SFT))
    theirs = next(iter(trainer.get_train_dataloader()))
    ours = next(iter(shardfmt.StreamingDataLoader(dataset(folder, layout=Pack(8)))))
    assert "attention_mask" not in theirs
    assert all(torch.equal(theirs[key], ours[key]) for key in ours)
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] == pytest.approx(3.47, abs=0.1)
    with pytest.raises(TypeError, match="StreamingDataset"):
        trl.SFTTrainer(llama(), arguments(folder, **SFT), train_dataset=dataset(folder))
    with pytest.raises(ValueError, match="skip_prepare_dataset"):
        sft_trainer(folder, Pack(8))(llama(), arguments(folder, **SFT | {"dataset_kwargs": None}))


def check_filler_moves_none_of_sft_trainers_metrics(folder):
    samples, model = common.records(count=3), llama()
    model.model.norm.register_forward_hook(lambda *call: torch.ones_like(call[-1]))
    model.lm_head.weight.data[common.FIRST] = 1  # It foresees only the first sample's token.
    rows = dataset(folder, samples, shuffle=False).as_trl()
    args = arguments(folder, **SFT, per_device_eval_batch_size=4)
    trainer = trl.SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer())
    found = trainer.evaluate(rows)
    whole = dataset(folder, layout=CAUSAL, batch_size=3, rank=0, world_size=1)
    loss = model(**next(iter(shardfmt.StreamingDataLoader(whole)))).loss.item()
    assert found["eval_loss"] == pytest.approx(loss, rel=1e-4)
    assert found["eval_mean_token_accuracy"] == pytest.approx(1 / 6)


def check_a_subclass_with_a_streaming_loader_resumes_in_its_epoch(folder):
    def make(model, args):
        return common.OwnLoader(model, args, train_dataset=dataset(folder, layout=CAUSAL))

    assert_resumed(runs(folder, make), 8)
