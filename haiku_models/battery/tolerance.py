"""How far two ways of computing the same numbers may differ.

The order of a sum, and whether a product is fused into it, change the last few bits of a result.
How much that matters depends on the model: a deep stack of batch norms amplifies it, and a gradient
that is zero in exact arithmetic is all rounding. So the tolerance has a fixed part, set by the
dtype and the array's scale, and a part that is measured by nudging the model's arguments.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from haiku_models.battery import arrays
from haiku_models.battery.arrays import PyTree

_ROUNDINGS = 32  # Errors add up as a random walk, so this covers a sum of a thousand terms.
_MARGIN = 4  # The nudges are a sample of two directions, not a bound.
_DIRECTIONS = 2
HUGE = 5e3
"""Entries of this size or more are often fill values, and are compared separately."""


def resolution(dtypes: Iterable[Any]) -> float:
    """The relative error that rounding explains, in a computation that uses all of `dtypes`."""
    floats = [jnp.finfo(dtype) for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
    # In half precision, XLA adds up in float32 and rounds once.
    errors = [float(info.eps) * (_ROUNDINGS if info.bits >= 32 else 1) for info in floats]
    return max(errors, default=0.0)


def explanation(relative: float) -> str:
    """Says what was allowed and why, for a report."""
    return (
        f"Tolerance: {relative:.2g} of an array's largest value, for rounding in the model's "
        f"coarsest dtype, plus {_MARGIN} times as far as the array moves when parameters and "
        "inputs are nudged by that much."
    )


def nudges(tree: PyTree, relative: float) -> Iterator[PyTree]:
    """Yields copies of a host tree, with its continuous values moved by up to `relative`.

    They come in opposite pairs, so that one of each pair crosses any kink within rounding's reach.
    """
    for seed in range(_DIRECTIONS):
        for sign in (1, -1):
            yield _nudged(tree, sign * relative, np.random.default_rng(seed))


def _nudged(tree: PyTree, relative: float, rng: np.random.Generator) -> PyTree:
    def nudge(array: np.ndarray) -> np.ndarray:
        if not arrays.is_continuous(array):
            return array
        return np.asarray(array * (1 + relative * rng.uniform(-1, 1, array.shape)), array.dtype)

    return arrays.map_floats(nudge, tree)


@dataclasses.dataclass(frozen=True)
class Gap:
    """A difference between two arrays that rounding does not explain.

    Attributes:
      text: says how they differ, to follow the array's name.
      share: the largest difference over the largest value; infinite if that is undefined.
    """

    text: str
    share: float = np.inf


def gap(expected: Any, found: Any, relative: float, nudged: Sequence[Any] = ()) -> Gap | None:
    """Compares two host arrays. `nudged` are what `expected` became under `nudges`."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return Gap(f"is {arrays.describe(found)} instead of {arrays.describe(expected)}")
    want, got = arrays.numbers(expected), arrays.numbers(found)
    unequal = (want != got) & ~(np.isnan(want) & np.isnan(got))
    if not unequal.any():
        return None
    moved = [arrays.numbers(other) for other in nudged if other.shape == want.shape]
    if not jnp.issubdtype(expected.dtype, jnp.inexact):
        for other in moved:  # A near tie, as in an argmax, may go either way.
            unequal &= other == want
        count = int(unequal.sum())
        return Gap(f"differs in {count:,} of {want.size:,} entries") if count else None
    if (broken := unequal & ~(np.isfinite(want) & np.isfinite(got))).any():
        index = first_index(broken)
        return Gap(f"has {got[index]:.3g} instead of {want[index]:.3g} at {list(index)}")

    # Compared separately, or logits masked with -1e9 would excuse any error in the rest.
    huge = np.abs(want) >= HUGE
    floor = float(jnp.finfo(expected.dtype).tiny)  # XLA flushes subnormals to 0; NumPy does not.
    for part in (~huge, huge):
        scale, size = _largest(want[part]), _largest(got[part], want[part])
        spread = max((_largest(other[part], want[part]) for other in moved), default=0.0)
        if size > (allowed := relative * scale + _MARGIN * spread + floor):
            excuse = f"; rounding explains {allowed:.2g}" if relative else ""
            text = f"differs by {size:.3g}, in values up to {scale:.3g}{excuse}"
            return Gap(text, size / scale if scale else np.inf)
    return None


def first_index(mask: np.ndarray) -> tuple[int, ...]:
    """The index of the first true entry."""
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))


def _largest(values: np.ndarray, minus: np.ndarray | float = 0.0) -> float:
    with np.errstate(invalid="ignore"):
        sizes = np.abs(values - minus)
    return float(np.max(sizes, where=np.isfinite(sizes), initial=0.0))
