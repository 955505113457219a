"""The other seats of a game in which players take turns, and the policies that play them.

The earlier policies are in the weights' state, so that a checkpoint can be judged against them.

Axes: B games, P seats, K earlier policies.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from haiku_models.rl.agent import Style
from haiku_models.rl.envs.episodes import Player, RandomPlayer
from haiku_models.rl.envs.spaces import Observation
from haiku_models.training.state import Context, PyTree, Weights

EARLIER = "earlier_policies"
POOL_SIZE = 8
_OPPONENTS, _MOVES = 7, 8  # the random streams after those of rl/agent.py and rl/loops.py


class Seats(NamedTuple):
    """What the opponents remember of one game."""

    carry: PyTree  # [P, ...]
    has_moved: jax.Array  # [P]

    @classmethod
    def empty(cls, player: Player, count: int) -> "Seats":
        """Returns `count` seats before the first move."""
        return cls(player.initial_carry(count), jnp.zeros(count, bool))


class Opponent(NamedTuple):
    """A `player` in some `style`, who leaves a move to `at_random` with the chance `randomness`."""

    player: Player
    style: Any
    at_random: RandomPlayer
    randomness: Any = 0.0

    def move(
        self, key: jax.Array, seats: Seats, seat: jax.Array, observation: Observation
    ) -> tuple[jax.Array, Seats]:
        """Returns the environment's action for one `seat` of one game."""
        for_time, for_chance = jax.random.split(key)
        time = jax.random.bits(for_time, dtype=jnp.uint32)
        carry, has_moved = jax.tree.map(lambda array: array[seat][None], seats)
        given = [part[None] for part in observation], ~has_moved, time
        chosen, carry = self.player.play(self.style, carry, *given)
        random, _ = self.at_random.play(None, None, *given)
        action = jnp.where(jax.random.uniform(for_chance) < self.randomness, random, chosen)
        moved = Seats(carry, jnp.ones(1, bool))
        return action[0], jax.tree.map(lambda old, new: old.at[seat].set(new[0]), seats, moved)

    def moves(self, key: jax.Array, observation: Observation, numbers: jax.Array) -> jax.Array:
        """Returns actions [B, ...], with no memory. `numbers` [B] tell a game's moves apart."""
        stream = jax.random.fold_in(key, _MOVES)

        def of_game(row: jax.Array, number: jax.Array, observation: Observation) -> jax.Array:
            folded = jax.random.fold_in(jax.random.fold_in(stream, row), number)
            return self.move(folded, Seats.empty(self.player, 1), jnp.int32(0), observation)[0]

        return jax.vmap(of_game)(jnp.arange(len(numbers)), numbers, observation)


def with_pool(weights: Weights) -> Weights:
    """Adds K copies of the weights, of which the first counts as an earlier policy."""
    copies = jax.tree.map(lambda array: jnp.stack([array] * POOL_SIZE), weights._asdict())
    return weights._replace(state=weights.state | {EARLIER: copies | {"count": jnp.int32(1)}})


def add_to_pool(weights: Weights, before: Weights, ctx: Context) -> Weights:
    """Adds the weights `before` this step to the pool, K - 1 times in the schedule.

    A run that is made longer replaces the oldest policy.
    """
    pool = weights.state[EARLIER]
    period = jnp.ceil(ctx.hyper["decay_steps"] / POOL_SIZE).astype(jnp.int32).clip(1)
    is_due = (ctx.step > 0) & (ctx.step % period == 0)
    slot = pool["count"] % POOL_SIZE
    copies = jax.tree.map(
        lambda old, new: old.at[slot].set(jnp.where(is_due, new, old[slot])),
        _copies(weights),
        _without_pool(before),
    )
    pool = copies._asdict() | {"count": pool["count"] + is_due}
    return weights._replace(state=weights.state | {EARLIER: pool})


def pool_size(weights: Weights) -> jax.Array:
    """How many earlier policies there are."""
    return jnp.minimum(weights.state[EARLIER]["count"], POOL_SIZE)


def earlier(weights: Weights, index: Any) -> Weights:
    """Returns one of the earlier policies."""
    return jax.tree.map(lambda array: array[index], _copies(weights))


def for_rollout(env: Any, weights: Weights, key: jax.Array, hyper: Any) -> tuple[Style, float]:
    """Chooses the opponents' style and randomness for the rollout of a step's `key`."""
    for_kind, for_index = jax.random.split(jax.random.fold_in(key, _OPPONENTS))
    is_earlier = jax.random.uniform(for_kind) < (env.get("earlier_opponents") or 0)
    old = earlier(weights, jax.random.randint(for_index, (), 0, pool_size(weights)))
    chosen = jax.tree.map(lambda *pair: jnp.where(is_earlier, *pair), old, _without_pool(weights))
    return Style(chosen, True, 0, hyper), env.get("random_replies") or 0.0


def _copies(weights: Weights) -> Weights:
    pool = weights.state[EARLIER]
    return Weights(pool["params"], pool.get("state", {}))  # A checkpoint stores no empty dict.


def _without_pool(weights: Weights) -> Weights:
    return weights._replace(state={k: v for k, v in weights.state.items() if k != EARLIER})
