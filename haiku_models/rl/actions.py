"""The actions that an algorithm chooses, and those that its environment takes.

An algorithm sees either one of `count` choices, or `size` numbers of about -1 to 1.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.errors import UsageError
from haiku_models.rl.spaces import kinds

MAX_CHOICES = 4096


class Actions:
    """Translates for one action space.

    Attributes:
      space: the environment's.
      own_space: the algorithm's, a Discrete from 0 or a flat Box.
      discrete: whether that is a Discrete. Several choices at once count as one, of all their
        combinations.
      size: the number of choices, or of numbers.
      bounded: whether every number has finite bounds.
    """

    def __init__(self, space: Any) -> None:
        self.space = space
        self.discrete = not isinstance(space, kinds.Box)
        self.bounded = self.discrete or bool(np.isfinite([space.low, space.high]).all())
        if isinstance(space, kinds.Box):
            self.size = math.prod(space.shape)
            self.own_space: Any = kinds.Box(-np.inf, np.inf, (self.size,))
            return
        if isinstance(space, kinds.Discrete | kinds.MultiDiscrete):
            counts, starts = getattr(space, "nvec", None), space.start
            counts = space.n if counts is None else counts  # type: ignore[union-attr]
        elif isinstance(space, kinds.MultiBinary):
            counts, starts = np.full(space.shape, 2), np.zeros(space.shape, int)
        else:
            raise UsageError(
                "action space: expected a Discrete, MultiDiscrete, MultiBinary or Box, got "
                f"{space}. No algorithm here takes that: flatten it with a wrapper."
            )
        self._counts, self._starts = np.ravel(counts).tolist(), np.ravel(starts)
        self.size = math.prod(self._counts)
        if len(self._counts) > 1 and self.size > MAX_CHOICES:
            raise UsageError(
                f"action space: {space} has {self.size:,} combinations, and the limit is "
                f"{MAX_CHOICES:,}. Offer fewer with a wrapper."
            )
        self.own_space = kinds.Discrete(self.size)

    def blank(self, *leading: int) -> jax.Array:
        """The algorithm's actions, all zero."""
        return jnp.zeros(leading, jnp.int32) if self.discrete else jnp.zeros((*leading, self.size))

    def for_environment(self, actions: jax.Array) -> jax.Array:
        """Maps the algorithm's actions, [B] or [B, size], to the environment's, [B, ...]."""
        shape = (len(actions), *self.space.shape)
        if self.discrete:
            several = len(self._counts) > 1
            digits = jnp.unravel_index(actions, self._counts) if several else [actions]
            values = jnp.stack(digits, axis=1) + self._starts[None]
            return values.reshape(shape).astype(jnp.int32)
        low, high = (
            x.reshape(1, -1).astype(actions.dtype) for x in (self.space.low, self.space.high)
        )
        if self.bounded:
            actions = low / 2 + high / 2 + actions * (high / 2 - low / 2)
        actions = jnp.clip(actions, low, high).reshape(shape)
        return actions if self.space.dtype.kind == "f" else jnp.round(actions).astype(jnp.int32)
