import random

import pytest

from tests.fuzz.targets import TARGETS, run


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_reads_or_refuses_its_seeds_with_a_byte_changed(tmp_path, name):
    choose = random.Random(0)
    seeds = list(TARGETS[name][1](tmp_path))
    for seed in seeds:
        run(name, seed, tmp_path)
    for seed in choose.choices(seeds, k=30):
        place = choose.randrange(len(seed))
        run(name, seed[:place] + choose.randbytes(1) + seed[place + 1 :], tmp_path)
