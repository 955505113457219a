"""A user's functions that are given each row of metrics.jsonl, and may stop the run."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from haiku_models.errors import UsageError
from haiku_models.hardware import hosts
from haiku_models.runs.metrics import MetricsLog

logger = logging.getLogger(__name__)

Callback = Callable[[int, Mapping[str, float]], Any]
"""Is given a step and its metrics. Returning True stops the run."""


def checked(callbacks: Any) -> list[Callback]:
    """Refuses anything but a list of functions."""
    if not isinstance(callbacks, list | tuple) or not all(map(callable, callbacks)):
        raise UsageError(
            f"callbacks: expected a list of functions f(step, metrics), got {callbacks!r}."
        )
    return list(callbacks)


class Listeners:
    """Calls the callbacks from the training loop: jaxline's logging thread would hide errors."""

    def __init__(self, callbacks: Sequence[Callback], log: MetricsLog) -> None:
        self._callbacks = callbacks
        self._rows = log.subscribe() if callbacks else None

    def deliver(self) -> bool:
        """Hands over the new rows, and returns whether any callback says to stop."""
        if self._rows is None:
            return False
        answers = []
        while self._rows:
            metrics = self._rows.popleft()
            step = metrics.pop("step")
            answers += [callback(step, dict(metrics)) for callback in self._callbacks]
        # Only True itself: a tracker's logging call may return anything.
        stops = any(answer is True or answer is np.True_ for answer in answers)
        return hosts.gathered(stops)[0]  # Only the chief has the rows.
