"""Learning from a replay buffer, in which each environment stores its past rollouts.

An observation is stored once, as it is also the previous step's next observation. A rollout has a
few spare places for next observations that no step starts from: the rollout's last, and the last of
each episode. For stacked frames, an observation holds only its frames' places in a pool.

Axes: B environments on one device, R rollouts that each stores, T steps of a rollout, P places for
its observations, U updates, N transitions of a minibatch on one device.
"""

import abc
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.errors import UsageError
from haiku_models.hardware import backends
from haiku_models.rl.agent import SAMPLING, Agent, AgentState, flatten, row_keys
from haiku_models.rl.envs import pictures
from haiku_models.rl.envs.spaces import Observation
from haiku_models.rl.transitions import Transitions
from haiku_models.training.state import Context, Metrics, PyTree

_ALWAYS_ALLOWED = 8 * 2**30
_STEPS_PER_SPARE_PLACE = 8
_SMALL_BYTES = 64  # Observations up to this size get a spare place at every step.


class Pooled(NamedTuple):
    """One stacked part of a rollout."""

    pool: jax.Array  # [P, F]
    places: jax.Array  # [T, K]
    next_places: jax.Array  # [T, K], of no use where an episode terminated
    steps: jax.Array  # how many of the steps, from the first, the pool has room for


def pool_frames(current: jax.Array, following: jax.Array, terminated: jax.Array) -> Pooled:
    """Pools the observations [T, K, F] of a rollout, and their next observations.

    Frames are matched by content, so what is read back is exact however a new stack is padded.
    T is the rollout's steps, K a stack's frames, and F the numbers of a frame.

    The pool has a place for each step's new frame, for two whole stacks, and one in 8 to spare.
    An episode takes a spare place if truncated, and another if its stack is padded with zeros.
    """
    length, depth, _ = current.shape
    size = length + 2 * depth + math.ceil(length / _STEPS_PER_SPARE_PLACE)
    # Each stack is compared with the one before it in current[0], following[0], current[1], ...
    previous = jnp.roll(following, 1, axis=0)
    continues = (current == previous).all(axis=(1, 2)) & ~jnp.roll(terminated, 1)
    continues = continues.at[0].set(False)
    has_moved_up = (following[:, :-1] == current[:, 1:]).all(axis=(1, 2))
    repeats = jnp.pad((current[:, 1:] == current[:, :-1]).all(axis=2), [(0, 0), (1, 0)])  # [T, K]
    is_newest = (jnp.arange(depth) == depth - 1)[None]
    current_is_new = ~continues[:, None] & ~repeats
    next_is_new = ~terminated[:, None] & (is_newest | ~has_moved_up[:, None])
    is_new = jnp.stack([current_is_new, next_is_new], axis=1)  # [T, 2, K]
    fresh = jnp.cumsum(is_new).reshape(is_new.shape) - 1  # A repeated frame gets the one before.

    def one_step(before: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        step_fresh, goes_on, is_new = step
        places = jnp.where(goes_on, before, step_fresh[0])
        after = jnp.where(is_new, step_fresh[1], jnp.roll(places, -1))
        return after, jnp.stack([places, after])

    _, places = jax.lax.scan(one_step, fresh[0, 0], (fresh, continues, next_is_new))
    (sources,) = jnp.nonzero(is_new.reshape(-1), size=size, fill_value=0)
    steps, which, frames = jnp.unravel_index(sources, is_new.shape)
    pool = jnp.where(which[:, None] == 0, current[steps, frames], following[steps, frames])
    places = jnp.minimum(places, size - 1).astype(jnp.int32)
    return Pooled(pool, places[:, 0], places[:, 1], jnp.sum(fresh[:, 1, -1] < size))


class Batch(NamedTuple):
    """Transitions, [N, ...] in a minibatch. Where `terminated`, do not use `next_observation`."""

    observation: Any
    action: jax.Array
    reward: jax.Array
    next_observation: Any
    terminated: jax.Array
    next_mask: jax.Array | None = None  # the legal choices in `next_observation`


class Buffer(NamedTuple):
    """Rollouts as they are kept: `observations` [B, R, P, ...], and the others [B, R, T, ...]."""

    observations: Any
    place: jax.Array
    next_place: jax.Array
    action: jax.Array
    reward: jax.Array
    terminated: jax.Array
    pools: Any = None  # by the index of a stacked part, its frames [B, R, places, ...]


Stacks = Sequence[pictures.Stack | None]


def packed(rollout: Batch, ended: jax.Array) -> Buffer:
    """Packs one rollout [T, ...], given the steps [T] after which an episode begins anew.

    If the spare places are too few, truncated episodes get them first, as those bootstrap from
    their last observation. A truncated step that gets no place is replaced by the step before.
    """
    length = len(ended)
    steps = jnp.arange(length)
    is_small = _bytes_of(rollout.observation) <= length * _SMALL_BYTES
    spare = length if is_small else min(1 + math.ceil(length / _STEPS_PER_SPARE_PLACE), length)
    priority = jnp.select([steps == length - 1, ended & ~rollout.terminated, ended], [3, 2, 1])
    chosen = jnp.argsort(-priority, stable=True)[:spare]
    next_place = (steps + 1).at[chosen].set(length + jnp.arange(spare))
    is_lost = (priority == 2) & (next_place < length)
    kept = jax.lax.cummax(jnp.where(is_lost, 0, steps))
    dtype = np.min_scalar_type(length + spare)
    observations = jax.tree.map(
        lambda current, following: jnp.concatenate([current, following[chosen]]),
        rollout.observation,
        rollout.next_observation,
    )
    others = rollout.action, rollout.reward, rollout.terminated
    places = kept.astype(dtype), next_place[kept].astype(dtype)
    return Buffer(observations, *places, *(array[kept] for array in others))


def with_pools(rollout: Batch, ended: jax.Array, stacks: Stacks) -> Buffer:
    """As `packed`, with each stacked frame once. Steps that find no room are replaced by others."""
    current = list(rollout.observation)
    following = list(rollout.next_observation)
    pools = {}
    steps = jnp.asarray(len(ended))
    for index, stack in enumerate(stacks):
        if stack is not None:
            before, after = (pictures.as_frames(x[index], stack) for x in (current, following))
            pooled = pool_frames(before, after, rollout.terminated)
            pools[index] = pooled.pool
            current[index] = pooled.places
            following[index] = pooled.next_places
            steps = jnp.minimum(steps, pooled.steps)
    if not pools:
        return packed(rollout, ended)
    kept = jnp.arange(len(ended)) % steps
    rollout = rollout._replace(observation=current, next_observation=following)
    rollout = jax.tree.map(lambda array: array[kept], rollout)
    return packed(rollout, ended[kept] | (kept == steps - 1))._replace(pools=pools)


def store(buffer: Buffer, rollout: Transitions, step: jax.Array, stacks: Stacks) -> Buffer:
    """Writes step number `step`'s rollout over the oldest."""
    pack = functools.partial(with_pools, stacks=stacks)
    new = jax.vmap(pack)(Batch(*rollout[:5]), rollout.terminated | rollout.truncated)
    index = step % buffer.reward.shape[1]
    return jax.tree.map(
        lambda old, array: jax.lax.dynamic_update_index_in_dim(old, array, index, axis=1),
        buffer,
        new,
    )


def sample(buffer: Buffer, keys: jax.Array, filled: jax.Array, shape: tuple[int, int]) -> Batch:
    """Draws [U, N, ...] from the first `filled` steps. `shape` is U and an environment's share.

    A stacked part comes as its frames, [U, N, frames, the numbers of a frame].
    """

    def draw(row: Buffer, key: jax.Array) -> Batch:
        rollouts, steps = divmod(jax.random.randint(key, shape, 0, filled), row.reward.shape[1])

        def take(tree: PyTree, places: jax.Array = steps) -> PyTree:
            index = rollouts, places.astype(rollouts.dtype)
            return jax.tree.map(lambda array: array.at[index].get(mode="promise_in_bounds"), tree)

        def observation(places: jax.Array) -> PyTree:
            parts = take(row.observations, places)
            for index, pool in (row.pools or {}).items():
                where = rollouts[..., None], parts[index]
                parts[index] = pool.at[where].get(mode="promise_in_bounds")
            return parts

        return Batch(
            observation=observation(take(row.place)),
            action=take(row.action),
            reward=take(row.reward),
            next_observation=observation(take(row.next_place)),
            terminated=take(row.terminated),
        )

    return jax.vmap(flatten)(jax.vmap(draw, out_axes=1)(buffer, keys))


def _bytes_of(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def require_room(buffer: PyTree, seeds: int) -> None:
    """Refuses a buffer too large for one device, or for the host, which holds it twice to save."""
    size = seeds * _bytes_of(buffer)
    device = jax.local_devices()[0].memory_stats() or {}
    on_host = max(backends.host_memory() // 3, _ALWAYS_ALLOWED)
    limit = min(on_host, device.get("bytes_limit", math.inf))
    if size > limit:
        raise UsageError(
            f"replay.capacity: the buffer would take {size / 2**30:,.0f} GiB, and this machine has "
            f"room for {limit / 2**30:,.0f}: 8 GiB or a third of its memory, within one "
            "accelerator's. Lower it."
        )


class ReplayAgent(Agent):
    """An agent that stores each rollout, then takes `replay.updates` gradient steps."""

    IS_OFF_POLICY = True

    @abc.abstractmethod
    def update(
        self, shared: AgentState, batch: Batch, noise: PyTree, ctx: Context
    ) -> tuple[AgentState, Metrics]:
        """Takes one gradient step on a minibatch of features, for `encode`, and scaled rewards."""

    def update_noise(self, ctx: Context, shape: tuple[int, int]) -> PyTree:
        """Returns the randomness [U, N, ...] of the updates. `shape` is as for `sample`."""
        return None

    def is_filling(self, step: jax.Array) -> jax.Array:
        """Whether `step` steps are too few to learn from."""
        return step < math.ceil(self.config.replay.start / self._step_size)

    def memory(self) -> Buffer:
        length = self.config.rollout_length
        observation = self.observations.blank(length)
        flags = jnp.zeros(length, bool)
        rollout = Batch(
            observation, self.actions.blank(length), jnp.zeros(length), observation, flags
        )
        lead = self.config.batch_size, math.ceil(self.config.replay.capacity / self._step_size)
        pack = functools.partial(with_pools, stacks=self.observations.stacks)
        shapes = jax.eval_shape(pack, rollout, flags)
        return jax.tree.map(lambda like: jnp.zeros((*lead, *like.shape), like.dtype), shapes)

    def improve(
        self, shared: AgentState, buffer: Buffer, rollout: Transitions, ctx: Context
    ) -> tuple[AgentState, Buffer, Metrics]:
        config = self.config
        buffer = store(buffer, rollout, ctx.step, self.observations.stacks)
        filled = jnp.minimum(ctx.step + 1, buffer.reward.shape[1]) * config.rollout_length
        shape = config.replay.updates, config.minibatch_size // config.batch_size
        drawn = sample(buffer, row_keys(ctx, SAMPLING), filled, shape)

        def step(shared: AgentState, inputs: tuple[Batch, PyTree]) -> tuple[AgentState, Metrics]:
            batch, noise = inputs
            weights = shared.weights
            batch = batch._replace(
                observation=self.features(weights, self._stacked(batch.observation)),
                reward=self.rewards(weights, batch.reward),
                next_observation=self.features(weights, self._stacked(batch.next_observation)),
                next_mask=self.observations.mask(batch.next_observation),
            )
            return self.update(shared, batch, noise, ctx)

        learned, metrics = self.repeat(step, shared, (drawn, self.update_noise(ctx, shape)))
        # While the buffer fills, the updates are made and discarded, so every step has metrics.
        waiting = self.is_filling(ctx.step + 1)
        shared = jax.tree.map(lambda old, new: jnp.where(waiting, old, new), shared, learned)
        return shared, buffer, metrics

    def _stacked(self, drawn: Observation) -> Observation:
        """Gives the stacked parts of an observation [N, ...] their space's shapes again."""
        parts = list(drawn)
        for index, stack in enumerate(self.observations.stacks):
            if stack is not None:
                shape = self.observations.parts[index].shape
                parts[index] = pictures.from_frames(parts[index], stack, shape)
        return parts

    @property
    def _step_size(self) -> int:
        return self.config.batch_size * self.config.rollout_length
