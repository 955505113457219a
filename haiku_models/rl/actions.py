"""The actions that an algorithm chooses, and those that its environment takes.

An algorithm sees choices from 0, with a head for each that is made at once, or else numbers of
about -1 to 1.

Axes: B batch, H heads, n choices of a head, A the choices of all heads, or an action's numbers.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.errors import UsageError
from haiku_models.rl.envs.containers import gym_spaces

MAX_COMBINATIONS = 4096
HUGE_BOUND = 1e6
"""A bound this large counts as infinite: no policy could aim within such a range."""
_ILLEGAL = -1e9  # Unlike minus infinity, this leaves entropies and gradients finite.
_STRETCH = 4.0


class Actions:
    """Translates between an environment's action space and the algorithm's.

    Args:
      space: the environment's.
      heads: whether simultaneous choices each have a head, or are one choice among combinations.
      by_axis: whether each bounded number is scaled. If not, none is unless all are bounded.
      squashed: whether the algorithm's numbers never leave -1 to 1. An unbounded number is then
        stretched, by sinh(4x), to reach 27 either way.
      stops_at_bound: whether that stretch ends at a number's only bound. If not, the numbers
        beyond the bound all give one action, and a policy among them has no gradient.

    Attributes:
      space: the environment's.
      agent_space: the algorithm's: a Discrete from 0 with every head's choices, or a flat Box.
      discrete: whether `agent_space` is a Discrete.
      size: A.
      shape: of one action of the algorithm's: [], [H] or [A].
      noise_shape: of the parameters of one action's distribution: [n], [H, n] or [A].
    """

    def __init__(
        self,
        space: Any,
        heads: bool = False,
        by_axis: bool = True,
        squashed: bool = False,
        stops_at_bound: bool = True,
    ) -> None:
        self.space = space
        self.discrete = not isinstance(space, gym_spaces.Box)
        self._squashed = squashed
        self._stops_at_bound = stops_at_bound
        if isinstance(space, gym_spaces.Box):
            self.size = math.prod(space.shape)
            self.shape: tuple[int, ...] = (self.size,)
            self.noise_shape: tuple[int, ...] = self.shape
            self.agent_space: Any = gym_spaces.Box(-np.inf, np.inf, self.shape)
            bounds = np.abs([space.low.ravel(), space.high.ravel()], dtype=np.float64)
            all_finite = np.full(self.size, np.isfinite(bounds).all())
            self._is_scaled = bounds.max(axis=0) < HUGE_BOUND if by_axis else all_finite
            self._is_centred = by_axis
            return
        self._counts, self._starts = _choices(space)
        self._heads = self._counts if heads else [math.prod(self._counts)]
        self.size = sum(self._heads)
        if len(self._heads) < len(self._counts) and self.size > MAX_COMBINATIONS:
            raise UsageError(
                f"action space: {space} has {self.size:,} combinations, and the limit is "
                f"{MAX_COMBINATIONS:,} for an agent that does not set TAKES_HEADS."
            )
        self.shape = (len(self._heads),) if len(self._heads) > 1 else ()
        self.noise_shape = (*self.shape, max(self._heads))
        self.agent_space = gym_spaces.Discrete(self.size)

    @property
    def heads(self) -> list[int]:
        """How many choices each head has."""
        return self._heads if self.discrete else []

    def blank(self, *leading: int) -> jax.Array:
        """Returns actions [*leading, ...] of the algorithm's, all zero."""
        return jnp.zeros((*leading, *self.shape), jnp.int32 if self.discrete else float)

    def by_head(self, values: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        """Maps logits or values [B, A] to [B, n] or [B, H, n], with illegal choices far below."""
        if mask is not None:
            values = jnp.where(mask, values, _ILLEGAL)
        if len(set(self._heads)) == 1:
            return values.reshape(len(values), *self.noise_shape)
        heads = jnp.split(values, np.cumsum(self._heads[:-1]), axis=1)
        widths = [[(0, 0), (0, max(self._heads) - count)] for count in self._heads]
        pairs = zip(heads, widths, strict=True)
        return jnp.stack([jnp.pad(*pair, constant_values=_ILLEGAL) for pair in pairs], axis=1)

    def has_choice(self, mask: jax.Array) -> jax.Array:
        """Whether [B] a mask [B, A] leaves every head a legal choice."""
        best = self.by_head(jnp.zeros(mask.shape), mask).max(axis=-1)
        return (best == 0).reshape(len(mask), -1).all(axis=1)

    def random(self, key: jax.Array, count: int, mask: jax.Array | None = None) -> jax.Array:
        """Draws legal actions [B, ...] of the algorithm's, uniformly. Numbers are from -1 to 1."""
        if self.discrete:
            return self.any_legal(jax.random.uniform(key, (count, len(self._heads))), mask)
        return jax.random.uniform(key, (count, self.size), minval=-1)

    def any_legal(self, uniform: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        """Turns numbers [B, H] from 0 to 1 into legal choices, all equally likely."""
        is_legal = self.by_head(jnp.zeros((len(uniform), self.size)), mask) == 0
        ranks = jnp.cumsum(is_legal, axis=-1)
        counts = ranks[..., -1]
        chosen = jnp.minimum(uniform.reshape(counts.shape) * counts, counts - 1).astype(jnp.int32)
        return jnp.sum(ranks <= chosen[..., None], axis=-1, dtype=jnp.int32)

    def for_environment(self, actions: jax.Array) -> jax.Array:
        """Maps the algorithm's actions [B, ...] to the environment's."""
        shape = (len(actions), *self.space.shape)
        if not self.discrete:
            numbers = self._numbers(actions).reshape(shape)
            return numbers if self.space.dtype.kind == "f" else jnp.round(numbers).astype(jnp.int32)
        if len(self._heads) < len(self._counts):
            actions = jnp.stack(jnp.unravel_index(actions, self._counts), axis=1)
        choices = actions.reshape(len(actions), -1) + self._starts[None]
        return choices.reshape(shape).astype(jnp.int32)

    def from_environment(self, actions: np.ndarray) -> np.ndarray:
        """The inverse of `for_environment`, in NumPy."""
        flat = actions.reshape(len(actions), -1)
        if self.discrete:
            choices = flat - self._starts[None]
            if len(self._heads) < len(self._counts):
                choices = np.ravel_multi_index(tuple(choices.T), self._counts)
            return choices.reshape(len(actions), *self.shape).astype(np.int32)
        dtype = jax.dtypes.canonicalize_dtype(float)
        low, high, centre, radius = self._ranges(dtype)
        numbers = (flat.clip(low, high) - centre) / np.where(radius > 0, radius, 1)
        if self._squashed:
            middle, reach = self._stretch(dtype)
            shrunk = (np.arcsinh(numbers) - middle) / np.where(reach > 0, reach, 1)
            numbers = np.where(self._is_scaled, numbers, shrunk).clip(-1, 1)
        return numbers.astype(dtype)

    def _numbers(self, actions: jax.Array) -> jax.Array:
        low, high, centre, radius = self._ranges(actions.dtype)
        if self._squashed and not self._is_scaled.all():
            middle, reach = self._stretch(actions.dtype)
            actions = jnp.where(self._is_scaled[None], actions, jnp.sinh(middle + reach * actions))
        return jnp.clip(centre + actions * radius, low, high)

    def _stretch(self, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
        """The middle [1, A] of the arguments of sinh, and their reach to either side."""
        low, high, centre, _ = self._ranges(dtype)
        room = np.array([low, high], np.float64) - centre
        if not self._stops_at_bound:
            room[0], room[1] = -np.inf, np.inf
        least, most = np.arcsinh(room).clip(-_STRETCH, _STRETCH).astype(dtype)
        return (least + most) / 2, (most - least) / 2

    def _ranges(self, dtype: Any) -> tuple[np.ndarray, ...]:
        """The bounds [1, A] of the environment's numbers, and where 0 and a step of 1 lead."""
        largest = np.finfo(dtype).max
        bounds = np.array([self.space.low, self.space.high], np.float64).reshape(2, 1, -1)
        low, high = bounds.clip(-largest, largest).astype(dtype)
        is_scaled = self._is_scaled[None]
        nearest_to_zero = np.clip(0, low, high) * self._is_centred
        centre = np.where(is_scaled, low / 2 + high / 2, nearest_to_zero)
        return low, high, centre, np.where(is_scaled, high / 2 - low / 2, 1)


def _choices(space: Any) -> tuple[list[int], np.ndarray]:
    """Returns each entry's number of choices, and its lowest choice."""
    if isinstance(space, gym_spaces.Discrete):
        return [int(space.n)], np.ravel(space.start)
    if isinstance(space, gym_spaces.MultiDiscrete):
        return space.nvec.ravel().tolist(), space.start.ravel()
    if isinstance(space, gym_spaces.MultiBinary):
        return [2] * math.prod(space.shape), np.zeros(math.prod(space.shape), int)
    raise UsageError(
        "action space: expected a Discrete, MultiDiscrete, MultiBinary or Box, got "
        f"{space}. No algorithm here takes that: flatten it with a wrapper."
    )
