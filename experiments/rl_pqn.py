"""PQN, on the network that DQN has."""

import sys
from collections.abc import Mapping
from typing import Any

from haiku_models import platform
from haiku_models.errors import require, require_positive
from haiku_models.rl.approximators import Approximator
from haiku_models.rl.pqn import PQN
from haiku_models.tasks import roles
from haiku_models.tasks.control import ControlExperiment


class PQNExperiment(ControlExperiment):
    """One network gives the value of every action."""

    AGENT = PQN
    ACTIONS = "discrete"
    CONVOLVES = True

    def check_config(self) -> None:
        super().check_config()
        require_positive(self.config, "pqn.epochs")
        for key in ("pqn.q_lambda", "pqn.final_epsilon", "pqn.exploration_fraction"):
            require(0 <= self.config[key] <= 1, key, "0 to 1", self.config[key])

    def approximators(self, features: Any, actions: Any) -> Mapping[str, Approximator]:
        return roles.action_values(self.network, features, actions)


if __name__ == "__main__":
    platform.main(PQNExperiment, sys.argv)
