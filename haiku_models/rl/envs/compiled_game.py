"""A compiled game in which players take turns. A step is the learner's move and the replies."""

import copy
from typing import Any, Self

import jax
import jax.numpy as jnp

from haiku_models.rl.envs.compiled import CompiledEnvironment, EnvState, Outcome
from haiku_models.rl.envs.episodes import Player, RandomPlayer
from haiku_models.rl.opponents import Opponent, Seats


class CompiledGame(CompiledEnvironment):
    """The environment also has `num_players`, and `turn(state, params)` as pgx's adapter has.

    An `EnvState`'s `others` are the opponents' `Seats`, and what the learner has earned before its
    first move. Where a game ends before that move, the move has no effect, and collects the reward.
    """

    _opponent: Opponent | None = None

    def against(self, player: Player, style: Any, randomness: Any = 0.0) -> Self:
        """Returns this game with another opponent than random play."""
        game = copy.copy(self)
        game._opponent = Opponent(player, style, self._at_random, randomness)
        return game

    def with_seats_for(self, player: Player, env_states: EnvState) -> EnvState:
        """Gives games [B] that random play has begun the empty seats of another opponent."""
        count = self.environment.num_players
        seats = jax.vmap(lambda _: Seats.empty(player, count))(env_states.age)
        return env_states._replace(others=(seats, env_states.others[1]))

    def reset(self, key: jax.Array) -> EnvState:
        for_game, for_replies = jax.random.split(key)
        seats = Seats.empty(self._current_opponent.player, self.environment.num_players)
        no, nothing = jnp.bool_(False), jnp.zeros(len(self._info_keys))
        start = Outcome(super().reset(for_game), jnp.zeros(()), no, no, nothing)
        outcome, seats = self._replies(for_replies, start, seats, jnp.int32(-1))
        return outcome.env_state._replace(others=(seats, outcome.reward))

    def step(self, key: jax.Array, before: EnvState, action: jax.Array) -> Outcome:
        for_move, for_replies = jax.random.split(key)
        seats, earned = before.others
        moved = super().step(for_move, before, action)
        outcome, seats = self._replies(for_replies, moved, seats, before.age)
        after = outcome.env_state._replace(others=(seats, jnp.zeros_like(earned)))
        return outcome._replace(env_state=after, reward=outcome.reward + earned)

    @property
    def _at_random(self) -> RandomPlayer:
        return RandomPlayer(self._actions, self.mask_size > 0)

    @property
    def _current_opponent(self) -> Opponent:
        return self._opponent or Opponent(self._at_random, None, self._at_random)

    def _replies(
        self, key: jax.Array, outcome: Outcome, seats: Seats, age: jax.Array
    ) -> tuple[Outcome, Seats]:
        """Lets the opponents move until the learner's turn. Their moves do not add to the `age`."""

        def turn(outcome: Outcome) -> tuple[jax.Array, jax.Array]:
            return self.environment.turn(self.unpacked_state(outcome.env_state), self.params)

        def reply(loop_state: Any) -> Any:
            key, so_far, seats = loop_state
            key, for_choice, for_move = jax.random.split(key, 3)
            before = so_far.env_state._replace(age=age)
            opponent = self._current_opponent
            action, seats = opponent.move(for_choice, seats, turn(so_far)[0], before.observation)
            moved = CompiledEnvironment.step(self, for_move, before, action)
            return key, moved._replace(reward=so_far.reward + moved.reward), seats

        return jax.lax.while_loop(
            lambda loop_state: jnp.not_equal(*turn(loop_state[1])), reply, (key, outcome, seats)
        )[1:]
