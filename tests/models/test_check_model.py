import random

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend
from transformers import AttentionInterface

from shardfmt import Pack, Pad, UsageError, check_model
from shardfmt.models.check import _percent
from tests.models import tiny

pytestmark = pytest.mark.filterwarnings("error:.*(without its cache|sliding window of)")

both_precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


@both_precisions
@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert", "mixtral"])
def test_models_that_follow_positions_pass(kind, dtype):
    check_model(tiny.model(kind).to(dtype), use_cache=False)


@both_precisions
@pytest.mark.parametrize(
    ("kind", "attention"),
    [
        ("mpt", "causal_mask"),
        ("distilbert", "bidirectional_mask"),
        ("modernbert", "bidirectional_mask"),
    ],
)
def test_a_leak_is_named_with_the_mask_that_stops_it(kind, attention, dtype):
    model = tiny.model(kind).to(dtype)
    retyped = ", mask_dtype='bfloat16'" if dtype == torch.bfloat16 else ""
    with pytest.raises(UsageError, match="leaks across samples") as caught:
        check_model(model)
    assert f"use Pack(..., attention='{attention}'{retyped})." in str(caught.value)
    check_model(model, Pack(16, attention=attention, mask_dtype=dtype), use_cache=False)


def test_a_model_that_nothing_mends_is_sent_to_pad():
    with pytest.raises(UsageError, match=r"(?s)BloomModel leaks across samples.*row with Pad"):
        check_model(tiny.model("bloom"))


def test_robertas_offset_is_told_from_a_leak():
    model = tiny.model("roberta", "AutoModelForMaskedLM")
    with pytest.raises(UsageError, match=r'(?s)other positions.*add 2 to batch\["position_ids"\]'):
        check_model(model)
    check_model(model, prepare=lambda batch: batch | {"position_ids": batch["position_ids"] + 2})


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llama", {"attention": "bidirectional_mask"}, "is causal, but the mask.*attention=None"),
        ("bert", {"attention": "causal_mask"}, "is bidirectional, but the mask"),
        ("gpt2", {"keys": ["input_ids"]}, "leaks.*keep position_ids"),
        ("bloom", {"attention": "causal_mask"}, "fails on a packed batch"),
    ],
)
def test_a_wrong_layout_for_the_model_is_caught(kind, options, message):
    with pytest.raises(UsageError, match=f"(?s){message}"):
        check_model(tiny.model(kind), Pack(16, **options))


def test_a_mask_of_ones_from_the_loop_is_caught():
    def prepare(batch):
        return {"attention_mask": torch.ones_like(batch["input_ids"])} | batch

    with pytest.raises(UsageError, match=r"(?s)leaks.*attention='causal_mask'"):
        check_model(tiny.model("llama"), prepare=prepare)


def test_a_change_is_shown_without_an_exponent():
    assert [_percent(share) for share in (1.04, 0.0026, 2e-7)] == ["100%", "0.26%", "0.00002%"]


def test_the_cache_gets_a_warning_until_it_is_turned_off():
    model = tiny.model("llama", "AutoModelForCausalLM")
    with pytest.warns(UserWarning, match="only without its cache"):
        check_model(model)
    assert model.config.use_cache
    with pytest.raises(UsageError, match=r"(?s)leaks.*if you pass use_cache=False\."):
        check_model(model, use_cache=True)
    model.config.use_cache = False
    check_model(model)


def test_a_mask_that_overrides_a_sliding_window_gets_a_warning():
    model = tiny.model("mistral", sliding_window=32, use_cache=False)
    with pytest.warns(UserWarning, match="sliding window of 32"):
        check_model(model, Pack(64, attention="causal_mask"))


class Own(torch.nn.Module):
    """Sums each sample's embeddings so far, or each row's, and draws random numbers on the way."""

    def __init__(self, leaks):
        super().__init__()
        self.leaks, self.embed, self.drop = leaks, torch.nn.Embedding(20, 8), torch.nn.Dropout()

    def forward(self, tokens, segment_ids):
        torch.rand(1), random.random(), np.random.rand()
        same = (segment_ids[:, :, None] == segment_ids[:, None]) | self.leaks
        return same.tril().float() @ self.drop(self.embed(tokens))


@pytest.mark.parametrize("leaks", [False, True])
def test_a_users_own_model_is_checked_and_left_as_it_was(leaks):
    def state():
        modes = [(module.training, len(module._forward_hooks)) for module in model.modules()]
        return modes, torch.get_rng_state().tolist(), random.getstate(), str(np.random.get_state())

    model, layout = Own(leaks), Pack(16, attention="segment_ids")
    model.embed.eval()
    before = state()
    if leaks:
        with pytest.raises(UsageError, match="Own leaks"):
            check_model(model, layout)
    else:
        check_model(model, layout)
    assert state() == before


def test_autocast_around_forward_is_no_fault():
    model = tiny.model("llama", use_cache=False, initializer_range=0.2)
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    check_model(model)


@pytest.mark.parametrize("spread", [0.2, 0.4, 0.6])
def test_experts_that_rounding_chooses_are_no_fault(spread):
    model = tiny.model("mixtral", use_cache=False, initializer_range=spread, num_hidden_layers=3)
    check_model(model.bfloat16())


def test_a_model_that_ignores_positions_is_caught_behind_a_mask():
    layout, model = Pack(16, attention="causal_mask"), tiny.model("gpt2", use_cache=False)
    with pytest.raises(UsageError, match="other positions"):
        check_model(model, layout, prepare=lambda batch: batch | {"position_ids": None})


def varlen_on_the_cpu(module, query, key, value, mask, cu_seq_lens_q=None, **_):
    """Like transformers' flash attention in a batch of several rows, it heeds no positions."""
    rows, _, width, _ = query.shape
    lengths = [width] * rows if cu_seq_lens_q is None else cu_seq_lens_q.diff().tolist()
    flat = torch.stack([query, key, value]).transpose(1, 2).flatten(2, 3)
    parts = [attend(*part, is_causal=True) for part in flat.split(lengths, dim=2)]
    return torch.cat(parts, dim=1).transpose(0, 1).unflatten(0, (rows, width)), None


def test_flash_keys_reach_a_models_kernel_and_stop_its_leak():
    AttentionInterface.register("varlen_on_the_cpu", varlen_on_the_cpu)
    model = tiny.model("llama", use_cache=False, attn_implementation="varlen_on_the_cpu")
    with pytest.raises(UsageError, match=r"(?s)leaks.*attention='flash'"):
        check_model(model, Pack(16, attention="cu_seqlens"))
    check_model(model, Pack(16, attention="flash"))


def test_what_cannot_be_packed_is_refused():
    with pytest.raises(UsageError, match="an output for each token"):
        check_model(tiny.model("bert", "AutoModelForSequenceClassification"))
    with pytest.raises(UsageError, match="an encoder and a decoder"):
        check_model(tiny.model("t5"))
    with pytest.raises(UsageError, match="must be a Pack"):
        check_model(Own(False), Pad())
    with pytest.raises(UsageError, match="needs a torch Module"):
        check_model("gpt2")
