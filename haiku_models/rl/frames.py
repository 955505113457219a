"""Keeping each frame of a rollout's stacked observations once, in a pool that they index.

Frames are matched by their content, so whatever an environment pads a new stack with, and even if
it is no stack at all, what is read back is what was seen.

Axes: T steps of a rollout, K frames of a stack, F numbers of a frame, P places in the pool.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

_STEPS_PER_SPARE_PLACE = 8


class Pooled(NamedTuple):
    """One stacked part of a rollout."""

    pool: jax.Array  # [P, F]
    places: jax.Array  # [T, K]
    next_places: jax.Array  # [T, K], of no use where an episode terminated
    steps: jax.Array  # how many of the steps, from the first, the pool has room for


def pooled(own: jax.Array, following: jax.Array, terminated: jax.Array) -> Pooled:
    """Pools the observations [T, K, F] of a rollout, and those that followed them.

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
