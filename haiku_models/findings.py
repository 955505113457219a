"""Warnings about a run's data and result, which become part of that result.

A module whose warnings a reader of the result should see gets its logger from here. They are then
collected whatever the application has done to `logging`.
"""

import contextlib
import contextvars
import logging
from collections.abc import Iterator
from typing import Any

from haiku_models import redaction

_MOST_FINDINGS = 100

_collected: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("found", default=None)
_is_logged = contextvars.ContextVar("is_logged", default=True)


class DataWarning(UserWarning):
    """A finding, as the estimators raise it."""


class _Logger(logging.LoggerAdapter[logging.Logger]):
    def log(self, level: int, msg: object, *args: Any, **kwargs: Any) -> None:
        found = _collected.get()
        if level == logging.WARNING and found is not None:
            text = redaction.text(str(msg) % args if args else str(msg))
            if text in found:
                return
            if len(found) < _MOST_FINDINGS:
                found.append(text)
        if _is_logged.get():
            super().log(level, msg, *args, stacklevel=2, **kwargs)


def logger(name: str) -> logging.LoggerAdapter[logging.Logger]:
    """As `logging.getLogger`, for a module whose warnings are findings."""
    return _Logger(logging.getLogger(name))


@contextlib.contextmanager
def collected(*, is_logged: bool = True) -> Iterator[list[str]]:
    """Gathers this thread's findings, each once, in a new list."""
    found: list[str] = []
    list_token = _collected.set(found)
    log_token = _is_logged.set(is_logged and _is_logged.get())
    try:
        yield found
    finally:
        _is_logged.reset(log_token)
        _collected.reset(list_token)


def muted() -> contextlib.AbstractContextManager[list[str]]:
    """Drops the messages of work that is only a trial, or that will be done again."""
    return collected(is_logged=False)


def so_far() -> list[str]:
    """The list that is being gathered."""
    found = _collected.get()
    return [] if found is None else found


@contextlib.contextmanager
def optional(what: str) -> Iterator[None]:
    """Makes a finding of any failure in work that a run's result can do without."""
    try:
        yield
    except Exception as error:
        logger(__name__).warning("%s is left out, as it failed: %.300r.", what, error)
