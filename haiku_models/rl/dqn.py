"""Double deep Q-learning (van Hasselt et al. 2016), for discrete actions.

Axes: N transitions, n actions.
"""

import jax
import jax.numpy as jnp
import optax

from haiku_models.rl.agent import AgentState
from haiku_models.rl.distributions import pick
from haiku_models.rl.replay import Buffer, Memory, ReplayAgent
from haiku_models.rl.spaces import Observation
from haiku_models.rl.transitions import Transitions
from haiku_models.training.state import Context, Metrics, PyTree, Weights


class DQN(ReplayAgent):
    """Its approximator is "q", a `Q` of type 2."""

    SECTION = "dqn"

    def target(self, params: PyTree) -> PyTree:
        return params

    def epsilon(self, ctx: Context) -> jax.Array:
        """The chance of a random action: 1, then falling over a share of the schedule."""
        hyper = ctx.hyper
        progress = ctx.step / jnp.maximum(hyper["exploration_fraction"] * hyper["decay_steps"], 1)
        falling = 1 + jnp.minimum(progress, 1) * (hyper["final_epsilon"] - 1)
        return jnp.where(self.is_filling(ctx.step), 1, falling)

    def noise(self, key: jax.Array, ctx: Context) -> jax.Array:
        """Each step's random action, or -1 for none."""
        chance, choice = jax.random.uniform(key, (2, self.config.rollout_length))
        action = jnp.minimum(choice * self.actions.size, self.actions.size - 1).astype(jnp.int32)
        return jnp.where(chance < self.epsilon(ctx), action, -1)

    def act(self, weights: Weights, observation: Observation, noise: jax.Array) -> jax.Array:
        return jnp.where(noise < 0, self.greedy(weights, observation), noise)

    def greedy(self, weights: Weights, observation: Observation) -> jax.Array:
        values = self.run("q", weights.params, self.features(weights, observation))
        return values.argmax(axis=1).astype(jnp.int32)

    def improve(
        self, shared: AgentState, memory: Buffer, seen: Transitions, ctx: Context
    ) -> tuple[AgentState, Buffer, Metrics]:
        shared, memory, metrics = super().improve(shared, memory, seen, ctx)
        due = (ctx.step + 1) % self.settings.target_period == 0
        target = optax.tree.where(due, shared.weights.params, shared.target)
        return shared._replace(target=target), memory, {**metrics, "epsilon": self.epsilon(ctx)}

    def targets(self, shared: AgentState, batch: Memory, discount: jax.Array) -> jax.Array:
        """The online network chooses the next action, and the target network values it: [N]."""
        best = self.run("q", shared.weights.params, batch.next_observation).argmax(axis=1)
        later = pick(self.run("q", shared.target, batch.next_observation), best)
        return batch.reward + discount * jnp.where(batch.terminated, 0, later)

    def update(
        self, shared: AgentState, batch: Memory, noise: None, ctx: Context
    ) -> tuple[AgentState, Metrics]:
        targets = self.targets(shared, batch, ctx.hyper["discount"])

        def loss(params: PyTree) -> tuple[jax.Array, Metrics]:
            values = pick(self.run("q", params, batch.observation), batch.action)
            # Not Huber's loss: it would all but ignore the rare, large errors at an episode's end.
            return jnp.mean((values - targets) ** 2) / 2, {"value": values.mean()}

        return self.descend(shared, loss, ctx)
