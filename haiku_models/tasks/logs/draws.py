"""A log's transitions as an agent learns from them, drawn on the host for each step.

Axes: S seeds, B environments, U updates, M an environment's share of a minibatch, N transitions.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import scipy

from haiku_models.rl.buffers import Batch
from haiku_models.rl.replay import ReplayAgent
from haiku_models.rl.transitions import Logged
from haiku_models.runs import trees
from haiku_models.tasks.logs.log import Log
from haiku_models.training.batches import Interaction, NewestWeights


class Draws(Interaction):
    """Gives each step a pair: any `rollouts`' batch, and `Logged` [S, B, U, M, ...].

    Args:
      log: the episodes.
      agent: the algorithm.
      rollouts: what steps the environments on the host, if anything does.
      held_out: how many of the log's last transitions are never drawn.
    """

    def __init__(
        self, log: Log, agent: ReplayAgent, rollouts: Interaction | None, held_out: int
    ) -> None:
        self._agent = agent
        self._rollouts = rollouts
        count = len(log.rewards)
        self.size = count - held_out
        episodes = np.repeat(np.arange(len(log.lengths)), log.lengths)
        self._places = np.arange(count) + episodes  # of each transition's observation
        self._observations = [*log.observations, *_masks(log, agent)]
        self._actions = agent.actions.from_environment(log.actions)
        self._rewards = log.rewards
        is_last = np.diff(episodes, append=-1) != 0
        self._terminated = is_last & log.terminated[episodes]
        stretches = np.split(log.rewards, np.flatnonzero(self._terminated[:-1]) + 1)
        decay = [1, -agent.config.discount]
        returns = [scipy.signal.lfilter([1], decay, rewards) for rewards in stretches]
        self._returns = np.concatenate(returns).astype(log.rewards.dtype)

    def transitions(self, indices: np.ndarray) -> Batch:
        """Picks transitions by their `indices`, whose shape leads each array's."""
        places = self._places[indices]
        return Batch(
            [part[places] for part in self._observations],
            self._actions[indices],
            self._rewards[indices],
            [part[places + 1] for part in self._observations],
            self._terminated[indices],
        )

    def logged(self, step: int, seeds: range) -> Logged:
        """Draws uniformly, by each seed and the step alone."""
        shape = self._agent.config.batch_size, *self._agent.draw_shape
        generators = (np.random.default_rng([seed, step]) for seed in seeds)
        indices = np.stack([each.integers(self.size, size=shape) for each in generators])
        sizes = np.full(indices.shape[:2], self.size, self._rewards.dtype)
        return Logged(self.transitions(indices), self._returns[indices], sizes)

    def collect(self, step: int, newest: NewestWeights, hyper: Mapping[str, Any]) -> Any:
        config = self._agent.config
        logged = self.logged(step, range(config.random_seed, config.random_seed + config.seeds))
        return self._rollouts and self._rollouts.collect(step, newest, hyper), logged

    def snapshot(self) -> trees.Nested:
        return self._rollouts.snapshot() if self._rollouts else {}

    def restore(self, snapshot: Mapping[str, Any], newest: NewestWeights) -> None:
        if self._rollouts:
            self._rollouts.restore(snapshot, newest)


def _masks(log: Log, agent: ReplayAgent) -> list[np.ndarray]:
    """Returns a list of the masks, if the agent has any. A state with no choice allows all."""
    layout = agent.observations
    if not layout.mask_size:
        return []
    if log.masks is None and not layout.mask_parts:
        return [np.ones((len(log.observations[0]), layout.mask_size), bool)]
    masks = layout.mask_among(log.observations) > 0 if log.masks is None else log.masks
    return [masks | ~np.asarray(jax.jit(agent.actions.has_choice)(masks))[:, None]]
