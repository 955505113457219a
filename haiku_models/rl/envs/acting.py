"""An agent's exploring actions for environments on the host: one dispatch a step for all of them.

Axes: S seeds, B environments of a seed.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.rl.agent import Agent, flatten
from haiku_models.rl.envs import hosted, world
from haiku_models.training.state import Context, PyTree, Weights

Scope = Callable[[], contextlib.AbstractContextManager[Any]]


class Actor:
    """Acts in `count` environments for each seed. Close it when done.

    Args:
      count: B.
      scope: the run's precision, in which it is called.
      beside_learning: whether it has to act while an update is running. A CPU runs each thread's
        programs in turn, so it then dispatches from a thread of its own.

    Attributes:
      carry: [S, B, ...], what the agent remembers of the episodes.
    """

    def __init__(self, count: int, scope: Scope, beside_learning: bool) -> None:
        self.carry: PyTree = None
        self._count = count
        self._scope = scope
        self._beside_learning = beside_learning
        self._thread: futures.ThreadPoolExecutor | None = None
        self._noise = jax.jit(self._seeds_noise, static_argnums=0)
        self._explore = jax.jit(self._seeds_actions, static_argnums=0)

    def forget(self, agent: Agent, seeds: int) -> None:
        """Empties the carry."""
        like = jax.eval_shape(lambda: agent.initial_carry(self._count))
        self.carry = jax.tree.map(lambda own: np.zeros((seeds, *own.shape), own.dtype), like)

    def for_rollout(
        self,
        agent: Agent,
        weights: Weights,
        seeds: Sequence[int],
        step: int,
        hyper: Mapping[str, Any],
    ) -> hosted.Act:
        """Returns how to act in one step's rollout, by weights [S, ...] on the host."""
        numbers = {name: value for name, value in hyper.items() if not callable(value)}

        def prepare() -> tuple[PyTree, ...]:
            noise = self._noise(agent, np.array(seeds, np.uint32), step, numbers)
            return jax.device_put(weights), *noise

        fixed = self._run(prepare)

        def act(observation: PyTree, first: np.ndarray, time: int) -> Any:
            given = *fixed, self.carry, observation, first, time
            action, own_action, self.carry = self._explore(agent, *given)
            return np.asarray(action), np.asarray(own_action)

        return lambda *given: self._run(act, *given)

    def close(self) -> None:
        """Ends its thread."""
        if self._thread:
            self._thread.shutdown()
        self._thread = None

    def _run(self, function: Callable[..., Any], *given: Any) -> Any:
        if not self._beside_learning:
            return function(*given)

        def in_scope() -> Any:
            with self._scope():
                return function(*given)

        self._thread = self._thread or futures.ThreadPoolExecutor(1, "acting")
        return self._thread.submit(in_scope).result()

    def _context(self, key: jax.Array, step: Any = None, hyper: Any = None) -> Context:
        return Context(step, key, jnp.arange(self._count), hyper)

    def _seeds_noise(
        self, agent: Agent, seeds: jax.Array, step: jax.Array, hyper: PyTree
    ) -> tuple[jax.Array, PyTree]:
        """Returns each seed's key for the step, as data, and its rollout's noise."""

        def one(seed: jax.Array) -> PyTree:
            stream = jax.random.fold_in(jax.random.key(seed), world.EVALUATION_SEED - 1)
            key = jax.random.fold_in(stream, step)
            return jax.random.key_data(key), agent.rollout_noise(self._context(key, step, hyper))

        return jax.vmap(one)(seeds)

    def _seeds_actions(
        self,
        agent: Agent,
        weights: Weights,
        keys: jax.Array,
        noise: PyTree,
        carry: PyTree,
        observation: PyTree,
        first: jax.Array,
        time: jax.Array,
    ) -> tuple[jax.Array, jax.Array, PyTree]:
        """Maps observations [SB, ...] to the agent's actions, the environments', and the carry."""
        size = self._count
        seen = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), (observation, first))
        now = jax.tree.map(lambda array: array[:, :, time], noise)

        def one(weights: Weights, key: jax.Array, carry: PyTree, seen: Any, now: PyTree) -> Any:
            ctx = self._context(jax.random.wrap_key_data(key))
            return agent.explore(weights, ctx, carry, seen[0], seen[1], now, time)

        actions, carry = jax.vmap(one)(weights, keys, carry, seen, now)
        actions = flatten(actions)
        return actions, agent.actions.for_environment(actions), carry
