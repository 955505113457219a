"""Soft actor-critic."""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from haiku_models import platform
from haiku_models.errors import UsageError, require
from haiku_models.rl.actions import Actions
from haiku_models.rl.approximators import Approximator, Policy, Q
from haiku_models.rl.sac import CRITICS, SAC
from haiku_models.tasks.control import ControlExperiment

_LEAST_LOG_STD, _MOST_LOG_STD = -5.0, 2.0


class SACExperiment(ControlExperiment):
    """The policy's spread depends on the state, and is kept softly within bounds."""

    AGENT = SAC
    CONVOLVES = True

    def check_config(self) -> None:
        super().check_config()
        self.require_positive("replay.capacity", "replay.updates", "sac.temperature")
        require(0 < self.config.sac.tau <= 1, "sac.tau", "above 0, up to 1", self.config.sac.tau)

    def check_actions(self, actions: Actions) -> None:
        if actions.discrete:
            raise UsageError(
                f"rl_sac needs continuous actions, and {self.config.env.name} has {actions.space}. "
                "Use rl_dqn or rl_ppo."
            )

    def approximators(self, features: Any, actions: Any) -> Mapping[str, Approximator]:
        def policy(S: jax.Array, is_training: bool) -> dict[str, jax.Array]:
            outputs = self.network("policy", 2 * actions.shape[0], 0.01)(S, is_training)
            mu, raw = jnp.split(outputs, 2, axis=1)
            share = jax.nn.sigmoid(raw + 0.5)  # It starts at a standard deviation of about a half.
            log_std = _LEAST_LOG_STD + (_MOST_LOG_STD - _LEAST_LOG_STD) * share
            return {"mu": mu, "logvar": 2 * log_std}

        def critic(name: str) -> Q:
            def q(S: jax.Array, A: jax.Array, is_training: bool) -> jax.Array:
                return self.network(name, 1)(S, is_training, A)[:, 0]

            return Q(q, features, actions)

        return {"policy": Policy(policy, features, actions), **{q: critic(q) for q in CRITICS}}


if __name__ == "__main__":
    platform.main(SACExperiment, sys.argv)
