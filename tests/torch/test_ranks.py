"""Which rank a process is: from launchers' variables, and from meshes as frameworks build them."""

import os
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from shardfmt import StreamingDataLoader, StreamingDataset, UsageError, global_count
from shardfmt.torch.groups import collective_device
from tests.support import write

pytestmark = pytest.mark.filterwarnings("error:This process")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data"), ({"n": n} for n in range(24)))


def place(data, **options):
    """The rank and the number of ranks, as the samples that arrive show them."""
    numbers = [row["n"] for row in StreamingDataset(data, batch_size=1, **options)]
    assert numbers == list(range(numbers[0], 24, 24 // len(numbers)))
    return numbers[0], 24 // len(numbers)


@pytest.fixture
def launch(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "PMI", "MV2_")):
            monkeypatch.delenv(name)

    def set_variables(variables):
        for each in variables.split():
            monkeypatch.setenv(*each.split("="))

    return set_variables


SBATCH = "SLURM_PROCID=0 SLURM_NTASKS=8"
SRUN = f"{SBATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 PMIX_RANK=2", (2, 3)),
        ("PMI_RANK=1 PMI_SIZE=2", (1, 2)),
        ("MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=2", (0, 2)),
        (SRUN, (0, 4)),
        (f"{SRUN} SLURM_PROCID=3", (3, 4)),
        (f"{SRUN} SLURM_PROCID=3 WORLD_SIZE=4", (3, 4)),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=1", (0, 1)),
        (f"{SBATCH} SLURM_STEP_ID=0", (0, 8)),
        (f"{SBATCH} SLURM_PROCID=5", (5, 8)),
        (f"{SBATCH} SLURM_NTASKS=1", (0, 1)),
        (f"{SBATCH} WORLD_SIZE=1", (0, 1)),
        (f"{SRUN} OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=6", (5, 6)),
        (f"{SRUN} PMI_RANK=0 PMI_SIZE=4 RANK=7 WORLD_SIZE=12", (7, 12)),
    ],
)
def test_the_innermost_launcher_gives_the_rank(data, launch, variables, expected):
    launch(variables)
    assert place(data) == expected
    assert place(data, world_size=1) == (0, 1)


@pytest.mark.parametrize(
    "variables",
    [SBATCH, f"{SRUN} SLURM_PTY_PORT=1", f"{SRUN} SLURM_STEP_ID=4294967290", "PMIX_RANK=1"],
)
def test_a_process_that_may_be_alone_reads_everything_and_warns_once(data, launch, variables):
    launch(variables)
    loader = StreamingDataLoader(StreamingDataset(data, batch_size=1))
    assert len(loader) == 24
    with pytest.warns(
        UserWarning, match="reads all the data.*(SLURM_NTASKS=8|PMIX_RANK=1)"
    ) as said:
        assert len(list(loader)) == len(list(loader)) == 24
    assert len(said) == 1
    assert place(data, world_size=1) == (0, 1)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("PMI_RANK=x PMI_SIZE=2", "PMI_RANK='x' and PMI_SIZE='2'"),
        (f"{SRUN} WORLD_SIZE=16", "RANK=None and WORLD_SIZE='16'"),
    ],
)
def test_variables_that_make_no_sense_are_named(data, launch, variables, message):
    launch(variables)
    with pytest.raises(UsageError, match=message):
        place(data)


@contextmanager
def world_of_8(rank):
    """Meshes are real, and so are their groups. Only the collectives do nothing."""
    dist.init_process_group("fake", rank=rank, world_size=8, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def mesh(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def split_off_world(**sizes):
    """As torchtitan 0.2 makes its meshes."""
    return mesh(world=8)._unflatten(0, tuple(sizes.values()), tuple(sizes))


def accelerates(**sizes):
    from accelerate import ParallelismConfig

    config = ParallelismConfig(**{f"{name}_size": size for name, size in sizes.items()})
    return config.build_device_mesh("cpu")


MESHES = {
    "lightning": (lambda: mesh(data_parallel=2, tensor_parallel=4), "00001111"),
    "transformers": (lambda: mesh(pp=2, dp_replicate=1, fsdp=2, tp=2), "00110011"),
    "a slice": (lambda: mesh(fsdp=4, tp=2)["fsdp"], "00112233"),
    "model first": (lambda: mesh(context=2, pipeline=2, dp=2), "01010101"),
    "an unknown name alone": (lambda: mesh(x=2, y=4)["y"], "01230123"),
    "an unused dimension": (lambda: mesh(dp=8, ep=1), "01234567"),
    "torchtitan's for data": (lambda: split_off_world(pp=1, batch=2, cp=2, tp=2), "00001111"),
    "torchtitan's batch": (lambda: split_off_world(pp=2, batch=2, cp=2)["batch"], "00110011"),
    "accelerate's": (lambda: accelerates(dp_shard=2, cp=2, tp=2), "00001111"),
    "dp_shard_cp": (lambda: accelerates(dp_shard=2, cp=2, tp=2)["dp_shard_cp"], "00001111"),
    "dp_shard_cp without cp": (lambda: accelerates(dp_shard=4, tp=2)["dp_shard_cp"], "00112233"),
    "dp_cp": (lambda: accelerates(dp_replicate=2, dp_shard=2, cp=2)["dp_cp"], "00112233"),
    "hybrid": (
        lambda: accelerates(dp_replicate=2, dp_shard=2, cp=2)["dp_replicate", "dp_shard_cp"],
        "00112233",
    ),
    "fsdp joined with cp": (lambda: mesh(dp_shard=4, cp=2)._flatten("fsdp"), "00112233"),
}


@pytest.mark.filterwarnings("ignore:Slicing a flattened dim")
@pytest.mark.parametrize(("make", "expected"), MESHES.values(), ids=MESHES)
def test_ranks_share_their_batches_along_every_dimension_of_the_model(data, make, expected):
    for rank in (0, 1, 3, 6):
        with world_of_8(rank):
            assert place(data, data_parallel=make()) == (int(expected[rank]), len(set(expected)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: split_off_world(dp_replicate=2, fsdp=2, tp=2), "'fsdp' may include"),
        (lambda: split_off_world(fsdp=4, tp=2)["fsdp"], "'fsdp' may include"),
        (lambda: split_off_world(efsdp=4, ep=2), "'efsdp' may include"),
        (lambda: split_off_world(batch=4, cp=2)._flatten("loss_mesh"), "'loss_mesh' may include"),
        (lambda: mesh(dp_replicate=2, dp_shard_cp=4), "'dp_shard_cp' may include"),
        (lambda: mesh(tp_dp=8), "'tp_dp' may include"),
        (lambda: mesh(dp=4, ep=2), "not clear.*'ep'"),
    ],
)
def test_a_mesh_that_does_not_tell_who_shares_batches_is_refused(data, make, message):
    with world_of_8(1), pytest.raises(UsageError, match=message):
        place(data, data_parallel=make())


@pytest.mark.parametrize(
    ("backend", "accelerator", "preferred", "expected"),
    [
        ("undefined", "cuda", "cpu", "cuda"),
        ("undefined", "cuda", "cuda:1", "cuda:1"),
        ("undefined", "xpu", "cpu", "xpu"),
        ("undefined", "cpu", "cpu", "cpu"),
        ("nccl", "cuda", "cpu", "cuda"),
        ("gloo", "cuda", "cpu", "cpu"),
        ("cuda:nccl,cpu:gloo", "cuda", "cpu", "cpu"),
        ("cpu:gloo", "cuda", "cuda:0", "cpu"),
    ],
)
def test_a_collective_runs_where_its_group_can(
    monkeypatch, backend, accelerator, preferred, expected
):
    monkeypatch.setattr(torch._C, "_get_accelerator", lambda: torch.device(accelerator))
    monkeypatch.setattr(dist, "get_backend_config", lambda _: str(dist.BackendConfig(backend)))
    assert collective_device(None, torch.device(preferred)) == torch.device(expected)


class Reached(Exception):
    pass


def test_our_collectives_leave_the_cpu_in_a_group_that_has_no_backend_for_it(data, monkeypatch):
    def all_reduce(tensor, *args, **kwargs):
        raise Reached(tensor.device.type)

    # "meta" stands in for the GPU, on which alone a default group can reduce.
    monkeypatch.setattr(dist, "get_backend", lambda group=None: "undefined")
    monkeypatch.setattr(dist, "get_backend_config", lambda group=None: "meta:nccl")
    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    with world_of_8(0), pytest.raises(Reached, match="meta"):
        StreamingDataset(data, batch_size=1).check_ranks()
        with pytest.raises(Reached, match="meta"):
            global_count(torch.ones(2, 3, dtype=torch.long))
