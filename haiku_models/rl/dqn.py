"""Double deep Q-learning (van Hasselt et al. 2016), for discrete actions.

With several heads, an action's value is the sum of its choices' (Sunehag et al. 2018), so each head
finds its best by itself.

Axes: N transitions.
"""

import jax
import jax.numpy as jnp
import optax

from haiku_models.rl.agent import AgentState
from haiku_models.rl.distributions import pick
from haiku_models.rl.epsilon_greedy import ValueAgent
from haiku_models.rl.replay import Batch, Buffer, ReplayAgent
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
        due = (ctx.step + 1) % self.settings.target_period == 0
        target = optax.tree.where(due, shared.weights.params, shared.target)
        return shared._replace(target=target), buffer, {**metrics, "epsilon": self.epsilon(ctx)}

    def targets(self, shared: AgentState, batch: Batch, discount: jax.Array) -> jax.Array:
        """The online network chooses the next action, and the target network values it: [N]."""
        online = self._values(shared.weights.params, batch.next_observation)
        target = self._values(shared.target, batch.next_observation)
        chosen = self.best_actions(online, batch.next_mask)
        next_values = pick(self.actions.by_head(target), chosen)
        return batch.reward + discount * jnp.where(batch.terminated, 0, next_values)

    def update(
        self, shared: AgentState, batch: Batch, noise: None, ctx: Context
    ) -> tuple[AgentState, Metrics]:
        targets = self.targets(shared, batch, ctx.hyper["discount"])

        def loss(params: PyTree) -> tuple[jax.Array, Metrics]:
            values = pick(
                self.actions.by_head(self._values(params, batch.observation)), batch.action
            )
            # Not Huber's loss: it would all but ignore the rare, large errors at an episode's end.
            return jnp.mean((values - targets) ** 2) / 2, {"value": values.mean()}

        return self.descend(shared, loss, ctx)

    def _values(self, params: PyTree, features: PyTree) -> jax.Array:
        return self.run("q", params, self.encode(params, features))
