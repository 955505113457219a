"""Learning from a replay buffer, in which each environment stores its past rollouts.

A small part of an observation is stored twice: as a step's observation, and as the next observation
of the step before. A large or stacked part is cut into frames, which are stored once in a ring. A
rollout takes as much of the ring as its frames need, so no transition is left out. Where episodes
are very short, the ring is full before `replay.capacity` is reached, and the oldest rollouts go.

Axes: B environments on one device, R rollouts that each stores, T steps of a rollout, K frames of a
stack, F numbers of a frame, P places of a ring, U updates, N transitions of a device's minibatch.
"""

import abc
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from haiku_models.errors import UsageError
from haiku_models.hardware import backends
from haiku_models.rl.agent import SAMPLING, Agent, AgentState, flatten, row_keys
from haiku_models.rl.envs import pictures
from haiku_models.rl.envs.spaces import Observation
from haiku_models.rl.transitions import Transitions
from haiku_models.training.state import Context, Metrics, PyTree

_ALWAYS_ALLOWED = 8 * 2**30
_STEPS_PER_SPARE_PLACE = 8
_SMALL_BYTES = 1024


class Batch(NamedTuple):
    """Transitions, [N, ...] in a minibatch. Where `terminated`, nothing follows to be valued."""

    observation: Any
    action: jax.Array
    reward: jax.Array
    next_observation: Any
    terminated: jax.Array
    next_mask: jax.Array | None = None  # the legal choices in `next_observation`


class Ring(NamedTuple):
    """One environment's frames of one part. Each rollout's follow those of the rollout before."""

    frames: jax.Array  # [P, F]
    counts: jax.Array  # [R], how many places each rollout takes
    ends: jax.Array  # [R], the place after each rollout's last


class Buffer(NamedTuple):
    """One environment's past rollouts. In the training state, each array is [B, ...]."""

    transitions: Batch  # [R, T, ...]. For a part that has a ring, the frames' places [R, T, K].
    rings: dict[int, Ring]  # by the index of the part


Stacks = Sequence[pictures.Stack | None]


def empty_buffer(rollout: Batch, stacks: Stacks, count: int) -> Buffer:
    """Returns a buffer for `count` rollouts that are like this one, [T, ...]."""
    length = len(rollout.reward)
    parts = list(rollout.observation)
    rings = {}
    for index, stack in _ringed_parts(rollout.observation, stacks).items():
        _, depth, size = pictures.as_frames(parts[index], stack).shape
        most = 2 * depth * length
        usual = min(length + 2 * depth + math.ceil(length / _STEPS_PER_SPARE_PLACE), most)
        frames = jnp.zeros((max(count * usual, most), size), parts[index].dtype)
        rings[index] = Ring(frames, jnp.zeros(count, jnp.int32), jnp.zeros(count, jnp.int32))
        parts[index] = jnp.zeros((length, depth), jnp.int32)
    stored = rollout._replace(observation=parts, next_observation=parts)
    return Buffer(jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), stored), rings)


def store(buffer: Buffer, rollout: Batch, step: jax.Array, stacks: Stacks) -> Buffer:
    """Writes step number `step`'s rollout [T, ...] over the oldest."""
    count = len(buffer.transitions.reward)
    slot = step % count
    current = list(rollout.observation)
    following = list(rollout.next_observation)
    rings = {}
    for index, stack in _ringed_parts(current, stacks).items():
        ring = buffer.rings[index]
        pair = [pictures.as_frames(parts[index], stack) for parts in (current, following)]
        frames = jnp.stack(pair, axis=1)  # [T, 2, K, F]
        is_new, numbers = _numbered_frames(frames)
        size = len(ring.frames)
        start = ring.ends[(step - 1) % count]
        places = (start + numbers) % size
        new_count = is_new.sum(dtype=jnp.int32)
        rings[index] = Ring(
            ring.frames.at[jnp.where(is_new, places, size)].set(frames, mode="drop"),
            ring.counts.at[slot].set(new_count),
            ring.ends.at[slot].set((start + new_count) % size),
        )
        current[index] = places[:, 0]
        following[index] = places[:, 1]
    transitions = jax.tree.map(
        lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new, slot, axis=0),
        buffer.transitions,
        rollout._replace(observation=current, next_observation=following),
    )
    return Buffer(transitions, rings)


def sample(buffer: Buffer, key: jax.Array, step: jax.Array, shape: tuple[int, int]) -> Batch:
    """Draws transitions [*shape, ...] uniformly, once the rollout of `step` is stored.

    A part that has a ring comes as its frames, [*shape, K, F].
    """
    count, length = buffer.transitions.reward.shape
    kept = jnp.minimum(step + 1, count)
    for ring in buffer.rings.values():  # Newer rollouts may have written over an old one's frames.
        newest_first = jnp.roll(ring.counts, -(step + 1))[::-1]
        has_room = jnp.cumsum(newest_first) <= len(ring.frames)
        kept = jnp.minimum(kept, has_room.sum(dtype=kept.dtype))
    oldest = jnp.where(kept < count, step + 1 - kept, 0)
    offsets, steps = divmod(jax.random.randint(key, shape, 0, kept * length), length)
    index = (oldest + offsets) % count, steps
    batch = jax.tree.map(lambda x: x.at[index].get(mode="promise_in_bounds"), buffer.transitions)
    for parts in (batch.observation, batch.next_observation):
        for part, ring in buffer.rings.items():
            parts[part] = ring.frames.at[parts[part]].get(mode="promise_in_bounds")
    return batch


def _ringed_parts(observation: Observation, stacks: Stacks) -> dict[int, pictures.Stack]:
    """By index, the stack of each part [T, ...] that has a ring. A large part is a stack of one."""
    return {
        index: stack or pictures.Stack(axis=0, frames=1)
        for index, (part, stack) in enumerate(itertools.zip_longest(observation, stacks))
        if stack or _bytes_of(part) > len(part) * _SMALL_BYTES
    }


def _numbered_frames(frames: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Numbers the distinct frames among a rollout's observations and next ones, [T, 2, K, F].

    Returns which frames [T, 2, K] are new, and each frame's number. Frames are matched by content,
    so what is read back is exact however an episode's first stack is padded.
    """
    current, following = frames[:, 0], frames[:, 1]
    depth = current.shape[1]
    # Each stack is compared with the one before it in current[0], following[0], current[1], ...
    continues = jnp.pad((current[1:] == following[:-1]).all(axis=(1, 2)), (1, 0))
    has_moved_up = (following[:, :-1] == current[:, 1:]).all(axis=(1, 2))
    repeats = jnp.pad((current[:, 1:] == current[:, :-1]).all(axis=2), [(0, 0), (1, 0)])  # [T, K]
    is_newest = (jnp.arange(depth) == depth - 1)[None]
    next_is_new = is_newest | ~has_moved_up[:, None]
    is_new = jnp.stack([~continues[:, None] & ~repeats, next_is_new], axis=1)
    # A repeated frame gets the number of the frame before.
    fresh = jnp.cumsum(is_new, dtype=jnp.int32).reshape(is_new.shape) - 1

    def one_step(before: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        step_fresh, goes_on, is_new = step
        numbers = jnp.where(goes_on, before, step_fresh[0])
        after = jnp.where(is_new, step_fresh[1], jnp.roll(numbers, -1))
        return after, jnp.stack([numbers, after])

    return is_new, jax.lax.scan(one_step, fresh[0, 0], (fresh, continues, next_is_new))[1]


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
        """Returns the randomness [U, N, ...] of the updates. `shape` is U and one row's share."""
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
        count = math.ceil(self.config.replay.capacity / self._step_size)
        shapes = jax.eval_shape(lambda: empty_buffer(rollout, self.observations.stacks, count))
        return jax.tree.map(
            lambda x: jnp.zeros((self.config.batch_size, *x.shape), x.dtype), shapes
        )

    def improve(
        self, shared: AgentState, buffer: Buffer, rollout: Transitions, ctx: Context
    ) -> tuple[AgentState, Buffer, Metrics]:
        config = self.config
        store_one = functools.partial(store, step=ctx.step, stacks=self.observations.stacks)
        buffer = jax.vmap(store_one)(buffer, Batch(*rollout[:5]))
        shape = config.replay.updates, config.minibatch_size // config.batch_size
        draw = jax.vmap(functools.partial(sample, step=ctx.step, shape=shape), out_axes=1)
        drawn = jax.vmap(flatten)(draw(buffer, row_keys(ctx, SAMPLING)))

        def step(shared: AgentState, inputs: tuple[Batch, PyTree]) -> tuple[AgentState, Metrics]:
            batch, noise = inputs
            weights = shared.weights
            following = self._reshaped(batch.next_observation)
            batch = batch._replace(
                observation=self.features(weights, self._reshaped(batch.observation)),
                reward=self.rewards(weights, batch.reward),
                next_observation=self.features(weights, following),
                next_mask=self.observations.mask(following),
            )
            return self.update(shared, batch, noise, ctx)

        learned, metrics = self.repeat(step, shared, (drawn, self.update_noise(ctx, shape)))
        # While the buffer fills, the updates are made and discarded, so every step has metrics.
        waiting = self.is_filling(ctx.step + 1)
        shared = jax.tree.map(lambda old, new: jnp.where(waiting, old, new), shared, learned)
        return shared, buffer, metrics

    def _reshaped(self, drawn: Observation) -> Observation:
        """Gives the parts of an observation [N, ...] that came as frames their shapes again."""
        parts = list(drawn)
        blank = self.observations.blank(1)
        for index, stack in _ringed_parts(blank, self.observations.stacks).items():
            parts[index] = pictures.from_frames(parts[index], stack, blank[index].shape[1:])
        return parts

    @property
    def _step_size(self) -> int:
        return self.config.batch_size * self.config.rollout_length
