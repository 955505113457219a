"""An experiment whose learner is gradient descent.

Axes: B rows of a batch on one device.
"""

import functools
from typing import Any

import jax
import optax

from haiku_models.errors import UsageError
from haiku_models.training import learner, optimizers
from haiku_models.training.array_task import ArrayTask
from haiku_models.training.descent import GradientDescent
from haiku_models.training.experiment import Experiment, hook
from haiku_models.training.objective import Loss, Objective
from haiku_models.training.state import Context, Metrics, PyTree, Weights
from haiku_models.training.task import Task

__all__ = ["GradientExperiment", "Loss"]


class GradientExperiment(Experiment):
    """An experiment that descends the mean of `loss`, with the config's optimiser.

    Its training data is a dict with the model's "inputs" and whatever else `loss` needs.
    """

    def make_task(self) -> Task:
        return ArrayTask(self)

    def make_learner(self) -> learner.Learner:
        if "accumulation_steps" not in self.config:
            raise UsageError(
                f"--config: {type(self).__name__} learns by gradient descent, so it needs a config "
                "that starts from haiku_models.config.base.gradient_config."
            )
        return GradientDescent(
            self.config,
            self.gradient_objective,
            self.loss_and_gradients,
            self.make_optax_optimizer,
            self.after_descent,
            self.initial_weights,
            self.hyperparameters,
        )

    # The hooks that it adds.

    forward = hook(Task.forward)
    loss = hook(Task.loss)
    augment = hook(Task.augment)
    example_inputs = hook(Task.example_inputs)
    initial_weights = hook(Task.initial_weights)
    is_frozen = hook(Task.is_frozen)
    has_row_state = hook(Task.has_row_state)

    def measures(self, outputs: PyTree, batch: PyTree) -> Metrics:
        """Returns further scalars to log, of this device's rows. They are averaged over devices."""
        return {}

    def descends(self, module: str) -> bool:
        """Whether the optimiser changes a module's parameters."""
        return not self.is_frozen(module)

    def after_descent(self, weights: Weights, ctx: Context) -> Weights:
        """Changes the weights after each step of the optimiser, as a target network needs."""
        return weights

    def make_optax_optimizer(
        self, learning_rate: Any, hyper: optimizers.Hyper
    ) -> optax.GradientTransformation:
        """Returns the optimiser of one step, given the schedule's rate and `ctx.hyper`."""
        return optimizers.from_config(self.config.optimizer, learning_rate, hyper)

    def loss_and_gradients(
        self, weights: Weights, batch: PyTree, ctx: Context, scaler: Any
    ) -> tuple[dict[str, jax.Array], PyTree, PyTree]:
        """Returns the global batch's "loss" and `measures`, its gradients, and the Haiku state."""

        def compute(whole: PyTree, ctx: Context) -> PyTree:
            augmented = self.augment(whole, ctx)
            return self.gradient_objective.loss_and_grads(weights, augmented, ctx, scaler)

        return self.composition.task.with_batch(batch, ctx, compute)

    # For subclasses and parts to use.

    @functools.cached_property
    def gradient_objective(self) -> Objective:
        """`forward` and `loss`, transformed. A learner of your own can be built on it."""
        return Objective(
            self.forward,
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

    def outputs(self, weights: Weights, inputs: PyTree) -> PyTree:
        """Runs the model for evaluation, in the run's precision. Pass it to `map_examples`."""
        return self.outputs_and_state(weights, inputs)[0]

    def outputs_and_state(self, weights: Weights, inputs: PyTree) -> tuple[PyTree, PyTree]:
        """As `outputs`, with the Haiku state that the call leaves."""
        return self.gradient_objective.apply(weights, jax.random.key(0), inputs, is_training=False)

    def weight_shapes(self) -> Weights:
        """Returns the shapes of the weights, or says why the model cannot be built."""
        try:
            with self.precision.scope():
                return jax.eval_shape(lambda: self.gradient_objective.init(jax.random.key(0))[0])
        except UsageError:
            raise
        except ValueError as error:
            raise UsageError(f"model: {error}") from error
