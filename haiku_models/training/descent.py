"""The learner that descends an `Objective` with an optax optimiser."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jmp
import optax
from ml_collections import ConfigDict

from haiku_models.training import learner, optimizers, schedule
from haiku_models.training.objective import Objective
from haiku_models.training.state import Context, Metrics, PyTree, State, Weights

_FIRST_LOSS_SCALE = 2.0**15


class TrainState(NamedTuple):
    """The shared state. Its fields' names are in checkpoints."""

    weights: Weights
    optimizer: optax.OptState
    ema: Weights | None
    loss_scale: tuple[jax.Array, jax.Array] | None  # jmp's scale, and its count of good steps


@dataclasses.dataclass
class GradientDescent(learner.Learner):
    """Gradient descent, with a moving average of the weights, and loss scaling for float16.

    Attributes:
      config: the experiment's settings.
      objective: the model and its loss.
      with_batch: calls a function on a drawn batch, once that is packed and augmented.
      make_optimizer: makes each step's optax optimiser.
      after_descent: changes the weights after each step.
      all_hyperparameters: returns `ctx.hyper`'s values, for the optimiser's first state.
    """

    config: ConfigDict
    objective: Objective
    with_batch: Callable[[PyTree, Context, Callable[[PyTree, Context], Any]], Any]
    make_optimizer: optimizers.Factory
    after_descent: Callable[[Weights, Context], Weights]
    all_hyperparameters: Callable[[], optimizers.Hyper]

    def hyperparameters(self) -> dict[str, Any]:
        return optimizers.hyperparameters(self.config.optimizer)

    def init(self, key: jax.Array) -> State:
        weights, row_state = self.objective.init(key)
        params = self.objective.trainable(weights.params)
        opt_state = optimizers.init(self.make_optimizer, self.all_hyperparameters(), params)
        ema = None if self.config.ema_decay is None else weights
        loss_scale = None
        if self.objective.precision.scales_loss:
            loss_scale = jnp.float32(_FIRST_LOSS_SCALE), jnp.int32(0)
        rows = jax.tree.map(lambda x: x[:1].repeat(self.config.batch_size, axis=0), row_state)
        return State(TrainState(weights, opt_state, ema, loss_scale), rows or None)

    def start_from(self, shared: TrainState, given: Weights) -> TrainState:
        weights = learner.merged(shared.weights, given)
        return shared._replace(weights=weights, ema=shared.ema and weights)

    def weights(self, shared: TrainState) -> Weights:
        return shared.ema or shared.weights

    def update(self, state: State, batch: PyTree, ctx: Context) -> tuple[State, Metrics]:
        old: TrainState = state.shared
        scaler = _scaler(old)
        with_rows = self._with_row_state(state)
        metrics, grads, model_state = self._loss_and_grads(with_rows, batch, ctx, scaler)
        row_state, model_state = self.objective.split_state(model_state)

        def value_and_grad(params: PyTree) -> tuple[jax.Array, PyTree]:
            moved = with_rows._replace(params=with_rows.params | params)
            moved_metrics, moved_grads, _ = self._loss_and_grads(moved, batch, ctx, scaler)
            return moved_metrics["loss"], moved_grads

        rate = schedule.learning_rate(ctx)
        params, opt_state = optimizers.step(
            self.make_optimizer(rate, ctx.hyper),
            self.objective.trainable(old.weights.params),
            old.optimizer,
            (metrics["loss"], grads),
            value_and_grad,
        )
        weights = self.after_descent(Weights(old.weights.params | params, model_state), ctx)
        ema = learner.moving_average(old.ema, weights, ctx)
        new = TrainState(weights, opt_state, ema, old.loss_scale)
        metrics |= {"grad_norm": optax.tree.norm(grads), "learning_rate": rate}

        if old.loss_scale:  # An overflow is expected now and then: skip the step, lower the scale.
            finite = jmp.all_finite(grads)
            scaler = scaler.adjust(finite)
            new = jmp.select_tree(finite, new, old)
            new = new._replace(loss_scale=(scaler.loss_scale, scaler.counter))
            metrics["grad_norm"] = jnp.where(finite, metrics["grad_norm"], 0)
            metrics["loss_scale"] = scaler.loss_scale
        return State(new, state.rows | row_state if row_state else state.rows), metrics

    def gradients(self, state: State, batch: PyTree, ctx: Context) -> PyTree:
        shared: TrainState = state.shared
        _, grads, _ = self._loss_and_grads(self._with_row_state(state), batch, ctx, _scaler(shared))
        zeros = optax.tree.zeros_like(shared.weights.params)
        grads = zeros | grads
        if not shared.loss_scale:
            return grads
        return jmp.select_tree(jmp.all_finite(grads), grads, zeros)  # An overflow is skipped.

    def _loss_and_grads(
        self, weights: Weights, batch: PyTree, ctx: Context, scaler: Any
    ) -> tuple[dict[str, jax.Array], PyTree, PyTree]:
        compute = functools.partial(self.objective.loss_and_grads, weights, scaler=scaler)
        return self.with_batch(batch, ctx, compute)

    def _with_row_state(self, state: State) -> Weights:
        """An experiment may keep other things in `State.rows` too."""
        weights = state.shared.weights
        row_state, _ = self.objective.split_state(
            state.rows if isinstance(state.rows, dict) else {}
        )
        return weights._replace(state=weights.state | row_state)


def _scaler(shared: TrainState) -> Any:
    return jmp.DynamicLossScale(*shared.loss_scale) if shared.loss_scale else jmp.NoOpLossScale()
