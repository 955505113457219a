"""An MLP, or an ensemble of them, on a table.

Axes: B batch, E ensemble members, O outputs.
"""

import sys

import jax

from haiku_models import platform
from haiku_models.tasks import table
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.task import Task


class TableMLP(GradientExperiment):
    """Each member descends its own negative log-likelihood; predictions are their mixture."""

    def make_task(self) -> Task:
        return table.task(self, "mlp")

    def default_steps(self) -> int:
        """About 30 epochs, within limits that suit small and large tables."""
        return self.steps_of_epochs(30, 2000, 20_000, digits=-3)

    def forward(self, inputs: jax.Array, is_training: bool) -> jax.Array:
        outputs = super().forward(inputs, is_training)
        return outputs.reshape(len(outputs), -1, outputs.shape[-1])  # [B, E, O]


if __name__ == "__main__":
    platform.main(TableMLP, sys.argv)
