"""The base of every experiment on an environment, whose hooks choose an agent and its networks."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

import optax

from haiku_models.rl.agent import Agent
from haiku_models.rl.approximators import Approximator
from haiku_models.rl.learner import RolloutLearner
from haiku_models.tasks.agent_task import AgentTask, Algorithm
from haiku_models.tasks.policy import TrainedPolicy
from haiku_models.training import optimizers
from haiku_models.training.experiment import Experiment
from haiku_models.training.learner import Learner
from haiku_models.training.selection import Checkpoints
from haiku_models.training.task import Task


class ControlExperiment(Experiment):
    """An agent in the environment that `config.env` names. A subclass sets `AGENT`."""

    AGENT: ClassVar[type[Agent]]
    """The algorithm. Its `improve` has the loss."""
    ACTIONS: ClassVar[str | None] = None
    """"discrete" or "continuous", if the algorithm takes only one kind."""
    CONVOLVES: ClassVar[bool] = False
    """Whether the torso convolves pictures by default. A subclass that overrides `approximators`
    does not inherit this, since its networks may need the pictures themselves."""
    TIES_GO_TO_LATER = True  # The first policy to reach a perfect score is the least reliable.

    task: AgentTask

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "approximators" in vars(cls) and "CONVOLVES" not in vars(cls):
            cls.CONVOLVES = False

    @abc.abstractmethod
    def approximators(self, features: Any, actions: Any) -> Mapping[str, Approximator]:
        """Returns the agent's approximators by role, over these two Gymnasium spaces."""

    def make_optax_optimizer(
        self, learning_rate: Any, hyper: optimizers.Hyper
    ) -> optax.GradientTransformation:
        """As `GradientExperiment.make_optax_optimizer`."""
        return optimizers.from_config(self.config.optimizer, learning_rate, hyper)

    def make_task(self) -> Task:
        hooks = self.approximators, self.make_optax_optimizer, self.hyperparameters
        return AgentTask(self, Algorithm(self.AGENT, self.ACTIONS, self.CONVOLVES, *hooks))

    def make_learner(self) -> Learner:
        task = self.task
        return RolloutLearner(task.agent, self.hyperparameters, lambda: task.environment.world)

    def network(self, name: str, num_outputs: int, output_gain: float = 1.0) -> Any:
        """Builds the config's model as the module `name`. Call this inside a Haiku function."""
        return self.task.model.network(name, num_outputs, output_gain, self.task.spec.convolved)

    def policy(self, best_checkpoints: Checkpoints) -> TrainedPolicy:
        """Returns the best seed's policy, from one observation as the environment gives it."""
        return self.task.policy(best_checkpoints)
