"""A Gated Linear Network on a table. No gradient passes between its layers.

So this is an `Experiment` with a local learning rule, and not a `GradientExperiment`.
training/program.py runs the rule's `update` under `jax.pmap`, with the state donated.

Axes: B batch, D encoded inputs, H separate networks: one for each target or class.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models import platform
from haiku_models.data.tables.dataset import Tables
from haiku_models.errors import require
from haiku_models.tasks.heads.regression import Gaussians
from haiku_models.tasks.models import Models
from haiku_models.tasks.supervised import Supervised
from haiku_models.tasks.table import TableInputs
from haiku_models.training import learner, schedule
from haiku_models.training.experiment import Experiment
from haiku_models.training.objective import ROW_WEIGHTS
from haiku_models.training.state import AXIS, Context, Metrics, PyTree, State, Weights


class TableGLN(Experiment):
    """The last layer's mean is the prediction."""

    task: Supervised

    def make_task(self) -> Supervised:
        """`Tables` reads and splits the file, and scales each target to a range."""
        dataset = functools.partial(Tables, scaling="range")
        return _GLNTask(
            self,
            dataset,
            TableInputs,
            Models("gln", follows_head=type(self).make_learner is TableGLN.make_learner),
        )

    def make_learner(self) -> learner.Learner:
        # Builds `nets.GaussianGLN`s for numbers, or `nets.BernoulliGLN`s for classes.
        build = self.task.build_model
        return LocalRule(build, self.data["inputs"][:1], has_average=bool(self.config.ema_decay))

    def outputs(self, weights: Weights, inputs: jax.Array) -> jax.Array:
        """Maps rows [B, D] to means and variances [B, H, 2], or to probabilities [B, H]."""
        return _transformed(self.task.build_model).apply(*weights, None, inputs)[0]

    def check_config(self) -> None:
        super().check_config()
        self.precision.require_full("a GLN")  # Half precision would flip its gates.
        for key in ("increasing", "decreasing"):
            given = self.config.data.get(key)
            require(given is None, f"data.{key}", "None, as a GLN's gates are not monotone", given)

    def default_steps(self) -> int:
        """About 10 epochs, within limits that suit small and large tables."""
        return self.steps_of_epochs(10, 5000, 20_000, digits=-3)


@dataclasses.dataclass
class LocalRule(learner.Learner):
    """Every neuron descends its own log loss, in the network's `learn` (nets/gln/network.py).

    Attributes:
      build: makes the network, inside a Haiku transform.
      example: inputs [1, D].
      has_average: whether a moving average of the weights is evaluated.
    """

    build: Callable[[], Any]
    example: Any
    has_average: bool

    def init(self, key: jax.Array) -> State:
        weights = Weights(*_transformed(self.build).init(key, jnp.asarray(self.example)))
        return State({"weights": weights, "ema": weights if self.has_average else None})

    def update(self, state: State, batch: PyTree, ctx: Context) -> tuple[State, Metrics]:
        rate = schedule.learning_rate(ctx)
        clip_norm = ctx.hyper.get("clip_norm")

        targets = batch["targets"]
        shares = batch.get(ROW_WEIGHTS, jnp.ones(len(targets)))[:, None]  # [B, 1 or H]
        if targets.ndim == 2:  # A network takes no step on a row that lacks its target.
            shares *= ~jnp.isnan(targets)
            targets = jnp.nan_to_num(targets)

        def learn() -> tuple[hk.Params, jax.Array]:
            return self.build().learn(
                batch["inputs"], targets, rate * shares, clip_norm=clip_norm, axis_name=AXIS
            )

        old = state.shared
        (params, losses), gates = hk.transform_with_state(learn).apply(*old["weights"], None)
        weights = Weights(params, gates)
        new = {"weights": weights, "ema": learner.moving_average(old["ema"], weights, ctx)}
        return State(new), {"loss": ctx.mean(shares * losses), "learning_rate": rate}

    def weights(self, shared: PyTree) -> Weights:
        return shared["ema"] or shared["weights"]

    def start_from(self, shared: PyTree, given: Weights) -> PyTree:
        weights = learner.merged(shared["weights"], given)
        return {"weights": weights, "ema": weights if self.has_average else None}


class _GLNTask(Supervised):
    """A GLN's outputs are a distribution already, not logits or raw scales."""

    def distribution(self, weights: Weights, inputs: jax.Array) -> PyTree:
        outputs = self.runner.outputs(weights, inputs)
        if not self.classifies:
            return Gaussians(outputs[..., 0], outputs[..., 1])
        outputs = jnp.maximum(outputs, jnp.finfo(outputs.dtype).tiny)
        return outputs / outputs.sum(axis=-1, keepdims=True)


def _transformed(build: Callable[[], Any]) -> hk.TransformedWithState:
    return hk.transform_with_state(lambda inputs: build()(inputs, False))


if __name__ == "__main__":
    platform.main(TableGLN, sys.argv)
