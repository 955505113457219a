"""Double deep Q-learning (van Hasselt et al. 2016), for discrete actions.

With several heads, an action's value is the sum of its choices' (Sunehag et al. 2018), so each head
finds its best by itself.

Axes: T steps of a rollout, N transitions, H heads.
"""

import jax
import jax.numpy as jnp
import optax

from haiku_models.rl.agent import AgentState, View
from haiku_models.rl.distributions import mode, pick
from haiku_models.rl.replay import Buffer, Memory, ReplayAgent
from haiku_models.rl.transitions import Transitions
from haiku_models.training.state import Context, Metrics, PyTree, Weights


class DQN(ReplayAgent):
    """Its approximator is "q", a `Q` of type 2."""

    SECTION = "dqn"
    TAKES_HEADS = True

    def target(self, params: PyTree) -> PyTree:
        return params

    def epsilon(self, ctx: Context) -> jax.Array:
        """The chance of a random action: 1, then falling over a share of the schedule."""
        hyper = ctx.hyper
        progress = ctx.step / jnp.maximum(hyper["exploration_fraction"] * hyper["decay_steps"], 1)
        falling = 1 + jnp.minimum(progress, 1) * (hyper["final_epsilon"] - 1)
        return jnp.where(self.is_filling(ctx.step), 1, falling)

    def noise(self, key: jax.Array, ctx: Context) -> tuple[jax.Array, jax.Array]:
        """Whether to act at random [T], and a number for each head [T, H] by which to do so."""
        shape = 1 + len(self.actions.heads), self.config.rollout_length
        uniform = jax.random.uniform(key, shape)
        return uniform[0] < self.epsilon(ctx), uniform[1:].T

    def act(self, weights: Weights, view: View, noise: PyTree) -> jax.Array:
        at_random, uniform = noise
        best = self.greedy(weights, view)
        return jax.vmap(jnp.where)(at_random, self.actions.any_legal(uniform, view.mask), best)

    def greedy(self, weights: Weights, view: View) -> jax.Array:
        return self._best(self.run("q", weights.params, view.inputs), view.mask)

    def improve(
        self, shared: AgentState, memory: Buffer, seen: Transitions, ctx: Context
    ) -> tuple[AgentState, Buffer, Metrics]:
        shared, memory, metrics = super().improve(shared, memory, seen, ctx)
        due = (ctx.step + 1) % self.settings.target_period == 0
        target = optax.tree.where(due, shared.weights.params, shared.target)
        return shared._replace(target=target), memory, {**metrics, "epsilon": self.epsilon(ctx)}

    def targets(self, shared: AgentState, batch: Memory, discount: jax.Array) -> jax.Array:
        """The online network chooses the next action, and the target network values it: [N]."""
        online = self._values(shared.weights.params, batch.next_observation)
        target = self._values(shared.target, batch.next_observation)
        later = pick(self.actions.by_head(target), self._best(online, batch.next_mask))
        return batch.reward + discount * jnp.where(batch.terminated, 0, later)

    def update(
        self, shared: AgentState, batch: Memory, noise: None, ctx: Context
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

    def _best(self, values: jax.Array, mask: jax.Array | None) -> jax.Array:
        return mode({"logits": self.actions.by_head(values, mask)})
