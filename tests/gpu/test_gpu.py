"""What differs on a GPU. Each test also runs on the CPU, with stand-ins for what that lacks."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention

import shardfmt
from shardfmt import Pack, Pad
from shardfmt.models.bounds import keep_samples_apart
from tests.models import kernels, tiny
from tests.support import loader, plain, write_tokens

LENGTHS = [5, 1, 10, 16, 7, 9]
"""In order, they fill three rows of 16."""

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=[pytest.param("cuda", marks=needs_gpu), "cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("data"), LENGTHS)


def test_collectives_work_in_a_group_that_names_no_backend(data, device, tmp_path, monkeypatch):
    """With a GPU, such a group has NCCL alone. test_ranks.py has the stand-in for that."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group(init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        labels = torch.tensor([[1, 2, -100, 4]])
        for held in (labels, labels.to(device)):
            count = shardfmt.global_count(held)
            assert (count.item(), count.device) == (2, held.device)
        shardfmt.StreamingDataset(data, batch_size=2).check_ranks()
    finally:
        dist.destroy_process_group()


def pin_on_the_cpu(monkeypatch):
    """Let torch's loader believe in an accelerator, whose pinning makes a marked copy."""

    def pin_memory(tensor):
        pinned = tensor.clone()
        pinned.is_pinned = lambda: True
        return pinned

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("layout", [Pack(8), Pad()], ids=["Pack", "Pad"])
def test_batches_arrive_pinned_and_unchanged(data, device, layout, workers, monkeypatch):
    options = {"batch_size": 2, "layout": layout}
    expected = list(loader(data, **options))
    if device.type == "cpu":
        pin_on_the_cpu(monkeypatch)
    found = list(loader(data, num_workers=workers, torch_options={"pin_memory": True}, **options))
    assert all(tensor.is_pinned() for batch in found for tensor in batch.values())
    moved = [{k: v.to(device, non_blocking=True) for k, v in batch.items()} for batch in found]
    assert plain(moved) == plain(expected)


@pytest.fixture
def varlen(device):
    """A causal variable-length kernel over tensors of (tokens, heads, width)."""
    if device.type == "cpu":
        return lambda query, key, value, edges, longest: kernels.flash_attn_varlen_func(
            query, key, value, edges, edges, longest, causal=True
        )
    if torch.__version__ < "2.11" or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs torch's varlen_attn, and a GPU that runs flash attention")
    from torch.nn.attention.varlen import varlen_attn

    return lambda query, key, value, edges, longest: varlen_attn(
        query, key, value, edges, edges, longest, longest, window_size=(-1, 0)
    )


def packed(data, attention=None):
    layout = Pack(16, strategy="in-order", attention=attention)
    return next(iter(loader(data, batch_size=3, layout=layout)))


def test_a_variable_length_kernel_gives_each_samples_own_attention(data, device, varlen):
    batch, generator = packed(data, "cu_seqlens"), torch.Generator().manual_seed(0)
    qkv = torch.randn(3, sum(LENGTHS), 2, 64, generator=generator).to(device, torch.float16)
    found = varlen(*qkv, batch["cu_seqlens"].to(device), batch["max_seqlen"])
    samples = qkv.float().transpose(1, 2).split(LENGTHS, dim=2)
    alone = [scaled_dot_product_attention(*sample, is_causal=True) for sample in samples]
    expected = torch.cat(alone, dim=1).transpose(0, 1)
    torch.testing.assert_close(found.float(), expected, atol=0.01, rtol=0.01)


def test_a_model_with_a_variable_length_kernel_gives_unpacked_outputs(data, device, varlen):
    from transformers import AttentionInterface

    def attend(module, query, key, value, mask, cu_seq_lens_q, max_length_q, **_):
        flat = (each.transpose(1, 2).flatten(0, 1).contiguous() for each in (query, key, value))
        return varlen(*flat, cu_seq_lens_q, max_length_q).unflatten(0, (len(query), -1)), None

    AttentionInterface.register("varlen", attend)
    sizes = {"hidden_size": 128, "initializer_range": 0.1}
    reference = tiny.model("llama", **sizes).to(device)
    model = tiny.model("llama", attn_implementation="varlen", **sizes).to(device, torch.float16)
    batch = {key: packed(data)[key].to(device) for key in ("input_ids", "position_ids")}
    samples = batch["input_ids"].flatten().split(LENGTHS)
    expected = torch.cat([reference(sample[None])[0][0] for sample in samples])
    with keep_samples_apart(model, Pack(16)):
        found = model(**batch)[0].flatten(0, 1)
    torch.testing.assert_close(found.float(), expected, atol=0.05, rtol=0.05)
