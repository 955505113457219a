"""Distributions over actions, from the parameters that a policy's function returns.

The parameters are {"logits": [B, n]}; {"logits": [B, H, n]} for H independent heads; or
{"mu": [B, ...], "logvar": [B, ...]} for a diagonal normal.

Sampling is split into drawing noise and applying it, so that a rollout draws all its noise at once.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

Parameters = Mapping[str, jax.Array]


def noise(key: jax.Array, shape: tuple[int, ...], discrete: bool) -> jax.Array:
    """Draws noise for `sample`, in the shape of the parameters."""
    return jax.random.gumbel(key, shape) if discrete else jax.random.normal(key, shape)


def sample(parameters: Parameters, noise: jax.Array) -> jax.Array:
    """Actions [B] or [B, ...]. A normal's are differentiable in its parameters."""
    if "logits" in parameters:
        return jnp.argmax(parameters["logits"] + noise, axis=-1).astype(jnp.int32)
    return parameters["mu"] + jnp.exp(parameters["logvar"] / 2) * noise


def mode(parameters: Parameters) -> jax.Array:
    """The likeliest actions."""
    if "logits" in parameters:
        return jnp.argmax(parameters["logits"], axis=-1).astype(jnp.int32)
    return parameters["mu"]


def log_probability(parameters: Parameters, actions: jax.Array) -> jax.Array:
    """Returns each action's log-probability, [B]."""
    if "logits" in parameters:
        return pick(jax.nn.log_softmax(parameters["logits"]), actions)
    logvar = parameters["logvar"]
    squares = (actions - parameters["mu"]) ** 2 * jnp.exp(-logvar)
    return -_over_action(squares + logvar + math.log(2 * math.pi)) / 2


def entropy(parameters: Parameters) -> jax.Array:
    """Returns each distribution's entropy, [B]."""
    if "logits" in parameters:
        logs = jax.nn.log_softmax(parameters["logits"])
        return -_over_action(jnp.exp(logs) * logs)
    return _over_action(parameters["logvar"] + math.log(2 * math.pi * math.e)) / 2


def squashed(parameters: Parameters, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The tanh of a normal's sample [B, ...], and its log-density [B]."""
    raw = sample(parameters, noise)
    normal = -_over_action(noise**2 + parameters["logvar"] + math.log(2 * math.pi)) / 2
    log_slope = 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))  # finite where tanh is 1
    return jnp.tanh(raw), normal - _over_action(log_slope)


def pick(values: jax.Array, actions: jax.Array) -> jax.Array:
    """Picks the actions' values [B] from `values` [B, n], or sums those of the heads [B, H, n].

    Unlike indexing, this has a gradient with no scatter.
    """
    choices = jax.lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 1)
    return _over_action(jnp.where(actions[..., None] == choices, values, 0))


def _over_action(values: jax.Array) -> jax.Array:
    return values.reshape(len(values), -1).sum(axis=1)
