from itertools import pairwise

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as attend

from shardfmt import Pack, Pad, UsageError
from shardfmt.torch.attention import with_attention
from tests.support import loader, write_tokens

WIDTH = 8
SEGMENTS = [[3, 1, 1, 3], [8], [2, 5, 1], [8]]
"""The lengths in each row. The first and third end in padding, and the fourth is filler."""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("data"), [3, 1, 1, 8, 2, 5])


def packed(data, attention, **options):
    layout = Pack(WIDTH, strategy="in-order", attention=attention, **options)
    return next(iter(loader(data, batch_size=4, tail="fill", layout=layout)))


def heads(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(3, len(SEGMENTS), 2, WIDTH, 16, generator=generator).to(dtype)


def sample_by_sample(qkv, causal):
    rows = [
        torch.cat([attend(*part, is_causal=causal) for part in row.split(lengths, dim=-2)], dim=-2)
        for row, lengths in zip(qkv.unbind(1), SEGMENTS, strict=True)
    ]
    return torch.stack(rows)


def test_cu_seqlens_cut_the_flattened_batch_into_its_samples(data):
    batch, qkv = packed(data, "cu_seqlens"), heads()
    assert batch["cu_seqlens"].dtype == torch.int32
    assert type(batch["max_seqlen"]) is int and batch["max_seqlen"] == 8
    flat = qkv.transpose(1, 2).flatten(2, 3)
    found = [attend(*flat[:, :, a:b], is_causal=True) for a, b in pairwise(batch["cu_seqlens"])]
    expected = sample_by_sample(qkv, True).transpose(0, 1).flatten(1, 2)
    torch.testing.assert_close(torch.cat(found, dim=1), expected)


def test_flash_keys_are_those_that_transformers_would_work_out(data):
    from transformers import modeling_flash_attention_utils as flash

    batch = packed(data, "flash")
    edges, longest = flash.prepare_fa_kwargs_from_position_ids(batch["position_ids"])
    assert {*batch} - {"input_ids", "position_ids", "labels"} == {
        *flash.FlashAttentionKwargs.__annotations__
    }
    torch.testing.assert_close((batch["cu_seq_lens_q"], batch["cu_seq_lens_k"]), edges)
    assert (batch["max_length_q"], batch["max_length_k"]) == longest


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_segment_ids_keep_flex_attention_inside_each_sample(data):
    ids, qkv = packed(data, "segment_ids")["segment_ids"], heads()

    def allowed(row, head, query, key):
        return (ids[row, query] == ids[row, key]) & (query >= key)

    mask = create_block_mask(allowed, len(ids), None, WIDTH, WIDTH, device="cpu")
    torch.testing.assert_close(flex_attention(*qkv, block_mask=mask), sample_by_sample(qkv, True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["causal_mask", "bidirectional_mask"])
def test_masks_give_each_samples_attention_and_finite_gradients(data, kind, dtype):
    mask = packed(data, kind, mask_dtype=dtype)["attention_mask"]
    assert (mask.shape, mask.dtype) == ((4, 1, WIDTH, WIDTH), dtype)
    query, key, value = qkv = heads(dtype).requires_grad_()
    eager = (query @ key.mT / 4 + mask).softmax(-1) @ value
    expected = sample_by_sample(qkv, kind == "causal_mask")
    tolerance = 8 * torch.finfo(dtype).eps
    for found in (eager, attend(*qkv, attn_mask=mask)):
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
        assert torch.autograd.grad(found.sum(), qkv, retain_graph=True)[0].isfinite().all()


def test_a_float32_mask_survives_autocast(data):
    mask, qkv = packed(data, "causal_mask")["attention_mask"], heads()
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = attend(*qkv, attn_mask=mask), sample_by_sample(qkv, True)
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0.05)


@pytest.mark.parametrize("kind", ["segment_ids", "causal_mask"])
def test_single_rows_stack_to_the_batchs_bounds_whatever_the_first_position(data, kind):
    batch, layout = packed(data, kind), Pack(WIDTH, attention=kind)
    key = list(batch)[-1]
    rows = [with_attention({"position_ids": row + 2}, layout) for row in batch["position_ids"]]
    assert torch.equal(torch.stack([row[key] for row in rows]), batch[key])


def test_a_collators_mask_of_ones_gives_way_to_the_bounds_or_gets_a_warning(data):
    batch = packed(data, None)
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    assert "attention_mask" not in with_attention(batch, Pack(WIDTH, attention="flash"))
    with pytest.warns(UserWarning, match="attend across samples"):
        assert with_attention(batch, Pack(WIDTH)) is batch


def test_other_batches_pass_unchanged(data):
    batch, layout = packed(data, None), Pack(WIDTH, attention="flash")
    for other, its_layout in [(batch, Pad()), (batch, None), ([batch], layout), ({"x": 1}, layout)]:
        assert with_attention(other, its_layout) is other


def test_a_state_resumes_with_another_kind_of_attention(data):
    first = loader(data, batch_size=1, layout=Pack(WIDTH))
    next(iter(first))
    second = loader(data, batch_size=1, layout=Pack(WIDTH, attention="causal_mask"))
    second.load_state_dict(first.state_dict())
    assert len(list(second)) == len(first) - 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention": "mask"}, "'causal_mask', 'bidirectional_mask'"),
        ({"attention": "causal_mask", "mask_dtype": torch.bool}, "mask_dtype must be one of"),
        ({"attention": "flash", "keys": ["input_ids"]}, "Add them to keys"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        Pack(WIDTH, **options)
