import json
from itertools import pairwise

import numpy as np
import pytest
import torch

import shardfmt
from shardfmt import Mix, Pack, Pad
from tests.support import ROOT, loader, write, write_tokens

MASK = "__loss_mask__"


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    """Tokens count up from 1, and only the multiples of 3 are to be trained on."""
    ends = np.cumsum([1, *np.random.default_rng(0).integers(1, 40, 60)])
    samples = [np.arange(a, b) for a, b in pairwise(ends)]
    path = tmp_path_factory.mktemp("masked")
    write(path, ({"input_ids": ids, MASK: ids % 3 == 0} for ids in samples))
    return path


@pytest.mark.parametrize("columns", [None, ["input_ids"]])
@pytest.mark.parametrize("strategy", ["best-fit", "in-order", "concat"])
def test_packed_labels_cover_only_the_trained_tokens(masked, strategy, columns):
    layout = Pack(32, strategy=strategy)
    for batch in loader(masked, batch_size=3, layout=layout, shuffle=True, columns=columns):
        ids = batch["input_ids"]
        trained = (ids > 0) & (ids % 3 == 0) & (batch["position_ids"] > 0)
        assert set(batch) == {"input_ids", "position_ids", "labels"}
        assert torch.equal(batch["labels"], torch.where(trained, ids, -100))


def test_padded_batches_have_masked_labels_by_default(masked):
    for batch in loader(masked, batch_size=7, layout=Pad(), tail="fill"):
        ids = batch["input_ids"]
        assert set(batch) == {"input_ids", "attention_mask", "labels"}
        assert torch.equal(batch["labels"], torch.where((ids > 0) & (ids % 3 == 0), ids, -100))


def test_masked_and_unmasked_datasets_mix(masked, tmp_path):
    mix = Mix({masked: 1, write_tokens(tmp_path, [20] * 30): 1}, by="repeats")
    for batch in loader(mix, batch_size=4, layout=Pack(32, with_index=True), shuffle=True):
        ids, is_unmasked = batch["input_ids"], batch["__source__"][:, None] == 1
        trained = (ids > 0) & (batch["position_ids"] > 0) & (is_unmasked | (ids % 3 == 0))
        assert torch.equal(batch["labels"], torch.where(trained, ids, -100))


def test_a_mask_of_another_length_is_refused(tmp_path):
    write(tmp_path, [{"input_ids": [1, 2, 3], MASK: [True, False]}])
    with pytest.raises(shardfmt.UsageError, match="sample 0 has 2 values for 3 tokens"):
        loader(tmp_path, batch_size=1, layout=Pack(8))


def test_old_data_that_gains_a_mask_shuts_out_readers_that_would_ignore_it(tmp_path):
    shardfmt.merge([ROOT / "tests/golden/streams/tokens", ROOT / "tests/golden/format-2"], tmp_path)
    assert json.loads((tmp_path / "versions/000001.json").read_text())["format"] == 2
