"""Learning from a replay memory, which each environment keeps of its own past.

An observation is kept once, as it is also the one that follows the step before. A rollout has a few
spare places for those that are not: its last, and the last of each episode that ends in it. Of
stacked frames, an observation holds only the places of its frames in the rollout's pool.

Axes: B environments on one device, R rollouts that each remembers, T steps of a rollout, P places
for its observations, U updates, N transitions of a minibatch on one device.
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

_STEPS_PER_SPARE_PLACE = 8


class Pooled(NamedTuple):
    """One stacked part of a rollout."""

    pool: jax.Array  # [P, F]
    places: jax.Array  # [T, K]
    next_places: jax.Array  # [T, K], of no use where an episode terminated
    steps: jax.Array  # how many of the steps, from the first, the pool has room for


def pool_frames(own: jax.Array, following: jax.Array, terminated: jax.Array) -> Pooled:
    """Pools the observations [T, K, F] of a rollout, and those that followed them.

    Frames are matched by content, so what is read back is exact however a new stack is padded.
    T is the rollout's steps, K a stack's frames, and F the numbers of a frame.

    The pool has a place for each step's new frame, for two whole stacks, and one in 8 to spare.
    An episode takes a spare one if it is cut short, and one if its stack is padded with zeros.
    """
    length, depth, _ = own.shape
    size = length + 2 * depth + math.ceil(length / _STEPS_PER_SPARE_PLACE)
    # Each stack is compared with the one before it in own[0], following[0], own[1], ...
    previous = jnp.roll(following, 1, axis=0)
    continues = (own == previous).all(axis=(1, 2)) & ~jnp.roll(terminated, 1)
    continues = continues.at[0].set(False)
    has_moved_up = (following[:, :-1] == own[:, 1:]).all(axis=(1, 2))
    repeats = jnp.pad((own[:, 1:] == own[:, :-1]).all(axis=2), [(0, 0), (1, 0)])  # [T, K]
    is_newest = (jnp.arange(depth) == depth - 1)[None]
    own_is_new = ~continues[:, None] & ~repeats
    next_is_new = ~terminated[:, None] & (is_newest | ~has_moved_up[:, None])
    is_new = jnp.stack([own_is_new, next_is_new], axis=1)  # [T, 2, K]
    fresh = jnp.cumsum(is_new).reshape(is_new.shape) - 1  # A repeated frame gets the one before.

    def one_step(before: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        own_fresh, goes_on, is_new = step
        places = jnp.where(goes_on, before, own_fresh[0])
        after = jnp.where(is_new, own_fresh[1], jnp.roll(places, -1))
        return after, jnp.stack([places, after])

    _, places = jax.lax.scan(one_step, fresh[0, 0], (fresh, continues, next_is_new))
    (sources,) = jnp.nonzero(is_new.reshape(-1), size=size, fill_value=0)
    steps, which, frames = jnp.unravel_index(sources, is_new.shape)
    pool = jnp.where(which[:, None] == 0, own[steps, frames], following[steps, frames])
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

    If the spare places are too few, they go to truncated episodes, whose last observation has a
    value. A truncated step that gets none is replaced by the step before it.
    """
    length = len(ended)
    steps = jnp.arange(length)
    spare = min(1 + math.ceil(length / _STEPS_PER_SPARE_PLACE), length)
    if (
        sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(rollout.observation))
        <= length * _SMALL_BYTES
    ):
        spare = length
    need = jnp.select([steps == length - 1, ended & ~rollout.terminated, ended], [3, 2, 1])
    chosen = jnp.argsort(-need, stable=True)[:spare]
    next_place = (steps + 1).at[chosen].set(length + jnp.arange(spare))
    is_lost = (need == 2) & (next_place < length)
    kept = jax.lax.cummax(jnp.where(is_lost, 0, steps))
    dtype = np.min_scalar_type(length + spare)
    observations = jax.tree.map(
        lambda own, following: jnp.concatenate([own, following[chosen]]),
        rollout.observation,
        rollout.next_observation,
    )
    others = rollout.action, rollout.reward, rollout.terminated
    places = kept.astype(dtype), next_place[kept].astype(dtype)
    return Buffer(observations, *places, *(array[kept] for array in others))


def with_pools(rollout: Batch, ended: jax.Array, stacks: Stacks) -> Buffer:
    """As `packed`, with each stacked frame once. Steps that find no room are replaced by others."""
    own = list(rollout.observation)
    following = list(rollout.next_observation)
    pools = {}
    steps = jnp.asarray(len(ended))
    for index, stack in enumerate(stacks):
        if stack is not None:
            before, after = (pictures.as_frames(x[index], stack) for x in (own, following))
            found = pool_frames(before, after, rollout.terminated)
            pools[index] = found.pool
            own[index] = found.places
            following[index] = found.next_places
            steps = jnp.minimum(steps, found.steps)
    if not pools:
        return packed(rollout, ended)
    kept = jnp.arange(len(ended)) % steps
    rollout = rollout._replace(observation=own, next_observation=following)
    rollout = jax.tree.map(lambda array: array[kept], rollout)
    return packed(rollout, ended[kept] | (kept == steps - 1))._replace(pools=pools)


def store(buffer: Buffer, seen: Transitions, step: jax.Array, stacks: Stacks = ()) -> Buffer:
    """Writes step number `step`'s rollout over the oldest."""
    pack = functools.partial(with_pools, stacks=stacks)
    new = jax.vmap(pack)(Batch(*seen[:5]), seen.terminated | seen.truncated)
    index = step % buffer.reward.shape[1]
    return jax.tree.map(
        lambda old, own: jax.lax.dynamic_update_index_in_dim(old, own, index, axis=1), buffer, new
    )


def sample(buffer: Buffer, keys: jax.Array, filled: jax.Array, shape: tuple[int, int]) -> Batch:
    """Draws [U, N, ...] from the first `filled` steps. `shape` is U and an environment's share.

    A stacked part comes as its frames, [U, N, frames, the numbers of one].
    """

    def draw(own: Buffer, key: jax.Array) -> Batch:
        rollouts, steps = divmod(jax.random.randint(key, shape, 0, filled), own.reward.shape[1])

        def take(tree: PyTree, places: jax.Array = steps) -> PyTree:
            index = rollouts, places.astype(rollouts.dtype)
            return jax.tree.map(lambda array: array.at[index].get(mode="promise_in_bounds"), tree)

        def observation(places: jax.Array) -> PyTree:
            parts = take(own.observations, places)
            for index, pool in (own.pools or {}).items():
                where = rollouts[..., None], parts[index]
                parts[index] = pool.at[where].get(mode="promise_in_bounds")
            return parts

        return Batch(
            observation=observation(take(own.place)),
            action=take(own.action),
            reward=take(own.reward),
            next_observation=observation(take(own.next_place)),
            terminated=take(own.terminated),
        )

    return jax.vmap(flatten)(jax.vmap(draw, out_axes=1)(buffer, keys))


def require_room(memory: PyTree, seeds: int) -> None:
    """It is made on one device, and the host holds it twice over while it is saved."""
    size = seeds * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(memory))
    device = jax.local_devices()[0].memory_stats() or {}
    on_host = max(backends.host_memory() // 3, _ALWAYS_ALLOWED)
    limit = min(on_host, device.get("bytes_limit", math.inf))
    if size > limit:
        raise UsageError(
            f"replay.capacity: the memory would take {size / 2**30:,.0f} GiB, and this machine has "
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
        self, shared: AgentState, memory: Buffer, seen: Transitions, ctx: Context
    ) -> tuple[AgentState, Buffer, Metrics]:
        config = self.config
        memory = store(memory, seen, ctx.step, self.observations.stacks)
        filled = jnp.minimum(ctx.step + 1, memory.reward.shape[1]) * config.rollout_length
        shape = config.replay.updates, config.minibatch_size // config.batch_size
        drawn = sample(memory, row_keys(ctx, SAMPLING), filled, shape)

        def one(shared: AgentState, given: tuple[Batch, PyTree]) -> tuple[AgentState, Metrics]:
            batch, noise = given
            weights = shared.weights
            batch = batch._replace(
                observation=self.features(weights, self._stacked(batch.observation)),
                reward=self.rewards(weights, batch.reward),
                next_observation=self.features(weights, self._stacked(batch.next_observation)),
                next_mask=self.observations.mask(batch.next_observation),
            )
            return self.update(shared, batch, noise, ctx)

        learned, metrics = self.repeat(one, shared, (drawn, self.update_noise(ctx, shape)))
        # While the memory fills, the updates are made and discarded, so every step has metrics.
        waiting = self.is_filling(ctx.step + 1)
        shared = jax.tree.map(lambda old, new: jnp.where(waiting, old, new), shared, learned)
        return shared, memory, metrics

    def _stacked(self, drawn: Observation) -> Observation:
        """Gives the stacked parts of an observation [N, ...] their own shapes again."""
        parts = list(drawn)
        for index, stack in enumerate(self.observations.stacks):
            if stack is not None:
                shape = self.observations.parts[index].shape
                parts[index] = pictures.from_frames(parts[index], stack, shape)
        return parts

    @property
    def _step_size(self) -> int:
        return self.config.batch_size * self.config.rollout_length
