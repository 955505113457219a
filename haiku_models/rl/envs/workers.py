"""Sharing environments among processes, which changes no result. This imports no JAX."""

import atexit
import contextlib
import functools
import math
import multiprocessing
import os
import pickle
import signal
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from haiku_models.errors import HaikuModelsError, RunError, UsageError
from haiku_models.rl.envs import processes, watchdog
from haiku_models.rl.envs.sources import Source
from haiku_models.rl.envs.stepper import StepOptions, Stepper
from haiku_models.rl.envs.watchdog import EnvironmentLost

_SECONDS_TO_CLOSE = 5.0
_SECONDS_AWAKE = 1e-3
_SPARE_SECONDS = 30.0  # for a process to start, or to report that its environment hangs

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
        self._source = source
        self._row = row
        self._groups = min(layout.processes, count)
        self._share = math.ceil(count / self._groups)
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
            _raise_any([self._talk("its constructor", 1, pipe.recv) for pipe in self._pipes])
            unless_made.pop_all()

    def call(self, method: str, calls: Calls, steps: int = 1) -> list[Any]:
        """Calls a method of some steppers, and returns the results in the order of `calls`.

        `steps` is the most calls of its environment that a stepper makes for that.
        """
        shares = self._shares(list(calls))
        requests = {
            group: (method, {index: calls[index] for index in share})
            for group, share in shares.items()
        }
        results: dict[int, Any] = {}
        for group, answers in self._ask("call", requests, method, steps).items():
            results.update(zip(shares[group], answers, strict=True))
        return [results[index] for index in calls]

    def step(self, indices: Sequence[int], actions: np.ndarray) -> np.ndarray:
        """Steps some environments by their `actions`. Returns a row for each: 0 for the others."""
        shares = self._shares(indices)
        requests = {group: (share, actions) for group, share in shares.items()}
        table = np.zeros((len(actions), self._row.itemsize), np.uint8)
        for group, rows in self._ask("step", requests, "step", 1).items():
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
            processes.kill(process)
        if self._local:
            self._local.close()

    def _start(self, makers: Sequence[Callable[[], Group]], imports_main: bool) -> None:
        for make in makers:
            _require_portable(make)
            pipe, other_end = multiprocessing.Pipe()
            serve = functools.partial(_serve, other_end, make, self._source.name)
            process = processes.start(serve, imports_main)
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

    def _ask(
        self, method: str, requests: Mapping[int, tuple[Any, ...]], title: str, steps: int
    ) -> dict[int, Any]:
        """Has groups call a method side by side. `title` and `steps` are as for `_talk`.

        Every answer is read, even after an error, unless an environment is lost.
        """
        local = len(self._pipes)
        asked = [group for group in requests if group != local]
        results = {}
        for group in asked:
            self._talk(title, steps, self._pipes[group].send, (method, requests[group]))
        try:
            if local in requests:
                results[local] = getattr(self._local, method)(*requests[local])
        except EnvironmentLost:
            asked = []
            raise
        finally:
            for group in asked:
                results[group] = self._talk(title, steps, _receive, self._pipes[group])
        _raise_any([results[group] for group in asked])
        return results

    def _talk(self, title: str, steps: int, function: Callable[..., Any], *args: Any) -> Any:
        """Uses the pipe of a worker that takes `steps` calls named `title` in each environment.

        A worker keeps its time limit itself, unless it is frozen or its environment holds the GIL.
        """
        name = self._source.name
        seconds = self._source.timeout * steps * self._share + _SPARE_SECONDS
        try:
            return watchdog.limited(name, title, seconds, function, *args)
        except (EOFError, ConnectionError) as error:
            raise EnvironmentLost(
                f"A process that stepped {name} has died. With env.workers=1 and no "
                "env.subprocesses, its error would show here."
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
    def abandon(error: EnvironmentLost) -> None:
        with contextlib.suppress(ConnectionError):
            pipe.send(error)
        os.killpg(os.getpid(), signal.SIGKILL)

    supervised = watchdog.supervised(watchdog.Supervisor(abandon=abandon))
    with supervised, contextlib.suppress(EOFError, ConnectionError):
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
