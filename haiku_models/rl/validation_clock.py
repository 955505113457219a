"""Noticing when validation takes more of a run's time than its defaults reckon with."""

import contextlib
import logging
from collections.abc import Iterator
from time import monotonic

logger = logging.getLogger(__name__)

_MOST_SHARE = 0.15
_LEAST_SECONDS = 120.0


class ValidationClock:
    """Times validations from the end of the first, which compiles. It warns once at the most."""

    def __init__(self) -> None:
        self._began: float | None = None
        self._spent = 0.0
        self._has_warned = False

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """One validation goes inside."""
        start = monotonic()
        yield
        end = monotonic()
        if self._began is None:
            self._began = end
            return
        self._spent += end - start
        elapsed = end - self._began
        if self._has_warned or elapsed < _LEAST_SECONDS or self._spent < _MOST_SHARE * elapsed:
            return
        self._has_warned = True
        logger.warning(
            "Validation is taking %.0f%% of this run's time. To spend less, stop the run and go on "
            "with a larger --config.validation_interval.",
            100 * self._spent / elapsed,
        )
