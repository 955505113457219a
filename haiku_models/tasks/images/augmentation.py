"""Random changes to a batch of images, on the device. Draws go by a row's index in the batch.

Axes: B batch, H height, W width, C channels.
"""

import jax
import jax.numpy as jnp

from haiku_models.training.state import AXIS, PyTree


def crop_and_flip(
    key: jax.Array, rows: jax.Array, images: jax.Array, pad: int, flip: bool, side: int | None
) -> jax.Array:
    """Reflects `pad` pixels at each edge of [B, H, W, C], crops at random, and mirrors half.

    The crop is a square of `side`, or by default H by W. A clip's frames share one crop.
    """

    def indices(key: jax.Array, length: int) -> jax.Array:
        size = side or length
        start = jax.random.randint(key, (), -pad, length + pad - size + 1, jnp.int32)
        return length - 1 - jnp.abs(length - 1 - jnp.abs(jnp.arange(size) + start))

    def crop(row: jax.Array, image: jax.Array) -> jax.Array:
        down, across, mirror = jax.random.split(jax.random.fold_in(key, row), 3)
        ys = indices(down, image.shape[-3])
        xs = indices(across, image.shape[-2])
        if flip:
            xs = jnp.where(jax.random.bits(mirror, (), jnp.uint32) % 2 == 1, xs[::-1], xs)
        return image[..., ys, :, :][..., xs, :]

    return jax.vmap(crop)(rows, images) if pad or flip or side else images


def mixup(key: jax.Array, rows: jax.Array, batch: PyTree, alpha: float) -> PyTree:
    """Blends each row of float arrays [B, ...] with its partner in the reversed global batch.

    A row's share is drawn from Beta(alpha, alpha) (Zhang et al. 2018). Call it inside the pmap.
    """
    shares = jax.vmap(
        lambda row: jax.random.beta(jax.random.fold_in(key, row), alpha, alpha, dtype=jnp.float32)
    )(rows)
    devices = jax.lax.axis_size(AXIS)

    def blend(array: jax.Array) -> jax.Array:
        other = array[::-1]
        if devices > 1:
            other = jax.lax.ppermute(other, AXIS, [(d, devices - 1 - d) for d in range(devices)])
        share = shares.reshape(-1, *[1] * (array.ndim - 1)).astype(array.dtype)
        return share * array + (1 - share) * other

    return jax.tree.map(blend, batch)
