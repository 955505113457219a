"""Asking a training loop to save and stop: on a signal, or because another thread has failed."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from haiku_models import console

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    """A flag that the loop reads between dispatches, when its state is whole."""

    def __init__(self) -> None:
        self.signal_number: int | None = None

    def set(self, signal_number: int = signal.SIGTERM) -> None:
        """Asks the loop to stop."""
        self.signal_number = signal_number

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        """Sets the flag on Ctrl-C or SIGTERM. A second Ctrl-C does not wait for the save."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def handle(signal_number: int, frame: FrameType | None) -> None:
            if self.signal_number is not None and signal_number == signal.SIGINT:
                console.exit_now(128 + signal_number)  # Saves are atomic, so none is left torn.
            self.set(signal_number)

        before = {number: signal.signal(number, handle) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
