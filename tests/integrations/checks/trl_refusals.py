"""What TRL's trainers cannot take. TRL prepares on rank 0 first, so this runs on one process."""

import pytest
from trl import DPOTrainer, GRPOTrainer

from shardfmt import Pack, UsageError
from tests.integrations.checks.common import dataset
from tests.integrations.checks.post_training import pairs, trainer_of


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
