"""The learning rate at each step: a linear warm-up, then constant or a cosine decay.

optax's schedules branch on their settings in Python. Here the settings are traced values, so runs
that differ only in them can share one compiled program.
"""

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from haiku_models.errors import check_choice, require
from haiku_models.training.state import Context

_WARMUP_SHARE = 0.05


def check(optimizer: ConfigDict) -> None:
    """Refuses impossible values of the `optimizer` keys that every experiment has."""
    check_choice("optimizer.schedule", optimizer.schedule, ("cosine", "constant"))
    for key in ("learning_rate", "warmup_steps", "final_fraction"):
        require((optimizer[key] or 0) >= 0, f"optimizer.{key}", "0 or more", optimizer[key])
    for key in ("decay_steps", "clip_norm"):
        value = optimizer[key]
        require(value is None or value > 0, f"optimizer.{key}", "more than 0, or None", value)


def hyperparameters(optimizer: ConfigDict, horizon: int) -> dict[str, float]:
    """Returns the values that `learning_rate` reads, for a schedule that ends at `horizon`."""
    is_cosine = optimizer.schedule == "cosine"
    warmup = optimizer.warmup_steps
    return {
        "learning_rate": optimizer.learning_rate,
        "warmup_steps": int(_WARMUP_SHARE * horizon * is_cosine) if warmup is None else warmup,
        "decay_steps": horizon,
        "final_fraction": optimizer.final_fraction if is_cosine else 1.0,
    }


def learning_rate(ctx: Context) -> jax.Array:
    """The rate of this step. The first step's is above zero, so that no step is wasted."""
    warmup, final = ctx.hyper["warmup_steps"], ctx.hyper["final_fraction"]
    step = ctx.step.astype(warmup.dtype)
    progress = jnp.clip((step - warmup) / jnp.maximum(ctx.hyper["decay_steps"] - warmup, 1), 0, 1)
    decay = final + (1 - final) * (1 + jnp.cos(jnp.pi * progress)) / 2
    return ctx.hyper["learning_rate"] * jnp.minimum((step + 1) / (warmup + 1), 1) * decay
