"""Learning from a replay memory, which each environment keeps of its own past.

Axes: B environments on one device, C slots of each, T steps of a rollout, U updates,
N transitions of a minibatch on one device.
"""

import abc
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from haiku_models.errors import UsageError
from haiku_models.rl import spaces
from haiku_models.rl.agent import SAMPLING, Agent, Learner, flatten, row_keys
from haiku_models.rl.transitions import Transitions
from haiku_models.training.state import Context, Metrics, PyTree

MAX_BYTES = 8 * 2**30


class Memory(NamedTuple):
    """Transitions: [B, C, ...] in the memory, and [N, ...] in a minibatch."""

    observation: Any
    action: jax.Array
    reward: jax.Array
    next_observation: Any
    terminated: jax.Array


def store(memory: Memory, seen: Transitions, step: jax.Array) -> Memory:
    """Writes step number `step`'s rollout over the oldest. C must be a multiple of T."""
    length = seen.reward.shape[1]
    start = step % (memory.reward.shape[1] // length) * length
    return jax.tree.map(
        lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, start, axis=1),
        memory,
        Memory(*seen[:5]),
    )


def sample(memory: Memory, keys: jax.Array, filled: jax.Array, shape: tuple[int, int]) -> Memory:
    """Draws [U, N, ...] from the first `filled` slots. `shape` is U and an environment's share."""

    def draw(own: Memory, key: jax.Array) -> Memory:
        slots = jax.random.randint(key, shape, 0, filled)
        return jax.tree.map(lambda array: array.at[slots].get(mode="promise_in_bounds"), own)

    return jax.vmap(flatten)(jax.vmap(draw, out_axes=1)(memory, keys))


class ReplayAgent(Agent):
    """An agent that stores each rollout, then takes `replay.updates` gradient steps."""

    @abc.abstractmethod
    def update(
        self, learner: Learner, batch: Memory, noise: PyTree, ctx: Context
    ) -> tuple[Learner, Metrics]:
        """Takes one gradient step on a minibatch of features and scaled rewards."""

    def update_noise(self, ctx: Context, shape: tuple[int, int]) -> PyTree:
        """Returns the randomness [U, N, ...] of the updates. `shape` is as for `sample`."""
        return None

    def is_filling(self, step: jax.Array) -> jax.Array:
        """Whether `step` steps are too few to learn from."""
        return step < math.ceil(self.config.replay.start / self._step_size)

    def memory(self) -> Memory:
        rollouts = math.ceil(self.config.replay.capacity / self._step_size)
        shape = self.config.batch_size, rollouts * self.config.rollout_length
        observation = spaces.blank(self.observation_space, *shape)
        action, terminated = self.actions.blank(*shape), jnp.zeros(shape, bool)
        memory = Memory(observation, action, jnp.zeros(shape), observation, terminated)
        size = self.config.seeds * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(memory))
        if size > MAX_BYTES:
            raise UsageError(
                f"replay.capacity: {self.config.replay.capacity:,} transitions take "
                f"{size / 2**30:.0f} GiB, and the limit is {MAX_BYTES // 2**30}. Lower it."
            )
        return memory

    def improve(
        self, learner: Learner, memory: Memory, seen: Transitions, ctx: Context
    ) -> tuple[Learner, Memory, Metrics]:
        config = self.config
        memory = store(memory, seen, ctx.step)
        rollouts = memory.reward.shape[1] // config.rollout_length
        filled = jnp.minimum(ctx.step + 1, rollouts) * config.rollout_length
        shape = config.replay.updates, config.minibatch_size // config.batch_size
        drawn = sample(memory, row_keys(ctx, SAMPLING), filled, shape)

        def one(learner: Learner, given: tuple[Memory, PyTree]) -> tuple[Learner, Metrics]:
            (batch, noise), weights = given, learner.weights
            batch = batch._replace(
                observation=self.features(weights, batch.observation),
                reward=self.rewards(weights, batch.reward),
                next_observation=self.features(weights, batch.next_observation),
            )
            return self.update(learner, batch, noise, ctx)

        learned, metrics = jax.lax.scan(one, learner, (drawn, self.update_noise(ctx, shape)))
        # While the memory fills, the updates are made and discarded, so every step has metrics.
        waiting = self.is_filling(ctx.step + 1)
        learner = jax.tree.map(lambda old, new: jnp.where(waiting, old, new), learner, learned)
        return learner, memory, jax.tree.map(jnp.mean, metrics)

    @property
    def _step_size(self) -> int:
        return self.config.batch_size * self.config.rollout_length
