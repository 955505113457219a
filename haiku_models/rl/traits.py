"""What an agent's defaults may know of its environment."""

import contextlib
import math
import statistics
import time
from typing import Any, NamedTuple

import jax
import numpy as np

from haiku_models.nets.control import NATURE_SIDE
from haiku_models.rl.envs.masks import MaskError
from haiku_models.rl.envs.sources import Source

USUAL_TIME_LIMIT = 1000
_MOST_NUMBERS_OF_A_TOY = 4
_MOST_SCALE_ERROR = 8
_SECONDS_OF_A_SLOW_STEP = 0.003  # Atari takes under 0.001, and CarRacing about 0.01.
_TIMED_STEPS = 5


class Traits(NamedTuple):
    """What an agent's defaults depend on. The environment's name is no part of that.

    Attributes:
      is_compiled: whether steps are part of the program.
      is_discrete: whether the actions are discrete.
      action_size: how many numbers or heads an action has.
      numbers: in an observation, once categories are one-hot.
      side: the shorter side of the largest picture, or 0 if there is no picture.
      time_limit: of an episode, in steps: `USUAL_TIME_LIMIT` if none is declared.
      is_off_scale: whether an observation with a picture is far from the scale of 0 to 1, which is
        so for bytes that are small codes.
      is_simulated: whether steps are compiled, but their physics or rules cost more than the agent.
      takes_turns: whether the agent plays one seat of a game, against itself.
      players: how many act at once in an environment, each as a row of the batch.
      has_goals: whether an observation has an achieved and a desired goal.
    """

    is_compiled: bool
    is_discrete: bool
    action_size: int
    numbers: int
    side: int
    time_limit: int
    is_off_scale: bool
    is_simulated: bool = False
    takes_turns: bool = False
    players: int = 1
    has_goals: bool = False

    @property
    def is_toy(self) -> bool:
        """Whether the observation is as small as a pendulum's or a cart pole's."""
        return self.numbers <= _MOST_NUMBERS_OF_A_TOY

    @property
    def has_grid(self) -> bool:
        """Whether the pictures are as small as MinAtar's."""
        return 0 < self.side < NATURE_SIDE

    @property
    def has_pixels(self) -> bool:
        """Whether a picture is as large as the Nature CNN takes."""
        return self.side >= NATURE_SIDE


def traits_of(env: Any) -> Traits:
    """Makes the environment that a config's `env` section names, and returns its traits."""
    # These need the `rl` extra, and reading a recipe does not.
    from haiku_models.rl.envs import (
        compiled_game,
        compiled_world,
        containers,
        hosted_world,
        pictures,
        stepper,
    )

    source = Source.from_config(env)
    made = source.make()
    is_compiled = isinstance(made, tuple)
    if is_compiled:
        limit = getattr(made[1], "max_steps_in_episode", None)
        made = compiled_world.compile_environment(source, made)
    else:
        limit = made.spec and made.spec.max_episode_steps
        source.close(made)
    is_game = hasattr(made, "player_actions")
    takes_turns = is_game and made.TAKES_TURNS
    limit = getattr(made.game.unwrapped, "max_cycles", None) if is_game else limit
    observation_space, action_space = hosted_world.spaces_of(made)
    parts = [part for _, part in containers.parts(observation_space)]
    axes = [pictures.axes_of(part, env.channels) for part in parts]
    of_spaces = traits_of_spaces(observation_space, action_space, env.channels)
    is_off_scale = False
    if of_spaces.side and not is_game:
        if is_compiled:
            first = jax.jit(made.reset)(jax.random.key(0)).observation
        else:
            with contextlib.closing(stepper.Stepper(source, stepper.StepOptions())) as probe:
                first = probe.reset(0)
        is_off_scale = any(map(_is_off_scale, parts, axes, first))
    limits = [int(steps) for steps in (limit, env.max_steps) if steps and 0 < steps < math.inf]
    return of_spaces._replace(
        is_compiled=is_compiled,
        time_limit=min(limits, default=USUAL_TIME_LIMIT),
        is_off_scale=is_off_scale,
        is_simulated=is_compiled and made.is_simulated,
        takes_turns=takes_turns or isinstance(made, compiled_game.CompiledGame),
        players=len(made.names) if is_game and not takes_turns else 1,
    )


def traits_of_spaces(observation_space: Any, action_space: Any, channels: str | None) -> Traits:
    """The traits that the spaces show. The others are those of a usual environment on the host."""
    from haiku_models.rl import hindsight
    from haiku_models.rl.envs import containers, pictures

    parts = [part for _, part in containers.parts(observation_space)]
    sides = pictures.sides_of(parts, [pictures.axes_of(part, channels) for part in parts])
    return Traits(
        is_compiled=False,
        is_discrete=not isinstance(action_space, containers.gym_spaces.Box),
        action_size=math.prod(action_space.shape or ()),
        numbers=sum(map(containers.gym_spaces.flatdim, parts)),
        side=max(sides, default=0),
        time_limit=USUAL_TIME_LIMIT,
        is_off_scale=False,
        has_goals=hindsight.goal_parts(observation_space) is not None,
    )


def is_slow(env: Any) -> bool:
    """Times a few steps of the Gymnasium environment that a config's `env` section names."""
    from haiku_models.rl.actions import Actions
    from haiku_models.rl.envs import stepper

    source = Source.from_config(env)
    example = source.make()
    source.close(example)
    space = example.action_space
    heads = Actions(space, heads=True).heads
    options = stepper.StepOptions(heads if env.get("masks") is not False else ())
    seconds = []
    probe = stepper.Stepper(source, options)
    with contextlib.closing(probe), contextlib.suppress(MaskError):
        observation = probe.reset(0)
        for _ in range(_TIMED_STEPS):
            action = np.zeros(space.shape)
            if options.heads:
                masks = np.split(observation[-1], np.cumsum(heads[:-1]))
                action = np.reshape([mask.argmax() for mask in masks], space.shape)
            began = time.perf_counter()
            step = probe.step(action + getattr(space, "start", 0))
            seconds.append(time.perf_counter() - began)
            is_over = step.terminated or step.truncated
            observation = probe.reset() if is_over else step.observation
    return statistics.median(seconds or [0]) > _SECONDS_OF_A_SLOW_STEP


def _is_off_scale(part: Any, axes: Any, values: Any) -> bool:
    """Whether the features of a Box peak far from 1: in any channel, if the Box is a picture."""
    from haiku_models.rl.envs import containers, pictures, spaces

    if not isinstance(part, containers.gym_spaces.Box):
        return False
    sizes = np.abs(spaces.floats(part, np.asarray(values)[None]))
    peaks = pictures.as_grid(sizes, axes).max(axis=(0, 1, 2)) if axes else sizes.max(initial=0)
    if not axes and part.dtype != np.uint8 and part.is_bounded():  # A count starts at 0.
        peaks = max(peaks, np.abs([part.low, part.high]).max(initial=0))
    is_faint = (peaks > 0) & (peaks < 1 / _MOST_SCALE_ERROR)
    # A few small numbers beside a picture, such as a speed at the start, may well grow.
    may_be_faint = bool(axes) or part.dtype == np.uint8
    return bool(np.any((is_faint & may_be_faint) | (peaks > _MOST_SCALE_ERROR)))
