"""What an environment is like, as far as an agent's defaults go by it. Its name is no part."""

import contextlib
import math
from typing import Any, NamedTuple

from haiku_models.config import kwargs
from haiku_models.nets.control import NATURE_SIDE
from haiku_models.rl.envs.sources import Source

USUAL_TIME_LIMIT = 1000
_MOST_NUMBERS_OF_A_TOY = 4


class Traits(NamedTuple):
    """An environment's.

    Attributes:
      is_compiled: whether it is stepped in the program, where a step costs next to nothing.
      is_discrete: whether its actions are.
      action_size: how many numbers or heads an action has.
      numbers: in an observation, once categories are one-hot.
      side: the shorter one of its largest picture, or 0 if it has none.
      time_limit: of an episode, in steps: `USUAL_TIME_LIMIT` if it declares none.
    """

    is_compiled: bool
    is_discrete: bool
    action_size: int
    numbers: int
    side: int
    time_limit: int

    @property
    def is_toy(self) -> bool:
        """Whether it is as small as a pendulum or a pole on a cart."""
        return self.numbers <= _MOST_NUMBERS_OF_A_TOY

    @property
    def has_grid(self) -> bool:
        """Whether its pictures are as small as MinAtar's."""
        return 0 < self.side < NATURE_SIDE

    @property
    def has_pixels(self) -> bool:
        """Whether it has a picture as large as the Nature CNN takes."""
        return self.side >= NATURE_SIDE


def of(env: Any) -> Traits:
    """Makes the environment that a config's `env` section names, and looks at it."""
    # These need the extra, and reading a recipe does not.
    from haiku_models.rl.envs import compiled, containers, pictures

    kinds = containers.kinds
    made = Source(env.name, kwargs.exact(env), atari=bool(env.atari)).make()
    is_compiled = isinstance(made, tuple)
    if is_compiled:
        limit = getattr(made[1], "max_steps_in_episode", None)
        made = compiled.CompiledEnvironment(*made)
    else:
        with contextlib.closing(made):
            limit = made.spec and made.spec.max_episode_steps
    parts = [part for _, part in containers.parts(made.observation_space)]
    axes = [pictures.axes_of(part, env.channels) for part in parts]
    sides = [pictures.side_of(part, own) for part, own in zip(parts, axes, strict=True) if own]
    limits = [int(own) for own in (limit, env.max_steps) if own and 0 < own < math.inf]
    return Traits(
        is_compiled=is_compiled,
        is_discrete=not isinstance(made.action_space, kinds.Box),
        action_size=math.prod(made.action_space.shape or ()),
        numbers=sum(map(kinds.flatdim, parts)),
        side=max(sides, default=0),
        time_limit=min(limits, default=USUAL_TIME_LIMIT),
    )
