"""`env.kwargs`: a section whose keys and types only the user's environment knows."""

import json
import math
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from haiku_models import redaction
from haiku_models.config import values
from haiku_models.errors import require

KEY = "env.kwargs"
_WORDS = {"true": True, "false": False, "none": None, "inf": math.inf, "-inf": -math.inf}


def is_flag(key: str) -> bool:
    """Whether a dotted key is the section, or is in it."""
    return key == KEY or key.startswith(f"{KEY}.")


def apply(env: ConfigDict, flags: Mapping[str, Any]) -> None:
    """Applies the flags, a whole dict before single keys, and updates `env.kwargs_as_python`."""
    for key in sorted(flags):
        given = _read(flags[key])
        changes = given if key == KEY else {key.removeprefix(f"{KEY}."): given}
        require(isinstance(changes, dict), key, "a dict, as {'size': 5}", flags[key])
        for name, value in changes.items():
            require(str(name).isidentifier(), key, "the name of an argument", name)
            with env.kwargs.ignore_type():
                env.kwargs[name] = value
    # JSON, and so a stored config and a run's identity, would lose None, tuples and number keys.
    env.kwargs_as_python = as_python(env.kwargs.to_dict())


def as_python(arguments: Mapping[str, Any]) -> str:
    """Returns the value of `env.kwargs_as_python`. It leaves out the arguments with a secret."""
    public = {k: v for k, v in arguments.items() if not redaction.has_secret(v, k)}
    return json.dumps({name: repr(value) for name, value in sorted(public.items())})


def exact(env: ConfigDict) -> dict[str, Any]:
    """Returns the arguments as they were given, also from a stored config."""
    found = env.kwargs.to_dict()
    for name, text in json.loads(env.kwargs_as_python).items():
        if repr(value := _read(text)) == text:
            found[name] = value
    return found


def _read(text: Any) -> Any:
    """Reads a Python literal, JSON, or a word such as "false". Anything else stays as it is."""
    if not isinstance(value := values.literal(text), str) or value != text:
        return value
    try:
        return _WORDS[text.lower()] if text.lower() in _WORDS else json.loads(text)
    except ValueError:
        return text
