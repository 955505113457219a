"""An MLP, or an ensemble of them, on a table.

Axes: B batch, E ensemble members, O outputs, T targets.
"""

import sys

import jax
import jax.numpy as jnp
import optax

from haiku_models import nets, platform
from haiku_models.config import own_models
from haiku_models.tasks.regression import Gaussians
from haiku_models.tasks.table import TableExperiment
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.state import PyTree, Weights


class TableMLP(TableExperiment, GradientExperiment):
    """Each member descends its own negative log-likelihood; predictions are their mixture."""

    MODEL_FAMILY = "mlp"

    def training_data(self) -> PyTree:
        data = super().training_data()
        if own_models.is_own(self.config.model.name):  # Refuse it before anything is written.
            jax.eval_shape(
                lambda x: self._model.init(jax.random.key(0), x, True), data["inputs"][:2]
            )
        return data

    def default_steps(self) -> int:
        """About 30 epochs, within limits that suit small and large tables."""
        return self.steps_of_epochs(30, 2000, 20_000, digits=-3)

    def forward(self, inputs: jax.Array, is_training: bool) -> jax.Array:
        outputs = self.build_model()(inputs, is_training)
        return outputs.reshape(len(outputs), -1, outputs.shape[-1])  # [B, E, O]

    def loss(self, outputs: jax.Array, batch: PyTree) -> jax.Array:
        targets = batch["targets"][:, None]
        if self.classifies:
            labels = jnp.broadcast_to(targets, outputs.shape[:2])
            return optax.softmax_cross_entropy_with_integer_labels(outputs, labels)
        mean, std = nets.gaussian_head(outputs)  # [B, E, T]
        nll = jnp.log(jnp.sqrt(2 * jnp.pi) * std) + ((targets - mean) / std) ** 2 / 2
        # The plain gradient neglects rows to which the model has given a large variance. Scaling it
        # by the std is beta-NLL at beta 0.5 (Seitzer et al. 2022); the value stays the NLL.
        weighted = nll * jax.lax.stop_gradient(std)
        return weighted + jax.lax.stop_gradient(nll - weighted)

    def distribution(self, weights: Weights, inputs: jax.Array) -> PyTree:
        outputs = self.outputs(weights, inputs)
        if self.classifies:
            return jax.nn.softmax(outputs).mean(axis=1)
        mean, std = nets.gaussian_head(outputs)
        return Gaussians(mean.mean(axis=1), (std**2).mean(axis=1) + mean.var(axis=1))


if __name__ == "__main__":
    platform.main(TableMLP, sys.argv)
