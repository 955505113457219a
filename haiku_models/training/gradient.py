"""An experiment that learns by gradient descent: a subclass writes `forward` and `loss`.

`forward` is transformed below, in `gradient_objective`. `jax.grad` is taken in
`Objective.loss_and_grads`, and the optimiser steps in `GradientDescent.update`.

Axes: B rows of a batch on one device.
"""

import functools
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import optax

from haiku_models.errors import UsageError, check_choice, require
from haiku_models.training import optimizers
from haiku_models.training.array_task import ArrayTask
from haiku_models.training.descent import GradientDescent
from haiku_models.training.experiment import Experiment
from haiku_models.training.learner import Learner
from haiku_models.training.objective import HELD_OUT, ROW_WEIGHTS, Loss, Objective
from haiku_models.training.state import Context, Metrics, PyTree, Weights
from haiku_models.training.task import Task

__all__ = ["GradientExperiment", "Loss"]


class GradientExperiment(Experiment):
    """Descends the mean of `loss`, with the config's optimiser.

    A batch is a dict with the model's "inputs", and whatever else `loss` needs.
    """

    # Hooks: the model and its loss.

    def forward(self, inputs: PyTree, is_training: bool) -> PyTree:
        """The model, as an untransformed Haiku function of inputs [B, ...].

        With a `Supervised` task, the default is the config's `model`.
        """
        model = self.task.build_model()
        return model(inputs, is_training and not self.config.get("freeze_backbone"))

    def loss(self, outputs: PyTree, batch: PyTree) -> jax.Array | Loss:
        """Returns losses [B, ...], not their mean. With a `Supervised` task, the head's."""
        return self.head.loss(outputs, batch)

    def measures(self, outputs: PyTree, batch: PyTree) -> Metrics:
        """Returns further scalars to log, of this device's rows. They are averaged over devices."""
        return {}

    def augment(self, batch: PyTree, ctx: Context) -> PyTree:
        """Changes a training batch on the device, before the model sees it."""
        return self.task.augment(batch, ctx)

    def example_inputs(self) -> PyTree:
        """Returns a small batch of inputs, to make parameters of the right shapes."""
        inputs = self.task.example_inputs()
        return self.task.prepare(self.batches.example["inputs"]) if inputs is None else inputs

    def has_row_state(self, module: str) -> bool:
        """Whether a module's Haiku state is a memory [B, ...], which goes into `State.rows`.

        Each row starts as the first example's does in `init`. Evaluation is given no such state.
        """
        return False

    # Hooks: the optimiser.

    def make_optax_optimizer(
        self, learning_rate: Any, hyper: optimizers.Hyper
    ) -> optax.GradientTransformation:
        """Returns the optimiser of one step, given the schedule's rate and `ctx.hyper`."""
        return optimizers.from_config(self.config.optimizer, learning_rate, hyper)

    def is_frozen(self, module: str) -> bool:
        """Whether the parameters and state of the module with this name stay as they begin."""
        return self.task.is_frozen(module)

    def descends(self, module: str) -> bool:
        """Whether the optimiser changes a module's parameters."""
        return not self.is_frozen(module)

    def after_descent(self, weights: Weights, ctx: Context) -> Weights:
        """Changes the weights after each step of the optimiser, as a target network needs."""
        return weights

    # The parts.

    def make_task(self) -> Task:
        return ArrayTask(self, self.loss, self.example_inputs)

    def make_learner(self) -> Learner:
        return GradientDescent(
            self.config,
            self.gradient_objective,
            self._with_batch,
            self.make_optax_optimizer,
            self.after_descent,
            self.hyperparameters,
        )

    def check_config(self) -> None:
        config = self.config
        if "accumulation_steps" not in config:
            raise UsageError(
                f"--config: {type(self).__name__} learns by gradient descent, so it needs a config "
                "that starts from haiku_models.config.base.gradient_config."
            )
        optimizers.check(config.optimizer)
        steps = config.accumulation_steps
        require(steps >= 1, "accumulation_steps", "1 or more", steps)
        statistics = config.get("batch_norm")
        if statistics is not None:
            check_choice("batch_norm", statistics, ("global", "per_device"))
        is_possible = statistics != "per_device" or config.get("parallelism") != "sharded"
        require(is_possible, "batch_norm", "global, as sharding sees the whole batch", statistics)
        super().check_config()

    @functools.cached_property
    def gradient_objective(self) -> Objective:
        """`forward` and `loss`, as pure functions. A learner of your own can be built on it."""
        return Objective(
            hk.transform_with_state(self.forward),
            self.loss,
            self.measures,
            self.example_inputs,
            self.descends,
            self.is_frozen,
            self.has_row_state,
            self.precision,
            self.config.accumulation_steps,
            synchronises_norms=self.config.get("batch_norm") != "per_device",
        )

    @functools.cached_property
    def head(self) -> Any:
        """A `Supervised` task's head, which has `num_outputs` and the `loss` for its target."""
        return self.task.head

    def outputs(self, weights: Weights, inputs: PyTree) -> PyTree:
        """Runs `forward` for evaluation, in the run's precision. Pass it to `map_examples`."""
        return self.outputs_and_state(weights, inputs)[0]

    def outputs_and_state(self, weights: Weights, inputs: PyTree) -> tuple[PyTree, PyTree]:
        """As `outputs`, with the Haiku state that the call leaves."""
        return self.gradient_objective.apply(weights, jax.random.key(0), inputs, is_training=False)

    def weight_shapes(self) -> Weights:
        """Returns the shapes of the weights, or says why the model cannot be built."""
        return self._weight_shapes

    @functools.cached_property
    def _weight_shapes(self) -> Weights:
        try:
            with self.precision.scope():
                return jax.eval_shape(lambda: self.gradient_objective.init(jax.random.key(0))[0])
        except UsageError:
            raise
        except ValueError as error:
            raise UsageError(f"model: {error}") from error

    def _with_batch(
        self, batch: PyTree, ctx: Context, function: Callable[[PyTree, Context], Any]
    ) -> Any:
        def augmented(packed: PyTree, ctx: Context) -> Any:
            kept = {key: packed[key] for key in (ROW_WEIGHTS, HELD_OUT) if key in packed}
            return function(kept | self.augment(packed, ctx), ctx)

        return self.task.with_batch(batch, ctx, augmented)
