"""Classes are stored and written as text. In Python they are given back in their own type."""

import re
from collections.abc import Callable, Sequence
from typing import Any

# For each type of label: the pattern of its texts, and how to convert such a text.
_TYPES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "boolean": (r"(?i)true|false", lambda text: text.lower() == "true"),
    "integer": (r"0|-?[1-9][0-9]{0,17}", int),
    "number": (r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?", float),
}


class Label(str):
    """A class as it was written, with the number or truth `value` that it stands for."""

    value: Any


def type_of(classes: Sequence[str]) -> str:
    """Returns "boolean", "integer" or "number" if every class has that form, and else "text"."""
    for label_type, (form, _) in _TYPES.items():
        if all(re.fullmatch(form, text) for text in classes):
            return label_type
    return "text"


def typed(classes: Sequence[str], label_type: str | None) -> Sequence[str]:
    """Returns the classes as `Label`s, unless they are text. With no `label_type`, infers it."""
    label_type = label_type or type_of(classes)
    if label_type == "text":
        return classes
    _, convert = _TYPES[label_type]
    labels = [Label(text) for text in classes]
    for label in labels:
        label.value = convert(label)
    return labels
