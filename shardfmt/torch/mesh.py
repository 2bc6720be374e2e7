"""The data-parallel rank, from a device mesh or a process group."""

from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.torch.groups import process_group as process_group

_DATA = ("dp", "ddp", "fsdp", "data", "replicate", "shard")
_MODEL = ("tp", "sp", "cp", "pp")


def data_parallel_place(group: Any) -> tuple[int, int]:
    """This process's rank among those that get different batches, and how many they are."""
    if isinstance(group, DeviceMesh):
        return _in_mesh(group)
    if isinstance(group, dist.ProcessGroup):
        return group.rank(), group.size()
    raise UsageError(
        f"data_parallel must be a DeviceMesh or a process group that this process belongs to, "
        f"not {group!r}."
    )


def _in_mesh(mesh: DeviceMesh) -> tuple[int, int]:
    coordinates = mesh.get_coordinate()
    if coordinates is None:
        raise UsageError(f"This process is not in the mesh given as data_parallel, {mesh}.")
    names = mesh.mesh_dim_names or [str(number) for number in range(mesh.ndim)]
    unknown = [name for name in names if name.lower().split("_")[0] not in (*_DATA, *_MODEL)]
    if unknown and mesh.ndim > 1:
        raise UsageError(
            f"It is not clear whether ranks along the mesh's {options.quoted(unknown)} share "
            'their batches. Pass only the data-parallel dimension, as in mesh["dp"], or its group.'
        )
    rank, ranks = 0, 1
    for name, coordinate, size in zip(names, coordinates, mesh.shape, strict=True):
        if name.lower().split("_")[0] not in _MODEL:
            rank, ranks = rank * size + coordinate, ranks * size
    return rank, ranks
