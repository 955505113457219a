"""Moving a cloud of points, and the Chamfer distance between two clouds.

Axes: N and M points, D coordinates.
"""

import haiku as hk
import jax
import jax.numpy as jnp
from jax import lax

from haiku_models.nets import platforms

_BLOCK = 64


class PointMLP(hk.Module):
    """Moves each point of [..., D] by a function of its position, initially very little.

    Args:
      width: of each hidden layer.
      depth: the number of hidden layers.
      name: the module's name.
    """

    def __init__(self, width: int = 128, depth: int = 2, name: str = "point_mlp") -> None:
        super().__init__(name=name)
        if width < 1 or depth < 0:
            raise ValueError(f"Expected a width from 1 and a depth from 0, got {width}, {depth}.")
        self._width, self._depth = width, depth

    def __call__(self, points: jax.Array, is_training: bool) -> jax.Array:
        x = points
        for index in range(self._depth):
            # Biases spread the first layer's kinks over the cloud, and away from its centre.
            spread = None if index else hk.initializers.RandomUniform(-1, 1)
            x = jax.nn.relu(hk.Linear(self._width, b_init=spread, name=f"hidden_{index}")(x))
        small = hk.initializers.TruncatedNormal(0.01 / x.shape[-1] ** 0.5)
        return points + hk.Linear(points.shape[-1], w_init=small, name="output")(x)


def squared_distances(
    points: jax.Array, others: jax.Array, is_real: jax.Array | None = None
) -> jax.Array:
    """From each of `points` [N, D] to the nearest of `others` [M, D] that `is_real` [M].

    The search never holds all N times M distances, and only its results get a gradient.
    """
    candidates = others if is_real is None else jnp.where(is_real[:, None], others, jnp.inf)
    clouds = lax.stop_gradient((points, candidates))
    nearest = platforms.choose(_nearest_by_blocks, _nearest_at_once, *clouds)
    return jnp.sum((points - jnp.take(others, nearest, axis=0, mode="clip")) ** 2, axis=1)


def chamfer_distance(
    first: jax.Array,
    second: jax.Array,
    first_is_real: jax.Array | None = None,
    second_is_real: jax.Array | None = None,
) -> jax.Array:
    """The mean squared distance to the nearest point of the other cloud, summed both ways.

    The clouds are [N, D] and [M, D]. The masks [N] and [M] are false for padding of any values.
    """
    clouds = [
        (x, None) if real is None else (jnp.where(real[:, None], x, 0), real)
        for x, real in ((first, first_is_real), (second, second_is_real))
    ]
    there, back = (
        squared_distances(x, *other).mean(where=real) for (x, real), other in (clouds, clouds[::-1])
    )
    return there + back


def _nearest_at_once(points: jax.Array, others: jax.Array) -> jax.Array:
    """An accelerator computes the distances inside the search."""
    squares = [(x[:, None] - y[None]) ** 2 for x, y in zip(points.T, others.T, strict=True)]
    return lax.argmin(sum(squares[1:], squares[0]), 1, jnp.int32)


def _nearest_by_blocks(points: jax.Array, others: jax.Array) -> jax.Array:
    """Finds the nearest block, then its nearest point: on a CPU, min is far faster than argmin."""
    others = jnp.pad(others, ((0, -len(others) % _BLOCK), (0, 0)), constant_values=jnp.inf)
    blocks, axes = others.reshape(-1, _BLOCK, others.shape[1]), list(points.T)

    def consider(index: jax.Array, best: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        # By differences: expanding the square would lose small distances to rounding.
        squares = [(x[None] - y[:, None]) ** 2 for x, y in zip(axes, blocks[index].T, strict=True)]
        minimum = sum(squares[1:], squares[0]).min(axis=0)
        return jnp.minimum(minimum, best[0]), jnp.where(minimum < best[0], index, best[1])

    start = jnp.full_like(axes[0], jnp.inf), jnp.zeros(len(points), jnp.int32)
    _, block = lax.fori_loop(jnp.int32(0), jnp.int32(len(blocks)), consider, start)
    inside = jnp.sum((points[:, None] - blocks[block]) ** 2, axis=2)
    return block * _BLOCK + lax.argmin(inside, 1, jnp.int32)
