"""A Gated Linear Network on a table. No gradient passes between its layers.

Axes: B batch, H heads: one for each target or class.
"""

import sys

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models import platform
from haiku_models.tasks.regression import Gaussians
from haiku_models.tasks.table import TableExperiment
from haiku_models.training import averaging, schedule
from haiku_models.training.state import AXIS, Context, Metrics, PyTree, State, Weights


class TableGLN(TableExperiment):
    """Every neuron descends its own log loss; the last layer's mean is the prediction."""

    MODEL_FAMILY = "gln"
    TARGET_SCALING = "range"

    def check_config(self) -> None:
        super().check_config()
        self.precision.require_full("a GLN")

    def default_steps(self) -> int:
        """About 10 epochs, within limits that suit small and large tables."""
        return self.steps_of_epochs(10, 5000, 20_000, digits=-3)

    def init(self, key: jax.Array) -> State:
        example = jnp.asarray(self.data["inputs"][:1])
        weights = Weights(*hk.transform_with_state(self._forward).init(key, example))
        return State({"weights": weights, "ema": weights if self.config.ema_decay else None})

    def update(self, state: State, batch: PyTree, ctx: Context) -> tuple[State, Metrics]:
        rate = schedule.learning_rate(ctx)

        def learn() -> tuple[hk.Params, jax.Array]:
            clip_norm = ctx.hyper.get("clip_norm")
            return self.build_model().learn(
                batch["inputs"], batch["targets"], rate, clip_norm=clip_norm, axis_name=AXIS
            )

        old = state.shared
        (params, losses), gates = hk.transform_with_state(learn).apply(*old["weights"], None)
        weights = Weights(params, gates)
        new = {"weights": weights, "ema": averaging.update(old["ema"], weights, ctx)}
        return State(new), {"loss": ctx.mean(losses), "learning_rate": rate}

    def weights(self, shared: PyTree) -> Weights:
        return shared["ema"] or shared["weights"]

    def distribution(self, weights: Weights, inputs: jax.Array) -> PyTree:
        outputs, _ = hk.transform_with_state(self._forward).apply(*weights, None, inputs)
        if self.classifies:
            outputs = jnp.maximum(outputs, jnp.finfo(outputs.dtype).tiny)  # [B, H]
            return outputs / outputs.sum(axis=-1, keepdims=True)
        return Gaussians(outputs[..., 0], outputs[..., 1])

    def _forward(self, inputs: jax.Array) -> jax.Array:
        return self.build_model()(inputs, False)


if __name__ == "__main__":
    platform.main(TableGLN, sys.argv)
