"""The observations that an environment gives, and the features that networks are given for them.

An observation is a list with an array for each simple part of its space. If actions are masked, the
mask is one more array, so that it goes wherever the observation goes.

Axes: B batch, D features, H and W a picture's height and width, C channels, A choices of an action.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.errors import UsageError, counted
from haiku_models.rl.envs import containers, pictures, spaces
from haiku_models.rl.envs.containers import gym_spaces
from haiku_models.rl.envs.masks import mask_parts
from haiku_models.rl.envs.spaces import Observation

MAX_FEATURES = 1_000_000
PLAIN = "observations"
"""The name of the block of features that goes through no convolution of the torso's."""


class Observations:
    """Translates an environment's observations into the networks' features.

    Args:
      space: the environment's.
      mask_size: A, or 0 for no mask.
      axes: for each part, the order of its axes if the part is a picture, or else None.
      stacks: for each part, its stacked frames or None.
      convolved: whether the pictures go through the torso. If not, only a lone part is a picture.
      state_size: how many numbers of the whole state a critic is shown.
    """

    def __init__(
        self,
        space: Any,
        mask_size: int,
        axes: Sequence[pictures.Axes | None],
        stacks: Sequence[pictures.Stack | None],
        convolved: bool,
        state_size: int,
    ) -> None:
        self.state_size = state_size
        self.space = space
        self.mask_size = mask_size
        self.stacks = stacks
        self.parts = [part for _, part in containers.parts(space)]
        indices = mask_parts(space)
        holds_mask = sum(math.prod(self.parts[index].shape) for index in indices) == mask_size
        self.mask_parts = indices if holds_mask else []
        """The indices of the parts that hold the mask, if the mask is within the observation."""
        self.axes = axes
        self._convolved = convolved
        self.shapes = jax.tree.map(
            lambda block: block.shape[1:], jax.eval_shape(lambda: self.blocks(self.blank(1)))
        )
        """The shape of each of the `blocks`, without its batch axis."""
        size = sum(map(math.prod, self.shapes.values()))
        if not 0 < size <= MAX_FEATURES:
            raise UsageError(
                f"observation: expected 1 to {MAX_FEATURES:,} numbers once categories are one-hot, "
                f"got {size:,}. Shrink it with a wrapper."
            )

    def blank(self, *leading: int) -> Observation:
        """An observation of zeros, in which every action is legal."""
        arrays = [jnp.zeros((*leading, *part.shape), spaces.dtype_of(part)) for part in self.parts]
        if self.mask_size:
            arrays.append(jnp.ones((*leading, self.mask_size), bool))
        return arrays

    def mask(self, observation: Observation) -> jax.Array | None:
        """Which choices [B, A] are legal, if the environment says."""
        return observation[-1] if self.mask_size else None

    def mask_among(self, parts: Observation) -> Any:
        """Joins the `mask_parts` of an observation [B, ...], in NumPy or JAX, to flags [B, A]."""
        flags = [parts[index].reshape(len(parts[index]), -1) for index in self.mask_parts]
        return flags[0].__array_namespace__().concat(flags, axis=1)

    def blocks(self, observation: Observation) -> dict[str, jax.Array]:
        """Maps an observation to each picture [B, H, W, C] by name, and to the rest as `PLAIN`.

        `PLAIN` is [B, D], unless it is a lone picture that the networks themselves convolve.
        """
        blocks = {}
        others = []
        for index, (part, axes) in enumerate(zip(self.parts, self.axes, strict=True)):
            if axes is None:
                others.append(index)
                continue
            grid = spaces.floats(part, pictures.as_grid(observation[index], axes))
            blocks[f"picture_{index}" if self._convolved else PLAIN] = grid
        if others:
            rest = gym_spaces.Tuple(self.parts[index] for index in others)
            blocks[PLAIN] = spaces.features(rest, [observation[index] for index in others])
        return blocks

    def describe_pictures(self) -> str:
        """Returns a sentence on each picture, with a space before each sentence."""
        sentences = []
        parts = zip(containers.parts(self.space), self.axes, self.stacks, strict=True)
        for (path, part), axes, stack in parts:
            if axes is None:
                continue
            height, width, channels = pictures.as_grid(np.empty((1, *part.shape)), axes).shape[1:]
            frames = f", from {stack.frames} stacked frames" if stack else ""
            use = ", and is convolved" if self._convolved else ""
            sentences.append(
                f" The {containers.title(path)} is {height} by {width} with "
                f"{counted(channels, 'channel')}{frames}{use}."
            )
        return "".join(sentences)


def layout(space: Any, mask_size: int) -> list[tuple[np.dtype, tuple[int, ...]]]:
    """The dtype and the shape of each array of an observation."""
    arrays = [(spaces.dtype_of(part), part.shape) for _, part in containers.parts(space)]
    if mask_size:
        arrays.append((np.dtype(bool), (mask_size,)))
    return arrays
