import json
from pathlib import Path

import numpy as np

from tests.support import torchrun, write_tokens


def test_ddp_on_three_ranks_ends_with_equal_steps_and_every_token_once(tmp_path):
    lengths = np.sort(np.random.default_rng(0).lognormal(2.5, 1.2, 700).astype(int) + 1)
    write_tokens(tmp_path / "data", lengths, shard_size=2500)
    torchrun(3, Path(__file__).with_name("ddp_job.py"), tmp_path / "data", tmp_path)

    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3)]
    epochs = [epoch for rank in ranks for epoch in rank["epochs"]]
    assert len({count for epoch in epochs for count in (epoch["len"], len(epoch["losses"]))}) == 1
    seen = [[token for rank in ranks for token in rank["epochs"][n]["tokens"]] for n in range(2)]
    assert sorted(seen[0]) == sorted(seen[1]) == list(range(1, lengths.sum() + 1))
    assert seen[0] != seen[1]
    assert ranks[0]["weights"] == ranks[1]["weights"] == ranks[2]["weights"]
    assert all(epoch["losses"][-1] < 0.5 < epochs[0]["losses"][0] for epoch in epochs[1::2])
    for rank in range(3):
        seeds, shares = ((tmp_path / f"{name}-{rank}.txt").read_text() for name in ("seed", "rank"))
        assert seeds == "  seed: 0 on ranks 0, 1; 1 on rank 2"
        assert shares == "  no process reads the share of ranks 1, 2"
