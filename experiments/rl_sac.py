"""Soft actor-critic."""

import sys
from collections.abc import Mapping
from typing import Any

from haiku_models import platform
from haiku_models.errors import require
from haiku_models.rl.actions import Actions
from haiku_models.rl.approximators import Approximator
from haiku_models.rl.sac import SAC
from haiku_models.tasks import roles
from haiku_models.tasks.control import ControlExperiment


class SACExperiment(ControlExperiment):
    """An actor and two critics."""

    AGENT = SAC
    CONVOLVES = True

    def check_config(self) -> None:
        super().check_config()
        self.require_positive("replay.capacity", "replay.updates", "sac.temperature")
        require(0 < self.config.sac.tau <= 1, "sac.tau", "above 0, up to 1", self.config.sac.tau)

    def check_actions(self, actions: Actions) -> None:
        roles.require_actions(actions, "rl_sac", self.config.env.name, discrete=False)

    def approximators(self, features: Any, actions: Any) -> Mapping[str, Approximator]:
        return roles.actor_and_critics(self.network, features, actions)


if __name__ == "__main__":
    platform.main(SACExperiment, sys.argv)
