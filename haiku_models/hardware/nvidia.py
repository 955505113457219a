"""Choosing which of a machine's NVIDIA GPUs a process takes, before JAX starts."""

import contextlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import filelock

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_held: list[filelock.BaseFileLock] = []  # until the process ends


def free_memory() -> dict[str, int]:
    """Asks the driver for each GPU's free MiB, by its UUID. Without a driver, there are none."""
    command = ["nvidia-smi", "--query-gpu=uuid,memory.free", "--format=csv,noheader,nounits"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return {}
    return {uuid: int(free) for uuid, free in re.findall(r"(GPU-\S+), (\d+)", listed.stdout)}


def take(count: int) -> None:
    """Hides all but `count` GPUs, as JAX would claim memory on every one that it sees.

    The first GPUs that the user has listed stay visible, or else the least used.
    """
    if _VISIBLE in os.environ:
        os.environ[_VISIBLE] = ",".join(os.environ[_VISIBLE].split(",")[:count])
        return
    free = free_memory()
    if len(free) <= count:
        return
    emptiest = sorted(free, key=lambda uuid: -free[uuid])
    chosen: list[str] = []
    for uuid in emptiest:  # A run that began a moment ago has taken no memory yet.
        if len(chosen) < count and _reserve(uuid):
            chosen.append(uuid)
    chosen += [uuid for uuid in emptiest if uuid not in chosen]
    os.environ[_VISIBLE] = ",".join(chosen[:count])


def share_of_task() -> list[int] | None:
    """The GPUs of this task of a Slurm or Open MPI job, of which JAX would give it only one."""
    place = _place_on_node()
    listed = os.environ.get(_VISIBLE)
    count = len(free_memory()) if listed is None else len(re.findall("[^,]+", listed))
    if place is None or not count or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    index, tasks = place
    if count < tasks or "SLURM_GPUS_PER_TASK" in os.environ:  # The task sees only its GPUs.
        return list(range(count))
    each = count // tasks
    return list(range(index * each, (index + 1) * each))


def _reserve(uuid: str) -> bool:
    lock = filelock.FileLock(Path(tempfile.gettempdir(), f"haiku-models-{uuid}.lock"), mode=0o666)
    with contextlib.suppress(OSError):  # filelock's Timeout is one.
        lock.acquire(blocking=False)
        _held.append(lock)
    return lock.is_locked


def _place_on_node() -> tuple[int, int] | None:
    """This task's index on its node, and the number of tasks there."""
    given = os.environ
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in given:
        return int(given["OMPI_COMM_WORLD_LOCAL_RANK"]), int(given["OMPI_COMM_WORLD_LOCAL_SIZE"])
    if "SLURM_STEP_TASKS_PER_NODE" not in given:
        return None
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", given["SLURM_STEP_TASKS_PER_NODE"])  # as 4(x2),1
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return int(given["SLURM_LOCALID"]), by_node[int(given["SLURM_NODEID"])]
