"""Gradient descent: the usual `init` and `update`, derived from a Haiku function and a loss.

Axes: B rows of a batch on one device.
"""

import abc
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import jmp
import numpy as np
import optax

from haiku_models.errors import UsageError, require
from haiku_models.nets import dropout, norms
from haiku_models.training import averaging, broadcasting, optimizers, schedule
from haiku_models.training.definition import Exportable
from haiku_models.training.experiment import Experiment
from haiku_models.training.selection import Best
from haiku_models.training.state import AXIS, Context, Metrics, PyTree, State, Weights

_FIRST_LOSS_SCALE = 2.0**15


class Loss(NamedTuple):
    """Losses [B, ...] with weights of the same shape; 0 masks an entry out."""

    values: jax.Array
    weights: jax.Array


class Learner(NamedTuple):
    """The shared state of gradient descent."""

    weights: Weights
    optimizer: optax.OptState
    ema: Weights | None
    loss_scale: tuple[jax.Array, jax.Array] | None  # jmp's scale, and its count of good steps


class GradientExperiment(Experiment):
    """An experiment that descends the mean of `loss`, with the config's optimiser.

    Its training data is a dict with the model's "inputs" and whatever else `loss` needs.
    """

    @abc.abstractmethod
    def forward(self, inputs: PyTree, is_training: bool) -> PyTree:
        """The model, as an untransformed Haiku function of inputs [B, ...]."""

    @abc.abstractmethod
    def loss(self, outputs: PyTree, batch: PyTree) -> jax.Array | Loss:
        """Returns losses [B, ...], not their mean."""

    def augment(self, batch: PyTree, ctx: Context) -> PyTree:
        """Changes a training batch on the device, before the model sees it."""
        return batch

    def measures(self, outputs: PyTree, batch: PyTree) -> Metrics:
        """Returns further scalars to log, of this device's rows. They are averaged over devices."""
        return {}

    def after_descent(self, weights: Weights, ctx: Context) -> Weights:
        """Changes the weights after each step of the optimiser, as a target network needs."""
        return weights

    def initial_weights(self) -> Weights | None:
        """Returns modules' parameters and state to start from, in place of random ones."""
        return None

    def is_frozen(self, module: str) -> bool:
        """Whether the parameters and state of the module with this name stay as they begin."""
        return False

    def descends(self, module: str) -> bool:
        """Whether the optimiser changes a module's parameters."""
        return not self.is_frozen(module)

    def has_row_state(self, module: str) -> bool:
        """Whether a module's Haiku state is a memory [B, ...], which goes into `State.rows`.

        Each row starts as the first example's does in `init`. Evaluation is given no such state.
        """
        return False

    def example_inputs(self) -> PyTree:
        """Returns a small batch of inputs, to make parameters of the right shapes."""
        if self.data is not None:
            return jax.tree.map(lambda array: array[:2], self.data["inputs"])
        if (stream := self._given_stream) is not None:
            example = stream.read(0, np.random.default_rng(0))["inputs"]
            return jax.tree.map(lambda array: np.stack([array] * 2), example)
        if self._host_batches is not None:
            return jax.tree.map(lambda array: array[0, :2], self._first_host_batch["inputs"])
        raise UsageError(
            f"{type(self).__name__}: define training_data, training_stream or batch_source; or "
            "with a sampler, example_inputs."
        )

    def outputs(self, weights: Weights, inputs: PyTree) -> PyTree:
        """Runs the model for evaluation, in the run's precision. Pass it to `map_examples`."""
        return self.outputs_and_state(weights, inputs)[0]

    def outputs_and_state(self, weights: Weights, inputs: PyTree) -> tuple[PyTree, PyTree]:
        """As `outputs`, with the Haiku state that the call leaves."""
        return self._apply(weights, jax.random.key(0), inputs, is_training=False)

    def exportable(self, bests: Sequence[Best]) -> Exportable | None:
        """By default, `outputs` of the seed that validated best."""
        weights = self.selection.best_seed(bests).weights
        return Exportable(functools.partial(self.outputs, weights), (self.example_inputs(),))

    def check_config(self) -> None:
        super().check_config()
        if "accumulation_steps" not in self.config:
            raise UsageError(
                f"--config: {type(self).__name__} learns by gradient descent, so it needs a config "
                "that starts from haiku_models.config.base.gradient_config."
            )
        optimizers.check(self.config.optimizer)
        steps = self.config.accumulation_steps
        require(steps >= 1, "accumulation_steps", "1 or more", steps)

    def hyperparameters(self) -> dict[str, float]:
        return super().hyperparameters() | optimizers.hyperparameters(self.config.optimizer)

    def init(self, key: jax.Array) -> State:
        weights, memory = self._fresh_weights(key)
        optimizer = optimizers.build(self.config.optimizer.name, self.hyperparameters(), 0.0)
        scale = jnp.float32(_FIRST_LOSS_SCALE), jnp.int32(0)
        return State(
            Learner(
                weights,
                optimizer.init(self._learning(weights.params)),
                ema=None if self.config.ema_decay is None else weights,
                loss_scale=scale if self.precision.scales_loss else None,
            ),
            jax.tree.map(lambda x: x[:1].repeat(self.config.batch_size, axis=0), memory) or None,
        )

    def weight_shapes(self) -> Weights:
        """Returns the shapes of the weights, or says why the model cannot be built."""
        try:
            with self.precision.scope():
                return jax.eval_shape(lambda: self._fresh_weights(jax.random.key(0))[0])
        except UsageError:
            raise
        except ValueError as error:
            raise UsageError(f"model: {error}") from error

    def warm_start(self, shared: Learner) -> Learner:
        if (given := self.initial_weights()) is None:
            return shared
        merged = Weights(*map(hk.data_structures.merge, shared.weights, given))
        weights = jax.tree.map(lambda new, old: new.astype(old.dtype), merged, shared.weights)
        return shared._replace(weights=weights, ema=shared.ema and weights)

    def weights(self, shared: Learner) -> Weights:
        return shared.ema or shared.weights

    def update(self, state: State, batch: PyTree, ctx: Context) -> tuple[State, Metrics]:
        old: Learner = state.shared
        scaler = _scaler(old)
        metrics, gradients, model_state = self.loss_and_gradients(
            self._whole(state), batch, ctx, scaler
        )
        memory, model_state = self._memory_and_rest(model_state)

        rate = schedule.learning_rate(ctx)
        optimizer = optimizers.build(self.config.optimizer.name, ctx.hyper, rate)
        params = self._learning(old.weights.params)
        changes, optimizer_state = optimizer.update(gradients, old.optimizer, params)
        weights = Weights(old.weights.params | optax.apply_updates(params, changes), model_state)
        weights = self.after_descent(weights, ctx)
        ema = averaging.update(old.ema, weights, ctx)
        new = Learner(weights, optimizer_state, ema, old.loss_scale)
        metrics |= {"grad_norm": optax.tree.norm(gradients), "learning_rate": rate}

        if old.loss_scale:  # An overflow is expected now and then: skip the step, lower the scale.
            finite = jmp.all_finite(gradients)
            scaler = scaler.adjust(finite)
            new = jmp.select_tree(finite, new, old)
            new = new._replace(loss_scale=(scaler.loss_scale, scaler.counter))
            metrics["grad_norm"] = jnp.where(finite, metrics["grad_norm"], 0)
            metrics["loss_scale"] = scaler.loss_scale
        return State(new, state.rows | memory if memory else state.rows), metrics

    def gradients(self, state: State, batch: PyTree, ctx: Context) -> PyTree:
        learner: Learner = state.shared
        gradients = self.loss_and_gradients(self._whole(state), batch, ctx, _scaler(learner))[1]
        zeros = optax.tree.zeros_like(learner.weights.params)
        gradients = zeros | gradients
        if not learner.loss_scale:
            return gradients
        # A step that overflows is skipped.
        return jmp.select_tree(jmp.all_finite(gradients), gradients, zeros)

    @functools.cached_property
    def _model(self) -> hk.TransformedWithState:
        return hk.transform_with_state(self.forward)

    def _fresh_weights(self, key: jax.Array) -> tuple[Weights, PyTree]:
        inputs = jax.tree.map(jnp.asarray, self.example_inputs())
        params, state = self._model.init(key, self.precision.policy.cast_to_param(inputs), True)
        memory, state = self._memory_and_rest(state)
        return Weights(params, state), memory

    def _memory_and_rest(self, state: PyTree) -> tuple[PyTree, PyTree]:
        memory = {name: arrays for name, arrays in state.items() if self.has_row_state(name)}
        return memory, {name: arrays for name, arrays in state.items() if name not in memory}

    def _whole(self, state: State) -> Weights:
        """The weights with the rows' memory. A subclass may keep other things in `State.rows`."""
        weights, rows = state.shared.weights, state.rows if isinstance(state.rows, dict) else {}
        return weights._replace(state=weights.state | self._memory_and_rest(rows)[0])

    def _learning(self, modules: PyTree) -> PyTree:
        return {name: arrays for name, arrays in modules.items() if self.descends(name)}

    def _apply(
        self, weights: Weights, key: jax.Array, inputs: PyTree, is_training: bool
    ) -> tuple[PyTree, PyTree]:
        policy = self.precision.policy
        params, inputs = policy.cast_to_compute((weights.params, inputs))
        state: PyTree
        outputs, state = self._model.apply(params, weights.state, key, inputs, is_training)
        given = {name: state[name] for name in weights.state}
        given = jax.tree.map(lambda new, old: new.astype(old.dtype), given, weights.state)
        return policy.cast_to_output(outputs), state | given

    def loss_and_gradients(
        self, weights: Weights, batch: PyTree, ctx: Context, scaler: Any
    ) -> tuple[dict[str, jax.Array], PyTree, PyTree]:
        """Returns the global batch's "loss" and `measures`, its gradients, and the Haiku state."""
        steps, learning = self.config.accumulation_steps, self._learning(weights.params)
        batch = self.augment(batch, ctx)

        def objective(params: PyTree, state: PyTree, part: PyTree, rows: jax.Array) -> Any:
            whole = Weights(weights.params | params, state)
            with dropout.global_rows(rows), norms.synchronised(AXIS):
                outputs, state = self._apply(whole, ctx.key, part["inputs"], True)
            broadcasting.check(self.loss, outputs, part, len(rows))
            values, mask = _as_loss(self.loss(outputs, part), len(rows))
            # Means over the part keep float16 in range. All parts are the same size, so the ratio
            # of these two, each summed over parts and devices, is the batch's weighted mean.
            total = jnp.mean(jnp.where(mask > 0, values, 0) * mask)
            means = jnp.stack([total, jnp.mean(mask, dtype=total.dtype)])
            measured = self.measures(jax.lax.stop_gradient(outputs), part)
            return scaler.scale(total), (state, means, measured)

        def one_part(state: PyTree, part: PyTree, rows: jax.Array, memory: PyTree) -> Any:
            gradients, aux = jax.grad(objective, has_aux=True)(learning, state | memory, part, rows)
            memory, state = self._memory_and_rest(aux[0])
            return (state, (gradients, aux[1])), (memory, aux[2])

        def add_part(carry: PyTree, part: PyTree) -> tuple[PyTree, PyTree]:
            (state, sums), own = one_part(carry[0], *part)
            return (state, optax.tree.add(carry[1], sums)), own

        memory, state = self._memory_and_rest(weights.state)
        if steps == 1:
            (state, sums), (memory, measured) = one_part(state, batch, ctx.rows, memory)
        else:
            by_row = batch, ctx.rows, memory
            parts = jax.tree.map(lambda x: x.reshape(steps, -1, *x.shape[1:]), by_row)
            zeros = optax.tree.zeros_like(learning), jnp.zeros(2, self.precision.dtype)
            (state, sums), (memory, measured) = jax.lax.scan(add_part, (state, zeros), parts)
            memory = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), memory)

        # On one device, XLA would still copy every gradient.
        gradients, (total, weight) = (
            jax.lax.psum(sums, AXIS) if jax.lax.axis_size(AXIS) > 1 else sums
        )
        weight = jnp.where(weight > 0, weight, 1)
        gradients = jax.tree.map(lambda gradient: gradient / weight, scaler.unscale(gradients))
        # Statistics that a net has not synchronised itself must still stay the same everywhere.
        state = jax.tree.map(lambda x: jax.lax.pmean(x, AXIS) if _is_float(x) else x, state)
        state = {name: arrays for name, arrays in state.items() if not self.is_frozen(name)}
        metrics = {"loss": total / weight} | jax.tree.map(ctx.mean, dict(measured))
        return metrics, gradients, weights.state | state | memory


def _scaler(learner: Learner) -> Any:
    return jmp.DynamicLossScale(*learner.loss_scale) if learner.loss_scale else jmp.NoOpLossScale()


def _as_loss(result: jax.Array | Loss, rows: int) -> Loss:
    values, weights = result if isinstance(result, tuple) else (result, jnp.ones_like(result))
    if values.shape[:1] != (rows,) or weights.shape != values.shape:
        raise ValueError(
            f"loss: expected a value for each of {rows} rows, [{rows}, ...], and weights of the "
            f"same shape; got {list(values.shape)} and {list(weights.shape)}. Do not take the mean."
        )
    return Loss(values, weights)


def _is_float(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)
