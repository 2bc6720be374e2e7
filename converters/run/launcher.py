"""What the environment says of the other processes that a launcher started beside this one."""

import os
import time
from contextlib import suppress
from pathlib import Path

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers a batch script and a shell of salloc from here.


def is_one_of_many() -> bool:
    """Whether this process is one of several ranks."""
    sizes = map(_number, ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"))
    return max(sizes) > 1 or _is_one_of_many_slurm_tasks()


def ranks_on_this_machine() -> int:
    names = ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"]
    if _is_one_of_many_slurm_tasks():
        names.append("SLURM_NTASKS_PER_NODE")
    return next(filter(None, map(_number, names)), 1)


def start_time() -> float:
    """When this process began, in seconds since 1970; 0 where the system does not say."""
    with suppress(OSError):
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        uptime = float(Path("/proc/uptime").read_text().split()[0])
        return time.time() - uptime + ticks / os.sysconf("SC_CLK_TCK")
    return 0


def _is_one_of_many_slurm_tasks() -> bool:
    """A batch script sees its job's number of tasks too, but only `srun` starts them, in a step."""
    step = max(_number("SLURM_STEP_ID", -1), _number("SLURM_STEPID", -1))
    if step >= _FIRST_SPECIAL_STEP:
        return False
    is_in_step = step >= 0 or _number("SLURM_PROCID") > 0
    return _number("SLURM_STEP_NUM_TASKS", _number("SLURM_NTASKS") if is_in_step else 1) > 1


def _number(name: str, default: int = 0) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else default
