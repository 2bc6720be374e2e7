"""`TrainerMixin` and `AccelerateLoader` on two processes. `resizing.py` changes their number."""

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from accelerate import Accelerator
from transformers import BertForSequenceClassification

import shardfmt
from shardfmt import Pack, Pad, UsageError
from tests.integrations.checks import common
from tests.integrations.checks.common import (
    SFT,
    StopAt,
    Trainer,
    arguments,
    bert,
    dataset,
    gathered,
    llama,
    records,
    tokenizer,
)
from tests.integrations.checks.filler import ONE_STEP, TASKS, alone, assert_parallel, flat
from tests.integrations.checks.hugging_face import CAUSAL, runs
from tests.integrations.checks.resizing import SFTTrainer


def check_the_mixin_resumes_to_the_same_weights_through_evaluations(folder):
    def make(model, args):
        data = dataset(folder, layout=CAUSAL, batch_size=5)
        return Trainer(model, args, train_dataset=data, eval_dataset={"same": data})

    options = {"eval_strategy": "steps", "eval_steps": 5}
    options["restore_callback_states_from_checkpoint"] = True
    common.assert_resumed(runs(folder, make, **options), 2, 6, 8)


def check_the_mixin_refuses_a_checkpoint_of_other_data_or_without_a_place(folder):
    def trainer(seed=0, **options):
        data = dataset(folder, layout=CAUSAL, seed=seed)
        return Trainer(llama(), arguments(folder, **options), train_dataset=data)

    stopped = trainer()
    stopped.add_callback(StopAt(2))
    stopped.train()
    torch.distributed.barrier()
    assert not stopped.args.ignore_data_skip
    with pytest.raises(UsageError, match=r"(?s)checkpoint-2.*seed: 0 in the state, 1 here"):
        trainer(seed=1).train(resume_from_checkpoint=True)
    afresh = trainer(seed=1, ignore_data_skip=True)
    seen = common.watch(afresh.model)
    afresh.train(resume_from_checkpoint=True)
    common.assert_two_shuffled_epochs(seen)

    rows = [{"input_ids": [5, 6], "labels": [5, 6]}] * 20
    Trainer(llama(), arguments(folder), train_dataset=rows, callbacks=[StopAt(3)]).train()
    torch.distributed.barrier()
    with pytest.raises(UsageError, match="does not say which samples"):
        trainer().train(resume_from_checkpoint=True)


def check_the_mixin_moves_on_when_a_callback_ends_an_epoch(folder):
    class Short(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == 2

    model = llama()
    seen, data = common.watch(model), dataset(folder, layout=CAUSAL)
    Trainer(model, arguments(folder), train_dataset=data, callbacks=[Short()]).train()
    data.set_epoch(1)
    second = [batch["input_ids"].tolist() for batch in shardfmt.StreamingDataLoader(data)]
    assert gathered([tokens.tolist() for tokens in seen[2:]] == second) == [True, True]


def check_the_mixin_predicts_each_sample_once_and_in_order(folder):
    for name, (label, outputs) in TASKS.items():
        samples, model = records(label), bert(BertForSequenceClassification, num_labels=outputs)
        expected = [alone(model, sample) for sample in samples]
        for size, tail in [(2, "pad"), (1, "pad"), (8, "fill")]:
            data = dataset(folder / name, samples, shuffle=False, tail=tail)
            found = Trainer(model, arguments(folder, per_device_eval_batch_size=size)).predict(data)
            assert np.allclose(found.label_ids, [sample["label"] for sample in samples])
            logits = flat(each.logits for each in expected)
            assert np.allclose(found.predictions.ravel(), logits, atol=1e-4)
            loss = flat(each.loss for each in expected).mean().item()
            assert found.metrics["test_loss"] == pytest.approx(loss, rel=1e-4)


def check_the_mixin_trains_on_no_filler(folder):
    samples = records(TASKS["regression"][0], 5)
    for layout, options in [(Pad(), {}), (None, {"processing_class": tokenizer()})]:
        model, reference = (bert(BertForSequenceClassification, num_labels=1) for _ in range(2))
        before, seen = flat(model.parameters()), common.watch(model)
        args = arguments(folder, per_device_train_batch_size=4, **ONE_STEP)
        data = dataset(folder, samples, layout=layout)
        Trainer(model, args, train_dataset=data, **options).train()
        ranks = gathered(common.samples_in(seen[0]))
        assert sorted(map(len, ranks)) == [2, 3]
        sum(alone(reference, samples[i]).loss / len(own) for own in ranks for i in own).backward()
        assert_parallel(before - flat(model.parameters()), reference)
    args = arguments(folder, **ONE_STEP)
    with common.caught() as messages:
        Trainer(model, args, train_dataset=dataset(folder / "one", samples[:1])).train()
    assert gathered(any('tail="drop"' in text for text in messages)) == [False, True]


def check_the_mixin_keeps_filler_from_a_regression_on_whole_numbers(folder):
    def trained(label, tail):
        model = bert(BertForSequenceClassification, num_labels=1)
        data = dataset(folder / label.__name__, records(label, 5), tail=tail, shuffle=False)
        args = arguments(folder, per_device_train_batch_size=4, **ONE_STEP)
        trainer = Trainer(model, args, train_dataset=data)
        return trainer.evaluate(data)["eval_loss"], trainer.train().training_loss

    for tail in ("pad", "fill"):
        assert trained(int, tail) == pytest.approx(trained(float, tail))
    model = bert(BertForSequenceClassification, num_labels=1)
    alone_in_batch = dataset(folder / "one", records(int, 1))
    with common.caught() as messages:
        Trainer(model, arguments(folder, **ONE_STEP), train_dataset=alone_in_batch).train()
    assert gathered(any("target is -100" in text for text in messages)) == [False, True]


def check_the_mixin_serves_an_encoder_decoder_or_says_what_it_lacks(folder):
    def trainer(layout, converting, **options):
        path = folder / f"{torch.distributed.get_rank()}-{next(iter(converting))}"
        texts = pa.table({"a": ["\5\6"] * 4, "b": ["\7"] * 4})
        data = shardfmt.convert(texts, path, tokenizer="bytes", workers=1, **converting)
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=258, decoder_start_token_id=0, **sizes)
        model = transformers.T5ForConditionalGeneration(config)
        stream = shardfmt.StreamingDataset(data, batch_size=2, layout=layout)
        return Trainer(model, arguments(folder, **ONE_STEP, **options), train_dataset=stream)

    fields = {"text_field": ["a", "b"]}
    with common.caught() as messages:
        assert trainer(Pad(target="b"), fields, label_smoothing_factor=0.1).train().training_loss
    assert not any("target=" in text for text in messages)
    with pytest.warns(UserWarning, match="no 'labels' for the model's decoder"):
        trainer(Pad(), fields).get_train_dataloader()
    with pytest.warns(UserWarning, match="encoder sees the answer"):
        trainer(Pad(), {"prompt_field": "a", "completion_field": "b"}).get_train_dataloader()


def check_the_mixin_gives_trl_the_layouts_batches(folder):
    samples = records(count=3)
    model, losses = llama(), []
    torch.nn.init.normal_(model.lm_head.weight, std=3)
    for layout in (Pack(16), Pad()):
        data = dataset(folder, samples, layout=layout, rank=0, world_size=1)
        args = arguments(folder, **SFT | {"dataset_kwargs": None}, per_device_eval_batch_size=4)
        trainer = SFTTrainer(model, args, None, data, data, processing_class=tokenizer())
        losses += [trainer.evaluate()["eval_loss"], trainer.evaluate(data)["eval_loss"]]
    total = sum(alone(model, each).loss * (len(each["input_ids"]) - 1) for each in samples)
    assert losses == pytest.approx([total.item() / 6] * 4, rel=1e-4)


def check_the_accelerate_loader_gathers_each_sample_once(folder):
    accelerator = Accelerator(cpu=True)
    for tail in ("pad", "fill"):
        data = dataset(folder, layout=Pad(with_index=True), shuffle=False, batch_size=4, tail=tail)
        loader = shardfmt.AccelerateLoader(accelerator, data)
        found = [loader.gather({"index": batch["__index__"]})["index"] for batch in loader]
        assert torch.cat(found).tolist() == common.ALL
        assert (len(loader), loader.epoch) == (3, 1)
    with pytest.warns(UserWarning, match="cannot leave out the filler"):
        for batch in loader:
            accelerator.gather_for_metrics(batch["__index__"])
    with pytest.raises(AttributeError, match="needs no skip_first_batches"):
        accelerator.skip_first_batches(loader, 1)
