"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018), for continuous actions.

The critics give values or distributions, as `critics` describes. Densities are over actions scaled
to [-1, 1]. Only the critics train the torso (Yarats et al. 2021).

Axes: T steps of a rollout, U updates, N transitions, A numbers of an action.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from haiku_models.rl import critics, distributions, networks, torso
from haiku_models.rl.agent import AgentState, View
from haiku_models.rl.approximators import soft_update
from haiku_models.rl.buffers import Batch
from haiku_models.rl.replay import ReplayAgent
from haiku_models.training.state import Context, IfAny, Metrics, PyTree, Weights

CRITICS = ("q1", "q2")
Loss = Callable[[PyTree], tuple[jax.Array, Metrics]]


class SAC(ReplayAgent):
    """Learns "policy", a `Policy` before tanh, and "q1" and "q2", each a `Q` or a `CategoricalQ`.

    With a `policy_delay`, the actor has an optimiser state apart from the critics', and steps once
    in so many updates. Without one, all step together, down the sum of their losses.
    """

    SECTION = "sac"
    SQUASHES = True

    def more_params(self) -> PyTree:
        return {"temperature": {"log": jnp.array(math.log(self.settings.temperature), float)}}

    def target(self, params: PyTree) -> PyTree:
        return self.owned(params, *CRITICS, torso.ROLE)

    def parts(self, params: PyTree) -> dict[str, PyTree] | None:
        if not self.settings.get("policy_delay"):
            return None
        of_critics = self.owned(params, *CRITICS, torso.ROLE)
        actor = {name: module for name, module in params.items() if name not in of_critics}
        return {"critics": of_critics, "actor": actor}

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
        return self.normal_noise(ctx, (*shape, 2, self.actions.size))

    def update(
        self, shared: AgentState, batch: Batch, noise: jax.Array, ctx: Context
    ) -> tuple[AgentState, Metrics]:
        critic_loss = self.critic_loss(shared, batch, noise[:, 1], ctx)
        actor_loss = functools.partial(self.actor_loss, batch=batch, noise=noise[:, 0], ctx=ctx)

        def both_losses(params: PyTree, fixed: PyTree = shared.weights.params) -> tuple[Any, Any]:
            of_critics, _ = critic_loss(params)
            of_actor, metrics = actor_loss(params, fixed)
            return of_critics + of_actor, {"value_loss": of_critics, **metrics}

        def step_actor(shared: AgentState) -> tuple[AgentState, Metrics]:
            loss = functools.partial(actor_loss, fixed=shared.weights.params)
            shared, metrics = self.descend(shared, loss, ctx, "actor")
            return shared, {"entropy": metrics["entropy"]}

        if delay := self.settings.get("policy_delay"):
            shared, metrics = self.descend(shared, critic_loss, ctx, "critics")
            shared, of_actor = self.every(delay, step_actor, shared, ctx)
            metrics = {**metrics, **of_actor, "temperature": temperature(shared.weights.params)}
        else:
            shared, metrics = self.descend(shared, both_losses, ctx)
        if shared.target is None:
            return shared, metrics
        target = soft_update(shared.target, self.target(shared.weights.params), ctx.hyper["tau"])
        return shared._replace(target=target), metrics

    def replay(self, *arguments: Any) -> tuple[AgentState, Metrics]:
        shared, metrics = super().replay(*arguments)
        entropy = metrics.get("entropy")
        if isinstance(entropy, IfAny) and self.settings.policy_delay <= self.config.replay.updates:
            # Each step has an entropy. An `IfAny` would shift the slots of a checkpoint's sums.
            metrics = {**metrics, "entropy": entropy.value}
        return shared, metrics

    def critic_loss(self, shared: AgentState, batch: Batch, noise: jax.Array, ctx: Context) -> Loss:
        """The target is the reward, and the soft value of the present policy's next action.

        A critic with batch statistics takes present and next pairs as one batch, and so does its
        target copy. Both are then normalised alike (Bhatt et al. 2024; Palenicek et al. 2025).
        """
        fixed = shared.weights.params
        policy = self.run("policy", fixed, self.encode(fixed, batch.next_observation))
        next_action, log_density = distributions.squashed(policy, noise)
        discount = jnp.where(batch.terminated, 0, ctx.hyper["discount"])
        reward = batch.reward - discount * temperature(fixed) * log_density
        present = batch.observation, batch.action
        following = batch.next_observation, next_action

        def outputs(params: PyTree, features: PyTree, action: jax.Array) -> list[jax.Array]:
            inputs = self.encode(params, features)
            return [self.run(role, params, inputs, action) for role in CRITICS]

        def together(params: PyTree) -> tuple[list[jax.Array], list[jax.Array]]:
            both = outputs(params, *jax.tree.map(_interleaved, present, following))
            return [each[0::2] for each in both], [each[1::2] for each in both]

        def loss(params: PyTree) -> tuple[jax.Array, Metrics]:
            if shared.target is None:
                now, later = together(params)
            elif self.owned(shared.weights.state, *CRITICS):
                now, _ = together(params)
                with networks.in_training_mode(shared.target):
                    _, later = together(shared.target)
            else:
                now, later = outputs(params, *present), outputs(shared.target, *following)
            targets = critics.target(critics.lower(*later), reward, discount)
            values = jnp.stack([critics.value(each) for each in now])
            first, second = (critics.loss(each, targets) for each in now)
            return first + second, {"value": values.mean()}

        return loss

    def actor_loss(
        self, params: PyTree, fixed: PyTree, batch: Batch, noise: jax.Array, ctx: Context
    ) -> tuple[jax.Array, Metrics]:
        """The actor's loss and the temperature's. Each sees the rest as the constants `fixed`."""
        inputs = self.encode(fixed, batch.observation)
        policy = self.run("policy", params, inputs)
        action, log_density = distributions.squashed(policy, noise)
        values = (critics.value(self.run(role, fixed, inputs, action)) for role in CRITICS)
        value = jnp.minimum(*values)
        actor = jnp.mean(temperature(fixed) * log_density - value)
        entropy = -jax.lax.stop_gradient(log_density).mean()
        wanted = ctx.hyper.get("target_entropy", -1.0) * self.actions.size
        tuning = params["temperature"]["log"] * (entropy - wanted) * self.settings.learn_temperature
        metrics = {"value": value.mean(), "entropy": entropy, "temperature": temperature(fixed)}
        return actor + tuning + self.actor_penalty(policy, batch, value, ctx), metrics

    def actor_penalty(self, policy: PyTree, batch: Batch, value: jax.Array, ctx: Context) -> Any:
        """A further term of the actor's loss, given its distributions and their values [N]."""
        return 0.0


class CrossQ(SAC):
    """SAC with no target networks (Bhatt et al. 2024), which needs batch norm in its critics."""

    SECTION = "crossq"

    def target(self, params: PyTree) -> None:
        return None


def temperature(params: PyTree) -> jax.Array:
    """The weight of the entropy, in scaled rewards for a nat."""
    return jnp.exp(params["temperature"]["log"])


def _interleaved(present: jax.Array, following: jax.Array) -> jax.Array:
    """Joins two arrays [N, ...] row by row, which keeps each environment's rows together."""
    return jnp.stack([present, following], axis=1).reshape(-1, *present.shape[1:])
