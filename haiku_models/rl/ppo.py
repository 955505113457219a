"""Proximal policy optimisation (Schulman et al. 2017), for discrete and continuous actions.

Axes: B environments on one device, T steps of a rollout, U updates, N transitions.
"""

from typing import Any

import jax
import jax.numpy as jnp

from haiku_models.rl import distributions
from haiku_models.rl.agent import SAMPLING, Agent, AgentState, flatten
from haiku_models.rl.spaces import Observation
from haiku_models.rl.transitions import Transitions
from haiku_models.training import shuffling
from haiku_models.training.state import Context, Metrics, PyTree, Weights


def advantages(
    seen: Transitions, values: jax.Array, next_values: jax.Array, discount: Any, smoothing: Any
) -> jax.Array:
    """Generalised advantage estimates [B, T].

    An episode that is cut short goes on in `next_values`; one that has ended does not. Nothing
    reaches back across either.
    """
    errors = seen.reward + discount * jnp.where(seen.terminated, 0, next_values) - values
    carried = jnp.where(seen.terminated | seen.truncated, 0, discount * smoothing)

    def add(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        total = step[0] + step[1] * later
        return total, total

    return jax.lax.scan(add, jnp.zeros_like(errors[:, 0]), (errors.T, carried.T), reverse=True)[1].T


class PPO(Agent):
    """Its approximators are "policy", a `Policy`, and "value", a `V`."""

    SECTION = "ppo"

    def noise(self, key: jax.Array, ctx: Context) -> jax.Array:
        shape = self.config.rollout_length, self.actions.size
        return distributions.noise(key, shape, self.actions.discrete)

    def act(self, weights: Weights, observation: Observation, noise: jax.Array) -> jax.Array:
        return distributions.sample(self.policy(weights, observation), noise)

    def greedy(self, weights: Weights, observation: Observation) -> jax.Array:
        return distributions.mode(self.policy(weights, observation))

    def policy(self, weights: Weights, observation: Observation) -> distributions.Parameters:
        """The distributions over actions in observations [N, ...]."""
        return self.run("policy", weights.params, self.features(weights, observation))

    def improve(
        self, shared: AgentState, memory: None, seen: Transitions, ctx: Context
    ) -> tuple[AgentState, None, Metrics]:
        weights = shared.weights
        shape = seen.reward.shape
        hyper = ctx.hyper
        flat = flatten(seen)
        inputs = self.features(weights, flat.observation)
        values, next_values = (
            self.run("value", weights.params, x).reshape(shape)
            for x in (inputs, self.features(weights, flat.next_observation))
        )
        scaled = seen._replace(reward=self.rewards(weights, flat.reward).reshape(shape))
        advantage = advantages(scaled, values, next_values, hyper["discount"], hyper["gae_lambda"])
        before = distributions.log_probability(
            self.run("policy", weights.params, inputs), flat.action
        )
        examples = inputs, flat.action, before, *flatten((advantage, advantage + values))

        def update(shared: AgentState, chosen: jax.Array) -> tuple[AgentState, Metrics]:
            minibatch = (x.at[chosen].get(mode="promise_in_bounds") for x in examples)
            return self.descend(shared, self._loss(ctx, *minibatch), ctx)

        shared, metrics = jax.lax.scan(update, shared, self._minibatches(ctx))
        return shared, None, jax.tree.map(jnp.mean, metrics)

    def _minibatches(self, ctx: Context) -> jax.Array:
        """Returns [U, N] places in the flat rollout.

        Each environment shuffles its own steps, and gives each minibatch an equal share. So no
        transition has to cross to another device, and a minibatch is the same on any number.
        """
        length = self.config.rollout_length
        epochs = self.settings.epochs
        keys = shuffling.round_keys(jax.random.fold_in(ctx.key, SAMPLING))
        positions = ctx.rows[:, None] * epochs * length + jnp.arange(epochs * length)[None, :]
        times = shuffling.example_indices(keys, positions.astype(jnp.uint32), length)
        places = times + length * jnp.arange(len(ctx.rows), dtype=jnp.int32)[:, None]
        share = self.config.minibatch_size // self.config.batch_size
        return (
            places.reshape(len(places), -1, share).swapaxes(0, 1).reshape(-1, len(places) * share)
        )

    def _loss(
        self,
        ctx: Context,
        inputs: jax.Array,  # [N, ...]
        actions: jax.Array,  # [N, ...]
        before: jax.Array,  # [N], the log-probabilities when they were taken
        advantage: jax.Array,  # [N]
        targets: jax.Array,  # [N]
    ) -> Any:
        hyper = ctx.hyper
        advantage = advantage - ctx.mean(advantage)
        advantage = advantage / (jnp.sqrt(ctx.mean(advantage**2)) + 1e-8)

        def loss(params: PyTree) -> tuple[jax.Array, Metrics]:
            policy = self.run("policy", params, inputs)
            log_ratio = distributions.log_probability(policy, actions) - before
            ratio = jnp.exp(log_ratio)
            clipped = jnp.clip(ratio, 1 - hyper["clip"], 1 + hyper["clip"])
            surrogate = jnp.minimum(ratio * advantage, clipped * advantage).mean()
            value_loss = jnp.mean((self.run("value", params, inputs) - targets) ** 2)
            entropy = distributions.entropy(policy).mean()
            total = (
                hyper["value_weight"] * value_loss - surrogate - hyper["entropy_weight"] * entropy
            )
            return total, {
                "value_loss": value_loss,
                "entropy": entropy,
                "kl": jnp.mean(ratio - 1 - log_ratio),
            }

        return loss
