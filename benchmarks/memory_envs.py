"""Tasks that need a memory, for `rl_returns.py`."""

from typing import Any

import jax
from gymnax.environments import spaces
from gymnax.environments.classic_control import CartPole


class BlindCartPole(CartPole):
    """CartPole-v1 without its two velocities."""

    def get_obs(self, state: Any, params: Any = None, key: Any = None) -> jax.Array:
        return super().get_obs(state)[::2]

    def observation_space(self, params: Any) -> spaces.Box:
        whole = super().observation_space(params)
        return spaces.Box(whole.low[::2], whole.high[::2], (2,))
