"""A stream that a trainer would share out again, or cut short, raises on every rank."""

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import ChainDataset, DataLoader
from transformers import Trainer

from shardfmt import Pad, StreamingDataLoader, UsageError
from tests.integrations.checks import common
from tests.integrations.checks.common import arguments, dataset, llama
from tests.integrations.checks.loops import Module, lightning_trainer

LAYOUT = Pad(8, keys=["input_ids", "attention_mask", "labels"])
LINE = r"train_dataset=dataset\.as_map\(\)"


def prepared(loader, dispatch):
    config = DataLoaderConfiguration(dispatch_batches=dispatch)
    return Accelerator(cpu=True, dataloader_config=config).prepare(loader)


def check_trainer_refuses_a_stream(folder):
    data = dataset(folder, layout=LAYOUT)
    for dispatch in (None, False):
        args = arguments(folder, accelerator_config={"dispatch_batches": dispatch})
        trainer = Trainer(llama(), args, train_dataset=data, eval_dataset=data)
        for attempt in (trainer.train, trainer.evaluate):
            with pytest.raises(UsageError, match=LINE):
                attempt()
    with pytest.raises(TypeError, match=LINE):
        Trainer(llama(), arguments(folder), train_dataset=StreamingDataLoader(data)).train()


def check_accelerate_refuses_a_stream(folder):
    data = dataset(folder, layout=LAYOUT)
    for dispatch in (None, True, False):
        for loader in (StreamingDataLoader(data), DataLoader(data, 2, num_workers=1)):
            with pytest.raises(UsageError, match=LINE):
                list(prepared(loader, dispatch))
    with pytest.raises(UsageError, match=LINE):
        list(prepared(DataLoader(ChainDataset([data]), 2), False))
    with pytest.raises(UsageError, match="dispatch_batches"):
        list(prepared(DataLoader(data.as_map(), 2), True))


def check_a_stream_of_the_whole_data_may_still_be_shared_out(folder):
    data = dataset(folder, common.records(count=20), layout=LAYOUT, rank=0, world_size=1)
    for dispatch in (True, False):
        tokens = torch.cat(
            [batch["input_ids"] for batch in prepared(DataLoader(data, 2), dispatch)]
        )
        ranks = common.gathered(common.samples_in(tokens))
        assert sorted(ranks[0] + ranks[1]) == list(range(20))


def check_a_trainer_may_not_count_too_few_batches(folder):
    loader = DataLoader(dataset(folder, layout=LAYOUT), batch_size=4, num_workers=2)
    assert sum(1 for _ in loader) > len(loader)
    with pytest.raises(UsageError, match="batch_size=4"):
        lightning_trainer().fit(Module(), loader)
