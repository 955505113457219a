"""Proximal policy optimisation (Schulman et al. 2017), for discrete and continuous actions.

Axes: B environments on one device, T steps of a rollout, N transitions.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from haiku_models.rl import distributions, sequences
from haiku_models.rl.agent import Agent, AgentState, View, flatten
from haiku_models.rl.torso import Features
from haiku_models.rl.transitions import Transitions
from haiku_models.training.state import Context, Metrics, PyTree, Weights


class Examples(NamedTuple):
    """Transitions [N, ...], with the acting policy's log-probabilities, advantages and targets."""

    features: Features
    first: jax.Array
    mask: jax.Array | None
    action: jax.Array
    log_probability: jax.Array
    advantage: jax.Array
    target: jax.Array


def advantages(
    rollout: Transitions, values: jax.Array, next_values: jax.Array, discount: Any, gae_lambda: Any
) -> jax.Array:
    """Generalised advantage estimates [B, T].

    A truncated episode bootstraps from `next_values` [B, T], and a terminated episode does not. No
    error is carried back across the end of either.
    """
    errors = rollout.reward + discount * jnp.where(rollout.terminated, 0, next_values) - values
    decays = jnp.where(rollout.terminated | rollout.truncated, 0, discount * gae_lambda)

    def add(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        error, decay = step
        total = error + decay * later
        return total, total

    return jax.lax.scan(add, jnp.zeros_like(errors[:, 0]), (errors.T, decays.T), reverse=True)[1].T


class PPO(Agent):
    """Learns the approximators "policy", a `Policy`, and "value", a `V`."""

    SECTION = "ppo"
    TAKES_HEADS = True
    TAKES_MEMORY = True

    def noise(self, key: jax.Array, ctx: Context) -> jax.Array:
        shape = self.config.rollout_length, *self.actions.noise_shape
        return distributions.noise(key, shape, self.actions.discrete)

    def act(self, weights: Weights, view: View, noise: jax.Array) -> jax.Array:
        return distributions.sample(self.policy(weights.params, view), noise)

    def greedy(self, weights: Weights, view: View) -> jax.Array:
        return distributions.mode(self.policy(weights.params, view))

    def policy(self, params: PyTree, view: View) -> distributions.Parameters:
        """The distributions [N, ...] over legal actions."""
        outputs = self.run("policy", params, view.inputs)
        if not self.actions.discrete:
            return outputs
        return {"logits": self.actions.by_head(outputs["logits"], view.mask)}

    def improve(
        self, shared: AgentState, buffer: None, rollout: Transitions, ctx: Context
    ) -> tuple[AgentState, None, Metrics]:
        examples, carries = self.examples(shared.weights, rollout, ctx)

        def update(
            shared: AgentState, batch: Examples, carry: PyTree
        ) -> tuple[AgentState, Metrics]:
            advantage = batch.advantage - ctx.mean(batch.advantage)
            advantage = advantage / (jnp.sqrt(ctx.mean(advantage**2)) + 1e-8)
            batch = batch._replace(advantage=advantage)
            return self.descend(shared, lambda params: self.loss(params, batch, carry, ctx), ctx)

        shared, metrics = sequences.over_epochs(self, update, shared, examples, carries, ctx)
        return shared, None, metrics

    def examples(
        self, weights: Weights, rollout: Transitions, ctx: Context
    ) -> tuple[Examples, PyTree]:
        """Returns a rollout's examples [BT, ...], and the carry before each sequence."""
        shape = rollout.reward.shape
        hyper = ctx.hyper
        inputs, next_inputs, carries = sequences.replayed(self, weights, rollout)
        values = self.run("value", weights.params, inputs).reshape(shape)
        next_values = self.run("value", weights.params, next_inputs).reshape(shape)
        scaled = rollout._replace(
            reward=self.rewards(weights, flatten(rollout.reward)).reshape(shape)
        )
        advantage = advantages(scaled, values, next_values, hyper["discount"], hyper["gae_lambda"])
        observation, action = flatten((rollout.observation, rollout.action))
        mask = self.observations.mask(observation)
        policy = self.policy(weights.params, View(inputs, mask))
        examples = Examples(
            features=self.features(weights, observation),
            first=flatten(rollout.first),
            mask=mask,
            action=action,
            log_probability=distributions.log_probability(policy, action),
            advantage=flatten(advantage),
            target=flatten(advantage + values),
        )
        return examples, carries

    def loss(
        self, params: PyTree, batch: Examples, carry: PyTree, ctx: Context
    ) -> tuple[jax.Array, Metrics]:
        """The clipped objective, with the values' error and the entropy."""
        hyper = ctx.hyper
        inputs = self.encode(params, batch.features, carry, batch.first)
        policy = self.policy(params, View(inputs, batch.mask))
        log_ratio = distributions.log_probability(policy, batch.action) - batch.log_probability
        ratio = jnp.exp(log_ratio)
        clipped = jnp.clip(ratio, 1 - hyper["clip"], 1 + hyper["clip"])
        surrogate = jnp.minimum(ratio * batch.advantage, clipped * batch.advantage).mean()
        value_loss = jnp.mean((self.run("value", params, inputs) - batch.target) ** 2)
        entropy = distributions.entropy(policy).mean()
        total = hyper["value_weight"] * value_loss - surrogate - hyper["entropy_weight"] * entropy
        kl = jnp.mean(ratio - 1 - log_ratio)
        return total, {"value_loss": value_loss, "entropy": entropy, "kl": kl}
