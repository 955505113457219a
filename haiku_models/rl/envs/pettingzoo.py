"""PettingZoo's games as Gymnasium environments, so that they are stepped and resumed as those are.

rl/envs/hosted_games.py makes players' transitions of their steps. Workers use this, so no JAX.

Axes: P possible players, A choices of an action, S numbers of the whole state.
"""

import contextlib
import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from pettingzoo.utils import parallel_to_aec

from haiku_models.errors import UsageError
from haiku_models.rl.envs import containers
from haiku_models.rl.envs.containers import MASK_KEY

_PROBED_STEPS = 256


class Players(NamedTuple):
    """The first arrays of an observation of `AtOnce`. The players' parts [P, ...] follow."""

    is_playing: Any  # [P], whether each is to act next
    is_new: Any  # [P], whether that will be its first action
    reward: Any  # [P], of the step that led here
    terminated: Any  # [P]
    mask: Any  # [P, A]
    state: Any  # [S]


class Game(gymnasium.Env):
    """A game whose players all have the spaces `player_observations` and `player_actions`."""

    def __init__(self, env: Any, ignored: Sequence[str]) -> None:
        self.game = env
        self.metadata = getattr(env, "metadata", {})
        self.names = list(getattr(env, "possible_agents", ()))
        if not self.names:
            raise UsageError(f"env.name: {env} must list its possible_agents.")
        self.player_observations = containers.without(self._shared("observation"), ignored)
        self.player_actions = self._shared("action")
        self.has_given_mask = False

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()

    def _shared(self, kind: str) -> Any:
        first, *others = (getattr(self.game, f"{kind}_space")(name) for name in self.names)
        for name, space in zip(self.names[1:], others, strict=True):
            if space != first:
                raise UsageError(
                    f"env.name: the players share one policy, but {self.names[0]} has the {kind}s "
                    f"{first}, and {name} has {space}. Make them equal, as SuperSuit's "
                    "pad_observations_v0 and pad_action_space_v0 do, in a FILE.py:NAME."
                )
        return first

    def _mask(self, observation: Any, info: Any) -> np.ndarray | None:
        holders = [x for x in (info, observation) if isinstance(x, Mapping) and MASK_KEY in x]
        self.has_given_mask |= bool(holders)
        return np.hstack(holders[0][MASK_KEY]) if holders else None


class AtOnce(Game):
    """A `ParallelEnv`. An action is the players' [P, ...], and a reward is the mean of theirs."""

    TAKES_TURNS = False

    def __init__(self, env: Any, ignored: Sequence[str]) -> None:
        super().__init__(env, ignored)
        self._parts = list(containers.parts(self.player_observations))
        count = len(self.names)
        observations, infos = env.reset(seed=0)
        name = next(iter(observations))
        mask = self._mask(observations[name], infos.get(name))
        self.state_size = 0
        with contextlib.suppress(NotImplementedError, AttributeError, TypeError):  # It has none.
            state = env.state()  # A picture of the whole screen is too large for a critic's MLP.
            self.state_size = np.size(state) if np.ndim(state) in (1, 2) else 0
        shapes = [*[(count,)] * 4, (count, 0 if mask is None else len(mask)), (self.state_size,)]
        boxes: list[Any] = [spaces.Box(-np.inf, np.inf, shape) for shape in shapes]
        for _, part in self._parts:
            is_box = isinstance(part, spaces.Box)
            boxes.append(
                batch_space(part if is_box else spaces.Box(-np.inf, np.inf, part.shape), count)
            )
        self.observation_space = spaces.Tuple(boxes)
        self.action_space = batch_space(self.player_actions, count)
        self._arrays = [np.zeros(box.shape, box.dtype) for box in boxes]
        self._players = Players(*self._arrays[: len(shapes)])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        for array in self._arrays:
            array.fill(0)
        return self._observe(*self.game.reset(seed=seed, options=options)), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        players = self._players
        acting = np.flatnonzero(players.is_playing)
        dtype = self.player_actions.dtype
        observations, rewards, terminations, _, infos = self.game.step(
            {self.names[index]: np.asarray(action[index], dtype)[()] for index in acting}
        )
        players.reward[:] = [rewards.get(name, 0) for name in self.names]
        players.terminated[:] = [terminations.get(name, False) for name in self.names]
        observation = self._observe(observations, infos)
        info = infos.get(self.names[acting[0]], {})
        return observation, float(players.reward.mean()), not players.is_playing.any(), False, info

    def is_zero_sum(self) -> bool:
        """Whether the first rewards of seeded random play cancel out."""
        players = self._players
        actions = copy.deepcopy(self.player_actions)
        actions.seed(0)
        if players.mask.size and not isinstance(actions, spaces.Discrete):
            return False  # Gymnasium draws by a flat mask only from a Discrete.
        self.reset(seed=0)
        for _ in range(_PROBED_STEPS):
            masks = players.mask.astype(np.int8)
            drawn = [actions.sample(mask if mask.size else None) for mask in masks]
            is_over = self.step(np.stack(drawn))[2]
            if players.reward.any():
                return bool(abs(players.reward.sum()) < 1e-5 * abs(players.reward).sum())
            if is_over:
                self.reset()
        return False

    def _observe(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> Any:
        """A player who has left keeps its last observation."""
        players = self._players
        playing = set(self.game.agents)
        is_playing = np.array([name in playing for name in self.names])
        players.is_new[:] = is_playing & (players.terminated >= players.is_playing)
        players.is_playing[:] = is_playing
        for index, name in enumerate(self.names):
            if name not in observations:
                continue
            for array, (path, part) in zip(self._arrays[len(players) :], self._parts, strict=True):
                value = np.asarray(containers.at(observations[name], path))
                array[index] = containers.shaped(value, path, part.shape)
            mask = self._mask(observations[name], infos.get(name)) if players.mask.size else None
            players.mask[index] = 1 if mask is None or not is_playing[index] else mask
        if self.state_size:
            players.state[:] = np.ravel(self.game.state())
        return self._arrays


class InTurns(Game):
    """An `AECEnv`, a move at a time. The seed gives the learner a seat, whose rewards these are.

    An observation is two flags, and what the player to move sees. The flags say whether that is an
    opponent, and whether the learner has yet to move. Where the game ends before the learner's
    first move, that move has no effect, and collects the reward.
    """

    TAKES_TURNS = True

    def __init__(self, env: Any, ignored: Sequence[str]) -> None:
        super().__init__(env, ignored)
        flags = spaces.MultiBinary(2)
        self.observation_space = spaces.Tuple([flags, self.player_observations])
        self.action_space = self.player_actions
        self._learner = self.names[0]
        self._is_new = True
        self._earned = 0.0
        self._ends = False, False

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.game.reset(seed=seed, options=options)
        self._learner = self.names[self.np_random.integers(len(self.names))]
        self._is_new = True
        self._earned = 0.0
        self._ends = False, False
        self._advance()
        return self._observe()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._is_new &= self._is_opponents_turn
        if not any(self._ends):
            self.game.step(action)
            self._advance()
        observation, info = self._observe()
        if self._is_new or self._is_opponents_turn:
            return observation, 0.0, False, False, info
        reward, self._earned = self._earned, 0.0
        return observation, reward, *self._ends, info

    @property
    def _is_opponents_turn(self) -> bool:
        return not any(self._ends) and self.game.agent_selection != self._learner

    def _advance(self) -> None:
        """Removes the opponents who have finished, and takes the learner's reward at its turn."""
        while self.game.agents:
            _, reward, terminated, truncated, _ = self.game.last(observe=False)
            if self.game.agent_selection == self._learner:
                self._earned += float(reward)
                self._ends = bool(terminated), bool(truncated)
                return
            if not (terminated or truncated):
                return
            self.game.step(None)
        self._ends = True, False

    def _observe(self) -> tuple[Any, dict[str, Any]]:
        name = self.game.agent_selection if self._is_opponents_turn else self._learner
        observation = self.game.observe(name)
        info = dict(self.game.infos.get(name, {}))
        if (mask := self._mask(observation, info)) is not None:
            info[MASK_KEY] = np.ones_like(mask) if any(self._ends) else mask
        return ([self._is_opponents_turn, self._is_new], observation), info


def takes_turns(env: Any, ignored: Sequence[str]) -> bool:
    """Whether a game is to be learnt in turns. A `ParallelEnv` is played a little to find out.

    The mean return of a zero-sum game is 0 for any policy. So its players take turns, in which none
    sees the others' moves before the round ends, and the learner's seat is judged.
    """
    return not isinstance(env, pettingzoo.ParallelEnv) or AtOnce(env, ignored).is_zero_sum()


def adapted(env: Any, ignored: Sequence[str], in_turns: bool) -> Game:
    """Wraps either kind of PettingZoo's environments. `in_turns` is from `takes_turns`."""
    if in_turns and isinstance(env, pettingzoo.ParallelEnv):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*does not have a `render_mode`")
            env = parallel_to_aec(env)
    return (InTurns if in_turns else AtOnce)(env, ignored)
