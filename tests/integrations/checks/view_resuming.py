"""A plain Trainer resumes a view exactly, or is refused. `resizing.py` changes the cluster."""

import pytest
import torch
from transformers import Trainer

from shardfmt import Mix, Pad, StreamingDataset, UsageError
from tests.integrations.checks import common
from tests.integrations.checks.common import StopAt, arguments, dataset, llama, records
from tests.support import write

LAYOUT = Pad(8, keys=["input_ids", "attention_mask", "labels"])


def train(folder, rows, stop=None, kind=Trainer, **options):
    """The batches of a run that stops at a step, or else of one that resumes."""
    model = llama()
    seen, trainer = common.watch(model), kind(model, arguments(folder, **options), None, rows)
    if stop:
        trainer.add_callback(StopAt(stop))
    trainer.train(resume_from_checkpoint=not stop)
    return seen


def check_another_seed_lanes_batch_or_sampler_is_refused(folder):
    def view(**options):
        return dataset(folder, layout=LAYOUT, **options).as_map()

    done = train(folder, view(), stop=3)
    for rows, options, change in [
        (view(seed=1), {}, "seed: 0 in the checkpoint, 1 here"),
        (view(lanes=4), {}, "lanes: 1 in the checkpoint, 4 here"),
        (view(shuffle=False), {}, "shuffle: True in the checkpoint, False here"),
        (view(), {"per_device_train_batch_size": 3}, "batch size: 2 in the checkpoint, 3 here"),
        (view(), {"gradient_accumulation_steps": 2}, "done in it: 3 in the checkpoint, 6 here"),
        (view(), {"train_sampling_strategy": "random"}, "sampler: None in the checkpoint"),
    ]:
        with pytest.raises(UsageError, match=change):
            train(folder, rows, **options)
    afresh = torch.cat(train(folder, view(seed=1), ignore_data_skip=True)[:11])
    assert sorted(common.samples_in(afresh)) == common.ALL
    common.assert_two_shuffled_epochs(done + train(folder, view(batch_size=7)))
    common.remove_our_entry(folder / "out/checkpoint-3")
    common.assert_two_shuffled_epochs(done + train(folder, view()))


def check_another_mix_is_refused(folder):
    first, second = (write(folder / name, records(count=n)) for name, n in [("a", 9), ("b", 12)])

    def view(weights):
        mix = Mix(dict(zip((first, second), weights, strict=True)))
        return StreamingDataset(mix, batch_size=2, layout=LAYOUT).as_map()

    train(folder, view([1, 1]), stop=2)
    with pytest.raises(UsageError, match=r"dataset: \d+ rows of .* in the checkpoint"):
        train(folder, view([1, 3]))


def check_another_seed_of_trainers_own_sampler_is_refused(folder):
    view, options = dataset(folder, layout=LAYOUT).as_map(), {"train_sampling_strategy": "random"}
    train(folder, view, stop=3, **options)
    with pytest.raises(UsageError, match="sampler's seed") as caught:
        train(folder, view, seed=7, **options)
    assert "TrainerMixin" not in str(caught.value)


def check_a_new_epoch_may_have_another_seed(folder):
    done = train(folder, dataset(folder, layout=LAYOUT).as_map(), stop=11)
    rest = train(folder, dataset(folder, layout=LAYOUT, seed=1).as_map())
    common.assert_two_shuffled_epochs(done + rest)


def check_a_stream_or_its_loader_is_refused_with_another_seed_too(folder):
    for kind in (Trainer, common.OwnLoader):
        own = folder / kind.__name__
        done = train(own, dataset(folder, layout=LAYOUT), stop=3, kind=kind)
        with pytest.raises(UsageError, match="seed: 0 in the checkpoint, 1 here"):
            train(own, dataset(folder, layout=LAYOUT, seed=1), kind=kind)
        rest = train(own, dataset(folder, layout=LAYOUT), kind=kind)
        common.assert_two_shuffled_epochs(done + rest)


def check_one_process_may_cut_the_same_random_order_into_other_batches(folder):
    view, options = dataset(folder, layout=LAYOUT).as_map(), {"train_sampling_strategy": "random"}
    done = train(folder, view, stop=3, per_device_train_batch_size=4, **options)
    rest = train(folder, view, gradient_accumulation_steps=2, data_seed=42, **options)
    assert sorted(common.samples_in(torch.cat(done + rest))) == sorted(common.ALL * 2)
