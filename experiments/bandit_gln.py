"""A contextual bandit played by Gated Linear Networks.

Axes: B contexts, D features, A actions.
"""

import functools
import sys

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models import platform
from haiku_models.errors import check_choice, require
from haiku_models.nets import registry
from haiku_models.rl.bandits.glcb import GLCB
from haiku_models.tasks.bandit import BanditExperiment
from haiku_models.training import schedule
from haiku_models.training.state import Context, Weights


class BanditGLN(BanditExperiment):
    """GLCB, on rewards scaled by their bounds."""

    def check_config(self) -> None:
        super().check_config()
        check_choice("model.name", self.config.model.name, ["bernoulli_gln"])
        exploration = self.config.bandit.exploration
        require(exploration >= 0, "bandit.exploration", "0 or more", exploration)
        hk.transform(self._network).init(None)  # so that its arguments are refused now

    def hyperparameters(self) -> dict[str, float]:
        return super().hyperparameters() | {"exploration": self.config.bandit.exploration}

    def init_player(self, key: jax.Array) -> Weights:
        return self._player.init(key, jnp.asarray(self.data["inputs"][0]))

    def estimates(self, weights: Weights, contexts: jax.Array) -> jax.Array:
        low, high = self._range
        return low + (high - low) * self._player.estimates(weights, contexts)

    def choose(self, weights: Weights, contexts: jax.Array, ctx: Context) -> jax.Array:
        time = ctx.step.astype(float) * len(contexts) + 1
        return self._player.choose(weights, contexts, time, ctx.hyper["exploration"])

    def learn(
        self,
        weights: Weights,
        context: jax.Array,
        action: jax.Array,
        reward: jax.Array,
        ctx: Context,
    ) -> Weights:
        low, high = self._range
        share = jnp.clip((reward - low) / (high - low), 0, 1)
        rate, clip_norm = schedule.learning_rate(ctx), ctx.hyper.get("clip_norm")
        return self._player.learn(weights, context, action, share, rate, clip_norm)

    @property
    def _range(self) -> tuple[float, float]:
        """An untrained network predicts its middle. With gains and losses, that should be 0."""
        low, high = self.payoffs.bounds
        reach = max(-low, high)
        return (-reach, reach) if low < 0 < high else (low, high)

    @functools.cached_property
    def _player(self) -> GLCB:
        return GLCB(self._network, len(self.payoffs.actions), 2**self.config.model.context_dim)

    def _network(self) -> object:
        return registry.build(data_info={"num_classes": 1}, **self.config.model)


if __name__ == "__main__":
    platform.main(BanditGLN, sys.argv)
