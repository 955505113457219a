"""Whole episodes that were played to judge a policy.

Axes: E episodes, K keys of `env.log_info`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.rl.actions import Actions
from haiku_models.rl.envs.spaces import Observation
from haiku_models.training.state import PyTree

_RANDOM_SEED = 0


class Player(Protocol):
    """What plays episodes: an agent in some `Style`, or `RandomPlayer`."""

    def initial_carry(self, count: int) -> PyTree: ...

    def play(
        self, style: Any, carry: PyTree, observation: Observation, first: Any, time: Any
    ) -> tuple[jax.Array, PyTree]: ...


class RandomPlayer(NamedTuple):
    """Takes any legal action. Where `is_masked`, an observation's last array is its mask."""

    actions: Actions
    is_masked: bool

    def initial_carry(self, count: int) -> None:
        return None

    def play(
        self, style: None, carry: None, observation: Observation, first: Any, time: Any
    ) -> tuple[jax.Array, None]:
        key = jax.random.fold_in(jax.random.key(_RANDOM_SEED), time)
        mask = observation[-1] if self.is_masked else None
        return self.actions.for_environment(self.actions.random(key, len(first), mask)), None


class Episodes(NamedTuple):
    """Each episode's sums so far, [E] or [E, K]."""

    returns: Any  # beneath all wrappers
    wrapped_returns: Any
    lengths: Any
    ended: Any
    info_sums: Any
    info_counts: Any
    last_info: Any

    @classmethod
    def empty(cls, count: int, keys: int, xp: Any = jnp) -> "Episodes":
        """Returns episodes with no steps. `xp` is `numpy` or `jax.numpy`."""
        zeros = xp.zeros(count)
        by_key = xp.zeros((count, keys))
        blank = cls(zeros, zeros, zeros, zeros.astype(bool), by_key, by_key, by_key)
        return jax.tree.map(xp.copy, blank)

    def after(self, raw_reward: Any, reward: Any, ends: Any, info: Any) -> "Episodes":
        """Adds one step to each episode that has not ended."""
        xp = self.returns.__array_namespace__()
        is_live = ~self.ended
        has_info = is_live[:, None] & xp.isfinite(info)
        return Episodes(
            self.returns + xp.where(is_live, raw_reward, 0),
            self.wrapped_returns + xp.where(is_live, reward, 0),
            self.lengths + is_live,
            self.ended | ends,
            self.info_sums + xp.where(has_info, info, 0),
            self.info_counts + has_info,
            xp.where(has_info, info, self.last_info),
        )

    def each(self) -> list["Episodes"]:
        """Returns each episode by itself."""
        return [Episodes(*(x[i : i + 1] for x in self)) for i in range(len(self.returns))]

    def metrics(self, info_keys: Sequence[str]) -> dict[str, float]:
        """Returns the means over the episodes. An info key that no step had is left out."""
        means = {
            "return": float(np.mean(self.returns, dtype=np.float64)),
            "return_std": float(np.std(self.returns, dtype=np.float64)),
            "episode_length": float(np.mean(self.lengths)),
            "count": len(self.returns),
        }
        for index, key in enumerate(info_keys):
            counts = self.info_counts[:, index]
            if counts.any():
                means[f"info/{key}"] = float(self.info_sums[:, index].sum() / counts.sum())
                means[f"final_info/{key}"] = float(self.last_info[counts > 0, index].mean())
        return means
