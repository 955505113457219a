"""Calling the methods of several steppers, in this process or each in one of its own."""

import atexit
import contextlib
import multiprocessing
import signal
import traceback
from collections.abc import Iterator, Mapping
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any

from haiku_models.errors import HaikuModelsError, RunError
from haiku_models.rl.sources import Source
from haiku_models.rl.stepper import Stepper, Wanted

Calls = Mapping[int, tuple[Any, ...]]
"""The arguments of a call, by the index of each stepper that is to get one."""

_SECONDS_TO_CLOSE = 5.0


class InProcess:
    """`count` steppers, which take turns."""

    def __init__(self, source: Source, wanted: Wanted, count: int) -> None:
        self._steppers = [Stepper(source, wanted) for _ in range(count)]

    def call(self, method: str, calls: Calls) -> list[Any]:
        """Returns the results in the order of `calls`."""
        return [getattr(self._steppers[index], method)(*given) for index, given in calls.items()]

    def close(self) -> None:
        """Closes the environments."""
        for stepper in self._steppers:
            stepper.close()


class Subprocesses:
    """As `InProcess`, but they work side by side."""

    def __init__(self, source: Source, wanted: Wanted, count: int) -> None:
        # A fork would copy JAX's threads in whatever state they are.
        context = multiprocessing.get_context("spawn")
        self._name = source.name
        self._pipes = []
        self._processes = []
        atexit.register(self.close)
        with _deaf_children():
            for _ in range(count):
                pipe, other_end = context.Pipe()
                process = context.Process(target=_serve, args=(other_end, source, wanted))
                process.start()
                other_end.close()
                self._pipes.append(pipe)
                self._processes.append(process)

    def call(self, method: str, calls: Calls) -> list[Any]:
        """Returns the results in the order of `calls`, or raises the first one's error."""
        try:
            for index, given in calls.items():
                self._pipes[index].send((method, given))
            results = [self._pipes[index].recv() for index in calls]
        except (EOFError, ConnectionError) as error:
            raise RunError(
                f"A process that stepped {self._name} has died. Earlier checkpoints are kept; "
                "without env.subprocesses, its error would show here."
            ) from error
        for result in results:
            if isinstance(result, HaikuModelsError):
                raise result
        return results

    def close(self) -> None:
        """Ends the processes."""
        atexit.unregister(self.close)
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            process.join(_SECONDS_TO_CLOSE / len(self._processes))
            process.kill()


def _serve(pipe: Connection, source: Source, wanted: Wanted) -> None:
    stepper = Stepper(source, wanted)
    with contextlib.closing(stepper), contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, given = pipe.recv()
            pipe.send(_result(stepper, method, given, source.name))


def _result(stepper: Stepper, method: str, given: tuple[Any, ...], name: str) -> Any:
    try:
        return getattr(stepper, method)(*given)
    except HaikuModelsError as error:
        return error
    except Exception:
        return RunError(f"{name} failed in its process:\n{traceback.format_exc()}")


@contextlib.contextmanager
def _deaf_children() -> Iterator[None]:
    """Processes that start inside get no SIGINT or SIGTERM, which come to a whole process group.

    The trainer needs them to finish its step and save. They end when it closes their pipes.
    """
    resource_tracker.ensure_running()  # Starting that would unblock the signals again.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
