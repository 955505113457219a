"""What a run settles about its environment when it begins, and stores in preprocessing.json."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from haiku_models import findings
from haiku_models.errors import UsageError
from haiku_models.rl import hindsight
from haiku_models.rl.actions import Actions
from haiku_models.rl.agent import Agent
from haiku_models.rl.envs import containers, pictures, spaces
from haiku_models.rl.envs.containers import gym_spaces
from haiku_models.rl.envs.masks import MaskError
from haiku_models.rl.envs.world import World
from haiku_models.rl.observations import Observations
from haiku_models.rl.transitions import Transitions

logger = findings.logger(__name__)


@dataclasses.dataclass(frozen=True)
class EnvSpec:
    """The spaces, and what `Observations` and `Actions` are to make of them.

    Attributes:
      plain_actions: whether simultaneous choices count as one choice among combinations, and
        a Box is scaled whole or not at all.
      wrapped_rewards: whether validation goes by the wrappers' rewards, and wrappers may keep
        running statistics.
      state_size: how many numbers of the whole state a critic is shown, beside the observation.
      hindsight: the share of replayed transitions that get another goal.
      stops_at_bound: as in `Actions`.
    """

    observation_space: Any
    action_space: Any
    is_masked: bool
    axes: list[pictures.Axes | None]
    stacks: list[pictures.Stack | None]
    convolved: bool
    plain_actions: bool = False
    wrapped_rewards: bool = False
    state_size: int = 0
    hindsight: float = 0.0
    stops_at_bound: bool = True

    def actions(self, agent: type[Agent]) -> Actions:
        """Returns the translator of actions for an algorithm."""
        by_entry = not self.plain_actions
        heads = by_entry and agent.TAKES_HEADS
        return Actions(self.action_space, heads, by_entry, agent.SQUASHES, self.stops_at_bound)

    def observations(self) -> Observations:
        """Returns the translator of observations."""
        mask_size = Actions(self.action_space, heads=True).size if self.is_masked else 0
        return Observations(
            self.observation_space,
            mask_size,
            self.axes,
            self.stacks,
            self.convolved,
            self.state_size,
        )

    def to_json(self) -> dict[str, Any]:
        """Returns plain data that `from_json` reads back."""
        optional = {"state_size": self.state_size, "hindsight": self.hindsight}
        return {
            "observation_space": spaces.to_json(self.observation_space),
            "action_space": spaces.to_json(self.action_space),
            "wrapped_rewards": self.wrapped_rewards,
            "action_masks": self.is_masked,
            "picture_axes": [axes and list(axes) for axes in self.axes],
            "stacked_frames": [stack and stack._asdict() for stack in self.stacks],
            "convolved": self.convolved,
            "plain_actions": self.plain_actions,
            "stops_at_bound": self.stops_at_bound,
        } | {key: value for key, value in optional.items() if value}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """The inverse of `to_json`."""
        return cls(
            spaces.from_json(stored["observation_space"]),
            spaces.from_json(stored["action_space"]),
            stored["action_masks"],
            [axes and tuple(axes) for axes in stored["picture_axes"]],
            [stack and pictures.Stack(**stack) for stack in stored["stacked_frames"]],
            stored["convolved"],
            stored["plain_actions"],
            stored["wrapped_rewards"],
            stored.get("state_size", 0),
            stored.get("hindsight", 0.0),
            stored.get("stops_at_bound", False),
        )

    def for_weights_of(self, earlier: Self) -> Self:
        """Takes the layout that an `earlier` run's weights expect, if the spaces are alike."""
        if not is_alike(self.observation_space, earlier.observation_space):
            return self
        is_plain = earlier.plain_actions and not self.is_masked  # Masks need heads.
        return dataclasses.replace(
            self,
            axes=earlier.axes,
            convolved=earlier.convolved,
            plain_actions=is_plain,
            stops_at_bound=earlier.stops_at_bound,
        )


def find_masks(world: World, agent: type[Agent], setting: bool | None, name: str) -> bool:
    """Whether a new run masks its actions, given the `setting` of `env.masks`."""
    if setting is False:
        return False
    is_discrete = not isinstance(world.action_space, gym_spaces.Box)
    try:
        at_reset, at_step = world.masks() if is_discrete else (False, False)
    except MaskError as error:  # A wrapper may have changed the actions that the mask is for.
        if setting:
            raise
        logger.warning("%s It is ignored; env.masks=False says so.", error)
        return False
    if setting and not at_step:
        raise UsageError(
            f"env.masks: {name} gives none. Expected discrete actions, and a method action_masks, "
            'an info["action_mask"] or an observation["action_mask"].'
        )
    if at_step and not agent.TAKES_HEADS:
        logger.warning("%s does not set TAKES_HEADS, so it ignores action masks.", agent.__name__)
        return False
    if at_step and not at_reset:
        logger.warning(
            "%s has an action mask at each step but none at its reset, so an episode's first "
            "action may be any. Give it a method action_masks.",
            name,
        )
    return at_step


def find_hindsight(world: World, agent: type[Agent], setting: float | None, name: str) -> float:
    """A new run's `EnvSpec.hindsight`, given the `setting` of `env.hindsight`."""
    parts = hindsight.goal_parts(world.observation_space)
    if setting == 0 or not (setting or (parts and agent.RELABELS_GOALS)):
        return 0.0
    outcome = world.goal_outcome()
    if not agent.RELABELS_GOALS:
        fault = f"{agent.__name__} has no replay buffer"
    elif not parts or not outcome:
        fault = f"{name} needs a method compute_reward, and an achieved_goal like its desired_goal"
    else:
        fault = _fault_of_goals(world.probe_rollout(), parts, outcome)
    if fault and setting:
        raise UsageError(f"env.hindsight: no goal can be relabelled: {fault}.")
    if fault:
        logger.warning("No goal is relabelled: %s. env.hindsight=0 says so.", fault)
    return 0.0 if fault else setting or hindsight.USUAL_SHARE


def _fault_of_goals(
    rollout: Transitions, parts: tuple[int, int], outcome: hindsight.Outcome
) -> str:
    """Says why the environment's rule does not give the rewards of its steps, if it does not."""
    try:
        rewards, _ = outcome(*(rollout.next_observation[part][0] for part in parts))
    except (LookupError, TypeError, ValueError) as error:
        return f"compute_reward(achieved_goal, desired_goal, {{}}) raises {error!r}"
    if np.allclose(rewards, rollout.reward[0], rtol=1e-3, atol=1e-4):
        return ""
    return "compute_reward does not give the steps' rewards, which a wrapper may have changed"


def find_stacks(world: World) -> list[pictures.Stack | None]:
    """Finds, from a short rollout, which parts of an observation are stacked frames."""
    parts = [part for _, part in containers.parts(world.observation_space)]
    is_candidate = [
        len(part.shape) >= 3 and (part.dtype == np.uint8 or world.IS_QUICK_TO_PROBE)
        for part in parts
    ]
    if not any(is_candidate):
        return [None] * len(parts)
    rollout = world.probe_rollout()
    watched = zip(is_candidate, rollout.observation, rollout.next_observation, strict=False)
    return [
        pictures.stack_of(before[0], after[0]) if may_be_stack else None
        for may_be_stack, before, after in watched
    ]


def is_alike(first: Any, second: Any) -> bool:
    """Whether two spaces differ in no more than the bounds of their Boxes."""

    def outline(space: Any) -> list[Any]:
        return [
            (path, part.shape if isinstance(part, gym_spaces.Box) else spaces.to_json(part))
            for path, part in containers.parts(space)
        ]

    return outline(first) == outline(second)
