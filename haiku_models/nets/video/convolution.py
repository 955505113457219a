"""A 3-D convolution. On a CPU it runs as a 2-D convolution, which has fast gradients.

Axes: B batch, T time, H height, W width, C input channels, O output channels.
"""

import math

import haiku as hk
import jax
import jax.numpy as jnp
from jax import lax

from haiku_models.nets import platforms
from haiku_models.nets.convolution import Window, convolve_on_cpu


class Conv3D(hk.Module):
    """Convolves [B, T, H, W, C] with "SAME" padding and no bias, as `hk.Conv3D` would.

    Args:
      output_channels: O.
      kernel_shape: its extent in T, H and W.
      stride: on all three axes.
      name: the module's name.
    """

    def __init__(
        self,
        output_channels: int,
        kernel_shape: tuple[int, int, int],
        stride: int = 1,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self._channels, self._kernel, self._stride = output_channels, kernel_shape, stride

    def __call__(self, x: jax.Array) -> jax.Array:
        shape = *self._kernel, x.shape[4], self._channels
        initializer = hk.initializers.TruncatedNormal(math.prod(shape[:-1]) ** -0.5)
        w = hk.get_parameter("w", shape, x.dtype, initializer)
        return platforms.choose(_as_images, _plain, x, w, options=(self._stride,))


def _plain(x: jax.Array, w: jax.Array, stride: int) -> jax.Array:
    axes = "NDHWC", "DHWIO", "NDHWC"
    return lax.conv_general_dilated(x, w, (stride,) * 3, "SAME", dimension_numbers=axes)


def _as_images(x: jax.Array, w: jax.Array, stride: int) -> jax.Array:
    """The frames that a kernel spans become the channels of one image."""
    in_time, down, across = lax.padtype_to_pads(x.shape[1:4], w.shape[:3], (stride,) * 3, "SAME")
    x = jnp.pad(x, [(0, 0), in_time, (0, 0), (0, 0), (0, 0)])
    span = x.shape[1] - len(w) + 1
    x = jnp.concatenate([x[:, t : t + span : stride] for t in range(len(w))], axis=-1)
    w = jnp.concatenate(list(w), axis=2)
    if w.shape[:2] == (1, 1) and stride == 1:
        return x @ w[0, 0]
    y = convolve_on_cpu(x.reshape(-1, *x.shape[2:]), w, Window(stride, (down, across)))
    return y.reshape(*x.shape[:2], *y.shape[1:])
