"""Setting a config key from a flag's text or a Python value, converted to the key's type."""

import ast
import enum
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from haiku_models.config.rules import Leaf
from haiku_models.errors import UsageError, check_choice, listing, nearest, require

_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_EXPECTED = {int: "a whole number", float: "a number", bool: "True or False", str: "text"}


def assign(leaf: Leaf, key: str, value: Any, index: int | None = None) -> None:
    """Sets a config key, or the item at `index` of its list. Messages name the flag's `key`."""
    current = leaf.section[leaf.name]
    if index is not None:
        in_range = isinstance(current, tuple | list) and index < len(current)
        require(in_range, key, "an index into a list", current)
        item = convert(key, value, type(current[index]), current[index], optional=False)
        value = [*current[:index], item, *current[index + 1 :]]
    kind = leaf.section.get_type(leaf.name)
    leaf.section[leaf.name] = convert(key, value, kind, current, optional=leaf.is_optional)


def convert(key: str, value: Any, kind: type, current: Any, *, optional: bool) -> Any:
    """Returns `value` as a `kind`, or refuses it.

    Args:
      key: the key, for messages.
      value: text from a flag, or a Python value.
      kind: the key's type. `object` keeps the value as it is; `NoneType` takes any literal.
      current: the key's current value, which shows the type of a sequence's items.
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


def unknown_key(key: str, known: Sequence[str]) -> UsageError:
    """Returns the error for a flag's key that is not among the `known` dotted keys."""
    section, _, name = key.rpartition(".")
    inside = [path for path in known if path.startswith(f"{key}.")]
    same_name = [path for path in known if path.rpartition(".")[2] == name]
    siblings = {path.rpartition(".")[2]: path for path in known if path.startswith(f"{section}.")}
    close = siblings.get(nearest(name, siblings) or "") if siblings else nearest(key, known)
    if inside:
        advice = f"It is a section: set one of {listing(inside, 30)}."
    elif same_name:
        advice = f"Did you mean {' or '.join(f'--config.{path}' for path in same_name)}?"
    elif close:
        advice = f"Did you mean --config.{close}?"
    elif siblings:
        advice = f"{section} has {listing(list(siblings), 30)}."
    else:
        advice = "`haiku-models list RECIPE` shows a recipe's keys."
    return UsageError(f"--config.{key}: this recipe has no such key. {advice}")
