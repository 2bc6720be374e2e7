import re

import numpy as np

from tests.models.launch import forked_torchrun
from tests.support import ROOT


def test_two_ranks_learn_from_each_clip_once_in_equally_many_batches_by_duration(tmp_path):
    shown = forked_torchrun(2, ROOT / "examples/audio_by_duration.py", tmp_path).stdout
    pattern = r"rank (\d), epoch (\d): (\d+) steps of (\d+) to (\d+) clips, (\d+) of (\d+) right"
    lines = np.array(sorted(re.findall(pattern, shown)), int).reshape(2, 2, -1)
    _, _, steps, fewest, most, right, seen = lines.transpose(2, 1, 0)  # By epoch, and then rank.
    assert len(np.unique(steps)) == 1
    assert seen.sum(axis=1).tolist() == [180, 180]
    assert (fewest <= 5).all()
    assert (most >= 15).all()
    assert right[1].sum() >= 170
