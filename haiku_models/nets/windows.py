"""Unpadded convolutions of small networks, whose kernel is kept as a linear layer's matrix.

A CPU multiplies the patches by that matrix, since there a convolution's weight gradient is tens of
times slower inside a compiled loop. Accelerators convolve.

Axes: B batch, C input channels, O output channels, P the entries of a patch.
"""

import itertools
import math

import jax
import jax.numpy as jnp

from haiku_models.nets import platforms, products


def convolve(
    layer: products.Linear, x: jax.Array, kernel: tuple[int, ...], stride: int = 1
) -> jax.Array:
    """Applies `layer` to each patch of x [B, ..., C], whose middle axes `kernel` spans."""

    def product(matrix: jax.Array) -> jax.Array:
        return platforms.choose(_of_patches, _convolved, x, matrix, options=(kernel, stride))

    return layer.affine(math.prod(kernel) * x.shape[-1], x.dtype, product)


def _of_patches(x: jax.Array, matrix: jax.Array, kernel: tuple[int, ...], stride: int) -> jax.Array:
    starts = [
        [slice(start, start + length - size + 1, stride) for start in range(size)]
        for length, size in zip(x.shape[1:-1], kernel, strict=True)
    ]
    shifted = [x[:, *place] for place in itertools.product(*starts)]
    return products.matmul_on_cpu(jnp.concatenate(shifted, axis=-1), matrix)  # by [P, O]


def _convolved(x: jax.Array, matrix: jax.Array, kernel: tuple[int, ...], stride: int) -> jax.Array:
    w = matrix.reshape(*kernel, x.shape[-1], -1)
    dtype = jnp.result_type(x, w)
    middle = "DHW"[-len(kernel) :]
    return jax.lax.conv_general_dilated(
        x.astype(dtype),
        w.astype(dtype),
        (stride,) * len(kernel),
        "VALID",
        dimension_numbers=(f"N{middle}C", f"{middle}IO", f"N{middle}C"),
    )
