"""Worker processes that never outlive their parent, nor leave a simulator running. No JAX here."""

import contextlib
import fcntl
import multiprocessing
import os
import signal
import sys
import types
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from typing import Any


def start(work: Callable[[], None], imports_main: bool) -> Any:
    """Starts a process that does some `work`, and leads a process group."""
    # A fork would copy JAX's threads in whatever state they are.
    process = multiprocessing.get_context("spawn").Process(target=_run, args=(work,))
    with _signals_blocked(), contextlib.nullcontext() if imports_main else _no_main():
        process.start()
    return process


def kill(process: Any) -> None:
    """Kills any child process, and if it leads a process group, the processes that it started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def _run(work: Callable[[], None]) -> None:
    os.setsid()
    parent: Any = multiprocessing.parent_process()
    if sys.platform == "linux":
        # The kernel kills the group once the parent's end of this pipe closes. A thread that waited
        # for that could not run while an environment holds the GIL.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    if parent.is_alive():
        work()


@contextlib.contextmanager
def _no_main() -> Iterator[None]:
    """Processes that start inside do not import the main script, which may have no guard."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """Processes that start inside get no SIGINT or SIGTERM, which come to a whole process group.

    The trainer needs its workers, to finish its step and save. They end when their pipes close.
    """
    resource_tracker.ensure_running()  # Starting the tracker would unblock the signals again.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
