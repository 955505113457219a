"""The learner of a Gated Linear Network. No gradient passes between its layers."""

from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models.training import learner, schedule
from haiku_models.training.learner import Learner, merged
from haiku_models.training.state import AXIS, Context, Metrics, PyTree, State, Weights


class LocalRule(Learner):
    """Every neuron descends its own log loss, by the `learn` of the experiment's model."""

    def __init__(self, experiment: Any) -> None:
        self._experiment = experiment
        self._forward = hk.transform_with_state(lambda x: experiment.build_model()(x, False))

    def check_config(self) -> None:
        self._experiment.precision.require_full("a GLN")

    def init(self, key: jax.Array) -> State:
        example = jnp.asarray(self._experiment.data["inputs"][:1])
        weights = Weights(*self._forward.init(key, example))
        ema = weights if self._experiment.config.ema_decay else None
        return State({"weights": weights, "ema": ema})

    def warm_start(self, shared: PyTree) -> PyTree:
        given = self._experiment.composition.task.initial_weights()
        if given is None:
            return shared
        weights = merged(shared["weights"], given)
        return {"weights": weights, "ema": shared["ema"] and weights}

    def update(self, state: State, batch: PyTree, ctx: Context) -> tuple[State, Metrics]:
        rate = schedule.learning_rate(ctx)

        def learn() -> tuple[hk.Params, jax.Array]:
            clip_norm = ctx.hyper.get("clip_norm")
            return self._experiment.build_model().learn(
                batch["inputs"], batch["targets"], rate, clip_norm=clip_norm, axis_name=AXIS
            )

        old = state.shared
        (params, losses), gates = hk.transform_with_state(learn).apply(*old["weights"], None)
        weights = Weights(params, gates)
        new = {"weights": weights, "ema": learner.moving_average(old["ema"], weights, ctx)}
        return State(new), {"loss": ctx.mean(losses), "learning_rate": rate}

    def weights(self, shared: PyTree) -> Weights:
        return shared["ema"] or shared["weights"]

    def outputs(self, weights: Weights, inputs: jax.Array) -> jax.Array:
        """Runs the network on inputs [B, D]."""
        return self._forward.apply(*weights, None, inputs)[0]
