"""Batch independence and causality: changing some entries of an axis does not affect the rest."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from haiku_models.battery import arrays, inputs, layouts, tolerance
from haiku_models.battery.properties import batches
from haiku_models.battery.properties.batches import Axes
from haiku_models.battery.report import Skip
from haiku_models.battery.subject import Point, Subject
from haiku_models.battery.variants import Function, Results, Variant
from haiku_models.errors import UsageError, listing

_MAX_CUTS = 64
_MAX_SHIFTS = 6

_STREAMING_HINT = (
    "Each call must store its newest steps, row by row, and the next must read them. Turn dropout "
    "off, and give the memory room for the case's whole sequence."
)


def batch_independence(subject: Subject) -> Iterator[str]:
    """No row of the output depends on another row of the input."""
    if not subject.case.batch_independence:
        raise Skip("not declared: Case(batch_independence=True)")
    axes, size = subject.inputs.axes(subject.case.batch_axis, "batch_axis")
    _require_two("batch_independence", size)
    output_axes = batches.find(subject, axes, size - 1).outputs
    hint = "Look for a mean, a norm, a reshape or a recurrence (time_major) across the batch."
    # Any two rows differ in some bit of their indices, so each is changed while the other is kept.
    for bit in range((size - 1).bit_length()):
        for value in (0, 1):
            kept = (np.arange(size) >> bit) & 1 == value
            summary = f"changing rows {listing(np.flatnonzero(~kept).tolist())} changes the others"
            yield from _check(subject, axes, output_axes, kept, summary, hint)


def causality(subject: Subject) -> Iterator[str]:
    """No output depends on a later input."""
    declared = subject.case.causality
    if declared is None:
        raise Skip("not declared: Case(causality=Causality(...))")
    axes, size = subject.inputs.axes(declared.axis, "causality.axis")
    _require_two("causality", size)
    outputs = subject.traced[1]["output"]
    output_axes = inputs.sized_axes(declared.output_axis, outputs, size, "causality.output_axis")
    hint = "Look for attention with no causal mask, SAME padding, or a statistic over time."
    for cut in np.unique(np.linspace(1, size - 1, _MAX_CUTS).round().astype(int)):
        summary = f"changing the inputs from position {cut} on changes earlier outputs"
        yield from _check(subject, axes, output_axes, np.arange(size) < cut, summary, hint)
    if declared.streams:
        yield from _check_streaming(subject, axes, output_axes, size)


def _require_two(key: str, size: int) -> None:
    if size < 2:
        raise UsageError(f"{key}: expected inputs with 2 or more entries along the axis, got 1.")


def _check(
    subject: Subject, axes: Axes, output_axes: Axes, kept: np.ndarray, summary: str, hint: str
) -> Iterator[str]:
    """Compares the outputs at `kept` [size], with and without a change to the other inputs."""
    if all(axis is None for axis in output_axes):
        raise Skip("no output has the axis that is to be checked")

    def changed(point: Point, shift: int) -> Point:
        """Scales the other entries, or with a `shift` swaps them, which also changes signs."""
        rng = np.random.default_rng(3)
        order = np.where(kept, np.arange(len(kept)), np.roll(np.arange(len(kept)), shift))

        def change(x: Any, axis: int | None) -> Any:
            if axis is None or arrays.is_key(x):
                return x
            if shift:
                return x.take(order, axis)
            return np.where(_along(kept, axis, x), x, inputs.altered(x, rng))

        return point._replace(arrays=list(map(change, point.arrays, axes)))

    def view(function: Function, change: Any = lambda point: point) -> Function:
        def run(point: Point) -> Results:
            leaves, structure = jax.tree.flatten(function(change(point))["output"])
            parts = (
                None if axis is None else _select(np.asarray(leaf), kept, axis)
                for leaf, axis in zip(leaves, output_axes, strict=True)
            )
            return {"output": jax.tree.unflatten(structure, parts)}

        return run

    if all(map(_equal, changed(subject.point, 0).arrays, subject.point.arrays)):
        raise Skip("the inputs hold only one value, so there is none to change them to")
    before = Variant(subject.compiled.label, view, subject.compiled)
    judge = functools.partial(_judge, kept)
    for shift in range(min(len(kept), _MAX_SHIFTS)):
        change = functools.partial(changed, shift=shift)
        after = Variant(
            "apply on changed inputs", functools.partial(view, change=change), subject.compiled
        )
        comparison = subject.comparison(before, after, hint, judge=judge, backward=False)
        yield from comparison.check(subject.point, summary)


def _equal(first: Any, second: Any) -> bool:
    return np.array_equal(arrays.numbers(first), arrays.numbers(second))


def _along(mask: np.ndarray, axis: int, array: np.ndarray) -> np.ndarray:
    return mask.reshape(-1, *[1] * (array.ndim - axis - 1))


def _select(array: np.ndarray, kept: np.ndarray, axis: int) -> np.ndarray:
    """An axis may hold several entries for each of `kept`, as [B * T] does."""
    return array.compress(np.repeat(kept, array.shape[axis] // len(kept)), axis)


def _judge(
    kept: np.ndarray,
    expected: np.ndarray,
    found: np.ndarray,
    relative: float,
    nudged: Sequence[np.ndarray],
) -> tolerance.Gap | None:
    """Inside a model the axis is not known: an array is wrong if it differs along every axis."""
    gaps = []
    for axis, size in enumerate(expected.shape):
        if size % len(kept) == 0:
            times = size // len(kept)
            for mask in (np.repeat(kept, times), np.tile(kept, times)):
                first, second, *moved = (x.compress(mask, axis) for x in (expected, found, *nudged))
                gaps.append((times, tolerance.gap(first, second, relative, moved)))
    if not gaps or not all(gap for _, gap in gaps) or not _has_axis(expected, kept):
        return None
    return min(gaps, key=lambda pair: (pair[0], pair[1].share if pair[1] else 0))[1]


def _has_axis(array: np.ndarray, kept: np.ndarray) -> bool:
    """The last axis is taken for features, unless it is the only axis or has exactly that size."""
    sizes = array.shape[:-1] or array.shape
    return array.shape[-1] == len(kept) or any(size % len(kept) == 0 for size in sizes)


def _check_streaming(subject: Subject, axes: Axes, output_axes: Axes, size: int) -> Iterator[str]:
    """For a model with a memory: compares one call on `size` steps with two, and with `size`."""
    apply = Variant("apply under jit", lambda: jax.jit(subject.apply()))

    def in_pieces(cuts: Sequence[int], function: Function) -> Function:
        def run(point: Point) -> Results:
            outputs = []
            for shard, (start, end) in enumerate(itertools.pairwise(cuts)):
                values = [
                    arrays.slice_along(x, axis, start, end)
                    for x, axis in zip(point.arrays, axes, strict=True)
                ]
                piece = point._replace(arrays=values, shard=np.int32(shard))
                results = arrays.to_host(function(piece))
                point = point._replace(state=results["state"])
                outputs.append(results["output"])
            return {"output": _concatenated(outputs, output_axes)}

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
            _STREAMING_HINT,
            judge=layouts.in_any_order,
            backward=False,
            join=layouts.joined_in_time,
        )
        yield from comparison.check(empty)


def _concatenated(outputs: Sequence[Any], axes: Axes) -> Any:
    """An output with no time axis is the last call's."""
    by_leaf = zip(*map(jax.tree.leaves, outputs), strict=True)
    leaves = (
        pieces[-1] if axis is None else np.concatenate(pieces, axis)
        for pieces, axis in zip(by_leaf, axes, strict=True)
    )
    return jax.tree.unflatten(jax.tree.structure(outputs[0]), leaves)
