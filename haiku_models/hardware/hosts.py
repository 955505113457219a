"""Several hosts, on JAX's distributed runtime: joining them, and having them agree.

Process 0 is the chief, and alone touches the run folder. A function that passes values between
hosts must be called by all of them, in the same order. With one host, nothing is sent.
"""

import ctypes
import json
import os
import re
import signal
import socket
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any

from haiku_models import errors
from haiku_models.errors import RunError, UsageError, require

SILENT_SECONDS = 30
"""How long a host may give no sign of life."""
LOST = (
    "Another process of this run has ended or cannot be reached; its own log may say why. Launch "
    "them all again with the same command, which resumes from the last checkpoint."
)
# NCCL's other errors are faults of this machine or its network.
_SIGNS_OF_LOSS = re.compile(
    "gloo|coordination|distributed service|remote process exited|closed by remote", re.IGNORECASE
)
_CHUNK_BYTES = 2**24
_MPIRUN_JOB = re.compile(r"(prterun|prte|mpirun|mpiexec)-(?P<host>.+)-\d+@\d+")  # NAME-HOST-PID@N
_FIRST_PORT, _PORTS = 61440, 4096  # as JAX chooses for other clusters


def join(
    coordinator: str | None,
    processes: int | None,
    process: int | None,
    gpus: list[int] | None = None,
) -> None:
    """Waits for all processes to connect. Slurm, MPI or the TPU supplies any argument left None."""
    import jax

    if has_joined():
        return
    options: dict[str, Any] = {"heartbeat_timeout_seconds": SILENT_SECONDS}
    if "OMPI_COMM_WORLD_RANK" in os.environ and "OMPI_MCA_orte_hnp_uri" not in os.environ:
        # JAX misses Open MPI 5, or needs mpi4py.
        options["cluster_detection_method"] = "deactivate"
        coordinator = coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS") or mpirun_address()
        processes = int(os.environ["OMPI_COMM_WORLD_SIZE"]) if processes is None else processes
        process = int(os.environ["OMPI_COMM_WORLD_RANK"]) if process is None else process
    if coordinator is not None:
        host, _, port = coordinator.rpartition(":")
        is_address = bool(host) and port.isdecimal() and int(port) < 2**16
        require(is_address, "--coordinator", "HOST:PORT", coordinator)
        if coordinator.startswith(("localhost:", "127.", "[::1]:")):  # JAX would listen to all.
            options["coordinator_bind_address"] = coordinator
    if processes is not None and process is not None:
        require(processes >= 1, "--num_processes", "1 or more", processes)
        require(0 <= process < processes, "--process_id", f"0 to {processes - 1}", process)
    jax.config.update("jax_enable_preemption_service", False)  # It would intercept SIGTERM.
    ctypes.CDLL(None).signal(signal.SIGABRT, _on_abort)  # Python's own handlers come too late.
    if (stdout := sys.__stdout__) is not None and stdout is sys.stdout:
        stdout.flush()  # Gloo would print to stdout, among the results.
        sys.stdout = os.fdopen(os.dup(1), "w", 1, stdout.encoding, "backslashreplace")
        os.dup2(2, 1)
    try:
        jax.distributed.initialize(coordinator, processes, process, gpus, **options)
    except ValueError as error:
        raise UsageError(
            f"--distributed: found no Slurm, MPI or TPU job ({error}) Launch it with srun or "
            "mpirun, or give --coordinator, --num_processes and --process_id."
        ) from error
    except RuntimeError as error:
        raise RunError(f"This process could not join the others: {error}") from error


def mpirun_address() -> str:
    """Where rank 0 of an Open MPI 5 job listens: on mpirun's host, at the job's own port."""
    given = os.environ
    job = given.get("PMIX_NAMESPACE", "")
    port = given.get("JAX_COORDINATOR_PORT") or _FIRST_PORT + zlib.crc32(job.encode()) % _PORTS
    if given.get("OMPI_COMM_WORLD_LOCAL_SIZE") == given["OMPI_COMM_WORLD_SIZE"]:
        return f"127.0.0.1:{port}"
    launcher = _MPIRUN_JOB.fullmatch(job)
    if launcher is None or (
        given["OMPI_COMM_WORLD_RANK"] == "0" and not _is_here(launcher["host"])
    ):
        raise UsageError(
            f"--distributed: the Open MPI job {job!r} was not launched on the host of rank 0, so "
            "the other ranks cannot find that host. Add --coordinator=HOST:PORT, with its name."
        )
    return f"{launcher['host']}:{port}"


def _is_here(host: str) -> bool:
    names = socket.gethostname(), os.environ.get("PMIX_HOSTNAME", "")
    return host.partition(".")[0] in (name.partition(".")[0] for name in names)


def has_joined() -> bool:
    """Whether this process is one of several. Asking does not start JAX."""
    distributed = getattr(sys.modules.get("jax"), "distributed", None)
    return distributed is not None and distributed.is_initialized()


def count() -> int:
    """How many hosts there are."""
    return sys.modules["jax"].process_count() if has_joined() else 1


def index() -> int:
    """This host's number, from 0."""
    return sys.modules["jax"].process_index() if has_joined() else 0


def is_chief() -> bool:
    """Whether this is process 0."""
    return index() == 0


def is_loss(error: BaseException) -> bool:
    """Whether an error only says that another process has gone."""
    return has_joined() and bool(_SIGNS_OF_LOSS.search(str(error)))


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _on_abort(signal_number: int) -> None:
    """Explains the abort with which JAX's runtime reacts to a lost host. JAX offers no hook."""
    time.sleep(2)  # If this process is about to fail for the same cause, that message is better.
    os.write(2, f"error: JAX has aborted, most likely for this reason. {LOST}\n".encode())
    os._exit(RunError.exit_status)


def gathered(value: Any) -> list[Any]:
    """Returns each host's `value`, which must be JSON-serialisable."""
    if count() == 1:
        return [value]
    import numpy as np
    from jax.experimental.multihost_utils import process_allgather

    text = json.dumps(value).encode()
    longest = int(process_allgather(np.int32(len(text))).max())
    padded = text.ljust(max(2 ** longest.bit_length(), 256))  # Each size is compiled.
    return [json.loads(row.tobytes()) for row in process_allgather(np.frombuffer(padded, np.uint8))]


def from_chief(compute: Callable[[], Any]) -> Any:
    """Calls a function on the chief alone. All hosts get its JSON result, or raise its error."""
    if count() == 1:
        return compute()
    answer: dict[str, Any] = {}
    try:
        answer = {"value": compute()} if is_chief() else {}
    except (UsageError, RunError) as error:
        kind = UsageError if isinstance(error, UsageError) else RunError
        answer = {"error": kind.__name__, "message": str(error)}
    answer = gathered(answer)[0]
    if "error" in answer:
        raise getattr(errors, answer["error"])(answer["message"])
    return answer["value"]


def joined(array: Any, axis: int = 0) -> Any:
    """Concatenates each host's NumPy array, bit for bit. They must have one shape."""
    if count() == 1:
        return array
    import numpy as np
    from jax.experimental.multihost_utils import process_allgather

    local = np.frombuffer(array.tobytes(), np.uint8)  # JAX would narrow 64 bits to 32.
    chunks = np.array_split(local, len(local) // _CHUNK_BYTES + 1)
    by_host = np.hstack(
        [process_allgather(c) if len(c) else np.empty((count(), 0), "B") for c in chunks]
    )
    return np.concatenate([row.view(array.dtype).reshape(array.shape) for row in by_host], axis)


def chiefs_bytes(content: bytes) -> bytes:
    """Returns the chief's `content` on every host."""
    import numpy as np
    from jax.experimental.multihost_utils import broadcast_one_to_all

    size = from_chief(lambda: len(content))
    step = min(2 ** size.bit_length(), _CHUNK_BYTES)
    chunks = []
    for start in range(0, size, step):
        chunk = np.frombuffer(content[start : start + step].ljust(step, b"\0"), np.uint8)
        chunks.append(np.asarray(broadcast_one_to_all(chunk), np.uint8)[: size - start].tobytes())
    return b"".join(chunks)
