"""Turning a flag's text, or a value from Python, into the type that its config key has."""

import ast
import enum
import math
from typing import Any

import numpy as np

from haiku_models.errors import UsageError, check_choice

_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_EXPECTED = {int: "a whole number", float: "a number", bool: "True or False", str: "text"}


def convert(key: str, value: Any, kind: type, current: Any, *, optional: bool) -> Any:
    """Returns `value` as a `kind`, or refuses it.

    Args:
      key: the key, for messages.
      value: text from a flag, or a Python value.
      kind: the key's type. `object` keeps the value as it is; `NoneType` takes any literal.
      current: the key's present value, whose items show the type of a sequence's.
      optional: whether None is allowed.
    """
    if optional and (value is None or (isinstance(value, str) and value == "None")):
        return None
    value = value.item() if isinstance(value, np.generic) else value
    if kind is object:
        return value
    if kind is type(None):
        return literal(value)
    if issubclass(kind, enum.Enum) and isinstance(value, str):
        by_name = {member.name.lower(): member for member in kind}
        check_choice(key, value.lower(), by_name)
        return by_name[value.lower()]
    if issubclass(kind, tuple | list):
        parsed = literal(value)
        items = parsed if isinstance(parsed, tuple | list) else [parsed]
        kinds = {type(item) for item in current or ()} or {float}
        if len(kinds) == 1:
            item_kind = kinds.pop()
            where = f"{key} (a list such as {','.join(map(str, current or (1, 2)))})"
            items = [convert(where, item, item_kind, None, optional=False) for item in items]
        return kind(items)

    parsed = value if kind is str else literal(value)
    if kind is bool:
        parsed = _BOOLEANS.get(str(value).lower(), parsed)
    elif kind in (int, float) and type(parsed) in (int, float):
        exact = math.isfinite(parsed) and (kind is float or parsed == int(parsed))
        parsed = kind(parsed) if exact else None
    if not isinstance(parsed, kind) or (isinstance(parsed, bool) and kind is not bool):
        expected = _EXPECTED.get(kind, f"a {kind.__name__}") + (" or None" if optional else "")
        raise UsageError(f"{key}: expected {expected}, got {value!r}.")
    return parsed


def literal(value: Any) -> Any:
    """Reads text as a Python literal if it is one."""
    if not isinstance(value, str):
        return value
    if value.isascii() and value.isdigit():  # Python's own syntax refuses "007".
        return int(value)
    try:
        return ast.literal_eval(value.strip())
    except (ValueError, SyntaxError, TypeError):
        return value
