"""ResNet-20's training step from `hk.Conv2D` and `hk.BatchNorm`, under plain jit."""

from typing import Any

import haiku as hk
import jax
import numpy as np
import optax
from timing import step_seconds, tell

optimizer = optax.sgd(0.1, 0.9)


def layer(x: jax.Array, channels: int, size: int = 3, stride: int = 1) -> jax.Array:
    """A convolution and its norm."""
    return hk.BatchNorm(True, True, 0.9)(hk.Conv2D(channels, size, stride)(x), True)


@hk.transform_with_state
def loss(x: jax.Array, y: jax.Array) -> jax.Array:
    """Of images [B, 32, 32, 3] and labels [B]."""
    x = jax.nn.relu(layer(x, 16))
    for channels in [16] * 3 + [32] * 3 + [64] * 3:
        stride = channels // x.shape[-1]
        branch = layer(jax.nn.relu(layer(x, channels, 3, stride)), channels)
        x = jax.nn.relu(branch + (x if stride == 1 else layer(x, channels, 1, stride)))
    logits = hk.Linear(10)(x.mean(axis=(1, 2)))
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def update(params: Any, state: Any, momentum: Any, batch: Any) -> Any:
    """One step."""
    gradients, state = jax.grad(loss.apply, has_aux=True)(params, state, None, *batch)
    changes, momentum = optimizer.update(gradients, momentum)
    return optax.apply_updates(params, changes), state, momentum


def main() -> None:
    """Prints the seconds of a step, on a fixed batch."""
    images = np.random.default_rng(0).normal(size=(128, 32, 32, 3)).astype(np.float32)
    batch = jax.device_put((images, np.arange(128) % 10))
    compiled = jax.jit(update, donate_argnums=(0, 1, 2))
    params, state = jax.jit(loss.init)(jax.random.key(0), *batch)
    assert hk.data_structures.tree_size(params) == 273_258
    carry = [params, state, optimizer.init(params)]

    def step(_: int) -> None:
        carry[:] = jax.block_until_ready(compiled(*carry, batch))

    tell(step_seconds(step, 5))


if __name__ == "__main__":
    main()
