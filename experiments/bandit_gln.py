"""A contextual bandit played by Gated Linear Networks.

Axes: B contexts, D features, A actions.
"""

import functools
import sys
from collections.abc import Mapping
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models import platform
from haiku_models.errors import check_choice, require
from haiku_models.nets import registry
from haiku_models.rl.bandits.glcb import GLCB
from haiku_models.rl.bandits.players import Players
from haiku_models.tasks.bandit import Bandit
from haiku_models.training import schedule
from haiku_models.training.experiment import Experiment
from haiku_models.training.state import Context, Weights


class BanditGLN(Experiment):
    """A player that sees `batch_size` contexts a step, and only the rewards of what it chooses."""

    task: Bandit

    def make_task(self) -> Bandit:
        return Bandit(self)

    def make_learner(self) -> Players:
        example = self.data["inputs"][0]
        return Players(self._player, self.task.payoffs, example, self.config.bandit.epsilon)

    def outputs(self, weights: Weights, inputs: jax.Array) -> jax.Array:
        """Maps contexts [B, D] to expected rewards [B, A]."""
        return self._player.estimates(weights, inputs)

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        """The baselines have played the same contexts, inside the same program."""
        return self.task.baseline_regrets(self.trainer.weights())

    def check_config(self) -> None:
        super().check_config()
        check_choice("model.name", self.config.model.name, ["bernoulli_gln"])
        exploration = self.config.bandit.exploration
        require(exploration >= 0, "bandit.exploration", "0 or more", exploration)
        hk.transform(self._network).init(None)  # so that its arguments are refused now

    def hyperparameters(self) -> dict[str, float]:
        return super().hyperparameters() | {"exploration": self.config.bandit.exploration}

    @functools.cached_property
    def _player(self) -> "ScaledGLCB":
        payoffs = self.task.payoffs
        low, high = payoffs.bounds
        if low < 0 < high:  # An untrained network predicts the middle, which should then be 0.
            high = max(-low, high)
            low = -high
        glcb = GLCB(self._network, len(payoffs.actions), 2**self.config.model.context_dim)
        return ScaledGLCB(glcb, low, high)

    def _network(self) -> object:
        return registry.build(data_info={"num_classes": 1}, **self.config.model)


class ScaledGLCB(NamedTuple):
    """A `Player`: GLCB, on rewards that are scaled from `low` to `high`."""

    glcb: GLCB
    low: float
    high: float

    def init(self, key: jax.Array, context: jax.Array) -> Weights:
        return self.glcb.init(key, context)

    def estimates(self, weights: Weights, contexts: jax.Array) -> jax.Array:
        return self.low + (self.high - self.low) * self.glcb.estimates(weights, contexts)

    def choose(self, weights: Weights, contexts: jax.Array, ctx: Context) -> jax.Array:
        time = ctx.step.astype(float) * len(contexts) + 1
        return self.glcb.choose(weights, contexts, time, ctx.hyper["exploration"])

    def learn(
        self,
        weights: Weights,
        context: jax.Array,
        action: jax.Array,
        reward: jax.Array,
        ctx: Context,
    ) -> Weights:
        share = jnp.clip((reward - self.low) / (self.high - self.low), 0, 1)
        rate = schedule.learning_rate(ctx)
        return self.glcb.learn(weights, context, action, share, rate, ctx.hyper.get("clip_norm"))


if __name__ == "__main__":
    platform.main(BanditGLN, sys.argv)
