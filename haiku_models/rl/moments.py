"""Running means and variances, over all devices."""

import jax
import jax.numpy as jnp

from haiku_models.training.state import AXIS, device_mean

Moments = dict[str, jax.Array]
_LIMIT = 10.0
_EPSILON = 1e-8


def init(shape: tuple[int, ...] = ()) -> Moments:
    """Moments of nothing, which leave values as they are."""
    return {"count": jnp.zeros(()), "mean": jnp.zeros(shape), "variance": jnp.ones(shape)}


def update(old: Moments, values: jax.Array) -> Moments:
    """Takes in this device's values [N, ...] and the other devices' (Chan et al. 1979)."""
    count = jax.lax.psum(len(values), AXIS)
    mean = device_mean(values.mean(axis=0))
    variance = device_mean(((values - mean[None]) ** 2).mean(axis=0))
    share, shift = count / (old["count"] + count), mean - old["mean"]
    return {
        "count": old["count"] + count,
        "mean": old["mean"] + share * shift,
        "variance": (1 - share) * (old["variance"] + share * shift**2) + share * variance,
    }


def standardize(moments: Moments, values: jax.Array) -> jax.Array:
    """Centres and scales values [N, ...]."""
    return scale(moments, values - moments["mean"][None])


def scale(moments: Moments, values: jax.Array) -> jax.Array:
    """Divides values [N, ...] by the standard deviation, and keeps them within ten of those."""
    return jnp.clip(values * jax.lax.rsqrt(moments["variance"] + _EPSILON)[None], -_LIMIT, _LIMIT)
