"""What would spoil a layout's rows is objected to, and what only looks like it is not."""

import pickle

import pytest
import torch
import transformers
from transformers import DataCollatorForLanguageModeling, DataCollatorWithPadding, Trainer

from shardfmt import LMCollator, Pack, Pad, StreamingDataLoader, UsageError
from tests.integrations.checks import common
from tests.integrations.checks.common import arguments, dataset, llama, tokenizer

CHATS = [
    {"input_ids": [5, 6, 7, 8, 9][:n], "labels": [-100, -100, 7, 8, 9][:n]} for n in (3, 5) * 3
]


class Wrapper(torch.nn.Module):
    def __init__(self, **inputs):
        super().__init__()
        self.inner, self.inputs = llama(), inputs

    def forward(self, input_ids, position_ids, labels, attention_mask=None):
        return self.inner(input_ids, attention_mask, position_ids, labels=labels, **self.inputs)


class Unnamed(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, **others):
        return super().forward(input_ids, labels=labels, **others)


class Padding(DataCollatorWithPadding):
    pass


def objections(folder, rows, model=None, kind=Trainer, args=None, **options):
    """The warnings about spoilt rows in two steps of training."""
    args = arguments(folder, max_steps=2, **args or {})
    with common.caught() as messages:
        kind(model, args, train_dataset=rows, **options).train()
    return " ".join(text for text in messages if "attend" in text or "The collator" in text)


def check_a_cache_that_trainer_leaves_on_is_refused(folder):
    data, line = dataset(folder, layout=Pack(16)), "model.config.use_cache = False"
    for options in ({"model": Wrapper()}, {"model_init": llama}):
        with pytest.raises(UsageError, match=line):
            objections(folder, data.as_map(), **options)
    for kind in (Trainer, common.OwnLoader):
        assert line in objections(folder, data, Wrapper(), kind)
    with pytest.warns(UserWarning, match=line):
        Trainer(Wrapper(), arguments(folder)).evaluate(data.as_map())


def check_a_cache_that_does_no_harm_is_let_be(folder):
    view, mended, passing = (
        dataset(folder, layout=Pack(16)).as_map(),
        Wrapper(),
        {"use_cache": False},
    )
    mended.inner.config.use_cache = False
    masked = dataset(folder, layout=Pack(16, attention="causal_mask")).as_map()
    for rows, model in [(view, mended), (view, Wrapper(**passing)), (masked, Wrapper())]:
        assert not objections(folder, rows, model)
        assert not any(module._forward_hooks for module in model.modules())
    assert not objections(
        folder, view, model_init=lambda: common.bert(transformers.BertForMaskedLM)
    )


def check_stripped_positions_are_refused(folder):
    data, model = dataset(folder, layout=Pack(16)), Unnamed(llama().config)
    for workers in (0, 1):
        with pytest.raises(UsageError, match="remove_unused_columns=False"):
            objections(folder, data.as_map(), model, args={"dataloader_num_workers": workers})
    assert "remove_unused_columns=False" in objections(folder, data, model)
    assert not objections(folder, data.as_map(), model, args={"remove_unused_columns": False})
    unbounded = dataset(folder, layout=Pack(16, keys=["input_ids", "labels"]))
    assert not objections(folder, unbounded.as_map(), model)


def check_collators_that_spoil_rows_get_a_warning_and_others_none(folder):
    flattening = transformers.DataCollatorWithFlattening()
    causal = DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    masking = DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.9)
    labelled = Pad(keys=["input_ids", "attention_mask", "labels"])
    for layout, samples, collator, message in [
        (Pack(16), None, Padding(tokenizer()), "attention_mask"),
        (Pack(16), None, lambda rows: Padding(tokenizer())(rows), "attention_mask"),
        (Pack(16), None, flattening, "renumbers position_ids"),
        (Pad(), None, flattening, "labels on the padding"),
        (Pad(pad_id=9), None, masking, "pad_id"),
        (Pad(), CHATS, causal, "tokens that were masked"),
        (Pad(), CHATS, LMCollator(causal), ""),
        (Pack(16), None, LMCollator(masking), ""),
        (Pack(16, attention="causal_mask"), None, Padding(tokenizer()), ""),
        (labelled, None, flattening, ""),
        (labelled, None, causal, ""),
        (labelled, None, masking, ""),
    ]:
        view = dataset(folder / str(bool(samples)), samples, layout=layout).as_map()
        found = objections(folder, view, llama(), data_collator=collator)
        assert message in found if message else not found, (layout, message, found)
    data = dataset(folder, layout=Pack(16))
    for rows in (data, data.as_map()):
        assert "attention_mask" in objections(folder, rows, llama(), processing_class=tokenizer())
    with pytest.warns(UserWarning, match="tokens that were masked"):
        list(StreamingDataLoader(dataset(folder / "True"), collate_fn=causal))


def check_a_watched_collator_is_called_once_a_batch_and_keeps_its_attributes(folder):
    calls, view = [], dataset(folder, layout=Pack(16)).as_map()

    def counting(rows):
        calls.append(len(rows))
        return transformers.default_data_collator(rows)

    args = arguments(folder, remove_unused_columns=False)
    assert len(list(Trainer(llama(), args, counting, view).get_train_dataloader())) == len(calls)
    collator = Padding(tokenizer())
    loader = Trainer(llama(), args, collator, view).get_train_dataloader()
    len(loader)
    loader.collate_fn.max_length = 7
    assert collator.max_length == pickle.loads(pickle.dumps(loader.collate_fn)).max_length == 7
