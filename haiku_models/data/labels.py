"""Classes are stored and written as text. In Python they are given back in their own type."""

import re
from collections.abc import Callable, Sequence
from typing import Any

_BOOLEANS = {"true": True, "false": False}
_FORMS = {
    "boolean": r"(?i)true|false",
    "integer": r"0|-?[1-9][0-9]{0,17}",
    "number": r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?",
}
_VALUES: dict[str, Callable[[str], Any]] = {
    "boolean": lambda text: _BOOLEANS[text.lower()],
    "integer": int,
    "number": float,
}


class Label(str):
    """A class as it was written, with the number or truth `value` that it stands for."""

    value: Any


def type_of(classes: Sequence[str]) -> str:
    """Returns "boolean", "integer" or "number" if every class has that form, and else "text"."""
    for label_type, form in _FORMS.items():
        if all(re.fullmatch(form, text) for text in classes):
            return label_type
    return "text"


def typed(classes: Sequence[str], label_type: str | None = None) -> Sequence[str]:
    """Returns the classes as `Label`s, unless they are text. By default `type_of` decides."""
    label_type = label_type or type_of(classes)
    if label_type == "text":
        return classes
    labels = [Label(text) for text in classes]
    for label in labels:
        label.value = _VALUES[label_type](label)
    return labels
