"""The learning rate at each step: a linear warm-up, then constant or a cosine; or one of optax's.

optax's schedules branch on their settings in Python. In the two schedules here, the settings are
traced values, so runs that differ only in them can share one compiled program.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from haiku_models.config import optax_names
from haiku_models.errors import UsageError, check_choice, require
from haiku_models.training.state import Context

_WARMUP_SHARE = 0.05
_FROM_OPTAX = "optax_schedule"


def check(optimizer: ConfigDict) -> None:
    """Refuses impossible values of the `optimizer` keys that every experiment has."""
    names = [*optax_names.OWN_SCHEDULES, *optax_names.schedules()]
    check_choice("optimizer.schedule", optimizer.schedule, names)
    for key in ("learning_rate", "warmup_steps", "final_fraction"):
        require((optimizer[key] or 0) >= 0, f"optimizer.{key}", "0 or more", optimizer[key])
    for key in ("decay_steps", "clip_norm"):
        value = optimizer[key]
        require(value is None or value > 0, f"optimizer.{key}", "more than 0, or None", value)
    if optimizer.schedule not in optax_names.OWN_SCHEDULES:
        hyperparameters(optimizer, optimizer.decay_steps or 2**30)


def hyperparameters(optimizer: ConfigDict, horizon: int, batch_size: int = 0) -> dict[str, Any]:
    """Returns what `learning_rate` reads, for a schedule that ends at `horizon`."""
    is_constant = optimizer.schedule == "constant"
    peak = optimizer.learning_rate
    if batch_size and optimizer.get("reference_batch_size"):
        peak *= batch_size / optimizer.reference_batch_size
    warmup = optimizer.warmup_steps
    if warmup is None:
        warmup = 0 if is_constant else int(_WARMUP_SHARE * horizon)
    hyper = {
        "learning_rate": peak,
        "warmup_steps": warmup,
        "decay_steps": horizon,
        "final_fraction": 1.0 if is_constant else optimizer.final_fraction,
    }
    if optimizer.schedule not in optax_names.OWN_SCHEDULES:
        hyper[_FROM_OPTAX] = _from_optax(optimizer, hyper)
    return hyper


def learning_rate(ctx: Context) -> jax.Array:
    """The rate of this step. With the built-in warm-up, even the first step's is above zero."""
    if _FROM_OPTAX in ctx.hyper:
        return ctx.hyper[_FROM_OPTAX]
    warmup = ctx.hyper["warmup_steps"]
    final = ctx.hyper["final_fraction"]
    step = ctx.step.astype(warmup.dtype)
    progress = jnp.clip((step - warmup) / jnp.maximum(ctx.hyper["decay_steps"] - warmup, 1), 0, 1)
    decay = final + (1 - final) * (1 + jnp.cos(jnp.pi * progress)) / 2
    return ctx.hyper["learning_rate"] * jnp.minimum((step + 1) / (warmup + 1), 1) * decay


def round_steps(steps: float, least: int, most: int, digits: int = -2) -> int:
    """Makes a default length a round number within limits."""
    return min(max(int(round(steps, digits)), least), most)


def _from_optax(optimizer: ConfigDict, hyper: dict[str, Any]) -> Callable[[jax.Array], jax.Array]:
    """An argument that the schedule needs, and that is not given, comes from the usual keys."""
    function = optax_names.schedules()[optimizer.schedule]
    parameters = optax_names.parameters(function)
    peak = hyper["learning_rate"]
    defaults = {
        "value": peak,
        "peak_value": peak,
        "init_value": 0.0 if "peak_value" in parameters else peak,
        "end_value": peak * hyper["final_fraction"],
        "warmup_steps": hyper["warmup_steps"],
        "decay_steps": hyper["decay_steps"],
        "transition_steps": hyper["decay_steps"],
    }
    required = [name for name, p in parameters.items() if p.default is p.empty]
    arguments = {name: defaults[name] for name in required if name in defaults}
    arguments |= optax_names.given(function, optimizer)
    missing = [f"--config.optimizer.{name}" for name in required if name not in arguments]
    if missing:
        raise UsageError(f"optimizer.schedule: {optimizer.schedule} needs {', '.join(missing)}.")
    try:
        schedule = function(**arguments)
        jax.eval_shape(schedule, jnp.int32(0))
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(
            f"optimizer.schedule: {optimizer.schedule} refuses {arguments}: {error}"
        ) from error
    return lambda step: jnp.asarray(schedule(step), float)
