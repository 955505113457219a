"""Ending a call of an environment that does not return. Workers use this, so it imports no JAX.

Each call is made through `limited`, and a thread watches the calls that are under way. Once one is
overdue, that thread sends a signal whose handler raises inside the call, as Ctrl-C's does.
Compiled code may ignore the signal, and only the main thread gets one. The call is then abandoned
to the `Supervisor`, which can only end the process.
"""

import contextlib
import dataclasses
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from haiku_models import findings
from haiku_models.errors import RunError

logger = findings.logger(__name__)

DEFAULT_SECONDS = 300.0
GRACE_SECONDS = 3.0
"""How long a run that is to stop waits for its environment, and an interrupted call is awaited."""
CLOSING = "close"
_TICK_SECONDS = 0.05
_IDLE_TICKS = 20
_SIGNAL = signal.SIGURG  # Hardly any program uses it, and by default it is ignored.

T = TypeVar("T")


class EnvironmentLost(RunError):  # noqa: N818 - as ConnectionAborted
    """An environment has hung, or its process has died. The agent's state is unharmed."""


class Supervisor(NamedTuple):
    """What runs this process's environments.

    Attributes:
      is_stopping: whether the run has been asked to stop, which overrides any longer time limit.
      abandon: is called in the watching thread, for a call that could not be interrupted.
    """

    is_stopping: Callable[[], bool] = lambda: False
    abandon: Callable[[EnvironmentLost], None] = lambda error: logger.error("%s", error)


class _Interrupt(BaseException):
    """No `except Exception` in an environment catches this."""


@dataclasses.dataclass(slots=True)
class _Call:
    name: str
    method: str
    seconds: float
    ticks: int = 0  # Unlike the clock, these stand still while the process is suspended.
    interrupted_at: int | None = None
    is_abandoned: bool = False

    def error(self) -> EnvironmentLost:
        waited = min((self.interrupted_at or 0) * _TICK_SECONDS, self.seconds)
        return EnvironmentLost(
            f"{self.name} did not return from {self.method} within {waited:.3g} s. If it is only "
            "slow, raise env.timeout."
        )


_calls: dict[int, _Call] = {}  # by thread
_supervisors = [Supervisor()]
_has_handler = False
_is_watching = threading.Lock()
_is_abandoning = threading.Lock()


def limited(name: str, method: str, seconds: float, function: Callable[..., T], *args: Any) -> T:
    """Calls `function`, which is the `method` of environment `name`, for up to `seconds`."""
    thread = threading.get_ident()
    call = _Call(name, method, seconds)
    if thread in _calls:  # The outer call's limit holds.
        return function(*args)
    try:
        try:
            _calls[thread] = call
            _start_watching()
            return function(*args)
        finally:
            _end_call(thread)
    except _Interrupt as interrupt:
        _end_call(thread)  # The interrupt may have come inside `finally`.
        raise call.error() from interrupt


def retried(function: Callable[[], T], discard: Callable[[], None]) -> T:
    """Calls `function`. If it loses an environment, `discard`s them all and tries once more."""
    try:
        return function()
    except EnvironmentLost as error:
        if _supervisors[-1].is_stopping():
            raise
        logger.info("%s Trying again, in new environments.", error)
    discard()
    return function()


def is_abandoned(thread: int) -> bool:
    """Whether a thread is in an abandoned call, and so changes nothing for now."""
    call = _calls.get(thread)
    return call is not None and call.is_abandoned


@contextlib.contextmanager
def supervised(supervisor: Supervisor) -> Iterator[None]:
    """Has `supervisor` answer for the calls that are made inside."""
    _supervisors.append(supervisor)
    try:
        yield
    finally:
        _supervisors.remove(supervisor)


def _end_call(thread: int) -> None:
    call = _calls.pop(thread, None)
    if call is not None and call.interrupted_at is not None:
        with _is_abandoning:  # The supervisor may be saving what this thread would go on to change.
            pass


def _start_watching() -> None:
    global _has_handler
    if not _has_handler and threading.current_thread() is threading.main_thread():
        signal.signal(_SIGNAL, _on_signal)
        _has_handler = True
    if _is_watching.acquire(blocking=False):
        threading.Thread(target=_watch, name="watchdog", daemon=True).start()


def _on_signal(number: int, frame: Any) -> None:
    call = _calls.get(threading.get_ident())
    if call is not None and call.interrupted_at is not None:
        raise _Interrupt


def _watch() -> None:
    """Watches until no call has been seen for a while."""
    grace = GRACE_SECONDS / _TICK_SECONDS
    idle_ticks = 0
    stopping_ticks = 0
    while True:
        time.sleep(_TICK_SECONDS)
        supervisor = _supervisors[-1]
        idle_ticks = 0 if _calls else idle_ticks + 1
        stopping_ticks = stopping_ticks + 1 if supervisor.is_stopping() else 0
        if idle_ticks > _IDLE_TICKS:
            _is_watching.release()
            if not _calls or not _is_watching.acquire(blocking=False):  # One may just have begun.
                return
        for thread, call in list(_calls.items()):
            call.ticks += 1
            # A slow rollout of many calls is cut short too, but closing gets its own grace.
            must_stop = stopping_ticks > grace and (call.method != CLOSING or call.ticks > grace)
            if call.interrupted_at is None:
                if must_stop or call.ticks * _TICK_SECONDS > call.seconds:
                    call.interrupted_at = call.ticks
                    signal.pthread_kill(threading.main_thread().ident or thread, _SIGNAL)
            elif call.ticks > call.interrupted_at + grace and not call.is_abandoned:
                with _is_abandoning:
                    call.is_abandoned = True
                    if _calls.get(thread) is call:
                        supervisor.abandon(call.error())


def _forget_calls() -> None:
    """A forked process has no watching thread."""
    global _is_watching
    _is_watching = threading.Lock()
    _calls.clear()


os.register_at_fork(after_in_child=_forget_calls)
