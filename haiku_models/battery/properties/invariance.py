"""The form of the inputs changes no result: padding, the order of a set, NumPy or JAX arrays."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.battery import arrays, inputs, layouts, locating, tolerance
from haiku_models.battery.arrays import PyTree
from haiku_models.battery.report import Fault, Finding, Skip
from haiku_models.battery.subject import Point, Subject, viewed
from haiku_models.battery.variants import Function, Results, Variant
from haiku_models.errors import UsageError

_PADDING_HINT = (
    "Mask before every sum, mean, softmax and statistic, and after every bias. Divide by the "
    "number of real entries."
)

_PERMUTATION_HINT = (
    "Look for a position embedding, a flattening, a convolution or a tie that is broken."
)

_NUMPY_HINT = (
    "NumPy's methods and operators are not JAX's in every respect, and its memory need not be in "
    "row order. Call jnp.asarray on the argument first."
)


def padding(subject: Subject) -> Iterator[str]:
    """Padding affects no real output, state or gradient."""
    declared = subject.case.padding
    if declared is None:
        raise Skip("not declared: Case(padding=Padding(...))")
    padded = inputs.Inputs(declared.padded)
    _require_more_padding(subject.inputs, padded)
    shapes, structure = jax.tree.flatten(subject.traced[1]["output"])
    masks = inputs.spread(declared.real, subject.traced[1]["output"], "padding.real")
    masks = [_fitted(mask, shape) for mask, shape in zip(masks, shapes, strict=True)]

    def real(output: PyTree) -> PyTree:
        parts = zip(jax.tree.leaves(output), shapes, masks, strict=True)
        cropped = ((_crop(leaf, like.shape), mask) for leaf, like, mask in parts)
        kept = (x if mask is None else jnp.where(mask, x, jnp.zeros_like(x)) for x, mask in cropped)
        return jax.tree.unflatten(structure, kept)

    def forward(values: list[Any]) -> PyTree:
        return subject.case.forward(*padded.arguments(values))

    def with_padding(function: Function) -> Function:
        return lambda point: function(point._replace(arrays=padded.arrays))

    init = Variant("init with more padding", lambda: with_padding(jax.jit(subject.init(forward))))
    yield from subject.comparison(subject.compiled_init, init, _PADDING_HINT).check(subject.start)
    plain = Variant("the case's own inputs", lambda: viewed(subject, subject.apply(), real))
    more = Variant(
        "apply with more padding",
        lambda: with_padding(viewed(subject, subject.apply(forward), real)),
    )
    judge = functools.partial(_judge_padded, _unchanged(subject.start.arrays, padded.arrays))
    comparison = subject.comparison(plain, more, _PADDING_HINT, judge=judge)
    yield from comparison.check(subject.point)


def _crop(array: Any, shape: Sequence[int]) -> Any:
    return array[tuple(map(slice, shape))] if array.ndim == len(shape) else array


def _fitted(mask: Any, output: Any) -> np.ndarray | None:
    if mask is None:
        return None
    mask = np.asarray(mask, bool)
    if mask.shape != output.shape[: mask.ndim] or not mask.any():
        raise UsageError(
            f"padding.real: expected a mask over the leading axes of {arrays.describe(output)} "
            f"with a true entry, got {arrays.describe(mask)}."
        )
    return mask.reshape(mask.shape + (1,) * (output.ndim - mask.ndim))


def _require_more_padding(plain: inputs.Inputs, padded: inputs.Inputs) -> None:
    first, second = ([arrays.describe(x) for x in given.arrays] for given in (plain, padded))
    pairs = list(zip(plain.arrays, padded.arrays, strict=False))
    if plain.names != padded.names or not all(
        a.ndim == b.ndim and np.less_equal(a.shape, b.shape).all() for a, b in pairs
    ):
        raise UsageError(
            f"padding.padded: expected inputs like {first}, but as large or larger; got {second}."
        )
    if all(np.array_equal(arrays.numbers(a), arrays.numbers(b)) for a, b in pairs):
        raise UsageError(
            "padding.padded: is equal to the case's inputs. Add padding, or change its values."
        )


def _unchanged(plain: Sequence[Any], padded: Sequence[Any]) -> list[np.ndarray]:
    """For each input whose padding has other values, a leading-axes mask of the equal entries."""
    masks = []
    for first, second in zip(plain, padded, strict=True):
        mask = arrays.numbers(first) == _crop(
            arrays.numbers(second), np.shape(arrays.numbers(first))
        )
        if mask.all() or not mask.any():
            continue
        while mask.ndim > 1 and (mask == mask[..., :1]).all():  # That is a feature axis.
            mask = mask[..., 0]
        masks.append(mask)
    return masks


def _judge_padded(
    masks: Sequence[np.ndarray],
    expected: np.ndarray,
    found: np.ndarray,
    relative: float,
    nudged: Sequence[np.ndarray],
) -> tolerance.Gap | None:
    """Ignores the positions where an input's padding differs, in arrays with those axes."""
    for mask in masks:
        for real in (mask, mask.ravel()):
            if expected.shape[: real.ndim] == found.shape[: real.ndim] == real.shape:
                return _judge_cropped(
                    expected[real], found[real], relative, [x[real] for x in nudged]
                )
    return _judge_cropped(expected, found, relative, nudged)


def _judge_cropped(
    expected: np.ndarray, found: np.ndarray, relative: float, nudged: Sequence[np.ndarray]
) -> tolerance.Gap | None:
    """An array passes if it matches when cropped, or has all the values, as after a reshape."""
    if not arrays.is_float(expected):  # Indices are expected to differ with more padding.
        return None
    if expected.ndim != found.ndim or np.greater(expected.shape, found.shape).any():
        return None
    if not locating.not_finite(expected, True) and (text := locating.not_finite(found, True)):
        return tolerance.Gap(text)  # In the padding too: a product with 0 does not remove a NaN.
    direct = tolerance.gap(expected, _crop(found, expected.shape), relative, nudged)
    if direct is None or expected.shape == found.shape:
        return direct
    pool = np.sort(found, axis=None)
    after = np.searchsorted(pool, expected).clip(0, len(pool) - 1)
    above = pool[after]
    below = pool[np.maximum(after - 1, 0)]
    distances = [np.abs(arrays.numbers(x) - arrays.numbers(expected)) for x in (above, below)]
    nearest = np.where(distances[0] <= distances[1], above, below)
    return tolerance.gap(expected, nearest, relative, nudged) and direct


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
        yield from subject.comparison(subject.compiled_init, init, _PERMUTATION_HINT).check(
            subject.start
        )
        plain = subject.compiled.named("the first order")
        apply = Variant("apply on reordered inputs", lambda order=order: restored(order))
        comparison = subject.comparison(plain, apply, _PERMUTATION_HINT, judge=layouts.in_any_order)
        yield from comparison.check(subject.point)


def _take(values: Sequence[Any], order: np.ndarray, axes: Sequence[int | None]) -> list[Any]:
    pairs = zip(values, axes, strict=True)
    return [array if axis is None else array.take(order, axis) for array, axis in pairs]


def _read_only(array: np.ndarray) -> np.ndarray:
    copy = array.copy()
    copy.flags.writeable = False
    return copy


def _transposed(array: np.ndarray) -> np.ndarray:
    return array.copy(order="F")


def _strided(array: np.ndarray) -> np.ndarray:
    """Every other entry of a larger array, backwards."""
    return np.repeat(array[..., ::-1], 2, axis=-1)[..., ::-2] if array.ndim else array.copy()


# Read-only comes first: a model that writes into its argument then raises at that line.
_LAYOUTS = {"read-only": _read_only, "transposed": _transposed, "strided": _strided}


def numpy_inputs(subject: Subject) -> Iterator[str]:
    """NumPy inputs and parameters give the same results, and are left unchanged."""
    for stage, build, reference, point in [
        ("init", subject.init, subject.eager_init, subject.start),
        ("apply", subject.apply, subject.eager, subject.point),
    ]:
        for name, layout in _LAYOUTS.items():
            label = f"{stage} on {name} NumPy arrays"
            variant = Variant(
                label, lambda b=build, f=layout, s=label: _on_numpy(subject, b(), f, s)
            )
            yield from subject.comparison(reference, variant, _NUMPY_HINT).check(point)


def _on_numpy(
    subject: Subject, function: Function, layout: Callable[[np.ndarray], np.ndarray], label: str
) -> Function:
    def run(point: Point) -> Results:
        given = jax.tree.map(lambda x: x if arrays.is_key(x) else layout(np.asarray(x)), point)
        results = arrays.to_host(function(given))
        originals = _named(subject, point)
        for name, array in _named(subject, given).items():
            gap = tolerance.gap(originals[name], array, 0.0)
            if gap:
                summary = f"{label} changes them"
                raise Fault(Finding(summary, f"{name} {gap.text}", hint="Do not write in place."))
        return results

    return run


def _named(subject: Subject, point: Point) -> dict[str, Any]:
    owned = jax.tree.leaves_with_path({"parameter": point.params, "state": point.state})
    named = {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in owned}
    return named | dict(zip(subject.inputs.names, point.arrays, strict=True))
