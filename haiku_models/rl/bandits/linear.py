"""Bandits on a Bayesian linear model of each action's reward, with Riquelme et al.'s (2018) prior.

Axes: A actions, B contexts, D features and a constant.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

PRIOR_PRECISION = 0.25
PRIOR_SHAPE = PRIOR_SCALE = 6.0
FORCED_PULLS = 2


class Posterior(NamedTuple):
    """Normal-inverse-gamma, over each action's weights and noise."""

    mean: jax.Array  # [A, D]
    covariance: jax.Array  # [A, D, D], in units of the noise's variance
    pulls: jax.Array  # [A]
    scale: jax.Array  # [A]


def prior(num_actions: int, num_features: int) -> Posterior:
    """Before any reward."""
    size = num_features + 1
    covariance = jnp.tile(jnp.eye(size)[None] / PRIOR_PRECISION, (num_actions, 1, 1))
    zeros = jnp.zeros(num_actions)
    return Posterior(jnp.zeros((num_actions, size)), covariance, zeros, zeros + PRIOR_SCALE)


def learn(old: Posterior, context: jax.Array, action: jax.Array, reward: jax.Array) -> Posterior:
    """Takes in one reward, by a rank-one update."""
    x = _with_constant(context[None])[0]
    gain = jnp.dot(old.covariance[action], x, precision="highest")
    spread, error = 1 + jnp.sum(x * gain), reward - jnp.sum(x * old.mean[action])
    return Posterior(
        old.mean.at[action].add(gain * error / spread),
        old.covariance.at[action].add(-jnp.outer(gain, gain) / spread),
        old.pulls.at[action].add(1),
        old.scale.at[action].add(error**2 / spread / 2),
    )


def thompson(posterior: Posterior, contexts: jax.Array, key: jax.Array) -> jax.Array:
    """Plays, in each context, the best action of a draw from the posterior: [B].

    Only the draw's reward in that context matters, which is Student's t: no matrix is factorised.
    """
    x = _with_constant(contexts)
    shape = PRIOR_SHAPE + posterior.pulls / 2
    leverage = jnp.einsum("bi,aij,bj->ba", x, posterior.covariance, x, precision="highest")
    spread = jnp.sqrt(jnp.maximum(leverage, 0) * (posterior.scale / shape)[None])
    noise = jax.random.t(key, jnp.broadcast_to(2 * shape[None], spread.shape), spread.shape)
    return _best(posterior, x @ posterior.mean.T + spread * noise)


def epsilon_greedy(
    posterior: Posterior, contexts: jax.Array, key: jax.Array, epsilon: jax.Array
) -> jax.Array:
    """Plays the best action of the posterior's mean or, with chance `epsilon`, any: [B]."""
    chance, choice = jax.random.uniform(key, (2, len(contexts)))
    count = len(posterior.pulls)
    at_random = jnp.minimum(choice * count, count - 1).astype(jnp.int32)
    best = _best(posterior, _with_constant(contexts) @ posterior.mean.T)
    return jnp.where(chance < epsilon, at_random, best)


def _best(posterior: Posterior, rewards: jax.Array) -> jax.Array:
    untried = posterior.pulls.min() < FORCED_PULLS
    return jnp.where(untried, posterior.pulls.argmin(), rewards.argmax(axis=1)).astype(jnp.int32)


def _with_constant(contexts: jax.Array) -> jax.Array:
    return jnp.pad(contexts, ((0, 0), (0, 1)), constant_values=1)
