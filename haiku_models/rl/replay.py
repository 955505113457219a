"""An agent that learns from replayed transitions: its past rollouts', and any log's.

Axes: B environments on one device, U updates, M an environment's share of a minibatch, N = BM.
"""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from haiku_models.rl import buffers, normalizers
from haiku_models.rl.agent import (
    LEARNING,
    SAMPLING,
    Agent,
    AgentState,
    flatten,
    row_keys,
    with_state,
)
from haiku_models.rl.buffers import Batch, Buffer
from haiku_models.rl.hindsight import Goals
from haiku_models.rl.transitions import Logged, Transitions, rollout_size
from haiku_models.training.state import Context, Metrics, PyTree

_RELABELLING, _MIXING = 2, 3  # random streams, within that of `SAMPLING`
_LONGEST_HORIZON = 1000
_MOST_LOGGED_SHARE = 0.5


class ReplayAgent(Agent):
    """An agent that stores each rollout, then takes `replay.updates` gradient steps."""

    IS_OFF_POLICY = True
    RELABELS_GOALS = True

    @abc.abstractmethod
    def update(
        self, shared: AgentState, batch: Batch, noise: PyTree, ctx: Context
    ) -> tuple[AgentState, Metrics]:
        """Takes one gradient step on a minibatch of features, for `encode`, and scaled rewards."""

    def update_noise(self, ctx: Context, shape: tuple[int, int]) -> PyTree:
        """Returns the randomness [U, N, ...] of the updates. `shape` is U and M."""
        return None

    def normal_noise(self, ctx: Context, shape: tuple[int, ...]) -> jax.Array:
        """Draws normal noise [U, N, ...] for `update_noise`, given U, M and any further sizes."""
        draw = jax.vmap(lambda key: jax.random.normal(key, shape))
        return by_update(draw(row_keys(ctx, LEARNING)))

    def is_filling(self, step: jax.Array) -> jax.Array:
        """Whether `step` steps are too few to learn from. With a log, none are."""
        return (step < self._first_step) & (not has_log(self.config))

    def memory(self) -> Buffer:
        length = self.config.rollout_length
        observation = self.observations.blank(length)
        flags = jnp.zeros(length, bool)
        rollout = Batch(
            observation, self.actions.blank(length), jnp.zeros(length), observation, flags
        )
        count = math.ceil(self.config.replay.capacity / rollout_size(self.config))
        stacks = self.observations.stacks
        shapes = jax.eval_shape(lambda: buffers.empty_buffer(rollout, stacks, count))
        if self.goals:
            shapes = shapes._replace(episodes=jax.ShapeDtypeStruct((count, length), jnp.int32))
        return jax.tree.map(
            lambda x: jnp.zeros((self.config.batch_size, *x.shape), x.dtype), shapes
        )

    def improve(
        self, shared: AgentState, buffer: Buffer, rollout: Transitions, ctx: Context
    ) -> tuple[AgentState, Buffer, Metrics]:
        store = functools.partial(buffers.store, step=ctx.step, stacks=self.observations.stacks)
        buffer = jax.vmap(store)(buffer, Batch(*rollout[:5]))
        drawn = self._drawn(buffers.sample, buffer, ctx)
        if self.goals:
            number = functools.partial(buffers.number_episodes, step=ctx.step)
            buffer = jax.vmap(number)(buffer, rollout.first)
            drawn = self._in_hindsight(self.goals, drawn, buffer, ctx)
            # A goal that was reached once may be held for ever.
            horizon = 1 / jnp.maximum(1 - ctx.hyper["discount"], 1 / _LONGEST_HORIZON)
            state = normalizers.widen(shared.weights.state, drawn.reward * horizon)
            shared = with_state(shared, state)
        logged = None
        if rollout.logged:
            shared = self.with_log_statistics(shared, rollout.logged, ctx)
            logged = self._from_log(rollout.logged, ctx)
        learned, metrics = self.replay(shared, (drawn, logged), ctx, self.update, self._minibatch)
        # While the buffer fills, the updates are made and discarded, so every step has metrics.
        return optax.tree.where(self.is_filling(ctx.step + 1), shared, learned), buffer, metrics

    def replay(
        self,
        shared: AgentState,
        drawn: PyTree,
        ctx: Context,
        update: Callable[..., tuple[AgentState, Metrics]],
        to_batch: Callable[[PyTree], Batch] = lambda batch: batch,
    ) -> tuple[AgentState, Metrics]:
        """Calls `update` on each of `drawn` [U, ...], which `to_batch` makes raw transitions."""

        def step(shared: AgentState, inputs: tuple[PyTree, PyTree]) -> tuple[AgentState, Metrics]:
            batch = to_batch(inputs[0])
            weights = shared.weights
            batch = batch._replace(
                observation=self.features(weights, batch.observation),
                reward=self.rewards(weights, batch.reward),
                next_observation=self.features(weights, batch.next_observation),
                mask=self.observations.mask(batch.observation),
                next_mask=self.observations.mask(batch.next_observation),
            )
            return update(shared, batch, inputs[1], ctx)

        return self.repeat(step, shared, (drawn, self.update_noise(ctx, self.draw_shape)))

    def with_log_statistics(self, shared: AgentState, logged: Logged, ctx: Context) -> AgentState:
        """Adds a step's draw to the normalisers, until they have counted the log's size."""
        before = normalizers.widen(shared.weights.state, logged.returns)
        after = normalizers.add_returns(before, logged.returns)
        after = self.add_observations(after, flatten(flatten(logged.transitions.observation)))
        a_step = self.config.replay.updates * self.config.minibatch_size
        is_counted = ctx.step < logged.size[0] / a_step
        return with_state(shared, optax.tree.where(is_counted, after, before))

    @property
    def draw_shape(self) -> tuple[int, int]:
        """U and M."""
        return self.config.replay.updates, self.config.minibatch_size // self.config.batch_size

    def _drawn(self, sample: Callable[..., Batch], buffer: Buffer, ctx: Context) -> Batch:
        draw = jax.vmap(functools.partial(sample, step=ctx.step, shape=self.draw_shape))
        return by_update(draw(buffer, row_keys(ctx, SAMPLING)))

    def _chosen(self, share: Any, stream: int, ctx: Context) -> jax.Array:
        """Flags [U, N] that are true with a chance of `share`."""

        def of_row(key: jax.Array) -> jax.Array:
            return jax.random.uniform(jax.random.fold_in(key, stream), self.draw_shape) < share

        return by_update(jax.vmap(of_row)(row_keys(ctx, SAMPLING)))

    def _in_hindsight(self, goals: Goals, drawn: Batch, buffer: Buffer, ctx: Context) -> Batch:
        later = self._drawn(buffers.sample_later, buffer, ctx).next_observation[goals.achieved]
        is_chosen = self._chosen(goals.share, _RELABELLING, ctx)
        relabelled = goals.relabelled(*flatten((drawn, later, is_chosen)))
        return jax.tree.map(lambda new, old: new.reshape(old.shape), relabelled, drawn)

    def _from_log(self, logged: Logged, ctx: Context) -> tuple[Batch, jax.Array]:
        """The log's transitions [U, N, ...], and which of them take the place of the buffer's.

        Until `replay.start`, all do. Then the log has its share of all transitions, up to half.
        """
        size = logged.size[0]
        played = (ctx.step + 1.0) * rollout_size(self.config)
        stored = jnp.minimum(played, self.config.replay.capacity)
        share = jnp.minimum(size / (size + stored), _MOST_LOGGED_SHARE)
        share = jnp.where(ctx.step + 1 < self._first_step, 1, share)
        return by_update(logged.transitions), self._chosen(share, _MIXING, ctx)

    def _minibatch(self, sources: tuple[Batch, Any]) -> Batch:
        """Makes transitions [N, ...] from one update's draw of the buffer, and of any log."""
        drawn, from_log = sources
        layout = self.observations.blank(1), self.observations.stacks
        batch = drawn._replace(
            observation=buffers.reshaped(drawn.observation, *layout),
            next_observation=buffers.reshaped(drawn.next_observation, *layout),
        )
        if from_log is None:
            return batch
        logged, is_chosen = from_log
        return jax.vmap(optax.tree.where)(is_chosen, logged, batch)

    @property
    def _first_step(self) -> int:
        return math.ceil(self.config.replay.start / rollout_size(self.config))


def has_log(config: Any) -> bool:
    """Whether an agent's config names a log."""
    return bool(config.get("data", {}).get("path"))


def by_update(tree: PyTree) -> PyTree:
    """Maps arrays [B, U, M, ...] to [U, N, ...]."""
    return jax.vmap(flatten, in_axes=1)(tree)
