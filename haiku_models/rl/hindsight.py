"""Hindsight replay (Andrychowicz et al. 2017): learning as if what was reached had been the goal.

Axes: N transitions.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from haiku_models.rl.envs import containers
from haiku_models.rl.envs.spaces import Observation

USUAL_SHARE = 0.8
Outcome = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array | None]]
"""Maps achieved and desired goals [N, ...] to rewards [N], and to terminations [N] if known."""


def goal_parts(space: Any) -> tuple[int, int] | None:
    """The indices of an observation's achieved and desired goal, if both have one simple space."""
    found = {path: (index, part) for index, (path, part) in enumerate(containers.parts(space))}
    if not {("achieved_goal",), ("desired_goal",)} <= found.keys():
        return None
    (achieved, first), (desired, second) = found["achieved_goal",], found["desired_goal",]
    is_alike = type(first) is type(second) and first.shape == second.shape
    return (achieved, desired) if is_alike and len(first.shape) < 3 else None


@dataclasses.dataclass(frozen=True)
class Goals:
    """An environment's goals.

    Attributes:
      achieved: the index of the achieved goal among an observation's parts.
      desired: the index of the desired goal.
      outcome: the environment's rule.
      share: of the replayed transitions that get another goal.
    """

    achieved: int
    desired: int
    outcome: Outcome
    share: float

    def relabelled(self, batch: Any, goal: jax.Array, is_chosen: jax.Array) -> Any:
        """Gives the chosen transitions [N] of a `buffers.Batch` the `goal` [N, ...]."""

        def choose(new: jax.Array | None, old: jax.Array) -> jax.Array:
            if new is None:
                return old
            return jax.vmap(jnp.where)(is_chosen, new.astype(old.dtype), old)

        def with_goal(observation: Observation) -> Observation:
            return self._desiring(observation, choose(goal, observation[self.desired]))

        achieved = batch.next_observation[self.achieved]
        reward, terminated = self.outcome(achieved, goal)
        if terminated is not None:  # An end that the first goal did not cause, as a crash, stays.
            by_first_goal: Any = self.outcome(achieved, batch.next_observation[self.desired])[1]
            terminated = jnp.logical_or(terminated, batch.terminated > by_first_goal)
        return batch._replace(
            observation=with_goal(batch.observation),
            next_observation=with_goal(batch.next_observation),
            reward=choose(reward, batch.reward),
            terminated=choose(terminated, batch.terminated),
        )

    def with_achieved_as_desired(self, observation: Observation) -> Observation:
        """Appends relabelled copies to observations [N, ...], for a normaliser to know both kinds.

        A task's goals may all be the same, and so have no spread to scale other goals by.
        """
        copies = self._desiring(observation, observation[self.achieved])
        return [jnp.concatenate(pair) for pair in zip(observation, copies, strict=True)]

    def _desiring(self, observation: Observation, goal: jax.Array) -> Observation:
        return [goal if index == self.desired else part for index, part in enumerate(observation)]
