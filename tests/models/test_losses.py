"""Neither packing, nor filler, nor a collator moves a loss or a gradient."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, mse_loss
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments

import shardfmt
from shardfmt import LMCollator, Pack, Pad, UsageError, global_count, masked_loss, real_mask
from tests.models import tiny
from tests.models.launch import forked_torchrun
from tests.support import loader, write

LENGTHS = [9, 3, 14, 1, 6, 2, 11]
X = -100


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    random = np.random.default_rng(0)
    records = ({"input_ids": random.integers(2, 100, length)} for length in LENGTHS)
    return write(tmp_path_factory.mktemp("data"), records)


def filled(data, layout, **options):
    """All of the data in one batch, with filler after it."""
    batches = loader(data, batch_size=9, tail="fill", layout=layout, **options)
    return next(iter(batches))


def unpacked_loss(model, data):
    samples = [torch.tensor(sample["input_ids"])[None] for sample in data]
    losses = [cross_entropy(model(s).logits[0, :-1], s[0, 1:], reduction="none") for s in samples]
    return torch.cat(losses).mean()


def assert_same_training(model, found, expected):
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(tiny.gradients(model, found), tiny.gradients(model, expected))


@pytest.mark.parametrize("attention", [None, "causal_mask"])
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_packed_loss_and_gradients_equal_unpacked_ones(data, kind, implementation, attention):
    model = tiny.model(kind, "AutoModelForCausalLM", attn_implementation=implementation)
    batch = filled(data, Pack(16, attention=attention))
    outputs = model(**batch, use_cache=attention is not None)
    torch.testing.assert_close(shardfmt.lm_loss(outputs.logits, batch["labels"]), outputs.loss)
    assert_same_training(model, outputs.loss, unpacked_loss(model, data))


@pytest.mark.parametrize(
    "layout", [Pack(16), Pad(), Pack(16, keys=["input_ids", "position_ids"], with_index=True)]
)
def test_the_causal_collator_trains_as_on_unpacked_samples(data, layout):
    model = tiny.model("llama", "AutoModelForCausalLM", use_cache=False)
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(int(data[0]["input_ids"][-1]))
    collator = LMCollator(DataCollatorForLanguageModeling(tokenizer, mlm=False))
    batch = filled(data, layout, collate_fn=collator)
    batch.pop("__index__", None)
    assert_same_training(model, model(**batch).loss, unpacked_loss(model, data))


@pytest.mark.parametrize("layout", [Pack(16, with_index=True), Pad(with_index=True)])
def test_the_masking_collator_trains_as_on_unpacked_samples(data, layout):
    model = tiny.model("bert", "AutoModelForMaskedLM")
    collator = DataCollatorForLanguageModeling(tiny.tokenizer(), mlm_probability=0.5, seed=0)
    batch = filled(data, layout, collate_fn=LMCollator(collator))
    owners = batch.pop("__index__")
    if isinstance(layout, Pad):
        owners = owners[:, None].where(batch["attention_mask"] == 1, -1)
    assert (batch["labels"][owners < 0] == X).all() and not batch["input_ids"][owners < 0].any()

    losses = []
    for sample in data:
        tokens, labels = (
            batch[key][owners == sample["__index__"]] for key in ("input_ids", "labels")
        )
        assert labels[0] == X
        assert labels.where(labels != X, tokens).tolist() == sample["input_ids"].tolist()
        each = cross_entropy(model(tokens[None]).logits[0], labels, reduction="none")
        losses.append(each[labels != X])
    assert 10 < len(torch.cat(losses)) < 30
    assert_same_training(model, model(**batch).loss, torch.cat(losses).mean())


@pytest.mark.parametrize("mlm", [False, True])
def test_the_bare_collator_finds_no_label_in_filler(data, mlm):
    tokenizer = tiny.tokenizer()
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=mlm, mlm_probability=1)
    labels = filled(data, Pad(pad_id=tokenizer.pad_token_id), collate_fn=collator)["labels"]
    assert (labels != X).sum(1).tolist() == [*LENGTHS, 0, 0]


def test_the_wrapped_collator_joins_rows_of_any_widths_and_refuses_to_change_them(data):
    rows = list(shardfmt.StreamingDataset(data, batch_size=1, layout=Pad()))
    collator = DataCollatorForLanguageModeling(tiny.tokenizer(), mlm_probability=1)
    batch = LMCollator(collator)(rows)
    assert batch["attention_mask"].sum(1).tolist() == LENGTHS
    assert ((batch["labels"] != X).sum(1) + 1).tolist() == LENGTHS
    collator.pad_to_multiple_of = 8
    with pytest.raises(UsageError, match="pad_to_multiple_of"):
        LMCollator(collator)(rows)
    with pytest.raises(UsageError, match="needs a layout's rows"):
        LMCollator(collator)(list(data))
    with pytest.raises(UsageError, match="where their padding is"):
        LMCollator(collator)([{"input_ids": rows[0]["input_ids"]}])


def labelled(path, data, labels):
    return write(
        path,
        ({"input_ids": s["input_ids"], "labels": y} for s, y in zip(data, labels, strict=True)),
    )


def test_filler_does_not_move_a_classifier(tmp_path, data):
    model = tiny.model("bert", "AutoModelForSequenceClassification", num_labels=3)
    data = labelled(tmp_path, data, [0, 1, 2, 0, 1, 2, 0])
    exact, padded = next(iter(loader(data, batch_size=7, layout=Pad()))), filled(data, Pad())
    assert global_count(padded["labels"]) == 7
    assert_same_training(model, model(**padded).loss, model(**exact).loss)


@pytest.mark.parametrize("outputs", [(), (2,)])
@pytest.mark.parametrize("layout", [Pad(with_index=True), Pad(mark_filler=True)])
def test_filler_does_not_move_a_regression(tmp_path, data, layout, outputs):
    count = max(outputs, default=1)
    model = tiny.model(
        "bert", "AutoModelForSequenceClassification", num_labels=count, problem_type="regression"
    )
    data = labelled(
        tmp_path, data, np.random.default_rng(0).random((7, *outputs), np.float32).tolist()
    )
    exact, padded = next(iter(loader(data, batch_size=7, layout=Pad()))), filled(data, layout)
    exact["labels"], labels = exact["labels"].float(), padded["labels"].float().view(9, count)
    real = real_mask(padded) if layout.with_index else labels[:, 0] != X
    logits = model(padded["input_ids"], padded["attention_mask"]).logits
    found = masked_loss(mse_loss(logits, labels, reduction="none"), real)
    assert_same_training(model, found, model(**exact).loss)


def test_marked_filler_does_not_move_a_regression_under_trainer(tmp_path, data):
    def loss(outputs, labels, num_items_in_batch):
        errors = mse_loss(outputs.logits[:, 0], labels.float(), reduction="none")
        return masked_loss(errors, labels != X, label_count=num_items_in_batch)

    def weights(tail):
        model = tiny.model("bert", "AutoModelForSequenceClassification", num_labels=1, **dropouts)
        layout = Pad(16, mark_filler=True)
        rows = list(shardfmt.StreamingDataset(data, batch_size=9, layout=layout, tail=tail))
        Trainer(model, arguments, train_dataset=rows, compute_loss_func=loss).train()
        return torch.nn.utils.parameters_to_vector(model.parameters())

    data = labelled(tmp_path / "data", data, [n / 7 for n in range(7)])
    dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    settings = {"max_steps": 1, "optim": "sgd", "learning_rate": 1, "save_strategy": "no"}
    arguments = TrainingArguments(
        tmp_path, per_device_train_batch_size=9, use_cpu=True, report_to=[], **settings
    )
    torch.testing.assert_close(weights("fill"), weights("pad"))


def test_float_labels_that_nothing_marks_as_filler_get_a_warning(tmp_path, data):
    with pytest.warns(UserWarning, match="copy of a real 'labels'"):
        filled(labelled(tmp_path, data, [0.5] * 7), Pad())


def test_filler_has_no_labels_in_lists_of_their_own(tmp_path, data):
    batch = filled(labelled(tmp_path, data, [[0.5] * (20 + n) for n in range(7)]), Pad())
    assert (batch["labels"] != X).sum(1).tolist() == [*range(20, 27), 0, 0]


def test_a_batch_of_filler_gives_a_loss_of_zero_with_gradients():
    losses = torch.tensor([1.0, 2.0], requires_grad=True)
    nothing = real_mask({"__index__": [-1, -1]})
    loss = masked_loss(losses, nothing, label_count=global_count(nothing))
    assert loss == 0 and torch.autograd.grad(loss, losses)[0].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: real_mask({"input_ids": torch.ones(2)}), "with_index=True"),
        (lambda: global_count(torch.ones(2)), "Count shardfmt.real_mask"),
        (lambda: global_count([{"labels": torch.ones(2)}]), "a tensor of labels"),
        (lambda: masked_loss(torch.tensor(1.0), torch.ones(2)), 'reduction="none"'),
        (lambda: LMCollator(tiny.tokenizer()), "wraps a DataCollatorForLanguageModeling"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(UsageError, match=message):
        call()


def test_accumulated_gradients_on_two_ranks_equal_one_processs(tmp_path, data):
    samples = zip(data, np.random.default_rng(0).random(7).tolist(), strict=True)
    write(tmp_path / "data", ({"input_ids": s["input_ids"], "label": y} for s, y in samples))
    shown = forked_torchrun(
        2, Path(__file__).with_name("weighted_job.py"), tmp_path / "data"
    ).stdout
    errors = json.loads(shown)
    assert len(errors) == 3
    assert all(error["weighted"] < 1e-5 and error["plain mean"] > 0.01 for error in errors.values())
