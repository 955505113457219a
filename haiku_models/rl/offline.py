"""SAC and DQN for a log alone, each held near the log's actions by a term of imitation.

A critic cannot be corrected about actions that the log lacks, and its errors there would draw the
policy. For SAC the term is that of TD3+BC (Fujimoto and Gu 2021), and for DQN that of conservative
Q-learning (Kumar et al. 2020). The networks are the online agents', which can go on from them.

Axes: N transitions.
"""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from haiku_models.rl import distributions, transitions
from haiku_models.rl.agent import AgentState
from haiku_models.rl.buffers import Batch
from haiku_models.rl.dqn import DQN
from haiku_models.rl.learner import AgentLearner
from haiku_models.rl.replay import ReplayAgent, by_update
from haiku_models.rl.sac import SAC
from haiku_models.rl.transitions import Logged
from haiku_models.training.state import Context, Metrics, PyTree, State


class OfflineAgent(ReplayAgent):
    """A replay agent with no buffer."""

    RELABELS_GOALS = False

    @abc.abstractmethod
    def clone(
        self, shared: AgentState, batch: Batch, noise: PyTree, ctx: Context
    ) -> tuple[AgentState, Metrics]:
        """As `update`, down the imitation term alone."""

    def memory(self) -> Any:
        return None

    def caution(self, ctx: Context) -> jax.Array:
        """The weight of imitation, which falls geometrically over the schedule."""
        progress = jnp.minimum(ctx.step / ctx.hyper["decay_steps"], 1)
        return ctx.hyper["caution"] * ctx.hyper["relaxation"] ** progress


class CautiousSAC(OfflineAgent, SAC):
    """The actor also descends its squared distance from the logged actions."""

    def actor_penalty(self, policy: PyTree, batch: Batch, value: jax.Array, ctx: Context) -> Any:
        scale = jax.lax.stop_gradient(ctx.mean(jnp.abs(value)))
        return self.caution(ctx) * scale * _distance(policy, batch)

    def clone(
        self, shared: AgentState, batch: Batch, noise: PyTree, ctx: Context
    ) -> tuple[AgentState, Metrics]:
        def loss(params: PyTree) -> tuple[jax.Array, Metrics]:
            policy = self.run("policy", params, self.encode(params, batch.observation))
            return _distance(policy, batch), {}

        if not self.parts(shared.weights.params):
            return self.descend(shared, loss, ctx)
        if self.torso.modules:  # The torso is in the critics' part.
            shared, _ = self.descend(shared, loss, ctx, "critics")
        return self.descend(shared, loss, ctx, "actor")


class CautiousDQN(OfflineAgent, DQN):
    """The values are also the logits of a policy, which is to make the logged actions likely."""

    def penalty(self, values: jax.Array, batch: Batch, ctx: Context) -> jax.Array:
        return self.caution(ctx) * self._cross_entropy(values, batch)

    def clone(
        self, shared: AgentState, batch: Batch, noise: PyTree, ctx: Context
    ) -> tuple[AgentState, Metrics]:
        def loss(params: PyTree) -> tuple[jax.Array, Metrics]:
            return self._cross_entropy(self.values(params, batch.observation), batch), {}

        return self.descend(shared, loss, ctx)

    def _cross_entropy(self, values: jax.Array, batch: Batch) -> jax.Array:
        policy = {"logits": self.actions.by_head(values, batch.mask)}
        return -distributions.log_probability(policy, batch.action).mean()


@dataclasses.dataclass
class LogLearner(AgentLearner):
    """Has an agent learn from each step's `Logged`; or if it `clones`, only imitate its actions."""

    clones: bool = False

    def hyperparameters(self) -> dict[str, Any]:
        keys = self.agent.config.offline
        return super().hyperparameters() | {key: keys[key] for key in ("caution", "relaxation")}

    def init(self, key: jax.Array) -> State:
        return State(self.agent.init(key, self.all_hyperparameters())[0])

    def update(
        self, state: State, batch: tuple[None, Logged], ctx: Context
    ) -> tuple[State, Metrics]:
        agent: Any = self.agent
        logged = batch[1]
        shared = agent.with_log_statistics(state.shared, logged, ctx)
        update = agent.clone if self.clones else agent.update
        with agent.learning(shared, ctx) as ctx:
            shared, metrics = agent.replay(shared, by_update(logged.transitions), ctx, update)
        return State(shared), transitions.mean_over_devices(metrics, {})


def _distance(policy: PyTree, batch: Batch) -> jax.Array:
    return jnp.sum((jnp.tanh(policy["mu"]) - batch.action) ** 2, axis=1).mean()
