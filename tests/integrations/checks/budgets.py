"""The trainers on two processes, under a `Budget`."""

import numpy as np
import pytest
import torch
import transformers
import trl
from accelerate import Accelerator
from transformers import BertForSequenceClassification

import shardfmt
from shardfmt import Budget, Pad, UsageError
from tests.integrations.checks import common
from tests.integrations.checks.common import Trainer, arguments, bert, dataset, gathered, records
from tests.integrations.checks.filler import TASKS, alone, flat
from tests.integrations.checks.hugging_face import CAUSAL, runs
from tests.integrations.checks.lightning_stops import Counting
from tests.integrations.checks.loops import lightning_trainer
from tests.integrations.checks.resizing import SFTTrainer

# Seven batches of 2 to 5 rows, so the last step has filler.
BUDGETED = {"batch_size": Budget(15), "window_size": "1MiB"}


def check_the_mixin_trains_on_a_budgets_batches_and_resumes(folder):
    def make(model, args):
        return Trainer(model, args, train_dataset=dataset(folder, layout=CAUSAL, **BUDGETED))

    run = runs(folder, make)
    common.assert_resumed(run, 2)
    shapes = [tokens.shape for own in gathered(run(None)[1]) for tokens in own]
    assert max(shape.numel() for shape in shapes) == 15
    assert len({rows for rows, _ in shapes}) > 2


def check_the_mixin_predicts_each_sample_once_under_a_budget(folder):
    label, outputs = TASKS["regression"]
    samples, model = records(label), bert(BertForSequenceClassification, num_labels=outputs)
    expected = [alone(model, sample) for sample in samples]
    trainer = Trainer(model, arguments(folder))
    with pytest.warns(UserWarning, match="predictions are not in the dataset's order"):
        found = trainer.predict(dataset(folder, samples, **BUDGETED | {"shuffle": False}))
    order = found.label_ids.argsort()
    assert np.allclose(found.label_ids[order], [sample["label"] for sample in samples])
    assert np.allclose(
        found.predictions.ravel()[order], flat(e.logits for e in expected), atol=1e-4
    )
    loss = flat(each.loss for each in expected).mean().item()
    assert found.metrics["test_loss"] == pytest.approx(loss, rel=1e-4)
    assert trainer.args.per_device_eval_batch_size == 2


def check_the_accelerate_loader_gathers_batches_of_unequal_rows(folder):
    data = dataset(folder, layout=Pad(with_index=True), **BUDGETED)
    loader = shardfmt.AccelerateLoader(Accelerator(cpu=True), data)
    own, found = zip(
        *((b["__index__"], loader.gather(b["__index__"])) for b in loader), strict=True
    )
    assert sorted(torch.cat(found).tolist()) == common.ALL
    assert gathered(-1 in torch.cat(own)) == [False, True]


def check_lightning_trains_on_each_sample_once_under_a_budget(folder):
    module, data = Counting(), dataset(folder, layout=None, **BUDGETED)
    trainer = lightning_trainer(shardfmt.LightningCallback(), max_epochs=1)
    trainer.fit(module, shardfmt.StreamingDataLoader(data), [0])
    assert sorted(n for own in gathered(module.seen) for n in own) == [-1, *common.ALL]


def check_a_plain_trainer_is_refused_under_a_budget(folder):
    data = dataset(folder, layout=CAUSAL, rank=0, world_size=1, **BUDGETED)
    args = arguments(folder, accelerator_config={"dispatch_batches": False})
    with pytest.raises(UsageError, match=r"Trainer needs shardfmt\.TrainerMixin"):
        transformers.Trainer(common.llama(), args, train_dataset=data).train()


def check_trl_takes_a_budget_for_tokens_but_not_for_pairs(folder):
    class RewardTrainer(shardfmt.TrainerMixin, trl.RewardTrainer):
        pass

    model, words = common.llama(), {"processing_class": common.tokenizer()}
    seen, args = common.watch(model), arguments(folder, **common.SFT)
    SFTTrainer(model, args, train_dataset=dataset(folder, **BUDGETED), **words).train()
    common.assert_two_shuffled_epochs(seen)

    pairs, layout = [{"chosen_ids": [5], "rejected_ids": [6]}], Pad(column=["chosen", "rejected"])
    data = dataset(folder / "pairs", pairs, layout=layout, **BUDGETED)
    model = bert(BertForSequenceClassification, num_labels=1)
    args = arguments(folder, trl.RewardConfig, bf16=False)
    with pytest.raises(UsageError, match="cannot take a Budget"):
        RewardTrainer(model, args, train_dataset=data, **words).train()
