"""The learners of an agent."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from haiku_models.rl import opponents, replay
from haiku_models.rl.agent import Agent, AgentState
from haiku_models.rl.envs.world import World
from haiku_models.training import optimizers
from haiku_models.training.learner import Learner, cast_like
from haiku_models.training.state import Context, Metrics, PyTree, State, Weights


@dataclasses.dataclass
class AgentLearner(Learner):
    """What learning from rollouts and from a log share.

    `all_hyperparameters` returns `ctx.hyper`'s values, for the optimiser's first state.
    """

    agent: Agent
    all_hyperparameters: Callable[[], optimizers.Hyper]

    def hyperparameters(self) -> dict[str, Any]:
        config = self.agent.config
        numbers = {k: v for k, v in self.agent.settings.items() if isinstance(v, float)}
        return (
            optimizers.hyperparameters(config.optimizer) | numbers | {"discount": config.discount}
        )

    def start_from(self, shared: AgentState, given: Weights) -> AgentState:
        """The target networks and the normalisers start from the earlier run too."""
        weights = cast_like(given, shared.weights)
        return shared._replace(weights=weights, target=self.agent.target(weights.params))

    def weights(self, shared: AgentState) -> Weights:
        return shared.weights


@dataclasses.dataclass
class RolloutLearner(AgentLearner):
    """A step takes one rollout of every environment, and learns from it.

    `open_world` is called only to train.
    """

    open_world: Callable[[], World]

    def init(self, key: jax.Array) -> State:
        for_agent, for_world = jax.random.split(key)
        shared, agent_rows = self.agent.init(for_agent, self.all_hyperparameters())
        if self.open_world().takes_turns:
            shared = shared._replace(weights=opponents.with_pool(shared.weights))
        return State(shared, {"agent": agent_rows, **self.open_world().init(for_world, self.agent)})

    def update(self, state: State, batch: PyTree, ctx: Context) -> tuple[State, Metrics]:
        weights = state.shared.weights
        world = self.open_world()
        batch, logged = batch if replay.has_log(self.agent.config) else (batch, None)
        world_rows, rollout = world.experience(self.agent, weights, state.rows, batch, ctx)
        shared, agent_rows, metrics = self.agent.learn(
            state.shared, state.rows["agent"], rollout._replace(logged=logged), ctx
        )
        if world.takes_turns:
            shared = shared._replace(weights=opponents.add_to_pool(shared.weights, weights, ctx))
        return State(shared, {"agent": agent_rows, **world_rows}), metrics
