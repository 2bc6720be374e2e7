import errno
import os
import pickle
from itertools import islice

import numpy as np
import pytest
import torch

from shardfmt import Pack
from shardfmt.torch.shared_memory import SharedBuffers
from tests.support import loader, plain, write

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="Only Linux has buffers.")

OPTIONS = {"batch_size": 3, "shuffle": True}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    random = np.random.default_rng(0)
    records = (
        {"image": {"bytes": random.bytes(n * 997 % 90_000)}, "label": n, "ids": np.arange(n % 4)}
        for n in range(200)
    )
    return write(tmp_path_factory.mktemp("buffers"), records)


def with_workers(data, **torch_options):
    return loader(data, num_workers=2, torch_options=torch_options, **OPTIONS)


def epoch(data, number=0):
    batches = loader(data, **OPTIONS)
    batches.set_epoch(number)
    return plain(list(batches))


def bytes_on_buffers(batches):
    return os.fstat(batches._persistent_pool._worker._buffers._file).st_blocks * 512


@pytest.mark.parametrize(("method", "ahead"), [("fork", 1), ("fork", 4), ("spawn", 2)])
def test_a_few_buffers_carry_all_batches_unchanged(data, method, ahead):
    batches = with_workers(
        data, multiprocessing_context=method, prefetch_factor=ahead, persistent_workers=True
    )
    found = list(batches)
    assert plain(found) == epoch(data)
    assert list(found[0]) == ["image", "label", "ids", "__id__", "__index__"]
    assert 100_000 < bytes_on_buffers(batches) < (2 * ahead + 1) * 280_000


def test_an_abandoned_pass_of_persistent_workers_does_not_spoil_the_next(data):
    batches = with_workers(data, persistent_workers=True)
    for number in range(4):
        batches.set_epoch(number)
        assert plain(list(islice(batches, 5 + number))) == epoch(data, number)[: 5 + number]


@pytest.mark.parametrize("call", ["memfd_create", "posix_fallocate"])
def test_batches_take_the_pipe_if_there_is_no_shared_memory(data, monkeypatch, call):
    def refuse(*_):
        raise OSError(errno.ENOMEM, "Injected")

    monkeypatch.setattr(os, call, refuse)
    batches = with_workers(data, multiprocessing_context="fork")
    assert plain(list(batches)) == epoch(data)


def test_bundles_of_packed_batches_take_the_buffers(tmp_path):
    records = ({"input_ids": np.arange(1 + n * 7 % 300)} for n in range(3000))
    options = {"batch_size": 2, "layout": Pack(256), "shuffle": True}
    data = write(tmp_path, records)
    batches = loader(data, num_workers=2, torch_options={"persistent_workers": True}, **options)
    assert plain(list(batches)) == plain(list(loader(data, **options)))
    assert bytes_on_buffers(batches) > 50_000


@pytest.mark.parametrize(
    "tensor",
    [
        torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.rand(4, 6).bfloat16()[1:, ::2],
        torch.arange(3).expand(2, 3),
        torch.tensor([1j, 2]).conj(),
        torch.tensor(True),
        torch.empty(0, 3),
        torch.ones(2, requires_grad=True),
        torch.arange(2**20 + 1),
    ],
)
def test_any_tensor_arrives_as_its_clone_would_be(tensor):
    buffers = SharedBuffers()
    arrived = pickle.loads(pickle.dumps(buffers.put(0, tensor)))
    torch.testing.assert_close(arrived, tensor.clone(), rtol=0, atol=0, check_stride=True)
    assert arrived.requires_grad == tensor.requires_grad


def test_batches_are_whole_on_leaving_the_pipe_where_torch_pins_them():
    buffers, values = SharedBuffers(), torch.arange(100_000)
    sent = pickle.dumps(buffers.put(3, [{"values": values}]))
    assert len(sent) < 200
    [batch] = pickle.loads(sent)
    assert torch.equal(batch["values"], values)
    del buffers
    assert pickle.loads(sent) is None  # Not from whichever file has that descriptor by now.
