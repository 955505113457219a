"""Loops over the updates of an agent's step, in which each update has other random keys.

Axes: U updates.
"""

import contextvars
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from haiku_models.rl import networks
from haiku_models.rl.networks import Scope
from haiku_models.training.state import Context, IfAny, Metrics, PyTree

Shared = Any
"""An `AgentState`."""
_UPDATES = 6  # the random stream after those of rl/agent.py
_LOOPS: contextvars.ContextVar[tuple[tuple[jax.Array, int], ...]] = contextvars.ContextVar("loops")
"""The index and the length of each `repeat` that is running, the outermost first."""


class LearningContext(Context):
    """The `ctx` of `Agent.improve`. Its `key` differs in each update of `repeat`.

    An update takes `ctx` from the function around the loop, so the loop cannot hand it a new one.
    """

    @property
    def key(self) -> jax.Array:
        key = super().key
        for index, _ in _LOOPS.get(()):
            key = jax.random.fold_in(jax.random.fold_in(key, _UPDATES), index)
        return key

    @property
    def updates(self) -> jax.Array:
        """How many updates of the run came before this one."""
        count = self.step
        for index, length in _LOOPS.get(()):
            count = count * length + index
        return count


def repeat(
    update: Callable[[Shared, PyTree], tuple[Shared, Metrics]], shared: Shared, minibatches: PyTree
) -> tuple[Shared, Metrics]:
    """Calls `update` on each of `minibatches` [U, ...], and averages its metrics.

    Each call has a new `ctx.key`, and new keys for the networks.
    """
    outer = networks.present_scope()
    key = outer.next_key()
    count = len(jax.tree.leaves(minibatches)[0])

    def step(shared: Shared, indexed: Any) -> tuple[Shared, Metrics]:
        index, minibatch = indexed
        step_key = None if key is None else jax.random.fold_in(key, index)
        token = _LOOPS.set((*_LOOPS.get(()), (index, count)))
        try:
            with networks.within(Scope(shared.weights.state, step_key, outer.rows)):
                return update(shared, minibatch)
        finally:
            _LOOPS.reset(token)

    shared, metrics = jax.lax.scan(step, shared, (jnp.arange(count), minibatches))
    return shared, {name: _mean_over_updates(values) for name, values in metrics.items()}


def every(
    period: int, update: Callable[[Shared], tuple[Shared, Metrics]], shared: Shared, ctx: Any
) -> tuple[Shared, Metrics]:
    """Calls `update` once in `period` of `ctx.updates`. The metrics count only then."""
    is_due = ctx.updates % period == 0
    traced_once = jax.jit(update)
    skipped = optax.tree.zeros_like(traced_once.eval_shape(shared)[1])
    shared, metrics = jax.lax.cond(is_due, traced_once, lambda kept: (kept, skipped), shared)
    return shared, {name: IfAny(value, is_due) for name, value in metrics.items()}


def _mean_over_updates(values: jax.Array | IfAny) -> jax.Array | IfAny:
    if not isinstance(values, IfAny):
        return jnp.mean(values)
    count = values.is_present.sum(dtype=values.value.dtype)
    return IfAny(values.value.sum() / jnp.maximum(count, 1), count > 0)
