"""Acting by action values: the best legal choice, or with a chance of ε any legal one.

Axes: B environments, T steps of a rollout, H heads, A the choices of all heads.
"""

import jax
import jax.numpy as jnp

from haiku_models.rl import distributions
from haiku_models.rl.agent import Agent, View
from haiku_models.training.state import Context, Weights

Noise = tuple[jax.Array, jax.Array]
"""Whether to act at random, and a number for each head by which to do so."""


class ValueAgent(Agent):
    """An agent that acts by its approximator "q", a `Q` of type 2."""

    TAKES_HEADS = True

    def epsilon(self, ctx: Context) -> jax.Array:
        """The chance of a random action.

        The chance falls from 1 to "final_epsilon", over the "exploration_fraction" of the schedule.
        """
        hyper = ctx.hyper
        progress = ctx.step / jnp.maximum(hyper["exploration_fraction"] * hyper["decay_steps"], 1)
        return 1 + jnp.minimum(progress, 1) * (hyper["final_epsilon"] - 1)

    def noise(self, key: jax.Array, ctx: Context) -> Noise:
        """Returns one environment's `Noise`, [T] and [T, H]."""
        uniform = jax.random.uniform(key, (1 + len(self.actions.heads), self.config.rollout_length))
        return uniform[0] < self.epsilon(ctx), uniform[1:].T

    def act(self, weights: Weights, view: View, noise: Noise) -> jax.Array:
        at_random, uniform = noise
        random_actions = self.actions.any_legal(uniform, view.mask)
        return jax.vmap(jnp.where)(at_random, random_actions, self.greedy(weights, view))

    def greedy(self, weights: Weights, view: View) -> jax.Array:
        return self.best_actions(self.run("q", weights.params, view.inputs), view.mask)

    def best_actions(self, values: jax.Array, mask: jax.Array | None) -> jax.Array:
        """The legal actions [B, ...] of the highest `values` [B, A]."""
        return distributions.mode({"logits": self.actions.by_head(values, mask)})
