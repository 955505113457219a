"""Another order of a set's members gives the same results, in that order."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from haiku_models.battery import inputs, layouts
from haiku_models.battery.arrays import PyTree
from haiku_models.battery.report import Skip
from haiku_models.battery.subject import Point, Subject, viewed
from haiku_models.battery.variants import Function, Results, Variant
from haiku_models.errors import UsageError

_HINT = "Look for a position embedding, a flattening, a convolution or a tie that is broken."


def permutation(subject: Subject) -> Iterator[str]:
    """Reordering the members reorders the outputs likewise, or leaves them as they are."""
    declared = subject.case.permutation
    if declared is None:
        raise Skip("not declared: Case(permutation=Permutation(...))")
    axes, size = subject.inputs.axes(declared.axis, "permutation.axis")
    if size < 2:
        raise UsageError("permutation: expected inputs with 2 or more members, got 1.")
    outputs = subject.traced[1]["output"]
    output_axes = inputs.sized_axes(declared.output_axis, outputs, size, "permutation.output_axis")

    def reordered(function: Function, order: np.ndarray) -> Function:
        def run(point: Point) -> Results:
            values = _take(point.arrays, order, axes)
            if declared.relabel:
                arguments = declared.relabel(order, *subject.inputs.arguments(values))
                values = inputs.Inputs(arguments).arrays
            return function(point._replace(arrays=values))

        return run

    def restored(order: np.ndarray) -> Function:
        def view(output: PyTree) -> PyTree:
            leaves, structure = jax.tree.flatten(output)
            return jax.tree.unflatten(structure, _take(leaves, np.argsort(order), output_axes))

        return reordered(viewed(subject, subject.apply(), view), order)

    # A rotation and one swap generate every permutation.
    for order in (np.roll(np.arange(size), 1), np.array([1, 0, *range(2, size)])):
        init = Variant(
            "init on reordered inputs", lambda f, o=order: reordered(f, o), subject.compiled_init
        )
        yield from subject.comparison(subject.compiled_init, init, _HINT).check(subject.start)
        plain = subject.compiled.named("the first order")
        apply = Variant("apply on reordered inputs", lambda order=order: restored(order))
        comparison = subject.comparison(plain, apply, _HINT, judge=layouts.in_any_order)
        yield from comparison.check(subject.point)


def _take(values: Sequence[Any], order: np.ndarray, axes: Sequence[int | None]) -> list[Any]:
    pairs = zip(values, axes, strict=True)
    return [array if axis is None else array.take(order, axis) for array, axis in pairs]
