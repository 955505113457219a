"""Finds the batch axes of a model's outputs and state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from haiku_models.battery import arrays, variants
from haiku_models.battery.subject import Subject
from haiku_models.errors import UsageError

Axes = Sequence[int | None]


class BatchAxes(NamedTuple):
    """For each leaf, the axis that holds the batch's rows, or None."""

    outputs: Axes
    state: Axes


def find(subject: Subject, axes: Axes, rows: int) -> BatchAxes:
    """Sees which axes shrink when the inputs' `axes` keep only `rows`."""
    whole = subject.initial
    label = f"with the batch cut to {rows}, to find the batch axes,"
    fewer = [
        arrays.slice_along(array, axis, 0, rows)
        for array, axis in zip(whole.arrays, axes, strict=True)
    ]
    made = subject.trace(subject.init(), whole._replace(arrays=fewer), f"init {label}")[1]
    part = whole._replace(params=made["parameter"], state=made["state"], arrays=fewer)
    for leaf, _, _ in variants.changed_specs(
        {"parameter": whole.params}, {"parameter": part.params}
    ):
        raise UsageError(f"batch_axis: {leaf} changes its shape with that axis, so it is no batch.")
    output = subject.trace(subject.apply(), part, f"apply {label}")[1]["output"]
    return BatchAxes(_shrunk(subject.traced[1]["output"], output), _shrunk(whole.state, part.state))


def _shrunk(whole: Any, part: Any) -> Axes:
    found: list[int | None] = []
    for large, small in zip(jax.tree.leaves(whole), jax.tree.leaves(part), strict=True):
        changed = np.flatnonzero([a != b for a, b in zip(large.shape, small.shape, strict=False)])
        if len(changed) > 1 or large.ndim != small.ndim:
            raise UsageError(
                f"batch_axis: expected arrays with one batch axis each, but {list(large.shape)} "
                f"becomes {list(small.shape)} for fewer rows."
            )
        found.append(int(changed[0]) if len(changed) else None)
    return found
