"""Double deep Q-learning (van Hasselt et al. 2016), for discrete actions.

With several heads, an action's value is the sum of its choices' (Sunehag et al. 2018), so each head
finds its best by itself.

Axes: N transitions, A the choices of all heads.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from haiku_models.rl.agent import AgentState
from haiku_models.rl.buffers import Batch, Buffer
from haiku_models.rl.distributions import pick
from haiku_models.rl.epsilon_greedy import ValueAgent
from haiku_models.rl.replay import ReplayAgent
from haiku_models.rl.transitions import Transitions
from haiku_models.training.state import Context, Metrics, PyTree


class DQN(ValueAgent, ReplayAgent):
    """Learns the approximator "q", a `Q` of type 2."""

    SECTION = "dqn"

    def target(self, params: PyTree) -> PyTree:
        return params

    def epsilon(self, ctx: Context) -> jax.Array:
        """The chance of a random action, which is 1 while the replay buffer fills."""
        return jnp.where(self.is_filling(ctx.step), 1, super().epsilon(ctx))

    def improve(
        self, shared: AgentState, buffer: Buffer, rollout: Transitions, ctx: Context
    ) -> tuple[AgentState, Buffer, Metrics]:
        shared, buffer, metrics = super().improve(shared, buffer, rollout, ctx)
        return shared, buffer, {**metrics, "epsilon": self.epsilon(ctx)}

    def replay(
        self, shared: AgentState, drawn: PyTree, ctx: Context, *more: Any
    ) -> tuple[AgentState, Metrics]:
        shared, metrics = super().replay(shared, drawn, ctx, *more)
        due = (ctx.step + 1) % self.settings.target_period == 0
        target = optax.tree.where(due, shared.weights.params, shared.target)
        return shared._replace(target=target), metrics

    def targets(self, shared: AgentState, batch: Batch, discount: jax.Array) -> jax.Array:
        """The online network chooses the next action, and the target network values it: [N]."""
        online = self.values(shared.weights.params, batch.next_observation)
        target = self.values(shared.target, batch.next_observation)
        chosen = self.best_actions(online, batch.next_mask)
        next_values = pick(self.actions.by_head(target), chosen)
        return batch.reward + discount * jnp.where(batch.terminated, 0, next_values)

    def update(
        self, shared: AgentState, batch: Batch, noise: None, ctx: Context
    ) -> tuple[AgentState, Metrics]:
        targets = self.targets(shared, batch, ctx.hyper["discount"])

        def loss(params: PyTree) -> tuple[jax.Array, Metrics]:
            of_all = self.values(params, batch.observation)
            values = pick(self.actions.by_head(of_all), batch.action)
            # Not Huber's loss: it would all but ignore the rare, large errors at an episode's end.
            error = jnp.mean((values - targets) ** 2) / 2
            return error + self.penalty(of_all, batch, ctx), {"value": values.mean()}

        return self.descend(shared, loss, ctx)

    def penalty(self, values: jax.Array, batch: Batch, ctx: Context) -> jax.Array | float:
        """A further term of the loss, given the `values` of all choices."""
        return 0.0

    def values(self, params: PyTree, features: PyTree) -> jax.Array:
        """The value of each choice, [N, A]."""
        return self.run("q", params, self.encode(params, features))
