"""Filler moves no gradient and no metric. The references are worked out without a trainer."""

import copy

import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import BertForMaskedLM, BertForSequenceClassification, Trainer

from shardfmt import Pad, UsageError
from tests.trainers.checks import common
from tests.trainers.checks.common import arguments, bert, dataset, gathered, records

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
            args.average_tokens_across_devices = False
            found = Trainer(model, args).predict(view)
            assert np.allclose(found.label_ids, [sample["label"] for sample in samples])
            logits = flat(each.logits for each in expected)
            assert np.allclose(found.predictions.ravel(), logits, atol=1e-4)
            if name == "classes" or size < 8:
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
