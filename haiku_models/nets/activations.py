"""Softplus, in a third of the time on a CPU, where XLA's `log1p` is slow."""

import jax
import jax.numpy as jnp

from haiku_models.nets import platforms

_ODD_NUMBERS = 13, 11, 9, 7, 5, 3, 1  # The next term is below float32's rounding.


def softplus(x: jax.Array) -> jax.Array:
    """As `jax.nn.softplus`."""
    if x.dtype != jnp.float32:
        return jax.nn.softplus(x)
    return platforms.choose(_by_series, jax.nn.softplus, x)


@jax.custom_jvp
def _by_series(x: jax.Array) -> jax.Array:
    """log(1 + e) is 2 artanh(e / (2 + e)), whose series converges fast, as e is at most 1."""
    e = jnp.exp(-jnp.abs(x))
    ratio = e / (2 + e)
    series = jnp.zeros_like(x)
    for odd in _ODD_NUMBERS:
        series = series * ratio**2 + 1 / odd
    return jnp.maximum(x, 0) + 2 * ratio * series


_by_series.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))
