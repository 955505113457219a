"""A model whose state is a memory gives the same however its sequence is cut into calls."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from haiku_models.battery import arrays, layouts
from haiku_models.battery.properties.batches import Axes
from haiku_models.battery.subject import Point, Subject
from haiku_models.battery.variants import Function, Results, Variant

_HINT = (
    "Each call must store its newest steps, row by row, and the next must read them. Turn dropout "
    "off, and give the memory room for the case's whole sequence."
)


def check(subject: Subject, axes: Axes, output_axes: Axes, size: int) -> Iterator[str]:
    """Compares one call on `size` steps with two calls, and with a call for each step."""
    apply = Variant("apply under jit", lambda: jax.jit(subject.apply()))

    def in_pieces(cuts: Sequence[int], function: Function) -> Function:
        def run(point: Point) -> Results:
            outputs = []
            for lane, (start, end) in enumerate(itertools.pairwise(cuts)):
                values = [
                    arrays.slice_along(x, axis, start, end)
                    for x, axis in zip(point.arrays, axes, strict=True)
                ]
                piece = point._replace(arrays=values, lane=np.int32(lane))
                results = arrays.to_host(function(piece))
                point = point._replace(state=results["state"])
                outputs.append(results["output"])
            return {"output": _joined(outputs, output_axes)}

        return run

    empty = subject.point._replace(state=subject.initial.state)
    whole = subject.compiled.named("one call")
    for label, cuts in {
        "the sequence in two calls": (0, (size + 1) // 2, size),
        "the sequence step by step": range(size + 1),
    }.items():
        pieces = Variant(label, functools.partial(in_pieces, cuts), apply)
        comparison = subject.comparison(
            whole,
            pieces,
            _HINT,
            judge=layouts.in_any_order,
            backward=False,
            join=layouts.joined_in_time,
        )
        yield from comparison.check(empty)


def _joined(outputs: Sequence[Any], axes: Axes) -> Any:
    """An output with no time axis is the last call's."""
    by_leaf = zip(*map(jax.tree.leaves, outputs), strict=True)
    leaves = (
        pieces[-1] if axis is None else np.concatenate(pieces, axis)
        for pieces, axis in zip(by_leaf, axes, strict=True)
    )
    return jax.tree.unflatten(jax.tree.structure(outputs[0]), leaves)
