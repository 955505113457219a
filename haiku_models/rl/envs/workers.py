"""Sharing environments out among processes, which changes nothing but the time that they take."""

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
from haiku_models.rl.envs.group import Calls, Group
from haiku_models.rl.envs.sources import Source
from haiku_models.rl.envs.stepper import StepOptions

_SECONDS_TO_CLOSE = 5.0
_SECONDS_AWAKE = 1e-3


class Layout(NamedTuple):
    """Where environments are stepped.

    Attributes:
      processes: how many share them, up to one for each.
      apart: whether all of those are new ones, which import the main script as multiprocessing's
        do. If not, this process is one of them, and the others never run the user's script.
    """

    processes: int = 1
    apart: bool = False


class Workers:
    """`count` steppers, dealt out in turn to the processes of a `layout`. Close them when done."""

    def __init__(
        self, source: Source, wanted: StepOptions, row: np.dtype, count: int, layout: Layout
    ) -> None:
        self._name = source.name
        self._row = row
        self._groups = min(layout.processes, count)
        self._pipes: list[Any] = []
        self._processes: list[Any] = []
        self._own: Group | None = None  # It is the last group.
        shares = [range(first, count, self._groups) for first in range(self._groups)]
        makers = [functools.partial(Group, source, wanted, row, share) for share in shares]
        with contextlib.ExitStack() as unless_made:
            unless_made.callback(self.close)
            self._start(makers if layout.apart else makers[:-1], layout.apart)
            if not layout.apart:
                self._own = makers[-1]()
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
        for group, own in self._ask("call", requests).items():
            results.update(zip(shares[group], own, strict=True))
        return [results[index] for index in calls]

    def step(self, indices: Sequence[int], actions: np.ndarray) -> np.ndarray:
        """Steps some by their rows of `actions`. Returns a row for each of all: the rest are 0."""
        shares = self._shares(indices)
        requests = {group: (share, actions) for group, share in shares.items()}
        table = np.zeros((len(actions), self._row.itemsize), np.uint8)
        for group, own in self._ask("step", requests).items():
            table[shares[group]] = np.frombuffer(own, np.uint8).reshape(-1, self._row.itemsize)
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
        if self._own:
            self._own.close()

    def _start(self, makers: Sequence[Callable[[], Group]], imports_main: bool) -> None:
        # A fork would copy JAX's threads in whatever state they are.
        context = multiprocessing.get_context("spawn")
        for make in makers:
            _require_portable(make)
            pipe, other_end = context.Pipe()
            process = context.Process(target=_serve, args=(other_end, make, self._name))
            with _deaf_children(), contextlib.nullcontext() if imports_main else _no_main():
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
        own = len(self._pipes)
        asked = [group for group in requests if group != own]
        results = {}
        with self._alive():
            for group in asked:
                self._pipes[group].send((method, requests[group]))
        try:
            if own in requests:
                results[own] = getattr(self._own, method)(*requests[own])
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
    """Waits awake at first, as waking a core that sleeps takes as long as several steps do."""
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
                method, given = _receive(pipe)
                pipe.send(_result(getattr(group, method), given, name))


def _result(function: Callable[..., Any], given: tuple[Any, ...], name: str) -> Any:
    try:
        return function(*given)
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
