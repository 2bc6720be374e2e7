"""What TRL's trainers cannot take. TRL prepares on rank 0 first, so this runs on one process."""

import pytest
from trl import DPOTrainer, GRPOTrainer

from shardfmt import Pack, Pad, UsageError
from tests.integrations.checks.common import SFT, arguments, dataset, llama, tokenizer
from tests.integrations.checks.post_training import pairs, trainer_of
from tests.integrations.checks.resizing import SFTTrainer


def check_a_trainer_of_trl_says_what_it_needs(folder):
    one_column, two = dataset(folder / "one", layout=Pack(8)), pairs(folder, 4)
    for as_given in (lambda data: data, lambda data: data.as_trl()):
        with pytest.raises(UsageError, match=r"DPOTrainer needs pairs.*completion_field"):
            trainer_of(DPOTrainer, folder, as_given(one_column))
        with pytest.raises(UsageError, match="precompute_ref_log_probs adds columns"):
            trainer_of(DPOTrainer, folder, as_given(two), precompute_ref_log_probs=True)
    with pytest.raises(UsageError, match="GRPOTrainer needs plain samples"):
        trainer_of(GRPOTrainer, folder, two, {"reward_funcs": len}, num_generations=2)
    with pytest.raises(UsageError, match="can only be given to a trainer"):
        two.as_trl().filter(bool)


def check_grpo_refuses_a_run_by_steps(folder):
    prompts = dataset(folder, [{"prompt": "1"}], layout=None, steps=4)
    with pytest.raises(UsageError, match=r"cannot take a run by steps.*max_steps"):
        trainer_of(GRPOTrainer, folder, prompts, {"reward_funcs": len}, num_generations=2)


def check_sft_tells_of_labels_that_the_keys_leave_out(folder):
    def trainer(layout):
        data = dataset(folder, [{"input_ids": [5, 6], "loss_mask": [0, 1]}], layout=layout)
        args = arguments(folder, **SFT)
        return SFTTrainer(llama(), args, train_dataset=data, processing_class=tokenizer())

    without_labels = Pad(keys=["input_ids", "attention_mask"])
    with pytest.warns(UserWarning, match="'loss_mask' .* is not obeyed"):
        trainer(without_labels)
    with pytest.warns(UserWarning, match="'loss_mask' .* is not obeyed"):
        dataset(folder, layout=without_labels).as_trl()
    with pytest.raises(UsageError, match="SFTTrainer needs 'labels'"):
        trainer(Pack(4, keys=["input_ids", "position_ids"], ignore=["loss_mask"])).train()
