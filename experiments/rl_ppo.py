"""PPO, with a policy and a value function that share only the torso.

Axes: B batch, A numbers of an action.
"""

import math
import sys
from collections.abc import Mapping
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models import platform
from haiku_models.errors import require, require_positive
from haiku_models.rl.approximators import Approximator, Policy, V
from haiku_models.rl.ppo import PPO
from haiku_models.tasks.control import ControlExperiment


class PPOExperiment(ControlExperiment):
    """A continuous policy's spread is learned, but is the same in every state."""

    AGENT = PPO
    CONVOLVES = True

    def check_config(self) -> None:
        super().check_config()
        ppo = self.config.ppo
        require_positive(self.config, "ppo.epochs", "ppo.clip")
        require(0 <= ppo.gae_lambda <= 1, "ppo.gae_lambda", "0 to 1", ppo.gae_lambda)

    def approximators(self, features: Any, actions: Any) -> Mapping[str, Approximator]:
        def policy(S: jax.Array, is_training: bool) -> dict[str, jax.Array]:
            if not actions.shape:
                return {"logits": self.network("policy", int(actions.n), 0.01)(S, is_training)}
            mu = self.network("policy", actions.shape[0], 0.01)(S, is_training)  # [B, A]
            first = hk.initializers.Constant(self.config.ppo.log_std)
            with hk.name_scope("spread"):
                log_std = hk.get_parameter("log_std", actions.shape, mu.dtype, first)
            return {"mu": mu, "logvar": jnp.broadcast_to(2 * log_std[None], mu.shape)}

        def value(S: jax.Array, is_training: bool) -> jax.Array:
            return self.network("value", 1)(S, is_training)[:, 0]

        actor = {"policy": Policy(policy, features, actions)}
        state_size = self.task.spec.state_size
        if state_size and len(features.shape) == 1:
            with_state = type(features)(-math.inf, math.inf, (features.shape[0] + state_size,))
            return actor | {"state_value": V(value, with_state)}
        return actor | {"value": V(value, features)}


if __name__ == "__main__":
    platform.main(PPOExperiment, sys.argv)
