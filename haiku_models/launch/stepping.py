"""One real training step of an experiment, as a `Variant` that the battery can examine."""

from typing import Any, NamedTuple

import jax
import numpy as np

from haiku_models.battery import arrays, recording
from haiku_models.battery.variants import Function, Results, Variant
from haiku_models.training.devices import Devices
from haiku_models.training.experiment import Experiment
from haiku_models.training.program import Program
from haiku_models.training.state import Context, Metrics, PyTree, State


class StepState(NamedTuple):
    """One seed's state on the host, after `step` steps."""

    state: State
    step: int
    batch: PyTree = None  # if it comes from the host


def current_state(experiment: Experiment, seed: int, step: int) -> StepState:
    """The experiment's current state, for one of its seeds."""
    state = arrays.take(experiment.trainer.program.state(), experiment.seeds.index(seed))
    return StepState(state, step, host_batch(experiment, seed, step))


def host_batch(experiment: Experiment, seed: int, step: int) -> PyTree:
    """One seed's batch for a step, if batches come from the host."""
    return arrays.take(experiment.trainer.host_batch(step), experiment.seeds.index(seed))


def step_variant(
    label: str,
    experiment: Experiment,
    seed: int,
    devices: Devices,
    *,
    eagerly: bool = False,
    gradients: bool = False,
) -> Variant:
    """Returns a map from a `StepState` to the step's results. Call it in the precision's scope.

    Args:
      label: the variant's name in messages.
      experiment: whose `update` to run, in a separate program.
      seed: whose batches and keys to use.
      devices: to divide the batch over.
      eagerly: whether to run each operation by itself, on one device.
      gradients: whether to compute the experiment's `gradients` as well.
    """

    def build() -> Function:
        has_gradients = False

        def update(state: State, batch: PyTree, ctx: Context) -> tuple[State, Metrics]:
            nonlocal has_gradients
            shared, slot = state.shared  # The slot carries the gradients out of the program.
            inner = state._replace(shared=shared)
            with recording.shard(devices.index()):
                new, metrics = experiment.update(inner, batch, ctx)
                with recording.paused():  # It repeats the work of `update`.
                    grads = experiment.learner.gradients(inner, batch, ctx) if gradients else None
            has_gradients = grads is not None
            return new._replace(shared=(new.shared, grads if has_gradients else slot)), metrics

        data = experiment.batches.on_devices
        size = experiment.config.batch_size
        program = Program(experiment.init, update, data, [seed], size, devices)
        program.set_hyperparameters(experiment.hyperparameters())

        def run(before: StepState) -> Results:
            old = experiment.weights(before.state.shared).params
            state = before.state._replace(shared=(before.state.shared, old if gradients else None))
            state, batch = arrays.stack([(state, before.batch)])
            program.step_from(state, before.step, batch, eagerly=eagerly)
            after = arrays.take(program.state(), 0)
            shared, grads = after.shared
            weights = experiment.weights(shared)
            return {
                "state": weights.state,
                "gradient": grads if has_gradients else None,
                "update": jax.tree.map(_change, weights.params, old),
                "metric": {name: values[0] for name, values in program.metrics()[0].items()},
                "training state": after._replace(shared=shared),
            }

        return run

    return Variant(label, build)


def _change(new: np.ndarray, old: np.ndarray) -> Any:
    with np.errstate(invalid="ignore", over="ignore"):
        return np.where(new == old, 0, new - old) if arrays.is_float(new) else new
