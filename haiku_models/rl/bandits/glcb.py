"""Gated linear contextual bandits (Sezener et al. 2020): a Bernoulli GLN for each action.

The player takes the action with the highest estimate plus a bonus for being rarely tried in such
contexts. The bonus comes from the gates: each neuron counts how often each of its rows was used.

Rewards between two bounds are learned as soft targets, where the paper has a tree of GLNs over
bins. A log loss is least at the mean either way, and no two rewards then share a bin.

Axes: A actions, B contexts, D features, N neurons, R rows of weights of a neuron.
"""

from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models.training import schedule
from haiku_models.training.state import Context, Weights

# A neuron that predicts beyond 0.01 or 0.99 gets no gradient, so targets stay clear of both.
_MARGIN = 0.05


class GLCB:
    """The player. Its weights have a first axis A, and their state holds the counts.

    Args:
      build: makes a `GLNClassifier` of one head, inside a Haiku transform.
      num_actions: A.
      num_rows: R.
      bounds: the lowest and the highest reward.
    """

    def __init__(
        self, build: Callable[[], Any], num_actions: int, num_rows: int, bounds: tuple[float, float]
    ) -> None:
        self._num_actions = num_actions
        self._num_rows = num_rows
        low, high = bounds
        if low < 0 < high:  # An untrained network predicts the middle, which should then be 0.
            high = max(-low, high)
            low = -high
        self._low = low
        self._range = high - low
        self._forward = hk.transform_with_state(lambda x: _forward(build(), x))
        self._learn = hk.transform_with_state(
            lambda *args, **kwargs: build().learn_shares(*args, **kwargs)
        )

    def init(self, key: jax.Array, context: jax.Array) -> Weights:
        """Makes the networks, given an example of a context [D]."""
        keys = jax.random.split(key, self._num_actions)
        params, gates = jax.vmap(lambda key: self._forward.init(key, context[None]))(keys)
        weights = Weights(params, {"gates": gates})
        _, rows = jax.eval_shape(self._forward_all, weights, context[None])
        counts = jnp.zeros((self._num_actions, rows.shape[-1], self._num_rows))
        return Weights(params, {"gates": gates, "counts": counts})

    def estimates(self, weights: Weights, contexts: jax.Array) -> jax.Array:
        """Maps contexts [B, D] to expected rewards [B, A]."""
        shares = (self._forward_all(weights, contexts)[0].T - _MARGIN) / (1 - 2 * _MARGIN)
        return self._low + self._range * shares

    def choose(self, weights: Weights, contexts: jax.Array, ctx: Context) -> jax.Array:
        """Returns exploring actions [B] for contexts [B, D]."""
        time = ctx.step.astype(float) * len(contexts) + 1
        estimates, rows = self._forward_all(weights, contexts)  # [A, B] and [A, B, N]
        counts = jnp.take_along_axis(weights.state["counts"][:, None], rows[..., None], axis=3)
        tried = pseudo_count(counts[..., 0], time)
        bonus = ctx.hyper["exploration"] * jnp.sqrt(jnp.log(time) / jnp.where(tried > 0, tried, 1))
        return jnp.where(tried > 0, estimates + bonus, jnp.inf).argmax(axis=0)

    def learn(
        self,
        weights: Weights,
        context: jax.Array,
        action: jax.Array,
        reward: jax.Array,
        ctx: Context,
    ) -> Weights:
        """Updates the network and the counts of the action that was played in a context [D]."""
        share = jnp.clip((reward - self._low) / self._range, 0, 1)
        target = jnp.reshape(_MARGIN + (1 - 2 * _MARGIN) * share, (1, 1))
        played = jax.tree.map(lambda x: x[action], (weights.params, weights.state["gates"]))
        rate = schedule.learning_rate(ctx)
        (learned, _), _ = self._learn.apply(
            *played, None, context[None], target, rate, clip_norm=ctx.hyper.get("clip_norm")
        )
        (_, rows), _ = self._forward.apply(*played, None, context[None])
        counts = weights.state["counts"].at[action, jnp.arange(rows.shape[1]), rows[0]].add(1)
        params = jax.tree.map(lambda old, new: old.at[action].set(new), weights.params, learned)
        return Weights(params, weights.state | {"counts": counts})

    def _forward_all(self, weights: Weights, contexts: jax.Array) -> tuple[jax.Array, jax.Array]:
        def forward(params: hk.Params, gates: hk.State) -> tuple[jax.Array, jax.Array]:
            return self._forward.apply(params, gates, None, contexts)[0]

        return jax.vmap(forward)(weights.params, weights.state["gates"])


def pseudo_count(counts: jax.Array, time: jax.Array) -> jax.Array:
    """A soft minimum of the neurons' counts [..., N], which grows harder with time."""
    most = jnp.maximum(counts.max(axis=-1, keepdims=True), 1)
    weights = jnp.exp(-jnp.log(time) * counts / most)
    return (weights * counts).sum(axis=-1) / weights.sum(axis=-1)


def _forward(network: Any, contexts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The estimates [B], and the row that each neuron uses [B, N]."""
    return network(contexts, False)[:, 0], network.rows(contexts)[:, 0]
