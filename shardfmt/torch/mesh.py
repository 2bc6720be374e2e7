"""The data-parallel rank, from a device mesh or a process group.

Only its name tells what a mesh's dimension is for. The names here are those of torchtitan,
Accelerate, transformers and Lightning.
"""

from typing import Any, Literal

import numpy as np
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed.device_mesh import DeviceMesh

from shardfmt import options
from shardfmt.errors import UsageError

_Role = Literal["data", "model", "both", "unknown"]

_DATA = {"batch", "data", "ddp", "dp", "fsdp"}
_KINDS_OF_DATA = {"replicate", "shard"}
_MODEL = {"context", "cp", "pipeline", "pp", "sequence", "sp", "tensor", "tp"}
_BOTH = {"efsdp", "loss"}


def data_parallel_place(group: Any) -> tuple[int, int]:
    """This process's rank among those that get different batches, and how many they are."""
    if isinstance(group, DeviceMesh):
        return _place_in(group)
    if isinstance(group, dist.ProcessGroup):
        return group.rank(), group.size()
    raise UsageError(
        f"data_parallel must be a DeviceMesh or a process group that this process belongs to, "
        f"not {group!r}."
    )


def _place_in(mesh: DeviceMesh) -> tuple[int, int]:
    if mesh.get_coordinate() is None:
        raise UsageError(f"This process is not in the mesh given as data_parallel, {mesh}.")
    root = _root_of(mesh)
    roles = _roles(mesh, root)
    if mesh.ndim == 1 and "unknown" in roles.values():
        return mesh.get_local_rank(), mesh.size()
    # A dimension that was made by joining others is explained by the mesh that they came from.
    for described, known in ((mesh, roles), (root, _roles(root, root))):
        if set(known.values()) <= {"data", "model"}:
            return _place_among(mesh.mesh.numpy(), described.mesh.numpy(), list(known.values()))
    if joined := [name for name, role in roles.items() if role == "both"]:
        raise UsageError(
            f"The mesh's {options.quoted(joined)} may include context- or tensor-parallel ranks, "
            "which need the same batches. Pass the dimension that data is loaded along, such as "
            'mesh["dp"] or torchtitan\'s "batch", or its group.'
        )
    unknown = [name for name, role in roles.items() if role == "unknown"]
    raise UsageError(
        f"It is not clear whether ranks along the mesh's {options.quoted(unknown)} share "
        'their batches. Pass only the data-parallel dimension, as in mesh["dp"], or its group.'
    )


def _place_among(members: Any, grid: Any, roles: list[_Role]) -> tuple[int, int]:
    """Members of a mesh share their batches if their data coordinates in `grid` are the same."""
    places = {
        int(rank): tuple(n for n, role in zip(coordinates, roles, strict=True) if role == "data")
        for coordinates, rank in np.ndenumerate(grid)
    }
    distinct = sorted({places[int(rank)] for rank in members.flat})
    return distinct.index(places[dist.get_rank()]), len(distinct)


def _roles(mesh: DeviceMesh, root: DeviceMesh) -> dict[str, _Role]:
    names = mesh.mesh_dim_names or [str(number) for number in range(mesh.ndim)]
    return {
        name: _role(name, name in (root.mesh_dim_names or ())) if size > 1 else "model"
        for name, size in zip(names, mesh.shape, strict=True)
    }


def _role(name: str, is_in_root: bool) -> _Role:
    first, *others = name.lower().split("_")
    # torchtitan splits an "fsdp" off its world that includes the context-parallel ranks.
    if first in _BOTH or (first == "fsdp" and not is_in_root):
        return "both"
    if first in _DATA | _KINDS_OF_DATA:
        return "both" if _MODEL.intersection(others) else "data"
    if first in _MODEL:
        return "both" if _DATA.intersection(others) else "model"
    return "unknown"


def _root_of(mesh: DeviceMesh) -> DeviceMesh:
    """The mesh that this one was sliced, flattened or split from. torch has no public call."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    meshes: Any = device_mesh._mesh_resources
    # torch 2.4 only slices meshes, so there the parent is the root.
    find = getattr(meshes, "get_root_mesh", None) or meshes.get_parent_mesh
    return find(mesh) or mesh
