"""Observations as a table's columns, and actions as `predict`'s.

Axes: N rows.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from haiku_models.data.tables import numeric
from haiku_models.rl import spaces
from haiku_models.rl.spaces import kinds


def column_names(space: Any) -> list[str]:
    """A column for each number: obs_0, obs_1, ..., or a Dict's keys in place of "obs"."""
    names = []
    for path, part in spaces.parts(space):
        stem = "_".join(map(str, path if path and isinstance(path[0], str) else ("obs", *path)))
        size = math.prod(part.shape)
        names += [f"{stem}_{index}" for index in range(size)] if size > 1 else [stem]
    return names


def read(path: str, space: Any, keep: Sequence[str]) -> tuple[numeric.Numeric, spaces.Observation]:
    """Reads a table of observations. A row with a value that its space lacks is unreadable."""
    names = column_names(space)
    rows = numeric.read(path, names, keep)
    observation = []
    start = 0
    for _, part in spaces.parts(space):
        values = rows.values[:, start : start + math.prod(part.shape)]
        if spaces.dtype_of(part).kind != "f":
            low, high = _whole_range(part)
            wrong = (values != np.round(values)) | (values < low) | (values > high)
            for row, index in np.argwhere(wrong).tolist():
                expected = f"a whole number from {low[0, index]} to {high[0, index]}"
                reason = f"{names[start + index]}: expected {expected}, got {values[row, index]:g}"
                rows.unreadable.setdefault(row, [reason])
            values = np.where(wrong, low, values)
        observation.append(values.reshape(len(values), *part.shape).astype(spaces.dtype_of(part)))
        start += values.shape[1]
    return rows, observation


def action_columns(actions: np.ndarray) -> dict[str, list[Any]]:
    """Maps actions [N, ...] to "prediction", or to a numbered column for each number."""
    flat = actions.reshape(len(actions), -1)
    if flat.dtype == np.float32:  # By way of text, so that 0.1 does not become 0.10000000149.
        flat = flat.astype(str).astype(np.float64)
    if flat.shape[1] == 1:
        return {"prediction": flat[:, 0].tolist()}
    return {f"prediction_{index}": column.tolist() for index, column in enumerate(flat.T)}


def _whole_range(part: Any) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value of each entry, [1, size]."""
    if isinstance(part, kinds.Box):
        low = part.low
        high = part.high
    elif isinstance(part, kinds.MultiBinary):
        low = np.zeros(part.shape, int)
        high = np.ones(part.shape, int)
    else:
        low = part.start
        high = low + (part.n if isinstance(part, kinds.Discrete) else part.nvec) - 1
    return np.reshape(low, (1, -1)), np.reshape(high, (1, -1))
