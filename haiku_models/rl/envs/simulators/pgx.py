"""pgx's games, one move at a time, as the player in one seat sees them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pgx

from haiku_models.errors import UsageError
from haiku_models.rl.envs.containers import gym_spaces
from haiku_models.rl.envs.simulators import adapter


def load(env_id: str, kwargs: dict[str, Any]) -> "Adapter":
    """pgx's registered games take no arguments."""
    if kwargs:
        raise UsageError(
            f"env.kwargs: pgx:{env_id} takes none. Make the game in a function, and name that as "
            "FILE.py:NAME."
        )
    return Adapter(
        adapter.registered("pgx", env_id, pgx.available_envs(), lambda: pgx.make(env_id))
    )


class State(NamedTuple):
    """A game, and the learner's seat in it."""

    game: Any
    seat: jax.Array


class Adapter(adapter.Adapter):
    """An observation is for whoever moves next. A reward is the learner's, whoever has moved."""

    steps_per_reset = 4

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.num_players = env.num_players
        shapes = jax.eval_shape(env.init, jax.random.key(0))
        low, high = (0, 1) if shapes.observation.dtype == bool else (-np.inf, np.inf)
        self.observations = gym_spaces.Box(low, high, shapes.observation.shape)
        self.actions = gym_spaces.Discrete(shapes.legal_action_mask.shape[0])

    def reset_env(self, key: jax.Array, params: Any) -> tuple[jax.Array, State]:
        for_game, for_seat = jax.random.split(key)
        game = self.env.init(for_game)
        return game.observation, State(game, jax.random.randint(for_seat, (), 0, self.num_players))

    def step_env(self, key: jax.Array, state: State, action: jax.Array, params: Any) -> Any:
        game = self.env.step(state.game, action, key)
        state = State(game, state.seat)
        observation = self.env._observe(game, self.turn(state, params)[0])
        return observation, state, game.rewards[state.seat], game.terminated, {}

    def is_truncated(self, state: State, params: Any) -> jax.Array:
        return state.game.truncated

    def action_masks(self, state: State, params: Any) -> jax.Array:
        return state.game.legal_action_mask

    def turn(self, state: State, params: Any) -> tuple[jax.Array, jax.Array]:
        """The seat to move, which in a finished game is the learner's; and the learner's seat."""
        is_over = state.game.terminated | state.game.truncated
        return jnp.where(is_over, state.seat, state.game.current_player), state.seat
