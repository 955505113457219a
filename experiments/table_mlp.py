"""An MLP, or an ensemble of them, on a table.

Axes: B batch, E ensemble members, O outputs.
"""

import sys
from typing import Any

import jax

from haiku_models import platform
from haiku_models.nets import table_ensemble
from haiku_models.tasks import table
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.state import Weights
from haiku_models.training.task import Task


class TableMLP(GradientExperiment):
    """Each member descends its own negative log-likelihood; predictions are their mixture."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self._embeds:  # It fits within a few epochs: the best of more would often be by chance.
            self.VALIDATIONS_A_RUN = 20

    def make_task(self) -> Task:
        return table.task(self, "mlp")

    def default_steps(self) -> int:
        """Some tens of epochs, within limits that suit small and large tables."""
        if self._embeds:
            least = min(max(3 * (self.num_examples or 0), 100), 500)
            return self.steps_of_epochs(50, least, 10_000)
        return self.steps_of_epochs(30, 2000, 20_000, digits=-3)

    def initial_weights(self) -> Weights | None:
        """Those of `init_from`, or else only the bins of the training rows."""
        earlier = super().initial_weights()
        if earlier is not None or not self._embeds:
            return earlier
        state = self.weight_shapes().state
        return Weights({}, table_ensemble.fitted_edges(state, self.data["inputs"]))

    def forward(self, inputs: jax.Array, is_training: bool) -> jax.Array:
        outputs = super().forward(inputs, is_training)
        return outputs.reshape(len(outputs), -1, outputs.shape[-1])  # [B, E, O]

    @property
    def _embeds(self) -> bool:
        return bool(self.config.model.name == "table_ensemble")


if __name__ == "__main__":
    platform.main(TableMLP, sys.argv)
