"""Changing images on the device. Each image's fate depends on the key and its global row alone.

Axes: B rows of the batch on this device, H height, W width, C channels.
"""

import jax
import jax.numpy as jnp

from haiku_models.training.state import AXIS, PyTree


def shift_and_flip(
    key: jax.Array, rows: jax.Array, images: jax.Array, pad: int, flip: bool
) -> jax.Array:
    """Reflects `pad` pixels at each edge, crops back to [B, H, W, C], and mirrors half of them."""

    def source(length: int, shift: jax.Array) -> jax.Array:
        places = jnp.abs(jnp.arange(length) + shift)
        return length - 1 - jnp.abs(length - 1 - places)

    def one(row: jax.Array, image: jax.Array) -> jax.Array:
        shift_key, flip_key = jax.random.split(jax.random.fold_in(key, row))
        down, across = jax.random.randint(shift_key, (2,), -pad, pad + 1, jnp.int32)
        ys, xs = source(image.shape[0], down), source(image.shape[1], across)
        if flip:
            xs = jnp.where(jax.random.bits(flip_key, (), jnp.uint32) % 2 == 1, xs[::-1], xs)
        return image[ys][:, xs]

    return jax.vmap(one)(rows, images) if pad or flip else images


def mixup(key: jax.Array, rows: jax.Array, batch: PyTree, alpha: float) -> PyTree:
    """Blends each row of float arrays [B, ...] with the row as far from the global batch's end.

    Its own share is drawn from Beta(alpha, alpha) (Zhang et al. 2018). Call it inside the pmap.
    """
    shares = jax.vmap(
        lambda row: jax.random.beta(jax.random.fold_in(key, row), alpha, alpha, dtype=jnp.float32)
    )(rows)
    devices = jax.lax.axis_size(AXIS)

    def blend(own: jax.Array) -> jax.Array:
        other = own[::-1]
        if devices > 1:
            other = jax.lax.ppermute(other, AXIS, [(d, devices - 1 - d) for d in range(devices)])
        share = shares.reshape(-1, *[1] * (own.ndim - 1)).astype(own.dtype)
        return share * own + (1 - share) * other

    return jax.tree.map(blend, batch)
