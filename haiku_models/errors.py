"""The errors that the command line prints without a traceback, and help in wording them."""

import copyreg
import difflib
import importlib
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from haiku_models import redaction

_CONTROL_CODE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


class HaikuModelsError(Exception):
    """An error whose message is all that the user needs: no traceback is shown."""

    exit_status = 1

    def __init__(self, message: str) -> None:
        super().__init__(redaction.text(message))

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling must skip the constructor, as a subclass's does not take the message."""
        return copyreg.__newobj__, (type(self), *self.args), vars(self)  # type: ignore[attr-defined]


class UsageError(HaikuModelsError, ValueError):
    """A wrong command, config or input file."""

    exit_status = 2


class RunError(HaikuModelsError, RuntimeError):
    """A run that started and then failed."""


class DivergedError(RunError):
    """A run whose numbers are no longer finite.

    Attributes:
      step: a step, counted from 1, by whose end the run had diverged.
      seed: the seed that diverged.
      symptom: what was not finite.
    """

    def __init__(self, step: int, seed: int, symptom: str, details: Sequence[str] = ()) -> None:
        verb = "are" if ", " in symptom else "is"
        opening = f"Training diverged at step {step} of seed {seed}: {symptom} {verb} not finite."
        super().__init__("\n  ".join([opening, *details]))
        self.step = step
        self.seed = seed
        self.symptom = symptom


class Interrupted(HaikuModelsError):  # noqa: N818 - not a fault
    """A run that saved its work and stopped on a signal."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


def import_extra(module: str, extra: str) -> Any:
    """Imports a module that one of this package's extras brings, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"This needs {error.name}, from the `{extra}` extra. In a checkout of haiku-models, "
            f"run: pip install '.[{extra}]'"
        ) from error


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Returns the choice that `word` most likely misspells, if any is close."""
    by_folded = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    return by_folded[close[0]] if close else None


def suggestion(word: str, choices: Collection[str]) -> str:
    """Returns a sentence that offers the nearest choice, or else lists them."""
    close = nearest(word, choices)
    if close is not None:
        return f"Did you mean {close!r}?"
    if not choices:
        return "It has none."
    return f"Choose from {listing([repr(choice) for choice in choices], limit=20)}."


def check_choice(key: str, value: str, choices: Collection[str]) -> None:
    """Refuses a config value that is not one of `choices`."""
    if value not in choices:
        raise UsageError(f"{key}: unknown value {value!r}. {suggestion(value, choices)}")


def require(condition: bool, key: str, expected: str, value: object) -> None:
    """Refuses a config value for which `condition` does not hold."""
    if not condition:
        raise UsageError(f"{key}: expected {expected}, got {value!r}.")


def require_positive(config: Any, *keys: str) -> None:
    """Refuses any of a config's dotted keys that is set, and is not above 0."""
    for key in keys:
        value = config[key]
        require(value is None or value > 0, key, "more than 0", value)


def require_secret(key: str, value: object) -> None:
    """Refuses a stored value whose secret was left out of the run folder."""
    if redaction.is_hidden(value, key):
        raise UsageError(
            f"{key}: the run folder keeps no secrets, and has only {value!r}. Give the whole value "
            f"again, with --config.{key}=VALUE."
        )


def printable(text: str) -> str:
    """Escapes the control codes in a user's text, which a terminal would obey."""
    return _CONTROL_CODE.sub(lambda code: f"\\x{ord(code[0]):02x}", text)


def listing(items: Sequence[object], limit: int = 8) -> str:
    """Joins the first `limit` items with commas, and counts the rest."""
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def counted(number: int, noun: str) -> str:
    """Returns "1 row" or "1,200 rows"."""
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
