"""Small networks for reinforcement learning, with the orthogonal initialisation usual there.

Axes: B batch, H and W the grid, C channels, A numbers of an action, O outputs.
"""

import math
from collections.abc import Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models.nets import products, windows

_ACTIVATIONS = {"tanh": jnp.tanh, "relu": jax.nn.relu, "silu": jax.nn.silu}
_HIDDEN_GAIN = math.sqrt(2)


class ControlMLP(hk.Module):
    """Flattens [B, ...], with any actions [B, A] beside it, and maps that to [B, O].

    Args:
      hidden_sizes: the width of each hidden layer.
      num_outputs: O.
      activation: "tanh", "relu" or "silu".
      output_gain: the scale of the last layer's weights. A small one starts a policy near uniform.
      name: the module's name.
    """

    def __init__(
        self,
        hidden_sizes: Sequence[int],
        num_outputs: int,
        *,
        activation: str = "tanh",
        output_gain: float = 1.0,
        name: str = "control_mlp",
    ) -> None:
        super().__init__(name=name)
        if any(size < 1 for size in hidden_sizes):
            raise ValueError(f"hidden_sizes: expected positive sizes, got {hidden_sizes}.")
        if activation not in _ACTIVATIONS:
            raise ValueError(
                f"activation: expected one of {list(_ACTIVATIONS)}, got {activation!r}."
            )
        self._hidden_sizes, self._num_outputs = hidden_sizes, num_outputs
        self._activation, self._output_gain = _ACTIVATIONS[activation], output_gain

    def __call__(
        self, inputs: jax.Array, is_training: bool, actions: jax.Array | None = None
    ) -> jax.Array:
        x = inputs.reshape(len(inputs), -1)
        if actions is not None:
            x = jnp.concatenate([x, actions], axis=1)
        for index, size in enumerate(self._hidden_sizes):
            x = self._activation(_linear(size, _HIDDEN_GAIN, f"hidden_{index}")(x))
        return _linear(self._num_outputs, self._output_gain, "output")(x)


class GridNet(hk.Module):
    """Unpadded ReLU convolutions over [B, H, W, C], then a `ControlMLP`. By default, MinAtar's."""

    def __init__(
        self,
        channels: Sequence[int],
        hidden_sizes: Sequence[int],
        num_outputs: int,
        *,
        kernel_size: int = 3,
        stride: int = 1,
        output_gain: float = 1.0,
        name: str = "grid_net",
    ) -> None:
        super().__init__(name=name)
        if min(*channels, kernel_size, stride) < 1:
            raise ValueError(
                "Expected channels, kernel_size and stride of 1 or more, got "
                f"{channels}, {kernel_size} and {stride}."
            )
        self._channels, self._kernel_size, self._stride = channels, kernel_size, stride
        self._head = ControlMLP(
            hidden_sizes, num_outputs, activation="relu", output_gain=output_gain, name="head"
        )

    def __call__(
        self, inputs: jax.Array, is_training: bool, actions: jax.Array | None = None
    ) -> jax.Array:
        x = inputs
        size = self._kernel_size
        for index, channels in enumerate(self._channels):
            if x.ndim != 4 or min(x.shape[1:3]) < size:
                raise ValueError(
                    f"conv_{index}: expected a grid [B, H, W, C] of at least {size} by {size}, got "
                    f"{list(x.shape)}. For other observations, use rl_mlp."
                )
            layer = _linear(channels, _HIDDEN_GAIN, f"conv_{index}")
            x = jax.nn.relu(windows.convolve(layer, x, (size, size), self._stride))
        return self._head(x, is_training, actions)


def _linear(size: int, gain: float, name: str) -> products.Linear:
    def orthogonal(shape: Sequence[int], dtype: Any) -> jax.Array:
        # Haiku's own promotes ranks, and fails in half precision.
        normal = jax.random.normal(hk.next_rng_key(), sorted(shape, reverse=True), jnp.float32)
        q, r = jnp.linalg.qr(normal)
        q = gain * q * jnp.sign(jnp.diagonal(r))[None, :]
        return (q.T if shape[0] < shape[1] else q).astype(dtype)

    return products.Linear(size, w_init=orthogonal, name=name)
