"""CrossQ (Bhatt et al. 2024): SAC with batch renormalisation, and with no target networks.

The norms' statistics are Haiku state, taken over the whole minibatch on all devices.

Axes: B environments on one device, U updates, N transitions, A numbers of an action.
"""

from typing import Any

import jax
import jax.numpy as jnp

from haiku_models.rl import torso
from haiku_models.rl.agent import AgentState
from haiku_models.rl.replay import Batch
from haiku_models.rl.sac import CRITICS, SoftActor, temperature
from haiku_models.training.state import Context, Metrics, PyTree


class CrossQ(SoftActor):
    """The critics step at every update, and the actor at every `policy_delay`-th."""

    SECTION = "crossq"

    def parts(self, params: PyTree) -> dict[str, PyTree]:
        critics = self.owned(params, *CRITICS, torso.ROLE)
        actor = {name: module for name, module in params.items() if name not in critics}
        return {"critics": critics, "actor": actor}

    def update_noise(self, ctx: Context, shape: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
        """Returns SAC's noise, and at which updates [U] the actor steps."""
        done = ctx.step % self.settings.policy_delay * shape[0] + jnp.arange(shape[0])
        return super().update_noise(ctx, shape), done % self.settings.policy_delay == 0

    def update(
        self, shared: AgentState, batch: Batch, noise: Any, ctx: Context
    ) -> tuple[AgentState, Metrics]:
        normal, is_due = noise
        shared, metrics = self.step_critics(shared, batch, normal[:, 1], ctx)

        def step_actor() -> tuple[AgentState, Metrics]:
            fixed = shared.weights.params
            inputs = self.encode(fixed, batch.observation)
            stepped, actor_metrics = self.descend(
                shared, lambda p: self.actor_loss(p, fixed, inputs, normal[:, 0]), ctx, "actor"
            )
            return stepped, {"entropy": actor_metrics["entropy"], "actor_steps": jnp.ones(())}

        def leave_actor() -> tuple[AgentState, Metrics]:
            return shared, {"entropy": jnp.zeros(()), "actor_steps": jnp.zeros(())}

        shared, of_actor = jax.lax.cond(is_due, step_actor, leave_actor)
        return shared, {**metrics, **of_actor, "temperature": temperature(shared.weights.params)}

    def improve(
        self, shared: AgentState, buffer: Any, rollout: Any, ctx: Context
    ) -> tuple[AgentState, Any, Metrics]:
        shared, buffer, means = super().improve(shared, buffer, rollout, ctx)
        metrics = dict(means)
        metrics["entropy"] /= metrics.pop("actor_steps")
        return shared, buffer, metrics

    def step_critics(
        self, shared: AgentState, batch: Batch, noise: jax.Array, ctx: Context
    ) -> tuple[AgentState, Metrics]:
        """Present and next pairs go through as one batch, so both are normalised alike."""
        fixed = shared.weights.params
        next_action, log_density = self.next_action(fixed, batch, noise)
        features = jax.tree.map(_paired, batch.observation, batch.next_observation)
        actions = _paired(batch.action, next_action)

        def loss(params: PyTree) -> tuple[jax.Array, Metrics]:
            inputs = self.encode(params, features)
            both = jnp.stack([self.run(role, params, inputs, actions) for role in CRITICS])
            values = both[:, 0::2]
            next_values = both[:, 1::2]
            soft_values = next_values.min(axis=0) - temperature(fixed) * log_density
            targets = batch.reward + ctx.hyper["discount"] * jnp.where(
                batch.terminated, 0, soft_values
            )
            errors = values - jax.lax.stop_gradient(targets)[None]
            return jnp.mean(errors**2, axis=1).sum() / 2, {"value": values.mean()}

        return self.descend(shared, loss, ctx, "critics")


def _paired(current: jax.Array, following: jax.Array) -> jax.Array:
    """Interleaves two arrays [N, ...], which keeps each environment's rows together."""
    return jnp.stack([current, following], axis=1).reshape(-1, *current.shape[1:])
