"""Stand-ins on the CPU for kernels that need a GPU. transformers' own code calls them."""

import contextlib
from unittest import mock

import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.models import tiny


def flash_attn_func(query, key, value, softmax_scale=None, causal=False, **_):
    heads_first = (each.transpose(-3, -2) for each in (query, key, value))
    found = scaled_dot_product_attention(*heads_first, is_causal=causal, scale=softmax_scale)
    return found.transpose(-3, -2).contiguous()


def flash_attn_varlen_func(
    query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q=0, **options
):
    assert cu_seqlens_q.dtype == torch.int32 and torch.equal(cu_seqlens_q, cu_seqlens_k)
    lengths = cu_seqlens_q.diff().tolist()
    assert max_seqlen_q == max(lengths)
    samples = zip(*(each.split(lengths) for each in (query, key, value)), strict=True)
    return torch.cat([flash_attn_func(*sample, **options) for sample in samples if len(sample[0])])


@contextlib.contextmanager
def flash_attention(model):
    """In this block, the model takes transformers' path for flash attention."""
    from transformers import modeling_flash_attention_utils as flash

    kernels = flash_attn_func, flash_attn_varlen_func, None, flash._pad_input, flash._unpad_input
    before = model.config._attn_implementation
    with mock.patch.multiple(
        flash, _lazy_imports=lambda *_, **__: kernels, _loaded_implementation=None
    ):
        model.config._attn_implementation = "flash_attention_2"
        try:
            yield model
        finally:
            model.config._attn_implementation = before


def hybrid():
    """A Qwen3-Next with one recurrent layer and one of attention."""
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    heads = {f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads")}
    widths = {"head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    return tiny.model(
        "qwen3_next",
        "AutoModelForCausalLM",
        layer_types=["linear_attention", "full_attention"],
        shared_expert_intermediate_size=8,
        initializer_range=0.3,
        **experts | heads | widths,
    )


@contextlib.contextmanager
def recurrent_kernels(obeys=("seq_idx", "cu_seqlens")):
    """Qwen3-Next's two kernels. As in fla, a batch with `cu_seqlens` must have one row."""
    from transformers.models.qwen3_next import modeling_qwen3_next as qwen

    convolve, recur = qwen.causal_conv1d_fn, qwen.torch_chunk_gated_delta_rule

    def causal_conv1d_fn(states, weight, bias, activation, seq_idx=None, **_):
        if seq_idx is None or "seq_idx" not in obeys:
            return convolve(states, weight, bias, activation)
        assert seq_idx.dtype == torch.int32 and seq_idx.shape == (1, states.shape[-1])
        samples = states.split(seq_idx[0].unique_consecutive(return_counts=True)[1].tolist(), -1)
        return torch.cat([convolve(each, weight, bias, activation) for each in samples], -1)

    def chunk_gated_delta_rule(query, key, value, g, beta, cu_seqlens=None, **_):
        inputs, options = (query, key, value, g, beta), {"use_qk_l2norm_in_kernel": True}
        if cu_seqlens is None or "cu_seqlens" not in obeys:
            return recur(*inputs, **options)
        assert len(query) == 1
        lengths = [length for length in cu_seqlens.diff().tolist() if length]
        samples = zip(*(each.split(lengths, 1) for each in inputs), strict=True)
        return torch.cat(
            [recur(*sample, chunk_size=8, **options)[0] for sample in samples], 1
        ), None

    with mock.patch.multiple(
        qwen, causal_conv1d_fn=causal_conv1d_fn, torch_chunk_gated_delta_rule=chunk_gated_delta_rule
    ):
        yield
