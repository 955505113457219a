"""Where an agent's experience comes from, in training and in evaluation.

Axes: B environments, T steps of a rollout.
"""

import abc
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from haiku_models.rl.agent import Agent
from haiku_models.rl.envs import drawing
from haiku_models.rl.envs.episodes import Episodes, Player
from haiku_models.rl.hindsight import Outcome
from haiku_models.rl.transitions import Transitions
from haiku_models.training.batches import Interaction
from haiku_models.training.state import Context, PyTree, Weights

# Streams of seeds. Evaluation's seeds are the same for every run, and differ from training's.
VALIDATION, TEST, TRAINING, PROBE, RECORDING = range(5)
EVALUATION_SEED = 2**31  # beyond every random_seed
PROBE_STEPS = 16


class Masks(NamedTuple):
    """When an environment says which actions are legal."""

    at_reset: bool
    at_step: bool


class World(abc.ABC):
    """An environment, as an experiment needs it.

    Attributes:
      changes_rewards: whether the environment has wrappers that may change rewards.
      is_masked: whether `mask_actions` has been called.
      takes_turns: whether the environment is a game whose other seats are played by opponents.
      players: the rows of the batch that one environment fills.
      state_size: S of `Transitions.state`, or 0.
    """

    IS_QUICK_TO_PROBE = False

    observation_space: Any
    action_space: Any
    changes_rewards = False
    is_masked = False
    takes_turns = False
    players = 1
    state_size = 0

    @abc.abstractmethod
    def masks(self) -> Masks:
        """Looks for masks of the discrete actions."""

    @abc.abstractmethod
    def mask_actions(self) -> None:
        """Appends a mask to each observation. Call this before anything is played."""

    @abc.abstractmethod
    def probe_rollout(self, steps: int = PROBE_STEPS) -> Transitions:
        """Returns a few random steps [1, T, ...], of a separate environment."""

    @abc.abstractmethod
    def rollouts(
        self, player: Player, style: Any, seed: int, count: int, length: int
    ) -> Generator[Transitions, None, None]:
        """Yields steps [count, length, ...] of separate environments, with their actions."""

    @abc.abstractmethod
    def goal_outcome(self) -> Outcome | None:
        """The environment's rule of rewards for goals, if it has any."""

    def check(self) -> None:  # noqa: B027 - a compiled environment is pure
        """Refuses or warns of what would make a new run's numbers untrustworthy."""

    def init(self, key: jax.Array, agent: Agent) -> dict[str, PyTree]:
        """Returns what the training state holds of each environment, by name."""
        return {}

    def batch_source(self, agent: Agent) -> Interaction | None:
        """Returns what collects each step's rollouts, if that happens on the host."""
        return None

    @abc.abstractmethod
    def experience(
        self,
        agent: Agent,
        weights: Weights,
        row_state: Mapping[str, PyTree],
        batch: Any,
        ctx: Context,
    ) -> tuple[dict[str, PyTree], Transitions]:
        """Inside `update`, returns the new `row_state` and this step's rollout."""

    @abc.abstractmethod
    def play(
        self, player: Player, style: Any, stream: int, count: int, limit: int, rival: Any = None
    ) -> Episodes:
        """Plays `count` episodes of up to `limit` steps, in environments apart from training's.

        Where players take turns, the opponents are `player` in the style `rival`, or else random.
        """

    @abc.abstractmethod
    def episode(self, new_policy: Callable[[], drawing.Policy], seed: int) -> drawing.Frames:
        """Plays and draws one episode, with a `new_policy()` for each player who learns."""

    def close(self) -> None:  # noqa: B027 - most have nothing to close
        """Ends any processes."""


def seeds(count: int, *entropy: int) -> list[int]:
    """Seeds for Gymnasium's `reset`."""
    return (np.random.SeedSequence(entropy).generate_state(count) >> 1).tolist()
