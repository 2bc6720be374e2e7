"""One process, where nothing is shared out a second time."""

import sys
from types import SimpleNamespace
from unittest import mock

import accelerate
import pytest
import transformers
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import Trainer

import shardfmt
from shardfmt import Pack, Pad, StreamingDataLoader, UsageError
from tests.integrations.checks import common
from tests.integrations.checks.common import arguments, assert_two_shuffled_epochs, dataset, llama
from tests.support import plain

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


def check_skip_first_batches_keeps_a_loaders_epoch(folder):
    for workers in (0, 1):
        data = dataset(folder, layout=LAYOUT)
        loader, twin = StreamingDataLoader(data, num_workers=workers), StreamingDataLoader(data)
        first, second = plain(list(twin)), plain(list(twin))
        assert plain(list(loader)) == first != second
        assert plain(list(accelerate.skip_first_batches(loader, 3))) == second[3:]
        assert plain(list(StreamingDataLoader(data))) == first


def release(library, version):
    return mock.patch.object(sys.modules[library], "__version__", version)


def check_a_view_warns_once_of_a_release_that_was_not_tested(folder):
    def warnings_of(use):
        with common.caught() as messages:
            for _ in range(2):
                list(use())
        return [text for text in messages if "is tested with" in text]

    data = dataset(folder, layout=LAYOUT)
    assert warnings_of(data.as_trl) == []
    for library in ("transformers", "accelerate", "trl"):
        with release(library, "99.1.0"):
            assert warnings_of(lambda: data) == []
            [message] = warnings_of(data.as_trl if library == "trl" else data.as_map)
        assert f"tested with {library} " in message and "this is 99.1" in message


def check_packed_rows_are_refused_under_an_old_trl(folder):
    with release("trl", "1.19.2"), common.caught():
        with pytest.raises(UsageError, match=r"TRL 1\.19 lets the samples.*1\.20 or later"):
            dataset(folder, layout=Pack(8)).as_trl()
        assert len(dataset(folder, layout=LAYOUT).as_trl()) == common.SAMPLES


def check_the_mixin_must_come_first_and_needs_a_recent_transformers(folder):
    with pytest.raises(UsageError, match="must come first"):

        class Late(Trainer, shardfmt.TrainerMixin):
            pass

    with release("transformers", "4.45.0"), pytest.raises(UsageError, match="as_map"):
        common.Trainer(llama(), arguments(folder))


def check_context_parallelism_is_refused_for_packed_rows_and_shares_padded_ones(folder):
    accelerator = mock.Mock(process_index=3, num_processes=4)
    accelerator.parallelism_config = SimpleNamespace(tp_size=1, cp_size=2, sp_size=1)
    with pytest.raises(UsageError, match="drops the attention mask"):
        shardfmt.AccelerateLoader(accelerator, dataset(folder, layout=Pack(8)))
    loader = shardfmt.AccelerateLoader(accelerator, dataset(folder, layout=LAYOUT))
    assert len(loader) == 6  # 21 rows, in batches of 2 on 2 pairs of processes.


def check_callbacks_that_read_the_loader_do_not_move_the_mixins_place(folder):
    class Reading(transformers.TrainerCallback):
        def on_train_begin(self, *_, train_dataloader, **__):
            assert len(list(train_dataloader)) == 11

        on_epoch_end = on_train_begin

        def on_step_end(self, *_, train_dataloader, **__):
            next(iter(train_dataloader))

    seen = []
    for resumes in (False, True):
        model, data = llama(), dataset(folder, layout=LAYOUT)
        batches, callbacks = common.watch(model), [Reading(), common.StopAt(14)]
        trainer = common.Trainer(model, arguments(folder), None, data, callbacks=callbacks)
        trainer.train(resumes)
        seen += batches
    assert_two_shuffled_epochs(seen)


def check_a_look_leaves_accelerates_pass_as_it_was(folder):
    accelerator, gathered, steps = Accelerator(cpu=True, gradient_accumulation_steps=2), 0, []
    data = dataset(folder, layout=LAYOUT, batch_size=8, tail="fill")
    loader = shardfmt.AccelerateLoader(accelerator, data)
    for batch in loader:
        next(iter(loader))
        gathered += len(loader.gather(batch["input_ids"]))
        with accelerator.accumulate():
            steps.append(accelerator.sync_gradients)
    assert (gathered, steps) == (common.SAMPLES, [False, True, True])


def check_an_evaluations_loader_may_stay_out_of_accelerates_checkpoints(folder):
    firsts = []
    for resumes in (False, True):
        accelerator = Accelerator(cpu=True)
        loader = shardfmt.AccelerateLoader(accelerator, dataset(folder), resumes=False)
        if resumes:
            accelerator.load_state(folder / "state")
        firsts.append(plain(next(iter(loader))))
        accelerator.save_state(folder / "state")
    assert firsts[0] == firsts[1]
