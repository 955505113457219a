"""An exponential moving average of parameters and Haiku state."""

import jax
import jax.numpy as jnp

from haiku_models.training.state import Context, Weights


def update(average: Weights | None, new: Weights, ctx: Context) -> Weights | None:
    """Moves the average, if there is one, towards `new`. Counters and other integers are copied.

    The decay rises to `ema_decay` over the first steps, so that the initial weights fade.
    """
    if average is None:
        return None
    decay = jnp.minimum(ctx.hyper["ema_decay"], (1 + ctx.step) / (10 + ctx.step))

    def move(old: jax.Array, value: jax.Array) -> jax.Array:
        if not jnp.issubdtype(old.dtype, jnp.floating):
            return value
        return (value + decay * (old - value)).astype(old.dtype)

    return jax.tree.map(move, average, new)
