"""The worlds of PettingZoo's games."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from haiku_models.errors import UsageError, require
from haiku_models.rl import observations
from haiku_models.rl.envs import drawing, hosted, hosted_games, world
from haiku_models.rl.envs.episodes import Player, RandomPlayer
from haiku_models.rl.envs.hosted_world import HostedWorld
from haiku_models.rl.envs.pettingzoo import AtOnce, Game, InTurns
from haiku_models.rl.envs.sources import Source
from haiku_models.rl.opponents import Opponent


def open_world(source: Source, example: Game, config: ConfigDict, info_keys: Sequence[str]) -> Any:
    """Returns the world for either kind of game."""
    cls: Any = AtOnceWorld if isinstance(example, AtOnce) else InTurnsWorld
    return cls(source, example, config, info_keys)


class AtOnceWorld(HostedWorld):
    """Players who act at once. Each is a row of the batch."""

    ENVIRONMENTS = hosted_games.GamesAtOnce

    def __init__(self, source: Source, example: AtOnce, config: ConfigDict, *more: Any) -> None:
        super().__init__(source, example, config, *more)
        self.players = len(example.names)
        self.state_size = example.state_size
        self._has_masks = example.has_given_mask
        expected = f"a multiple of the game's {self.players} players, as each is a row"
        require(config.batch_size % self.players == 0, "batch_size", expected, config.batch_size)

    def masks(self) -> world.Masks:
        return world.Masks(self._has_masks, self._has_masks)

    def mask_actions(self) -> None:
        self.is_masked = True

    def episode(self, new_policy: Callable[[], drawing.Policy], seed: int) -> drawing.Frames:
        policies = [new_policy() for _ in range(self.players)]

        def act(observation: Any) -> np.ndarray:
            parts = hosted_games.player_parts(observation, self._dtypes)
            return np.stack([each([x[i] for x in parts]) for i, each in enumerate(policies)])

        return drawing.hosted_episode(self._source, self._options, act, seed)

    @property
    def _dtypes(self) -> list[np.dtype]:
        layout = observations.layout(self.observation_space, self.is_masked)
        return [dtype for dtype, _ in layout]

    def _make(self, *args: Any, **kwargs: Any) -> Any:
        games: Any = super()._make(*args, **kwargs)
        games.dtypes = self._dtypes
        return games


class InTurnsWorld(HostedWorld):
    """Players who take turns. A row of the batch is one seat of a game."""

    ENVIRONMENTS = hosted_games.GamesInTurns
    takes_turns = True

    def __init__(self, source: Source, example: InTurns, config: ConfigDict, *more: Any) -> None:
        super().__init__(source, example, config, *more)
        if source.max_steps or config.model.get("memory") not in (None, "none"):
            raise UsageError(
                f"{source.name}: where PettingZoo's players take turns, env.max_steps and "
                "model.memory are not supported. Unset them; the game's arguments can limit it."
            )
        self._moves: Any = functools.cache(
            lambda player: jax.jit(functools.partial(self._move, player))
        )

    def episode(self, new_policy: Callable[[], drawing.Policy], seed: int) -> drawing.Frames:
        policy = new_policy()
        reply = self._replies(None, None, seed)
        moves = iter(np.arange(drawing.MAX_FRAMES, dtype=np.uint32)[:, None])

        def act(observation: Any) -> Any:
            (is_opponent, _), *parts = observation
            return reply([x[None] for x in parts], next(moves))[0] if is_opponent else policy(parts)

        return drawing.hosted_episode(self._source, self._options, act, seed)

    def _replies(self, player: Player | None, rival: Any, seed: int) -> hosted.Reply:
        moves = self._moves(None if rival is None else player)
        return functools.partial(moves, jax.device_put(rival), seed)

    def _move(self, player: Player | None, rival: Any, seed: int, *arguments: Any) -> jax.Array:
        at_random = RandomPlayer(self._actions, self.is_masked)
        opponent = Opponent(player or at_random, rival, at_random)
        return opponent.moves(jax.random.key(seed), *arguments)
