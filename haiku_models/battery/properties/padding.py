"""More padding, or other values in it, changes no real result."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.battery import arrays, inputs, locating, tolerance
from haiku_models.battery.arrays import PyTree
from haiku_models.battery.report import Skip
from haiku_models.battery.subject import Subject, viewed
from haiku_models.battery.variants import Function, Variant
from haiku_models.errors import UsageError

_HINT = (
    "Mask before every sum, mean, softmax and statistic, and after every bias. Divide by the "
    "number of real entries."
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
    yield from subject.comparison(subject.compiled_init, init, _HINT).check(subject.start)
    plain = Variant("the case's own inputs", lambda: viewed(subject, subject.apply(), real))
    more = Variant(
        "apply with more padding",
        lambda: with_padding(viewed(subject, subject.apply(forward), real)),
    )
    judge = functools.partial(_judge_padded, _unchanged(subject.start.arrays, padded.arrays))
    comparison = subject.comparison(plain, more, _HINT, judge=judge)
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
    """For each input whose padding has other values, a mask over its leading axes of the rest."""
    masks = []
    for first, second in zip(plain, padded, strict=True):
        mask = arrays.numbers(first) == _crop(
            arrays.numbers(second), np.shape(arrays.numbers(first))
        )
        if mask.all() or not mask.any():
            continue
        while mask.ndim > 1 and (mask == mask[..., :1]).all():  # Such an axis is of features.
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
    """Passes over the places at which an input's padding differs, in arrays that have those."""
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
    """An array is right if its corner is, or if its values are all there, as after a reshape."""
    if not arrays.is_float(expected):  # Indices are rightly others among more entries.
        return None
    if expected.ndim != found.ndim or np.greater(expected.shape, found.shape).any():
        return None
    if not locating.not_finite(expected, True) and (text := locating.not_finite(found, True)):
        return tolerance.Gap(text)  # In the padding too: a product with 0 does not remove it.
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
