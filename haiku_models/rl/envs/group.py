"""The environments that one process steps. Workers use this, so it has no JAX."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from haiku_models.rl.envs.sources import Source
from haiku_models.rl.envs.stepper import StepOptions, Stepper

Calls = Mapping[int, tuple[Any, ...]]
"""The arguments of a call, by the index of each stepper that is to get one."""


def row_dtype(parts: Sequence[tuple[np.dtype, tuple[int, ...]]], info_size: int) -> np.dtype:
    """A `Step` as one record, which crosses to another process as plain bytes.

    The arrays of its observation, whose dtypes and shapes are `parts`, are the first fields.
    """
    observation = [(f"part_{index}", *part) for index, part in enumerate(parts)]
    rewards = [("reward", np.float64), ("own_reward", np.float64)]
    ends = [("terminated", bool), ("truncated", bool)]
    return np.dtype([*observation, *rewards, *ends, ("info", np.float64, (info_size,))], align=True)


class Group:
    """Steppers that take turns, by their `indices` among all. `row` is from `row_dtype`."""

    def __init__(
        self, source: Source, wanted: StepOptions, row: np.dtype, indices: Sequence[int]
    ) -> None:
        self._row = row
        self._steppers = {index: Stepper(source, wanted) for index in indices}

    def call(self, method: str, calls: Calls) -> list[Any]:
        """Returns the results in the order of `calls`."""
        return [getattr(self._steppers[index], method)(*given) for index, given in calls.items()]

    def step(self, indices: Sequence[int], actions: np.ndarray) -> bytes:
        """Steps some by their rows of `actions`, and returns a row for each."""
        steps = [self._steppers[index].step(actions[index]) for index in indices]
        return np.array([(*step.observation, *step[1:]) for step in steps], self._row).tobytes()

    def close(self) -> None:
        """Closes the environments."""
        for stepper in self._steppers.values():
            stepper.close()
