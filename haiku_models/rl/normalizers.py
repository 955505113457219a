"""Running means and variances of observations and returns. They are kept in the weights' state.

Axes: N transitions.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from haiku_models.rl.observations import PLAIN, Observations
from haiku_models.training.state import AXIS, PyTree, device_mean

RETURNS = "returns"
STATES = "whole_states"
RANGE = "value_range"
"""The largest size of a discounted return so far, if a critic's values have to stay in a range."""
Moments = dict[str, jax.Array]
_LIMIT = 10.0
_LARGEST_SCALED_RETURN = 3.0  # The atoms reach 5, for a better policy and for its entropy.
_EPSILON = 1e-8


def init(config: ConfigDict, observations: Observations, has_value_range: bool) -> PyTree:
    """Returns an agent's first statistics. A convolved picture has moments for each channel."""
    state = {}
    if config.normalize_observations:
        for name, shape in observations.shapes.items():
            state[name] = empty_moments(shape if name == PLAIN else shape[-1:])
    if observations.state_size:
        state[STATES] = empty_moments((observations.state_size,))
    if has_value_range:
        state[RANGE] = {"largest": jnp.zeros(())}
    elif config.normalize_rewards:
        state[RETURNS] = empty_moments()
    return state


def update(state: PyTree, blocks: Mapping[str, jax.Array]) -> PyTree:
    """Adds blocks [N, ...] to their moments. A block that has none is skipped."""
    return state | {
        name: update_moments(state[name], _rows(state[name], block))
        for name, block in blocks.items()
        if name in state
    }


def standardize(state: PyTree, name: str, block: jax.Array) -> jax.Array:
    """Centres and scales a block [N, ...], if `state` has moments under its `name`."""
    if name not in state:
        return block
    moments = state[name]
    return _scaled(moments, _rows(moments, block) - moments["mean"][None]).reshape(block.shape)


def empty_moments(shape: tuple[int, ...] = ()) -> Moments:
    """Returns the moments of no values, with a mean of 0 and a variance of 1."""
    return {"count": jnp.zeros(()), "mean": jnp.zeros(shape), "variance": jnp.ones(shape)}


def update_moments(old: Moments, values: jax.Array) -> Moments:
    """Adds this device's values [N, ...] and the other devices' (Chan et al. 1979)."""
    count = jax.lax.psum(len(values), AXIS)
    mean = device_mean(values.mean(axis=0))
    variance = device_mean(((values - mean[None]) ** 2).mean(axis=0))
    share = count / (old["count"] + count)
    shift = mean - old["mean"]
    return {
        "count": old["count"] + count,
        "mean": old["mean"] + share * shift,
        "variance": (1 - share) * (old["variance"] + share * shift**2) + share * variance,
    }


def add_returns(state: PyTree, returns: jax.Array) -> PyTree:
    """Adds discounted returns to whichever statistics scale the rewards."""
    return widen(update(state, {RETURNS: returns}), returns)


def widen(state: PyTree, returns: jax.Array) -> PyTree:
    """Makes any `RANGE` cover this device's `returns` and the other devices'."""
    if RANGE not in state:
        return state
    largest = jax.lax.pmax(jnp.abs(returns).max(), AXIS)
    return state | {RANGE: {"largest": jnp.maximum(state[RANGE]["largest"], largest)}}


def scale_rewards(state: PyTree, rewards: jax.Array) -> jax.Array:
    """Scales rewards [N] by any `RANGE`, or else by the returns' spread if that is kept."""
    if RANGE in state:
        return rewards * _LARGEST_SCALED_RETURN / (state[RANGE]["largest"] + _EPSILON)
    return _scaled(state[RETURNS], rewards) if RETURNS in state else rewards


def _scaled(moments: Moments, values: jax.Array) -> jax.Array:
    """Divides values [N, ...] by the standard deviation, and clips them to -10 to 10."""
    return jnp.clip(values * jax.lax.rsqrt(moments["variance"] + _EPSILON)[None], -_LIMIT, _LIMIT)


def _rows(moments: Moments, block: jax.Array) -> jax.Array:
    return block.reshape(-1, *moments["mean"].shape)
