"""Soft actor-critic."""

import sys
from collections.abc import Mapping
from typing import Any

from haiku_models import platform
from haiku_models.errors import require, require_positive
from haiku_models.rl.approximators import Approximator
from haiku_models.rl.sac import SAC
from haiku_models.tasks import roles
from haiku_models.tasks.control import ControlExperiment


class SACExperiment(ControlExperiment):
    """An actor and two critics."""

    AGENT = SAC
    ACTIONS = "continuous"
    CONVOLVES = True

    def check_config(self) -> None:
        super().check_config()
        require_positive(self.config, "replay.capacity", "replay.updates", "sac.temperature")
        require(0 < self.config.sac.tau <= 1, "sac.tau", "above 0, up to 1", self.config.sac.tau)

    def approximators(self, features: Any, actions: Any) -> Mapping[str, Approximator]:
        return roles.actor_and_critics(self.network, features, actions)


if __name__ == "__main__":
    platform.main(SACExperiment, sys.argv)
