"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018), for continuous actions.

The actor, the critics and the temperature take their steps together, from one loss in which each
sees the others as constants. Densities are over actions scaled to [-1, 1]. Only the critics
train the torso (Yarats et al. 2021).

Axes: T steps of a rollout, U updates, N transitions, A numbers of an action.
"""

import math

import jax
import jax.numpy as jnp

from haiku_models.rl import distributions, torso
from haiku_models.rl.agent import LEARNING, AgentState, View, flatten, row_keys
from haiku_models.rl.approximators import soft_update
from haiku_models.rl.replay import Batch, ReplayAgent
from haiku_models.training.state import Context, Metrics, PyTree, Weights

CRITICS = ("q1", "q2")


class SoftActor(ReplayAgent):
    """How SAC and CrossQ act, and how they train their actor against their critics.

    The approximators are "policy", a `Policy` before tanh, and "q1" and "q2", each a `Q`.
    """

    SQUASHES = True

    def more_params(self) -> PyTree:
        return {"temperature": {"log": jnp.array(math.log(self.settings.temperature), float)}}

    def noise(self, key: jax.Array, ctx: Context) -> tuple[jax.Array, jax.Array]:
        """Normal noise [T, A], and whether to act uniformly at random instead, [T]."""
        length = self.config.rollout_length
        normal = jax.random.normal(key, (length, self.actions.size))
        return normal, jnp.full(length, self.is_filling(ctx.step))

    def act(self, weights: Weights, view: View, noise: PyTree) -> jax.Array:
        normal, at_random = noise
        policy = self.run("policy", weights.params, view.inputs)
        uniform = jax.lax.erf(normal / math.sqrt(2))
        return jnp.where(at_random[:, None], uniform, distributions.squashed(policy, normal)[0])

    def greedy(self, weights: Weights, view: View) -> jax.Array:
        return jnp.tanh(self.run("policy", weights.params, view.inputs)["mu"])

    def update_noise(self, ctx: Context, shape: tuple[int, int]) -> PyTree:
        """Returns normal noise for the present and the next action, [U, N, 2, A]."""
        draw = jax.vmap(lambda key: jax.random.normal(key, (*shape, 2, self.actions.size)), 0, 1)
        return jax.vmap(flatten)(draw(row_keys(ctx, LEARNING)))

    def actor_loss(
        self, params: PyTree, fixed: PyTree, inputs: jax.Array, noise: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """The actor's loss and the temperature's. Each sees the rest as the constants `fixed`."""
        inputs = jax.lax.stop_gradient(inputs)
        action, log_density = distributions.squashed(self.run("policy", params, inputs), noise)
        value = self.min_q(fixed, inputs, action)
        actor = jnp.mean(temperature(fixed) * log_density - value)
        entropy = -jax.lax.stop_gradient(log_density).mean()
        # The temperature falls while the entropy is above its target of -1 for each number.
        tuning = params["temperature"]["log"] * (entropy + self.actions.size)
        metrics = {"value": value.mean(), "entropy": entropy, "temperature": temperature(fixed)}
        return actor + tuning * self.settings.learn_temperature, metrics

    def next_action(
        self, params: PyTree, batch: Batch, noise: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The present policy's action [N, A] after each transition, and its log-density [N]."""
        policy = self.run("policy", params, self.encode(params, batch.next_observation))
        return distributions.squashed(policy, noise)

    def min_q(self, params: PyTree, inputs: jax.Array, action: jax.Array) -> jax.Array:
        """The smaller of the two critics' values, [N]."""
        return jnp.minimum(*(self.run(role, params, inputs, action) for role in CRITICS))


class SAC(SoftActor):
    """The critics and the torso have target copies."""

    SECTION = "sac"

    def target(self, params: PyTree) -> PyTree:
        return self.owned(params, *CRITICS, torso.ROLE)

    def targets(
        self, shared: AgentState, batch: Batch, noise: jax.Array, discount: jax.Array
    ) -> jax.Array:
        """The reward, and the soft value of the present policy's next action: [N]."""
        params = shared.weights.params
        action, log_density = self.next_action(params, batch, noise)
        inputs = self.encode(shared.target, batch.next_observation)
        soft_values = self.min_q(shared.target, inputs, action) - temperature(params) * log_density
        return batch.reward + discount * jnp.where(batch.terminated, 0, soft_values)

    def update(
        self, shared: AgentState, batch: Batch, noise: jax.Array, ctx: Context
    ) -> tuple[AgentState, Metrics]:
        fixed = shared.weights.params
        targets = self.targets(shared, batch, noise[:, 1], ctx.hyper["discount"])

        def loss(params: PyTree) -> tuple[jax.Array, Metrics]:
            inputs = self.encode(params, batch.observation)
            errors = (self.run(role, params, inputs, batch.action) - targets for role in CRITICS)
            critics = sum(jnp.mean(error**2) for error in errors) / 2
            actor, metrics = self.actor_loss(params, fixed, inputs, noise[:, 0])
            return critics + actor, {"value_loss": critics, **metrics}

        shared, metrics = self.descend(shared, loss, ctx)
        target = soft_update(shared.target, self.target(shared.weights.params), ctx.hyper["tau"])
        return shared._replace(target=target), metrics


def temperature(params: PyTree) -> jax.Array:
    """The weight of the entropy, in rewards for a nat."""
    return jnp.exp(params["temperature"]["log"])
