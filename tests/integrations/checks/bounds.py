"""Under each trainer, packed rows give the loss of their samples alone, or are refused."""

import lightning
import pytest
import torch
import transformers
import trl
from accelerate import Accelerator
from torch.utils.data import ConcatDataset

import shardfmt
from shardfmt import Pack, Pad, UsageError
from tests.integrations.checks import common
from tests.integrations.checks.common import SFT, arguments, dataset, records, tokenizer
from tests.integrations.checks.loops import lightning_trainer
from tests.integrations.checks.resizing import SFTTrainer
from tests.integrations.checks.spoiling import Wrapper
from tests.models import kernels, tiny

SAMPLES = records(count=6)
WITH_POSITIONS = Pad(keys=["input_ids", "attention_mask", "position_ids", "labels"])
ONE_STEP = {"max_steps": 1, "learning_rate": 0, "per_device_train_batch_size": 4}
ONE_STEP["per_device_eval_batch_size"] = 4


def packed(folder):
    """One batch of three rows."""
    return dataset(folder, SAMPLES, layout=Pack(8), batch_size=4)


def causal():
    return tiny.model("llama", "AutoModelForCausalLM", initializer_range=0.5)


def unpacked_loss(model):
    rows = [torch.tensor([sample["input_ids"]]) for sample in SAMPLES]
    total = sum(model(row, labels=row, use_cache=False).loss * (row.numel() - 1) for row in rows)
    return total.item() / sum(row.numel() - 1 for row in rows)


def trainers_losses(trainer_class, rows, **options):
    def losses(folder, model):
        more = {"processing_class": tokenizer()} if options else {}
        data, args = rows(packed(folder)), arguments(folder, **ONE_STEP, **options)
        trainer = trainer_class(model, args, train_dataset=data, **more)
        return [trainer.evaluate(data)["eval_loss"], trainer.train().training_loss]

    return losses


def accelerates_losses(folder, model):
    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(model)
    loader = shardfmt.AccelerateLoader(accelerator, packed(folder))
    return [model(**batch).loss.item() for batch in list(loader)]


def lightnings_losses(folder, model):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            losses.append(self.model(**batch).loss.item())

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    module, losses, loader = Module(), [], shardfmt.StreamingDataLoader(packed(folder))
    module.model = model
    for run in ("validate", "fit"):
        trainer = lightning_trainer(shardfmt.LightningCallback(), devices=1, strategy="auto")
        getattr(trainer, run)(module, loader)
    return losses


WAYS_IN = {
    "mixin": trainers_losses(common.Trainer, lambda data: data),
    "mixin under TRL": trainers_losses(SFTTrainer, lambda data: data, **SFT),
    "as_map": trainers_losses(transformers.Trainer, lambda data: data.as_map()),
    "as_trl": trainers_losses(trl.SFTTrainer, lambda data: data.as_trl(), **SFT),
    "Accelerate": accelerates_losses,
    "Lightning": lightnings_losses,
}


def assert_losses(found, expected, way):
    assert found and found == pytest.approx([expected] * len(found), rel=1e-5), way


def check_flash_attention_with_several_rows_gives_the_loss_of_sdpa(folder):
    expected, batch = (
        unpacked_loss(causal()),
        next(iter(shardfmt.StreamingDataLoader(packed(folder)))),
    )
    with kernels.flash_attention(causal()) as model:
        assert len(batch["input_ids"]) > 1
        assert model(**batch).loss.item() != pytest.approx(expected, rel=1e-3)
    for way, losses in WAYS_IN.items():
        with kernels.flash_attention(causal()) as model:
            assert_losses(losses(folder, model), expected, way)


def check_flash_attention_gets_its_bounds_inside_a_wrapper(folder):
    for way in ("mixin", "as_map"):
        model = Wrapper()
        model.inner = causal()
        with kernels.flash_attention(model.inner):
            assert_losses(WAYS_IN[way](folder, model), unpacked_loss(causal()), way)


def check_flash_attention_gets_its_bounds_from_a_view_inside_another_dataset(folder):
    rows = ConcatDataset([packed(folder).as_map()])
    with kernels.flash_attention(causal()) as model:
        trainer = transformers.Trainer(model, arguments(folder, **ONE_STEP), None, rows)
        assert_losses([trainer.train().training_loss], unpacked_loss(causal()), "no workers")
    args = arguments(folder, **ONE_STEP, dataloader_num_workers=1)
    with kernels.flash_attention(causal()) as model, pytest.raises(UsageError, match="in a worker"):
        transformers.Trainer(model, args, None, rows).train()


def check_the_integrations_turn_off_a_cache_that_would_leak(folder):
    for way in ("Accelerate", "Lightning"):
        assert_losses(WAYS_IN[way](folder, causal()), unpacked_loss(causal()), way)
    model = Wrapper()
    model.inner = causal()
    assert_losses(WAYS_IN["mixin"](folder, model), unpacked_loss(causal()), "mixin")
    assert not any(module._forward_pre_hooks for module in model.modules())


def check_a_hybrid_model_gets_both_bounds(folder):
    expected = unpacked_loss(kernels.hybrid())
    for way, losses in WAYS_IN.items():
        model = kernels.hybrid()
        model.config.router_aux_loss_coef = 0.0
        with kernels.recurrent_kernels():
            assert_losses(losses(folder, model), expected, way)


def check_a_hybrid_model_without_its_kernels_is_refused(folder):
    for losses in WAYS_IN.values():
        with pytest.raises(UsageError, match=r"(?s)cannot keep packed samples apart.*with Pad"):
            losses(folder, kernels.hybrid())


def check_the_mixin_passes_on_the_bounds_that_the_layout_asks_for(folder):
    for attention in ("flash", "causal_mask"):
        data = dataset(folder, SAMPLES, layout=Pack(8, attention=attention))
        for collator in (None, transformers.default_data_collator):
            trainer = common.Trainer(causal(), arguments(folder, **ONE_STEP), collator, data)
            key = "cu_seq_lens_q" if attention == "flash" else "attention_mask"
            assert key in next(iter(trainer.get_train_dataloader()))
            assert_losses([trainer.train().training_loss], unpacked_loss(causal()), attention)


def check_the_mixin_refuses_a_collator_that_drops_the_bounds(folder):
    def dropping(rows):
        return {key: torch.stack([row[key] for row in rows]) for key in ("input_ids", "labels")}

    with pytest.raises(UsageError, match="drops position_ids"):
        common.Trainer(causal(), arguments(folder), dropping, packed(folder)).train()


def trls_batches(folder, record, layout, ways=("mixin", "as_trl")):
    """The first batch of one record, as SFTTrainer gets it by each way in."""
    data = dataset(folder, [record], layout=layout)
    for way in ways:
        kind, rows = (SFTTrainer, data) if way == "mixin" else (trl.SFTTrainer, data.as_trl())
        trainer = kind(causal(), arguments(folder, **SFT), None, rows, None, tokenizer())
        yield next(iter(trainer.get_train_dataloader()))


def check_stored_masks_hold_under_trl(folder):
    stated = {name: [0, 0, 0, 1] for name in ("completion_mask", "assistant_masks", "loss_mask")}
    for name, values in (stated | {"labels": [-100, -100, -100, 8]}).items():
        for layout in (Pack(4), Pad()):
            for batch in trls_batches(
                folder / name, {"input_ids": [5, 6, 7, 8], name: values}, layout
            ):
                assert batch["labels"].tolist() == [[-100, -100, -100, 8]], (name, layout)


def check_stored_bounds_hold_under_trl(folder):
    for name, values in [("position_ids", [0, 1, 2, 0, 1]), ("seq_lengths", [3, 2])]:
        record = {"input_ids": [5, 6, 7, 8, 9], name: values}
        for layout, ways in [(Pack(5), ["mixin", "as_trl"]), (WITH_POSITIONS, ["as_trl"])]:
            for batch in trls_batches(folder / name, record, layout, ways):
                assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1]], (name, layout)
                assert batch["labels"][0, 1:].tolist() == [6, 7, -100, 9], (name, layout)
                assert "attention_mask" not in batch, (name, layout)


def check_positions_that_repeat_are_kept_by_the_mixin_and_refused_by_trls_collator(folder):
    record = {"input_ids": [5, 6, 7, 8, 9], "position_ids": [0, 1, 1, 1, 2]}
    [batch] = trls_batches(folder, record, Pack(5, attention="flash"), ["mixin"])
    assert batch["position_ids"].tolist() == [record["position_ids"]]
    assert batch["cu_seq_lens_q"].tolist() == [0, 5]
    for layout in (Pack(5), WITH_POSITIONS):
        with common.caught(), pytest.raises(UsageError, match="would number them anew"):
            list(trls_batches(folder, record, layout, ["as_trl"]))
