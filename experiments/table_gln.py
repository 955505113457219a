"""A Gated Linear Network on a table.

Axes: B batch, H heads: one for each target or class.
"""

import sys

import jax
import jax.numpy as jnp

from haiku_models import platform
from haiku_models.tasks.heads.regression import Gaussians
from haiku_models.tasks.table import TableExperiment
from haiku_models.training.learner import Learner
from haiku_models.training.local_rule import LocalRule
from haiku_models.training.state import PyTree, Weights


class TableGLN(TableExperiment):
    """Every neuron descends its own log loss; the last layer's mean is the prediction."""

    MODEL_FAMILY = "gln"
    TARGET_SCALING = "range"

    def make_learner(self) -> Learner:
        self._rule = LocalRule(self)
        return self._rule

    def default_steps(self) -> int:
        """About 10 epochs, within limits that suit small and large tables."""
        return self.steps_of_epochs(10, 5000, 20_000, digits=-3)

    def distribution(self, weights: Weights, inputs: jax.Array) -> PyTree:
        """Maps inputs [B, D] to `Gaussians`, or to probabilities [B, H]."""
        outputs = self._rule.outputs(weights, inputs)
        if not self.classifies:
            return Gaussians(outputs[..., 0], outputs[..., 1])
        outputs = jnp.maximum(outputs, jnp.finfo(outputs.dtype).tiny)
        return outputs / outputs.sum(axis=-1, keepdims=True)


if __name__ == "__main__":
    platform.main(TableGLN, sys.argv)
