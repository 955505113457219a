"""PQN (Gallici et al. 2025): Q-learning from λ-returns, with no replay and no target network.

Layer norm in the network, and many environments at once, keep learning stable. With several heads,
an action's value is the sum of its choices', as in DQN.

Axes: B environments on one device, T steps of a rollout, N transitions.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from haiku_models.rl import sequences
from haiku_models.rl.agent import AgentState, flatten
from haiku_models.rl.distributions import pick
from haiku_models.rl.epsilon_greedy import ValueAgent
from haiku_models.rl.torso import Features
from haiku_models.rl.transitions import Transitions
from haiku_models.training.state import Context, Metrics, PyTree, Weights


class Examples(NamedTuple):
    """Transitions [N, ...], with returns that stay fixed through the epochs."""

    features: Features
    first: jax.Array
    action: jax.Array
    target: jax.Array


def lambda_returns(
    rollout: Transitions, next_values: jax.Array, discount: Any, q_lambda: Any
) -> jax.Array:
    """Peng's Q(λ) returns [B, T], from the best value [B, T] after each step.

    Where a rollout or an episode is cut short, the return rests on that value alone.
    """
    is_cut = jnp.asarray(rollout.truncated).at[:, -1].set(True)

    def back(later: jax.Array, step: Any) -> tuple[jax.Array, jax.Array]:
        reward, value, terminated, cut = step
        next_return = jnp.where(cut, value, value + q_lambda * (later - value))
        total = reward + discount * jnp.where(terminated, 0, next_return)
        return total, total

    steps = [array.T for array in (rollout.reward, next_values, rollout.terminated, is_cut)]
    return jax.lax.scan(back, jnp.zeros_like(next_values[:, 0]), steps, reverse=True)[1].T


class PQN(ValueAgent):
    """Learns the approximator "q", a `Q` of type 2."""

    SECTION = "pqn"
    TAKES_MEMORY = True

    def improve(
        self, shared: AgentState, buffer: None, rollout: Transitions, ctx: Context
    ) -> tuple[AgentState, None, Metrics]:
        examples, carries = self.examples(shared.weights, rollout, ctx)

        def update(
            shared: AgentState, batch: Examples, carry: PyTree
        ) -> tuple[AgentState, Metrics]:
            return self.descend(shared, lambda params: self.loss(params, batch, carry), ctx)

        shared, metrics = sequences.over_epochs(self, update, shared, examples, carries, ctx)
        return shared, None, {**metrics, "epsilon": self.epsilon(ctx)}

    def examples(
        self, weights: Weights, rollout: Transitions, ctx: Context
    ) -> tuple[Examples, PyTree]:
        """Returns a rollout's examples [BT, ...], and the carry before each sequence."""
        shape = rollout.reward.shape
        _, next_inputs, carries = sequences.replayed(self, weights, rollout)
        values = self.run("q", weights.params, next_inputs)
        mask = self.observations.mask(flatten(rollout.next_observation))
        best = pick(self.actions.by_head(values), self.best_actions(values, mask))
        scaled = rollout._replace(
            reward=self.rewards(weights, flatten(rollout.reward)).reshape(shape)
        )
        hyper = ctx.hyper
        returns = lambda_returns(scaled, best.reshape(shape), hyper["discount"], hyper["q_lambda"])
        features = self.features(weights, flatten(rollout.observation))
        return Examples(features, *flatten((rollout.first, rollout.action, returns))), carries

    def loss(self, params: PyTree, batch: Examples, carry: PyTree) -> tuple[jax.Array, Metrics]:
        """Half the squared error of the values of the actions taken."""
        inputs = self.encode(params, batch.features, carry, batch.first)
        values = pick(self.actions.by_head(self.run("q", params, inputs)), batch.action)
        return jnp.mean((values - batch.target) ** 2) / 2, {"value": values.mean()}
