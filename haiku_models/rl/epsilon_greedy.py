"""Acting by action values: the best legal choice, or with a chance of ε any legal one.

Axes: B environments, T steps of a rollout, H heads, A the choices of all heads.
"""

import jax
import jax.numpy as jnp

from haiku_models.rl import distributions
from haiku_models.rl.actions import Actions
from haiku_models.training.state import Context

Noise = tuple[jax.Array, jax.Array]
"""Whether to act at random, and a number for each head by which to do so."""


def epsilon(ctx: Context) -> jax.Array:
    """It falls from 1 to "final_epsilon", over the "exploration_fraction" of the schedule."""
    hyper = ctx.hyper
    progress = ctx.step / jnp.maximum(hyper["exploration_fraction"] * hyper["decay_steps"], 1)
    return 1 + jnp.minimum(progress, 1) * (hyper["final_epsilon"] - 1)


def noise(key: jax.Array, actions: Actions, length: int, chance: jax.Array) -> Noise:
    """One environment's, [T] and [T, H]."""
    uniform = jax.random.uniform(key, (1 + len(actions.heads), length))
    return uniform[0] < chance, uniform[1:].T


def best(actions: Actions, values: jax.Array, mask: jax.Array | None) -> jax.Array:
    """The legal actions [B, ...] of the highest `values` [B, A]."""
    return distributions.mode({"logits": actions.by_head(values, mask)})


def explored(actions: Actions, chosen: jax.Array, mask: jax.Array | None, own: Noise) -> jax.Array:
    """Replaces `chosen` actions [B, ...] with random legal ones, where one step's noise says to."""
    at_random, uniform = own
    return jax.vmap(jnp.where)(at_random, actions.any_legal(uniform, mask), chosen)
