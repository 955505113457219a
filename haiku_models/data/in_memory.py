"""Data that a user has given in Python, and the scratch file through which it is read."""

from pathlib import Path
from typing import Any

import numpy as np

from haiku_models import stores
from haiku_models.errors import UsageError

FILE_STEM = "data-in-memory"


def as_array(what: str, value: Any) -> np.ndarray:
    """Refuses rows of several shapes. `what` names them in the error."""
    try:
        return np.asarray(value)
    except ValueError as error:
        raise UsageError(
            f"{what}: expected rows that all have one shape, to make an array."
        ) from error


def is_scratch_file(path: object) -> bool:
    """Whether a path is that of such a file."""
    return Path(str(path)).stem == FILE_STEM


def folder_of(table: str) -> Path:
    """The folder from which the file names in a table count: its own, or else the working one."""
    return Path() if is_scratch_file(table) else stores.parent(table)
