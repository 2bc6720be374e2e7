"""One process, where nothing is shared out a second time."""

import pytest
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import Trainer

from shardfmt import Pad, StreamingDataLoader, UsageError
from tests.integrations.checks import common
from tests.integrations.checks.common import arguments, assert_two_shuffled_epochs, dataset, llama

LAYOUT = Pad(8, keys=["input_ids", "attention_mask", "labels"])


def check_trainer_takes_a_stream_or_a_view(folder):
    for rows in (dataset(folder, layout=LAYOUT), dataset(folder, layout=LAYOUT).as_map()):
        model = llama()
        seen = common.watch(model)
        trainer = Trainer(model, arguments(folder, per_device_eval_batch_size=8), None, rows)
        trainer.train()
        assert_two_shuffled_epochs(seen)
        assert len(trainer.predict(rows).predictions) == common.SAMPLES


def check_accelerate_takes_either_loader(folder):
    data = dataset(folder, layout=LAYOUT)
    for loader in (StreamingDataLoader(data), DataLoader(data, batch_size=2)):
        batches = Accelerator(cpu=True).prepare(loader)
        assert_two_shuffled_epochs([batch["input_ids"] for _ in range(2) for batch in batches])


def check_trainer_may_not_count_too_few_batches(folder):
    args = arguments(folder, per_device_train_batch_size=8, dataloader_num_workers=2)
    with pytest.raises(UsageError, match="batch_size=8"):
        Trainer(llama(), args, train_dataset=dataset(folder, layout=LAYOUT)).train()
