"""The collectives that users may ask for. Reading itself makes none."""

import json
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardfmt import options
from shardfmt.errors import UsageError


def process_group(group: Any) -> Any:
    """The group for a collective. A mesh of one dimension stands for its group."""
    if not isinstance(group, DeviceMesh):
        return group
    if group.ndim > 1:
        raise UsageError(
            f"group must be a process group or a mesh of one dimension, but this mesh has "
            f'{group.ndim}. Pass one of them, as in mesh["dp"], or nothing for all ranks.'
        )
    return group.get_group()


def collective_device(group: Any, preferred: torch.device) -> torch.device:
    """A device on which `group` can run a collective: `preferred` if it can, and else its own.

    The name of the group's backend does not tell. A group that was started without one is called
    "undefined", and on a machine with GPUs it has NCCL alone.
    """
    kinds = [pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")]
    # Without an index, a device is the current one of its kind.
    return preferred if preferred.type in kinds else torch.device(kinds[0])


def check_agreement(
    settings: dict[str, Any], place: tuple[int, int], replication: int, group: Any
) -> None:
    """Raise on every rank unless all have the same settings, and every share has a reader.

    `place` is this rank and the number of ranks, counting replicas as one.
    """
    if not (dist.is_available() and dist.is_initialized()):
        raise UsageError("check_ranks needs a process group. Call init_process_group first.")
    ours = json.dumps(settings | {"rank": place[0]}).encode()
    everyones = [json.loads(text) for text in _gathered(ours, process_group(group))]
    lines, ranks = [], place[1]
    for name in settings:
        holders = defaultdict(list)
        for rank, theirs in enumerate(everyones):
            holders[repr(theirs.get(name))].append(rank)
        if len(holders) > 1:
            found = (f"{value} on {_ranks(ranks)}" for value, ranks in list(holders.items())[:4])
            lines.append(f"  {name}: {'; '.join(found)}")
    absent = sorted(set(range(ranks)).difference(theirs["rank"] for theirs in everyones))
    if absent and not lines and len(everyones) >= ranks * replication:
        lines.append(f"  no process reads the share of {_ranks(absent)}")
    if lines:
        raise UsageError(
            "\n".join(["The ranks would not stream the same epoch:", *lines])
            + "\nGive them all the same arguments, and name the version."
        )


def _gathered(data: bytes, group: Any) -> list[bytes]:
    """All ranks' values. They travel as tensors, since `all_gather_object` would unpickle them."""
    device = collective_device(group, torch.device("cpu"))
    size = torch.tensor([len(data)], device=device)
    dist.all_reduce(size, dist.ReduceOp.MAX, group)
    ours = torch.tensor(list(data.ljust(int(size))), dtype=torch.uint8, device=device)
    theirs = [torch.empty_like(ours) for _ in range(dist.get_world_size(group))]
    dist.all_gather(theirs, ours, group)
    return [each.cpu().numpy().tobytes() for each in theirs]


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {options.first_few(ranks, 4)}"
