"""Max pooling, written as a maximum of slices: its gradient is then fast on a CPU too."""

import functools
import itertools

import jax
import jax.numpy as jnp


def max_pool(x: jax.Array, size: int, stride: int, padding: int = 0) -> jax.Array:
    """Pools [B, H, W, C] over squares of `size`, after padding every side with minus infinity."""
    edges = (padding, padding)
    x = jnp.pad(x, ((0, 0), edges, edges, (0, 0)), constant_values=-jnp.inf)
    if jax.default_backend() != "cpu":
        window, strides = (1, size, size, 1), (1, stride, stride, 1)
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, strides, "VALID")
    height, width = (length - size + 1 for length in x.shape[1:3])
    views = [
        x[:, top : top + height : stride, left : left + width : stride]
        for top, left in itertools.product(range(size), repeat=2)
    ]
    return functools.reduce(_larger, views)


def _larger(best: jax.Array, view: jax.Array) -> jax.Array:
    """As `jnp.maximum`, but of equal values the first gets the whole gradient, as elsewhere."""
    return jnp.where((view > best) | jnp.isnan(view), view, best)
