"""Asking a run to save and stop: on a signal, at a time limit, or because a thread has failed.

This module imports nothing heavy, so that a command can handle signals from its first moment.
"""

import contextlib
import logging
import multiprocessing
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from haiku_models import console
from haiku_models.errors import HaikuModelsError, Interrupted, RunError
from haiku_models.hardware import hosts
from haiku_models.rl.envs import processes, watchdog
from haiku_models.rl.envs.watchdog import EnvironmentLost

logger = logging.getLogger(__name__)

TIME_LIMIT = signal.SIGALRM
"""The signal that reaching the time limit counts as."""
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_POLL_SECONDS = 0.02
_SECONDS_BETWEEN_EXCHANGES = 0.25

Ending = Callable[[], str | None]
"""Saves the run, and returns advice on resuming; or returns None to leave that to the loop."""


class StopRequest:
    """A flag that the loop reads between dispatches, when the state is consistent.

    Reading data, compiling and validating can each take minutes. While they do, the run `allow`s
    another thread to end the process. A call of an environment is cut short by the watchdog.
    """

    def __init__(self) -> None:
        self.signal_number: int | None = None
        self.before_exit: Callable[[], None] = lambda: None
        self._ending: Ending | None = lambda: "Nothing was lost: the same command starts it again."
        self._lock = threading.Lock()
        self._is_watching = False
        self._lost: EnvironmentLost | None = None

    def set(self, signal_number: int = signal.SIGTERM) -> None:
        """Asks the loop to stop."""
        self.signal_number = signal_number

    def allow(self, ending: Ending | None) -> None:
        """Says how another thread may end the run from now on. With None, only the loop may."""
        with self._lock:
            self._ending = ending

    @contextlib.contextmanager
    def allowing(self, ending: Ending) -> Iterator[None]:
        """As `allow`, for a stage in which the state does not change."""
        self.allow(ending)
        try:
            yield
        finally:
            self.allow(None)

    def error(self, advice: str, lost: EnvironmentLost | None = None) -> HaikuModelsError:
        """Returns what a run raises once it has stopped, on request or for a `lost` environment."""
        if lost is not None and self.signal_number is None:
            return RunError(f"{lost} {advice}")
        number = self.signal_number or signal.SIGTERM
        cause = "the time limit" if number == TIME_LIMIT else signal.Signals(number).name
        return Interrupted(f"Stopped by {cause}. {advice}", number)

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        """Sets the flag on Ctrl-C, SIGTERM or SIGUSR1. A second Ctrl-C does not wait for a save."""
        if self._is_watching:
            yield
            return
        with _handled(self._on_signal), self._supervising():
            yield

    @contextlib.contextmanager
    def watching(self, time_limit: float | None = None) -> Iterator[None]:
        """As `on_signals`, for a command. Where `allow` permits, the process ends at once."""
        if self._is_watching:
            yield
            return
        # Python runs a handler only once the main thread returns from XLA. The socket is faster.
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        watcher = threading.Thread(target=self._watch, args=(reader, time_limit), daemon=True)
        with reader, writer, _handled(lambda number: None, writer.fileno()), self._supervising():
            self._is_watching = True
            watcher.start()
            try:
                yield
            finally:
                self.allow(None)
                self._is_watching = False
                writer.send(b"\0")
                watcher.join()

    @contextlib.contextmanager
    def _supervising(self) -> Iterator[None]:
        def is_stopping() -> bool:  # Several hosts can only stop together, at an agreed step.
            return self.signal_number is not None and hosts.count() == 1

        try:
            with watchdog.supervised(watchdog.Supervisor(is_stopping, self._abandon)):
                yield
        except EnvironmentLost as lost:
            raise self.error("The same command goes on from the last checkpoint.", lost) from lost

    def _abandon(self, lost: EnvironmentLost) -> None:
        """Saves and exits, as a thread is stuck in an environment for good."""
        self._lost = lost
        if _is_interactive():
            logger.error("%s It cannot be interrupted, as env.subprocesses would allow.", lost)
            return
        self._exit_if_allowed()
        self.allow(lambda: "The same command goes on from the last checkpoint.")
        self._exit_if_allowed()

    def _on_signal(self, signal_number: int) -> None:
        if self.signal_number is not None and signal_number == signal.SIGINT:
            console.exit_now(128 + signal_number)  # Saves are atomic, so none is left torn.
        self.set(signal_number)

    def _watch(self, reader: socket.socket, seconds: float | None) -> None:
        deadline = None if seconds is None else time.monotonic() + seconds
        while True:
            wait = None if deadline is None else min(max(deadline - time.monotonic(), 0), 3600)
            received = reader.recv(1)[0] if select.select([reader], [], [], wait)[0] else None
            if received == 0:
                return
            was_running = self.signal_number is None
            if received in _SIGNALS:
                self._on_signal(received)
            elif deadline is not None and time.monotonic() >= deadline:
                deadline = None
                self.signal_number = self.signal_number or TIME_LIMIT
            if was_running and self.signal_number is not None:
                threading.Thread(target=self._end, daemon=True).start()

    def _end(self) -> None:
        while self._is_watching and not _is_interactive():
            self._exit_if_allowed()
            time.sleep(_POLL_SECONDS)

    def _exit_if_allowed(self) -> None:
        with self._lock:
            if status := console.run_command(self._interrupt):
                self.before_exit()
                for worker in multiprocessing.active_children():
                    processes.kill(worker)
                console.exit_now(status)

    def _interrupt(self) -> None:
        if self._ending is not None and (advice := self._ending()) is not None:
            raise self.error(advice, self._lost)


class Agreement:
    """Has all hosts stop, or save, at the same step, though only one host may see the reason.

    The hosts exchange messages a few times a second, at steps that the chief picks.

    Args:
      stop: is set on every host, once it is set on any.
      save_seconds: between saves, by the chief's clock; None if jaxline does the timing.
    """

    def __init__(self, stop: StopRequest, save_seconds: float | None) -> None:
        self._stop = stop
        self._save_seconds = save_seconds
        self._saved_at = self._exchanged_at = time.monotonic()
        self._last_step = self._next_step = 0

    def at(self, step: int) -> tuple[bool, bool]:
        """Returns whether to stop after this step, and whether to save."""
        if hosts.count() == 1:
            return self._stop.signal_number is not None, False
        if step < self._next_step:
            return False, False
        now = time.monotonic()
        taken = step - self._last_step if self._next_step else 1
        steps_a_second = taken / max(now - self._exchanged_at, 1e-6)
        ahead = min(int(steps_a_second * _SECONDS_BETWEEN_EXCHANGES), 2 * taken)
        must_save = self._save_seconds is not None and now - self._saved_at >= self._save_seconds
        messages = hosts.gathered([self._stop.signal_number, must_save, step + ahead])
        _, must_save, self._next_step = messages[0]
        self._last_step = step
        self._exchanged_at = now
        if must_save:
            self._saved_at = now
        if signal_number := next((number for number, *_ in messages if number), None):
            self._stop.set(signal_number)
        return signal_number is not None, must_save


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


_restorers: list[Callable[[], None]] = []


@contextlib.contextmanager
def _handled(on_signal: Callable[[int], None], wakeup: int | None = None) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    old_handlers: dict[int, Any] = {
        n: signal.signal(n, lambda n, frame: on_signal(n)) for n in _SIGNALS
    }
    earlier_wakeup = None if wakeup is None else signal.set_wakeup_fd(wakeup)

    def restore() -> None:
        if earlier_wakeup is not None:
            signal.set_wakeup_fd(earlier_wakeup)
        for number, handler in old_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    _restorers.append(restore)
    try:
        yield
    finally:
        _restorers.pop()()


# A data loader's forked worker must die of the SIGTERM that is meant for it, and not pass it on.
os.register_at_fork(after_in_child=lambda: [restore() for restore in reversed(_restorers)])
