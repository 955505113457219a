"""SAC or DQN on logged episodes alone."""

import sys
from collections.abc import Mapping
from typing import Any

from haiku_models import platform
from haiku_models.errors import check_choice, require, require_positive
from haiku_models.rl.approximators import Approximator
from haiku_models.rl.offline import CautiousDQN, CautiousSAC, LogLearner
from haiku_models.tasks import roles
from haiku_models.tasks.agent_task import Algorithm
from haiku_models.tasks.control import ControlExperiment
from haiku_models.tasks.logs.offline import Offline, OfflineWithoutEnvironment
from haiku_models.training.learner import Learner
from haiku_models.training.task import Task

_AGENTS: dict[str, Any] = {"continuous": CautiousSAC, "discrete": CautiousDQN}


class OfflineExperiment(ControlExperiment):
    """The networks of `rl_sac` for continuous actions, and of `rl_dqn` for discrete actions."""

    CONVOLVES = True

    def check_config(self) -> None:
        super().check_config()
        caution = self.config.offline.caution
        require(caution >= 0, "offline.caution", "0 or more", caution)
        require_positive(self.config, "offline.relaxation", "replay.updates")

    def approximators(self, features: Any, actions: Any) -> Mapping[str, Approximator]:
        if self.config.offline.actions == "discrete":
            return roles.action_values(self.network, features, actions)
        return roles.actor_and_critics(self.network, features, actions, self.config.sac.atoms)

    def make_task(self) -> Task:
        kind = self.config.offline.actions
        check_choice("offline.actions", kind, _AGENTS)
        hooks = self.approximators, self.make_optax_optimizer, self.hyperparameters
        task = Offline if self.config.env.name else OfflineWithoutEnvironment
        return task(self, Algorithm(_AGENTS[kind], kind, self.CONVOLVES, *hooks))

    def make_learner(self) -> Learner:
        return LogLearner(self.task.agent, self.hyperparameters)


if __name__ == "__main__":
    platform.main(OfflineExperiment, sys.argv)
