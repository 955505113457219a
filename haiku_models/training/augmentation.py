"""Changing images on the device. Each image's fate depends on the key and its global row alone.

Axes: B rows of the batch on this device, H height, W width, C channels.
"""

import jax
import jax.numpy as jnp

from haiku_models.training.state import AXIS, PyTree


def crop_and_flip(
    key: jax.Array, rows: jax.Array, images: jax.Array, pad: int, flip: bool, side: int | None
) -> jax.Array:
    """Reflects `pad` pixels at each edge of [B, H, W, C], crops at random, and mirrors half.

    The crop is a square of `side`, or by default H by W. The frames of [B, T, H, W, C] share one.
    """

    def source(key: jax.Array, length: int) -> jax.Array:
        size = side or length
        start = jax.random.randint(key, (), -pad, length + pad - size + 1, jnp.int32)
        return length - 1 - jnp.abs(length - 1 - jnp.abs(jnp.arange(size) + start))

    def one(row: jax.Array, image: jax.Array) -> jax.Array:
        down, across, mirror = jax.random.split(jax.random.fold_in(key, row), 3)
        ys, xs = source(down, image.shape[-3]), source(across, image.shape[-2])
        if flip:
            xs = jnp.where(jax.random.bits(mirror, (), jnp.uint32) % 2 == 1, xs[::-1], xs)
        return image[..., ys, :, :][..., xs, :]

    return jax.vmap(one)(rows, images) if pad or flip or side else images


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
