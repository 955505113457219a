"""A contextual bandit played by Gated Linear Networks.

Axes: B contexts, D features, A actions.
"""

import functools
import sys
from collections.abc import Mapping

import haiku as hk
import jax

from haiku_models import platform
from haiku_models.errors import check_choice, require
from haiku_models.nets import registry
from haiku_models.rl.bandits.glcb import GLCB
from haiku_models.rl.bandits.players import Players
from haiku_models.tasks.bandit import Bandit
from haiku_models.training.experiment import Experiment
from haiku_models.training.state import Weights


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
    def _player(self) -> GLCB:
        payoffs = self.task.payoffs
        num_rows = 2**self.config.model.context_dim
        return GLCB(self._network, len(payoffs.actions), num_rows, payoffs.bounds)

    def _network(self) -> object:
        return registry.build(data_info={"num_classes": 1}, **self.config.model)


if __name__ == "__main__":
    platform.main(BanditGLN, sys.argv)
