"""Sharing environments among processes, which changes no result. This imports no JAX."""

import atexit
import contextlib
import functools
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from haiku_models.errors import HaikuModelsError, RunError, UsageError
from haiku_models.rl.envs.sources import Source
from haiku_models.rl.envs.stepper import StepOptions, Stepper

_SECONDS_TO_CLOSE = 5.0
_SECONDS_AWAKE = 1e-3

Calls = Mapping[int, tuple[Any, ...]]
"""The arguments of a call, by the index of each stepper that is to be called."""


def row_dtype(parts: Sequence[tuple[np.dtype, tuple[int, ...]]], info_size: int) -> np.dtype:
    """A `Step` as one record, which crosses to another process as plain bytes.

    The arrays of its observation, whose dtypes and shapes are `parts`, are the first fields.
    """
    observation = [(f"part_{index}", *part) for index, part in enumerate(parts)]
    rewards = [("reward", np.float64), ("raw_reward", np.float64)]
    ends = [("terminated", bool), ("truncated", bool)]
    return np.dtype([*observation, *rewards, *ends, ("info", np.float64, (info_size,))], align=True)


class Group:
    """The steppers of one process, by their `indices` among all. `row` is from `row_dtype`."""

    def __init__(
        self, source: Source, options: StepOptions, row: np.dtype, indices: Sequence[int]
    ) -> None:
        self._row = row
        self._steppers = {index: Stepper(source, options) for index in indices}

    def call(self, method: str, calls: Calls) -> list[Any]:
        """Returns the results in the order of `calls`."""
        return [getattr(self._steppers[index], method)(*args) for index, args in calls.items()]

    def step(self, indices: Sequence[int], actions: np.ndarray) -> bytes:
        """Steps some environments by their rows of `actions`, and returns a row for each."""
        steps = [self._steppers[index].step(actions[index]) for index in indices]
        return np.array([(*step.observation, *step[1:]) for step in steps], self._row).tobytes()

    def close(self) -> None:
        """Closes the environments."""
        for stepper in self._steppers.values():
            stepper.close()


class Layout(NamedTuple):
    """Where environments are stepped.

    Attributes:
      processes: how many processes share the environments, up to one for each.
      apart: whether all are new processes, which import the main script as multiprocessing's do.
        If not, this process takes a share, and the others never run the user's script.
    """

    processes: int = 1
    apart: bool = False


class Workers:
    """`count` steppers, dealt out in turn to the processes of a `layout`. Close them when done."""

    def __init__(
        self, source: Source, options: StepOptions, row: np.dtype, count: int, layout: Layout
    ) -> None:
        self._name = source.name
        self._row = row
        self._groups = min(layout.processes, count)
        self._pipes: list[Any] = []
        self._processes: list[Any] = []
        self._local: Group | None = None  # the last group, if this process takes a share
        shares = [range(first, count, self._groups) for first in range(self._groups)]
        makers = [functools.partial(Group, source, options, row, share) for share in shares]
        with contextlib.ExitStack() as unless_made:
            unless_made.callback(self.close)
            self._start(makers if layout.apart else makers[:-1], layout.apart)
            if not layout.apart:
                self._local = makers[-1]()
            with self._alive():
                _raise_any([pipe.recv() for pipe in self._pipes])
            unless_made.pop_all()

    def call(self, method: str, calls: Calls) -> list[Any]:
        """Calls a method of some steppers, and returns the results in the order of `calls`."""
        shares = self._shares(list(calls))
        requests = {
            group: (method, {index: calls[index] for index in share})
            for group, share in shares.items()
        }
        results: dict[int, Any] = {}
        for group, answers in self._ask("call", requests).items():
            results.update(zip(shares[group], answers, strict=True))
        return [results[index] for index in calls]

    def step(self, indices: Sequence[int], actions: np.ndarray) -> np.ndarray:
        """Steps some environments by their `actions`. Returns a row for each: 0 for the others."""
        shares = self._shares(indices)
        requests = {group: (share, actions) for group, share in shares.items()}
        table = np.zeros((len(actions), self._row.itemsize), np.uint8)
        for group, rows in self._ask("step", requests).items():
            table[shares[group]] = np.frombuffer(rows, np.uint8).reshape(-1, self._row.itemsize)
        return table.view(self._row)[:, 0]

    def close(self) -> None:
        """Closes the environments, and ends the processes."""
        atexit.unregister(self.close)
        for pipe in self._pipes:
            pipe.close()
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for process in self._processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
        if self._local:
            self._local.close()

    def _start(self, makers: Sequence[Callable[[], Group]], imports_main: bool) -> None:
        # A fork would copy JAX's threads in whatever state they are.
        context = multiprocessing.get_context("spawn")
        for make in makers:
            _require_portable(make)
            pipe, other_end = context.Pipe()
            process = context.Process(target=_serve, args=(other_end, make, self._name))
            with _signals_blocked(), contextlib.nullcontext() if imports_main else _no_main():
                process.start()
            other_end.close()
            self._pipes.append(pipe)
            self._processes.append(process)
        if makers:
            atexit.register(self.close)

    def _shares(self, indices: Sequence[int]) -> dict[int, list[int]]:
        shares: dict[int, list[int]] = {}
        for index in indices:
            shares.setdefault(index % self._groups, []).append(index)
        return shares

    def _ask(self, method: str, requests: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Has groups call a method side by side. Every answer is read, even after an error."""
        local = len(self._pipes)
        asked = [group for group in requests if group != local]
        results = {}
        with self._alive():
            for group in asked:
                self._pipes[group].send((method, requests[group]))
        try:
            if local in requests:
                results[local] = getattr(self._local, method)(*requests[local])
        finally:
            with self._alive():
                results |= {group: _receive(self._pipes[group]) for group in asked}
        _raise_any([results[group] for group in asked])
        return results

    @contextlib.contextmanager
    def _alive(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError) as error:
            raise RunError(
                f"A process that stepped {self._name} has died. Earlier checkpoints are kept; with "
                "env.workers=1 and no env.subprocesses, its error would show here."
            ) from error


def _require_portable(make: Callable[[], Group]) -> None:
    try:
        pickle.dumps(make)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UsageError(
            f"env.kwargs: cannot be sent to another process: {error}. Set env.workers=1."
        ) from error


def _raise_any(results: Sequence[Any]) -> None:
    for result in results:
        if isinstance(result, HaikuModelsError):
            raise result


def _receive(pipe: Connection) -> Any:
    """Polls before blocking, as waking a sleeping core takes as long as several steps do."""
    deadline = time.perf_counter() + _SECONDS_AWAKE
    while not pipe.poll() and time.perf_counter() < deadline:
        os.sched_yield()
    return pipe.recv()


def _serve(pipe: Connection, make: Callable[[], Group], name: str) -> None:
    with contextlib.suppress(EOFError, ConnectionError):
        group = _result(make, (), name)
        if isinstance(group, HaikuModelsError):
            pipe.send(group)
            return
        with contextlib.closing(group):
            pipe.send(None)
            while True:
                method, args = _receive(pipe)
                pipe.send(_result(getattr(group, method), args, name))


def _result(function: Callable[..., Any], args: tuple[Any, ...], name: str) -> Any:
    try:
        return function(*args)
    except HaikuModelsError as error:
        return error
    except Exception:
        return RunError(f"{name} failed in its process:\n{traceback.format_exc()}")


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
