"""What all of an agent's networks share: convolutions over its pictures, and then its memory.

With neither, the torso passes its features on and has no parameters.

Axes: B environments, T steps, N = BT transitions with each environment's together, D features.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.nets.control import Layers, PictureNet
from haiku_models.rl.envs.containers import gym_spaces
from haiku_models.rl.observations import PLAIN
from haiku_models.training.state import PyTree

ROLE = "torso"
Features = Any
"""An array [N, ...], or if there are pictures to convolve, `Observations.blocks`."""


class Torso:
    """Pure functions from features to the inputs of the approximators.

    Args:
      shapes: of each block of features.
      make_memory: builds a module of `nets.memory`, or is None.
      layers: the convolutions, if not `PictureNet`'s default.
      norm: as for `PictureNet`.
    """

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        make_memory: Callable[[], Any] | None,
        layers: Layers | None,
        norm: str,
    ) -> None:
        self._shapes = shapes
        self._make_memory = make_memory
        self._layers = layers
        self._norm = norm
        self.has_memory = make_memory is not None
        self.is_empty = list(shapes) == [PLAIN] and not self.has_memory
        self._transformed = hk.transform(self._forward)
        params, inputs = jax.eval_shape(self._trial, jax.random.key(0))
        self.modules = list(params)
        self.output_space = gym_spaces.Box(-np.inf, np.inf, inputs.shape[1:])

    def init(self, key: jax.Array) -> PyTree:
        """Returns new parameters."""
        return self._trial(key)[0]

    def initial_carry(self, count: int) -> PyTree:
        """Returns the memory's state [B, ...] before any step, or None without a memory."""
        make = self._make_memory
        if make is None:
            return None
        return hk.transform(lambda: make().initial_carry(count)).apply({}, None)

    def apply(
        self, params: PyTree, features: Features, carry: PyTree = None, first: Any = None
    ) -> tuple[jax.Array, PyTree]:
        """Returns inputs [N, ...] and the carry after them. `first` [N] marks new episodes."""
        return self._transformed.apply(params, None, features, carry, first)

    def _trial(self, key: jax.Array) -> tuple[PyTree, jax.Array]:
        blocks = {name: jnp.zeros((1, *shape)) for name, shape in self._shapes.items()}
        args = features_of(blocks), self.initial_carry(1), jnp.ones(1, bool)
        params = self._transformed.init(key, *args)
        return params, self.apply(params, *args)[0]

    def _forward(self, features: Features, carry: PyTree, first: Any) -> tuple[jax.Array, PyTree]:
        with hk.name_scope(ROLE):
            x = self._convolved(features) if isinstance(features, Mapping) else features
            if self._make_memory is None:
                return x, None
            rows = len(jax.tree.leaves(carry)[0])
            by_row = x.reshape(rows, len(x) // rows, -1)
            outputs, carry = self._make_memory()(by_row, first.reshape(rows, -1), carry)
            return outputs.reshape(len(x), -1), carry

    def _convolved(self, blocks: Mapping[str, jax.Array]) -> jax.Array:
        net = functools.partial(PictureNet, self._layers, norm=self._norm)
        flat = [x if name == PLAIN else net(name)(x) for name, x in sorted(blocks.items())]
        return jnp.concatenate(flat, axis=1)


def features_of(blocks: Mapping[str, jax.Array]) -> Features:
    """Unwraps a lone plain block."""
    return blocks[PLAIN] if list(blocks) == [PLAIN] else dict(blocks)
