"""What an environment gives an algorithm.

Axes: T steps of a rollout, B environments.
"""

from typing import Any, NamedTuple


class Transitions(NamedTuple):
    """A rollout, with every array [B, T, ...].

    Attributes:
      observation: before the action.
      action: the algorithm's own, before `Actions.for_environment`.
      reward: what is learned from.
      next_observation: the true one after the action, also where the episode then starts anew.
      terminated: the episode reached an end, after which there is no more reward.
      truncated: it was cut short, so `next_observation` still has a value.
      first: `observation` is the first of its episode.
      own_reward: the environment's beneath all its wrappers, if it may have any.
      info: by key, the numbers that `env.log_info` asks for, and NaN at a step that has none.
      carry: [B, ...], what the agent remembered before the first step, if it has a memory.
    """

    observation: list[Any]
    action: Any
    reward: Any
    next_observation: list[Any]
    terminated: Any
    truncated: Any
    first: Any
    own_reward: Any = None
    info: Any = None
    carry: Any = None
