"""Finding out which rank this process is, without talking to the others."""

import os
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed
from torch.utils.data import get_worker_info

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.plan.cluster import without_replicas
from shardfmt.torch.launchers import hint_of_other_ranks, launched_place
from shardfmt.torch.mesh import data_parallel_place


@dataclass(frozen=True)
class Ranks:
    """A user's `rank`, `world_size` and `replication`, any of which may have to be found out.

    They are resolved on each use, since the process group may be started later.
    """

    rank: int | None
    world_size: int | None
    replication: int
    _parent: tuple[int, tuple[int, int]] | None = None
    """In a spawned worker: its process id, and the process group of its parent."""

    def __post_init__(self) -> None:
        options.whole("replication", self.replication)
        if self.rank is not None:
            options.whole("rank", self.rank, 0)
        if self.world_size is not None:
            options.whole("world_size", self.world_size)
            if self.rank is not None:
                self.resolve()

    @classmethod
    def of(cls, rank: int | None, size: int | None, replication: int, group: Any) -> "Ranks":
        """Check a user's arguments. A group is resolved at once, as workers cannot be sent one."""
        if group is None:
            return cls(rank, size, replication)
        if (rank, size, replication) != (None, None, 1):
            raise UsageError(
                "data_parallel decides the rank and which ranks share their batches. "
                "Leave out rank, world_size and replication."
            )
        return cls(*data_parallel_place(group), 1)

    def resolve(self) -> tuple[int, int]:
        """This rank and the number of ranks, counting replicas as one."""
        rank, size = self.rank, self.world_size
        if rank is None or size is None:
            found = self._surroundings()
            if found is None and size not in (None, 1):
                raise UsageError(
                    f"world_size is {size}, but nothing says which rank this is. "
                    "Pass rank too, or launch with torchrun."
                )
            own_rank, own_size = (0, 1) if found is None or size == 1 else found
            if size not in (None, own_size) or rank not in (None, own_rank):
                raise UsageError(
                    f"rank={rank} and world_size={size} were passed, but this process is rank "
                    f"{own_rank} of {own_size}. Pass both, or neither."
                )
            rank, size = own_rank, own_size
        return without_replicas(int(rank), int(size), self.replication)

    def warnings(self) -> list[str]:
        """Say so if this process takes itself for the only one, and may not be."""
        if self.world_size is not None or self._surroundings() is not None:
            return []
        if (hint := hint_of_other_ranks()) is None:
            return []
        return [
            f"This process reads all the data, although the environment has {hint}. If other "
            "processes run beside it, start the process group first, or pass rank and world_size. "
            "If it is alone, pass world_size=1."
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.rank, self.world_size, self.replication, _process_group())

    def _surroundings(self) -> tuple[int, int] | None:
        if self._parent and self._parent[0] == os.getpid() and get_worker_info() is not None:
            return self._parent[1]
        return _process_group() or launched_place()


def _received(rank: int, size: int, replication: int, group: tuple[int, int] | None) -> Ranks:
    # A spawned worker has no process group, and its parent's may not show in the environment.
    return replace(Ranks(rank, size, replication), _parent=group and (os.getpid(), group))


def _process_group() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None
