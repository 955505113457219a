"""Double DQN."""

import sys
from collections.abc import Mapping
from typing import Any

from haiku_models import platform
from haiku_models.errors import require, require_positive
from haiku_models.rl.approximators import Approximator
from haiku_models.rl.dqn import DQN
from haiku_models.tasks import roles
from haiku_models.tasks.control import ControlExperiment


class DQNExperiment(ControlExperiment):
    """One network gives the value of every action."""

    AGENT = DQN
    ACTIONS = "discrete"
    CONVOLVES = True

    def check_config(self) -> None:
        super().check_config()
        require_positive(self.config, "replay.capacity", "replay.updates", "dqn.target_period")
        for key in ("dqn.final_epsilon", "dqn.exploration_fraction"):
            require(0 <= self.config[key] <= 1, key, "0 to 1", self.config[key])

    def approximators(self, features: Any, actions: Any) -> Mapping[str, Approximator]:
        return roles.action_values(self.network, features, actions)


if __name__ == "__main__":
    platform.main(DQNExperiment, sys.argv)
