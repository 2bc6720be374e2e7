"""Packed rows through `keep_samples_apart`. The trainers' own checks are in tests/integrations."""

import copy
import sys

import pytest
import torch

from shardfmt import Pack, Pad, UsageError
from shardfmt.models.bounds import keep_samples_apart
from shardfmt.torch.attention import with_attention
from tests.models import kernels, tiny

LENGTHS = [3, 1, 4, 2, 6]
BATCH = {
    "input_ids": torch.arange(10, 26).reshape(2, 8),
    "position_ids": torch.cat([torch.arange(length) for length in LENGTHS]).reshape(2, 8),
}


def assert_as_if_alone(model, layout=Pack(8)):  # noqa: B008
    samples = BATCH["input_ids"].flatten().split(LENGTHS)
    expected = torch.cat([model(sample[None], use_cache=False)[0][0] for sample in samples])
    with keep_samples_apart(model, layout):
        found = model(**with_attention(BATCH, layout))[0]
    torch.testing.assert_close(found, expected.unflatten(0, (2, 8)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "opt", "bert", "mixtral"])
def test_models_that_follow_positions_stay_apart_with_their_cache_on(kind):
    assert_as_if_alone(tiny.model(kind))


def test_flash_attention_gets_the_bounds_of_several_rows():
    with kernels.flash_attention(tiny.model("llama")) as model:
        assert_as_if_alone(model)
        assert_as_if_alone(model, Pack(8, attention="flash"))


def test_a_hybrid_model_gets_both_bounds_and_gives_back_the_batchs_rows():
    with kernels.recurrent_kernels():
        assert_as_if_alone(kernels.hybrid())
        assert_as_if_alone(kernels.hybrid(), Pack(8, attention="flash"))
        with pytest.raises(UsageError, match="4D mask does not keep"):
            assert_as_if_alone(kernels.hybrid(), Pack(8, attention="causal_mask"))


@pytest.mark.parametrize("obeyed", ["seq_idx", "cu_seqlens"])
def test_a_hybrid_model_that_obeys_only_one_of_the_bounds_is_refused(obeyed):
    with kernels.recurrent_kernels([obeyed]), pytest.raises(UsageError, match="attend to each"):
        assert_as_if_alone(kernels.hybrid())


@pytest.mark.parametrize(
    ("kind", "attention"),
    [
        ("mpt", "causal_mask"),
        ("distilbert", "bidirectional_mask"),
        ("modernbert", "bidirectional_mask"),
        ("bloom", None),
        ("mamba", None),
    ],
)
def test_a_model_that_ignores_positions_is_refused_with_a_way_out_that_works(kind, attention):
    model = tiny.model(kind)
    with pytest.raises(UsageError, match=f"(?s)attend to each other.*{attention or 'with Pad'}"):
        assert_as_if_alone(model)
    if attention:
        assert_as_if_alone(model, Pack(8, attention=attention))


@pytest.mark.parametrize(("library", "version"), [("transformers", "4.52.4"), ("torch", "2.5.1")])
def test_a_library_that_builds_no_mask_from_positions_is_refused(library, version, monkeypatch):
    model = tiny.model("llama")
    monkeypatch.setattr(sys.modules[library], "__version__", version)
    with pytest.raises(UsageError, match=rf"With {library} {version[:-2]}, models do not read"):
        assert_as_if_alone(model)
    assert_as_if_alone(model, Pack(8, attention="causal_mask"))


def test_a_hybrid_model_that_cannot_be_tried_gets_a_warning():
    model = kernels.hybrid()
    model.model.norm.weight.ds_id = 0  # As DeepSpeed marks a weight that it has sharded.
    with kernels.recurrent_kernels(), pytest.warns(UserWarning, match="could not be tried"):
        assert_as_if_alone(model)


def test_the_trial_leaves_no_trace_and_works_in_inference_mode():
    model, random_state = tiny.model("mpt").train(), torch.get_rng_state()
    with torch.inference_mode():
        hooks = keep_samples_apart(model, Pack(8))
    assert torch.equal(random_state, torch.get_rng_state())
    assert model.training and all(weight.grad is None for weight in model.parameters())
    with hooks, pytest.raises(UsageError, match="causal_mask"):
        copy.deepcopy(model)(**BATCH)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def test_generation_and_rows_without_bounds_are_left_alone():
    model = tiny.model("llama", "AutoModelForCausalLM")
    options = {"max_new_tokens": 3, "do_sample": False, "attention_mask": torch.ones(2, 8)}
    options["attention_mask"][0, :3] = 0
    expected = model.generate(BATCH["input_ids"], **options)
    with keep_samples_apart(model, Pack(8)):
        assert torch.equal(model.generate(BATCH["input_ids"], **options), expected)
    leaky = tiny.model("bloom")
    for layout in (None, Pad(), Pack(8, keys=["input_ids", "labels"])):
        with keep_samples_apart(leaky, layout):
            assert not leaky._forward_pre_hooks


@pytest.mark.parametrize("hidden", [[], [7], [2, 7]])
def test_a_flat_mask_beside_packed_positions_does_not_hide_the_bounds(hidden):
    model, mask = tiny.model("llama"), torch.ones(2, 8, dtype=torch.int64)
    mask[:, hidden] = 0
    with keep_samples_apart(model, Pack(8)):
        torch.testing.assert_close(model(**BATCH, attention_mask=mask)[0], model(**BATCH)[0])


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("bloom", {}),
        ("distilbert", {"attention_mask": torch.ones(2, 8, dtype=torch.int64)}),
        ("distilbert", {"segment_ids": BATCH["position_ids"]}),
    ],
)
def test_a_leaking_model_is_refused_in_evaluation_and_with_bounds_that_it_ignores(kind, more):
    model = tiny.model(kind)
    with keep_samples_apart(model, Pack(8)), torch.no_grad(), pytest.raises(UsageError):
        model(**BATCH, **more)
