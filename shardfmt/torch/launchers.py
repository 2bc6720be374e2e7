"""The rank that a launcher has left in the environment."""

import os

from shardfmt.errors import UsageError

# In order: torchrun may have been started by MPI, and MPI by Slurm.
_MPI = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
]
# Slurm numbers a batch script, and the shell of salloc, as steps from here up.
_SPECIAL_STEPS = 0xFFFFFFF0


def launched_place() -> tuple[int, int] | None:
    """This process's rank and the world size, if the environment gives them for certain."""
    size = os.environ.get("WORLD_SIZE")
    if not os.environ.get("RANK"):
        if size == "1":
            return None
        names = next((pair for pair in _MPI if all(map(os.environ.get, pair))), _slurm_task())
        # Job scripts often export the size, and leave the rank to the launcher.
        if names and (not size or size == os.environ[names[1]]):
            return _numbers(*names)
        if not size:
            return None
    return _numbers("RANK", "WORLD_SIZE")


def hint_of_other_ranks() -> str | None:
    """A variable that suggests other processes, for when `launched_place` finds no rank."""
    if os.environ.get("WORLD_SIZE") == "1":
        return None
    alone = {"SLURM_NTASKS": "1", "PMIX_RANK": "0", **{rank: "0" for rank, _ in _MPI}}
    for name, value in alone.items():
        if os.environ.get(name, "") not in ("", value):
            return f"{name}={os.environ[name]}"
    return None


def _slurm_task() -> tuple[str, str] | None:
    """The names of the rank and size, in one of the tasks that `srun` runs side by side.

    A batch script or an interactive shell is task 0 of the whole job too, but it runs alone.
    """
    rank, step = os.environ.get("SLURM_PROCID"), os.environ.get("SLURM_STEP_ID", "")
    size = next(filter(os.environ.get, ["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"]), None)
    if not rank or not size:
        return None
    is_step = int(step) < _SPECIAL_STEPS if step.isdecimal() else size == "SLURM_STEP_NUM_TASKS"
    is_task = rank != "0" or (is_step and "SLURM_PTY_PORT" not in os.environ)
    return ("SLURM_PROCID", size) if is_task else None


def _numbers(rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = os.environ.get(rank_name), os.environ.get(size_name)
    try:
        return int(rank or ""), int(size or "")
    except ValueError:
        raise UsageError(
            f"The environment has {rank_name}={rank!r} and {size_name}={size!r}, but both must be "
            "numbers. Set both, start the process group first, or pass rank and world_size."
        ) from None
