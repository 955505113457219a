"""Max pooling. On a CPU it is a maximum of slices, whose gradient is fast there."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from haiku_models.nets import platforms


def max_pool(x: jax.Array, size: int, stride: int, padding: int = 0) -> jax.Array:
    """Pools [B, H, W, C] over squares of `size`, after padding every side with minus infinity."""
    return _pooled(x, (size,) * 2, (stride,) * 2, [(padding, padding)] * 2)


def max_pool_same(x: jax.Array, window: Sequence[int], strides: Sequence[int]) -> jax.Array:
    """Pools [B, ..., C] over a `window` of the middle axes, with TensorFlow's "SAME" padding."""
    return _pooled(x, window, strides, lax.padtype_to_pads(x.shape[1:-1], window, strides, "SAME"))


def _pooled(
    x: jax.Array, window: Sequence[int], strides: Sequence[int], edges: Sequence[tuple[int, int]]
) -> jax.Array:
    options = tuple(window), tuple(strides), tuple(edges)
    return platforms.choose(_of_slices, _of_windows, x, options=options)


def _of_windows(
    x: jax.Array, window: Sequence[int], strides: Sequence[int], edges: Sequence[tuple[int, int]]
) -> jax.Array:
    padding = (0, 0), *edges, (0, 0)
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, *window, 1), (1, *strides, 1), padding)


def _of_slices(
    x: jax.Array, window: Sequence[int], strides: Sequence[int], edges: Sequence[tuple[int, int]]
) -> jax.Array:
    x = jnp.pad(x, ((0, 0), *edges, (0, 0)), constant_values=-jnp.inf)
    # One axis at a time, from the last: a tie then goes to the window's first entry.
    for axis in range(len(window), 0, -1):
        size, stride = window[axis - 1], strides[axis - 1]
        span = x.shape[axis] - size + 1
        views = [lax.slice_in_dim(x, start, start + span, stride, axis) for start in range(size)]
        x = functools.reduce(_larger, views)
    return x


def _larger(best: jax.Array, view: jax.Array) -> jax.Array:
    """As `jnp.maximum`, but of equal values the first gets the whole gradient, as in XLA."""
    return jnp.where((view > best) | jnp.isnan(view), view, best)
