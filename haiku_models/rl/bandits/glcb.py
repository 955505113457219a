"""Gated linear contextual bandits (Sezener et al. 2020): a Bernoulli GLN for each action.

It plays the action whose estimate, plus a bonus for being rarely tried in such contexts, is the
highest. How rarely is read from the gates: each neuron counts how often each of its rows was used.

Rewards between two bounds are learned as soft targets, where the paper has a tree of GLNs over
bins. A log loss is least at the mean either way, and no two rewards then share a bin.

Axes: A actions, B contexts, D features, N neurons, R rows of weights of a neuron.
"""

from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models.training.state import PyTree, Weights

_MARGIN = (
    0.05  # A neuron that predicts beyond 0.01 or 0.99 gets no gradient, so targets stay clear.
)


class GLCB:
    """Its weights have a first axis A, and their state holds the counts.

    Args:
      build: makes a `GLNClassifier` of one head, inside a Haiku transform.
      num_actions: A.
      num_rows: R.
    """

    def __init__(self, build: Callable[[], Any], num_actions: int, num_rows: int) -> None:
        self._num_actions, self._num_rows = num_actions, num_rows
        self._look = hk.transform_with_state(lambda x: _look(build(), x))
        self._learn = hk.transform_with_state(
            lambda *given, **options: build().learn_shares(*given, **options)
        )

    def init(self, key: jax.Array, context: jax.Array) -> Weights:
        """Makes the networks, for contexts like this one [D]."""
        keys = jax.random.split(key, self._num_actions)
        params, gates = jax.vmap(lambda key: self._look.init(key, context[None]))(keys)
        rows = jax.eval_shape(self._all, Weights(params, {"gates": gates}), context[None])[1]
        counts = jnp.zeros((self._num_actions, rows.shape[-1], self._num_rows))
        return Weights(params, {"gates": gates, "counts": counts})

    def estimates(self, weights: Weights, contexts: jax.Array) -> jax.Array:
        """Maps contexts [B, D] to rewards [B, A], from 0 at their least to 1 at their most."""
        return (self._all(weights, contexts)[0].T - _MARGIN) / (1 - 2 * _MARGIN)

    def choose(
        self, weights: Weights, contexts: jax.Array, time: jax.Array, exploration: jax.Array
    ) -> jax.Array:
        """Returns actions [B]. `time` is the number of this choice, from 1."""
        estimates, rows = self._all(weights, contexts)  # [A, B] and [A, B, N]
        counts = jnp.take_along_axis(weights.state["counts"][:, None], rows[..., None], axis=3)
        tried = pseudo_count(counts[..., 0], time)
        bonus = exploration * jnp.sqrt(jnp.log(time) / jnp.where(tried > 0, tried, 1))
        return jnp.where(tried > 0, estimates + bonus, jnp.inf).argmax(axis=0)

    def learn(
        self,
        weights: Weights,
        context: jax.Array,  # [D]
        action: jax.Array,
        share: jax.Array,  # the reward, from 0 at its least to 1 at its most
        learning_rate: jax.Array,
        clip_norm: jax.Array | None,
    ) -> Weights:
        """Updates the played action's network and counts, and no other."""
        own: PyTree = jax.tree.map(lambda x: x[action], (weights.params, weights.state["gates"]))
        target = jnp.reshape(_MARGIN + (1 - 2 * _MARGIN) * share, (1, 1))
        (new, _), _ = self._learn.apply(
            *own, None, context[None], target, learning_rate, clip_norm=clip_norm
        )
        rows = self._look.apply(*own, None, context[None])[0][1][0]
        counts = weights.state["counts"].at[action, jnp.arange(len(rows)), rows].add(1)
        params = jax.tree.map(lambda every, one: every.at[action].set(one), weights.params, new)
        return Weights(params, weights.state | {"counts": counts})

    def _all(self, weights: Weights, contexts: jax.Array) -> tuple[jax.Array, jax.Array]:
        look = jax.vmap(lambda params, gates: self._look.apply(params, gates, None, contexts)[0])
        return look(weights.params, weights.state["gates"])


def pseudo_count(counts: jax.Array, time: jax.Array) -> jax.Array:
    """A soft minimum of the neurons' counts [..., N], which grows harder with time."""
    most = jnp.maximum(counts.max(axis=-1, keepdims=True), 1)
    weights = jnp.exp(-jnp.log(time) * counts / most)
    return (weights * counts).sum(axis=-1) / weights.sum(axis=-1)


def _look(network: Any, contexts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The estimates [B], and the row that each neuron uses [B, N]."""
    return network(contexts, False)[:, 0], network.rows(contexts)[:, 0]
