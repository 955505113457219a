"""The learner of an agent: a step is one rollout of every environment, and the learning from it."""

from typing import Any

import jax

from haiku_models.rl.agent import AgentState
from haiku_models.training import optimizers
from haiku_models.training.learner import Learner, cast_like
from haiku_models.training.state import Context, Metrics, PyTree, State, Weights


class AgentLearner(Learner):
    """Has the experiment's `agent` act in its `world`, and learn from what it saw."""

    def __init__(self, experiment: Any) -> None:
        self._experiment = experiment
        self._config = experiment.config

    def check_config(self) -> None:
        optimizers.check(self._config.optimizer)

    def hyperparameters(self) -> dict[str, Any]:
        section = self._config.get(self._experiment.AGENT.SECTION, {})
        own = {key: value for key, value in section.items() if isinstance(value, float)}
        shared = optimizers.hyperparameters(self._config.optimizer)
        return shared | own | {"discount": self._config.discount}

    def init(self, key: jax.Array) -> State:
        experiment = self._experiment
        for_agent, for_world = jax.random.split(key)
        shared, own = experiment.agent.init(for_agent, experiment.hyperparameters())
        return State(shared, {"agent": own, **experiment.world.init(for_world, experiment.agent)})

    def migrate(self, state: dict[str, Any]) -> dict[str, Any]:
        rows = state["rows"]
        if "memory" not in rows["agent"]:
            return state
        memory = self._experiment.agent.migrate(rows["agent"]["memory"])
        return state | {"rows": rows | {"agent": rows["agent"] | {"memory": memory}}}

    def warm_start(self, shared: AgentState) -> AgentState:
        """The target networks and the normalisers start from the earlier run too."""
        given = self._experiment.composition.task.initial_weights()
        if given is None:
            return shared
        weights = cast_like(given, shared.weights)
        return shared._replace(
            weights=weights, target=self._experiment.agent.target(weights.params)
        )

    def update(self, state: State, batch: PyTree, ctx: Context) -> tuple[State, Metrics]:
        agent = self._experiment.agent
        weights = state.shared.weights
        held, seen = self._experiment.world.experience(agent, weights, state.rows, batch, ctx)
        shared, own, metrics = agent.learn(state.shared, state.rows["agent"], seen, ctx)
        return State(shared, {"agent": own, **held}), metrics

    def weights(self, shared: AgentState) -> Weights:
        return shared.weights
