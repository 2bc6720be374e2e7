"""Filler moves no gradient and no metric. The references are worked out without a trainer."""

import copy

import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator
from torch.utils.data import ConcatDataset, DataLoader, Subset
from transformers import BertForMaskedLM, BertForSequenceClassification, Trainer

from shardfmt import Pack, Pad, StreamingDataLoader, UsageError
from tests.integrations.checks import common
from tests.integrations.checks.common import arguments, bert, dataset, gathered, records

TASKS = {"classes": (lambda i: i % 3, 3), "regression": (lambda i: i / 7, 1)}
ONE_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 1, "max_grad_norm": 0}


def alone(model, sample):
    tokens = torch.tensor([sample["input_ids"]])
    labels = torch.tensor([sample["label"]]) if "label" in sample else tokens
    return model(input_ids=tokens, labels=labels)


def flat(tensors):
    return torch.cat([each.detach().flatten() for each in tensors])


def step_of(model, args, view, collator=None):
    """The gradient of Trainer's one step, and the samples that each rank had in it."""
    before, seen = flat(model.parameters()), common.watch(model)
    Trainer(model, args, collator, view).train()
    return before - flat(model.parameters()), gathered(common.samples_in(seen[0]))


def assert_parallel(step, model):
    """Some models' losses are doubled under Trainer, so only the direction is compared."""
    expected = flat(weight.grad for weight in model.parameters())
    assert torch.allclose(step / step.norm(), expected / expected.norm(), atol=1e-4)


def check_class_and_regression_gradients_come_from_real_samples_only(folder):
    for name, (label, outputs) in TASKS.items():
        for tail in ("pad", "fill"):
            samples = records(label, 5)
            view = dataset(folder / name, samples, batch_size=4, tail=tail).as_map()
            model, reference = (
                bert(BertForSequenceClassification, num_labels=outputs) for _ in range(2)
            )
            args = arguments(folder, per_device_train_batch_size=4, **ONE_STEP)
            step, ranks = step_of(model, args, view)
            assert sorted(map(len, ranks)) == [2, 3]
            sum(
                alone(reference, samples[i]).loss / len(own) for own in ranks for i in own
            ).backward()
            assert_parallel(step, reference)


def check_a_rank_with_only_filler_adds_nothing_through_the_language_modelling_collator(folder):
    samples, args = records(count=1, length=6), arguments(folder, **ONE_STEP)
    view, reference = dataset(folder, samples).as_map(), common.llama()
    causal = transformers.DataCollatorForLanguageModeling(common.tokenizer(), mlm=False)
    alone(reference, samples[0]).loss.backward()
    assert_parallel(step_of(common.llama(), args, view, causal)[0], reference)

    masking = transformers.DataCollatorForLanguageModeling(
        common.tokenizer(), mlm_probability=1, mask_replace_prob=1, random_replace_prob=0
    )
    reference = bert(BertForMaskedLM)
    reference(**masking(samples)).loss.backward()
    assert_parallel(step_of(bert(BertForMaskedLM), args, view, masking)[0], reference)


def check_a_copy_that_cannot_be_avoided_gets_a_warning(folder):
    view = dataset(folder, records(lambda i: i / 7, 1)).as_map()
    model = bert(BertForSequenceClassification, num_labels=1)
    with common.caught() as messages:
        Trainer(model, arguments(folder, **ONE_STEP), train_dataset=view).train()
    assert gathered(any('tail="drop"' in text for text in messages)) == [False, True]


def check_predictions_are_each_samples_once_and_in_order(folder):
    for name, (label, outputs) in TASKS.items():
        samples, model = records(label), bert(BertForSequenceClassification, num_labels=outputs)
        view = dataset(folder / name, samples, shuffle=False).as_map()
        expected = [alone(model, sample) for sample in samples]
        for size in (2, 4, 8):
            args = arguments(folder, per_device_eval_batch_size=size)
            found = Trainer(model, args).predict(view)
            assert np.allclose(found.label_ids, [sample["label"] for sample in samples])
            logits = flat(each.logits for each in expected)
            assert np.allclose(found.predictions.ravel(), logits, atol=1e-4)
            loss = flat(each.loss for each in expected).mean().item()
            assert found.metrics["test_loss"] == pytest.approx(loss, rel=1e-4)


def check_filler_does_not_inflate_a_loss_that_is_divided_by_all_ranks_labels(folder):
    samples, model = records(count=5, length=4), common.llama()
    layout = Pad(keys=["input_ids", "attention_mask", "labels"])
    view = dataset(folder, samples, layout=layout, shuffle=False).as_map()
    expected = flat(alone(model, sample).loss for sample in samples).mean().item()
    found = Trainer(model, arguments(folder)).evaluate(view)["eval_loss"]
    assert found == pytest.approx(expected, rel=1e-5)
    with pytest.raises(UsageError, match="read in order"):
        Trainer(model, arguments(folder, train_sampling_strategy="group_by_length")).evaluate(view)


def check_eval_loss_is_that_of_one_process_without_filler(folder):
    causal = transformers.DataCollatorForLanguageModeling(common.tokenizer(), mlm=False)
    model, inputs = common.llama(), []
    torch.nn.init.normal_(model.lm_head.weight, std=3)  # So that the rows' losses differ.

    def note(found):
        inputs.extend(common.samples_in(found.inputs))
        return {}

    for layout, collator, size, tail, workers in [
        (Pack(8), None, 4, "pad", 0),
        (Pack(8), None, 16, "fill", 0),
        (Pad(), causal, 4, "pad", 1),
        (Pad(), causal, 8, "pad", 0),
    ]:
        options = {"layout": layout, "shuffle": False, "batch_size": size}
        whole = dataset(folder, rank=0, world_size=1, **options)
        batches = list(StreamingDataLoader(whole, collate_fn=collator))
        losses = [model(**batch, use_cache=False).loss * len(batch["labels"]) for batch in batches]
        args = arguments(folder, per_device_eval_batch_size=size, dataloader_num_workers=workers)
        args.include_for_metrics = ["inputs"]
        trainer = Trainer(model, args, collator, compute_metrics=note)
        found = trainer.evaluate(dataset(folder, tail=tail, **options).as_map())["eval_loss"]
        assert found == pytest.approx(sum(losses).item() / len(whole), rel=1e-5)
        assert sorted(inputs) == common.ALL
        assert args.average_tokens_across_devices and "prediction_step" not in vars(trainer)
        inputs.clear()


def check_an_evaluation_that_was_broken_off_leaves_other_datasets_alone(folder):
    class Breaking(transformers.TrainerCallback):
        def on_prediction_step(self, *_, **__):
            raise InterruptedError

    layout = Pad(8, keys=["input_ids", "attention_mask", "labels"])
    view = dataset(folder, layout=layout).as_map()
    rows, trainer = list(view), Trainer(common.llama(), arguments(folder))
    expected = [trainer.evaluate(each)["eval_loss"] for each in (view, rows)]
    for each, loss in zip((view, rows), expected, strict=True):
        trainer.add_callback(Breaking)
        with pytest.raises(InterruptedError):
            trainer.evaluate(view)
        trainer.remove_callback(Breaking)
        assert trainer.evaluate(each)["eval_loss"] == loss
        assert "prediction_step" not in vars(trainer)


def check_an_evaluation_loop_of_the_users_gets_whole_batches(folder):
    class Own(Trainer):
        def evaluation_loop(self, dataloader, *_, **__):
            labels = [self.accelerator.gather_for_metrics(each["labels"]) for each in dataloader]
            return transformers.trainer_utils.EvalLoopOutput(None, torch.cat(labels), {}, 0)

    view = dataset(folder, records(float), shuffle=False).as_map()
    trainer = Own(bert(BertForSequenceClassification, num_labels=1), arguments(folder))
    assert trainer.predict(view).label_ids.tolist() == common.ALL


def check_filler_with_targets_of_another_name_is_not_trained_on(folder):
    samples = [each | {"start_positions": 0, "end_positions": 1} for each in records(count=5)]
    view = dataset(folder, samples, batch_size=4, tail="fill", columns=list(samples[0])).as_map()
    model = bert(transformers.BertForQuestionAnswering)
    seen, args = common.watch(model), arguments(folder, per_device_train_batch_size=4, **ONE_STEP)
    Trainer(model, args, train_dataset=view).train()
    assert sum(gathered(len(seen[0]))) == 5


def check_a_view_that_trainer_cannot_see_gets_a_warning(folder):
    def warned(rows, epochs, method="train"):
        args = arguments(folder, num_train_epochs=epochs, per_device_train_batch_size=12)
        with common.caught() as messages:
            getattr(Trainer(common.llama(), args, None, rows, rows), method)()
        text = " ".join(text for rank in gathered(messages) for text in rank)
        return "epoch 0" in text, "filler" in text

    def view(**options):
        layout = Pad(8, keys=["input_ids", "attention_mask", "labels"])
        return dataset(folder, layout=layout, **options).as_map()

    assert warned(ConcatDataset([view()]), 2) == (True, True)
    assert warned(Subset(view(), range(20)), 2) == (True, False)
    assert warned(Subset(view(), range(24)), 2, "evaluate") == (False, True)
    assert warned(Subset(view(), range(20)), 1) == (False, False)
    assert warned(Subset(view(shuffle=False), range(20)), 2) == (False, False)
    assert warned(view(), 2) == (False, False)
    (told := view()).set_epoch(0)
    assert warned(Subset(told, range(20)), 2) == (False, False)


def check_seq2seq_trainer_counts_each_sample_once(folder):
    samples = [sample | {"labels": sample["input_ids"][:1]} for sample in records(count=5)]
    view, seen = dataset(folder, samples, shuffle=False).as_map(), []
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=common.VOCABULARY, decoder_start_token_id=0, **sizes)

    def note(found):
        seen.append((found.label_ids[:, 0] - common.FIRST).tolist())
        return {}

    args = arguments(folder, transformers.Seq2SeqTrainingArguments, generation_max_length=3)
    model = transformers.T5ForConditionalGeneration(config)
    trainer = transformers.Seq2SeqTrainer(model, args, compute_metrics=note)
    trainer.evaluate(view)
    args.predict_with_generate = True
    assert len(trainer.predict(view).predictions) == 5
    assert seen == [[0, 1, 2, 3, 4]] * 2


def weighted_loss(outputs, labels, num_items_in_batch):
    total = torch.nn.functional.cross_entropy(outputs.logits, labels, reduction="sum")
    return total / num_items_in_batch


def check_a_loss_function_weighs_every_real_label_alike(folder):
    samples = records(TASKS["classes"][0], 5)
    model = bert(BertForSequenceClassification, num_labels=3)
    view, before = dataset(folder, samples).as_map(), flat(model.parameters())
    loss = torch.stack([alone(model, sample).loss for sample in samples]).mean()
    gradient = flat(torch.autograd.grad(loss, list(model.parameters())))
    args = arguments(folder, per_device_train_batch_size=4, **ONE_STEP)
    found = Trainer(copy.deepcopy(model), args, compute_loss_func=weighted_loss).evaluate(view)
    assert found["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    Trainer(model, args, train_dataset=view, compute_loss_func=weighted_loss).train()
    assert torch.allclose(before - flat(model.parameters()), gradient, atol=1e-4)


def check_gather_for_metrics_gives_each_sample_once(folder):
    accelerator = Accelerator(cpu=True)
    for shuffle, size, workers in [(False, 2, 0), (True, 2, 1), (True, 8, 0)]:
        view = dataset(folder, layout=Pad(with_index=True), shuffle=shuffle).as_map()
        batches = accelerator.prepare(DataLoader(view, batch_size=size, num_workers=workers))
        found = [accelerator.gather_for_metrics(batch["__index__"]) for batch in batches]
        assert sorted(torch.cat(found).tolist()) == common.ALL
