"""A Haiku function with its loss: outputs, and the gradients of the global batch.

Axes: B rows of a batch on one device.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from haiku_models.nets import dropout, norms
from haiku_models.training import broadcasting
from haiku_models.training.precision import Precision
from haiku_models.training.state import AXIS, Context, Metrics, PyTree, Weights, device_mean

ROW_WEIGHTS = "row_weights"
"""A batch's key for [B] factors on the losses. They average 1 over the data, and not over a batch,
as dividing by a batch's sum would hold a heavy row down."""
HELD_OUT = "held_out"
"""A batch's key for a mask [B, E] of the members of an ensemble that must not learn from a row."""


class Loss(NamedTuple):
    """Losses [B, ...] with weights of the same shape; 0 masks an entry out."""

    values: jax.Array
    weights: jax.Array


@dataclasses.dataclass(frozen=True)
class Objective:
    """The mean of `loss` over a batch, in a precision.

    `model` is an experiment's `forward`, transformed. The functions are that experiment's hooks.
    """

    model: hk.TransformedWithState
    loss: Callable[[PyTree, PyTree], jax.Array | Loss]
    measures: Callable[[PyTree, PyTree], Metrics]
    example_inputs: Callable[[], PyTree]
    descends: Callable[[str], bool]
    is_frozen: Callable[[str], bool]
    has_row_state: Callable[[str], bool]
    precision: Precision
    accumulation_steps: int
    synchronises_norms: bool = True

    def init(self, key: jax.Array) -> tuple[Weights, PyTree]:
        """Returns random weights, and the example inputs' row state."""
        inputs = jax.tree.map(jnp.asarray, self.example_inputs())
        inputs = self.precision.policy.cast_to_param(inputs)
        params, state = self.model.init(key, inputs, True)
        row_state, state = self.split_state(state)
        return Weights(params, state), row_state

    def apply(
        self, weights: Weights, key: jax.Array, inputs: PyTree, is_training: bool
    ) -> tuple[PyTree, PyTree]:
        """Returns the outputs [B, ...], and the Haiku state that the call leaves."""
        policy = self.precision.policy
        params, inputs = policy.cast_to_compute((weights.params, inputs))
        state: PyTree
        outputs, state = self.model.apply(params, weights.state, key, inputs, is_training)
        given = {name: state[name] for name in weights.state}
        given = jax.tree.map(lambda new, old: new.astype(old.dtype), given, weights.state)
        return policy.cast_to_output(outputs), state | given

    def split_state(self, state: PyTree) -> tuple[PyTree, PyTree]:
        """Splits Haiku state into the row state and the rest."""
        row_state = {name: arrays for name, arrays in state.items() if self.has_row_state(name)}
        rest = {name: arrays for name, arrays in state.items() if name not in row_state}
        return row_state, rest

    def trainable(self, params: PyTree) -> PyTree:
        """Picks the parameters that have gradients."""
        return {name: arrays for name, arrays in params.items() if self.descends(name)}

    def loss_and_grads(
        self, weights: Weights, batch: PyTree, ctx: Context, scaler: Any
    ) -> tuple[dict[str, jax.Array], PyTree, PyTree]:
        """Returns the global batch's "loss" and `measures`, its gradients, and the Haiku state."""
        steps = self.accumulation_steps
        trainable = self.trainable(weights.params)
        norm_axis = AXIS if self.synchronises_norms else None

        def scaled_loss(params: PyTree, state: PyTree, part: PyTree, rows: jax.Array) -> Any:
            all_weights = Weights(weights.params | params, state)
            with dropout.global_rows(rows), norms.synchronised(norm_axis):
                outputs, state = self.apply(all_weights, ctx.key, part["inputs"], True)
            broadcasting.check(self.loss, outputs, part, len(rows))
            values, mask = _as_loss(self.loss(_without_held_out(outputs, part), part), len(rows))
            if ROW_WEIGHTS in part:
                values *= jnp.expand_dims(part[ROW_WEIGHTS], range(1, values.ndim))
            # Means over the part keep float16 in range. All parts are the same size, so the ratio
            # of these two, each summed over parts and devices, is the batch's weighted mean.
            total = jnp.mean(jnp.where(mask > 0, values, 0) * mask)
            means = jnp.stack([total, jnp.mean(mask, dtype=total.dtype)])
            measured = self.measures(jax.lax.stop_gradient(outputs), part)
            return scaler.scale(total), (state, means, measured)

        def one_part(state: PyTree, part: PyTree, rows: jax.Array, row_state: PyTree) -> Any:
            grad_fn = jax.grad(scaled_loss, has_aux=True)
            grads, (state, means, measured) = grad_fn(trainable, state | row_state, part, rows)
            row_state, state = self.split_state(state)
            return (state, (grads, means)), (row_state, measured)

        def add_part(carry: PyTree, part: PyTree) -> tuple[PyTree, PyTree]:
            (state, sums), outputs = one_part(carry[0], *part)
            return (state, optax.tree.add(carry[1], sums)), outputs

        row_state, state = self.split_state(weights.state)
        if steps == 1:
            (state, sums), (row_state, measured) = one_part(state, batch, ctx.rows, row_state)
        else:
            by_row = batch, ctx.rows, row_state
            parts = jax.tree.map(lambda x: x.reshape(steps, -1, *x.shape[1:]), by_row)
            zeros = optax.tree.zeros_like(trainable), jnp.zeros(2, self.precision.dtype)
            (state, sums), (row_state, measured) = jax.lax.scan(add_part, (state, zeros), parts)
            row_state = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), row_state)

        if jax.lax.axis_size(AXIS) > 1:  # On one device, XLA would still copy every gradient.
            sums = jax.lax.psum(sums, AXIS)
        grads, (total, weight) = sums
        weight = jnp.where(weight > 0, weight, 1)
        grads = jax.tree.map(lambda grad: grad / weight, scaler.unscale(grads))
        # Statistics that a net has not synchronised itself must still stay the same everywhere.
        state = jax.tree.map(lambda x: device_mean(x) if _is_float(x) else x, state)
        state = {name: arrays for name, arrays in state.items() if not self.is_frozen(name)}
        metrics = {"loss": total / weight} | jax.tree.map(ctx.mean, dict(measured))
        return metrics, grads, weights.state | state | row_state


def _without_held_out(outputs: PyTree, batch: PyTree) -> PyTree:
    """Acts on the outputs [B, E, O], so that it holds for any loss."""
    if HELD_OUT not in batch:
        return outputs
    return jnp.where(batch[HELD_OUT][:, :, None], jax.lax.stop_gradient(outputs), outputs)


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
