"""What Gaussian and Bernoulli GLNs share: stacking gated layers, and the local update.

Axes: B batch, d inputs, m inputs with the bias inputs, n neurons of a layer, N neurons of all
layers, S side information, H heads. A prediction's trailing axes are written `...`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models.nets.gln.layer import (
    GatedLayer,
    Initializer,
    LayerArrays,
    NormalizedRandomNormal,
)

Scalar = float | jax.Array
Update = tuple[hk.Params, jax.Array, jax.Array]
"""New parameters, with the predictions and log losses from before the step."""

MAX_CONTEXT_DIM = 20


class Neurons(Protocol):
    """The formulae for a layer of one kind of neuron."""

    @property
    def num_bias(self) -> int:
        """How many bias inputs a layer appends."""

    def initial_weight(self, num_inputs: int) -> float:
        """The value at which every weight starts."""

    def with_bias(self, inputs: jax.Array) -> jax.Array:
        """Appends the bias inputs: [d, ...] to [m, ...]."""

    def predict(self, rows: jax.Array, inputs: jax.Array) -> jax.Array:
        """Maps weights [n, m] and inputs [m, ...] to predictions [n, ...]."""

    def loss(
        self, rows: jax.Array, inputs: jax.Array, target: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns each neuron's log loss [n] and the predictions [n, ...] behind it."""

    def limit(self, rows: jax.Array, steps: jax.Array) -> jax.Array:
        """Shortens `steps` [n, m] that would take `rows` out of their allowed range."""


class GatedLinearNetwork(hk.Module):
    """Base of the GLNs. It needs `hk.transform_with_state`, as the gates are Haiku state.

    Args:
      output_sizes: neurons in each layer.
      context_dim: hyperplanes of a neuron, which then has 2^context_dim rows of weights.
      num_heads: if given, that many independent networks on the same inputs, as for one-versus-all
        classes. Parameters, state, targets and results gain an axis H, after B if there is one.
      hyp_w_init: initialiser of the hyperplanes' normals.
      hyp_b_init: initialiser of the hyperplanes' offsets.
      name: the module's name.
    """

    def __init__(
        self,
        output_sizes: Sequence[int],
        context_dim: int,
        *,
        num_heads: int | None,
        hyp_w_init: Initializer | None,
        hyp_b_init: Initializer | None,
        name: str,
    ) -> None:
        super().__init__(name=name)
        if not output_sizes or min(output_sizes) < 1:
            raise ValueError(f"output_sizes: expected positive layer sizes, got {output_sizes}.")
        if not 0 <= context_dim <= MAX_CONTEXT_DIM:
            raise ValueError(f"context_dim: expected 0 to {MAX_CONTEXT_DIM}, got {context_dim}.")
        self.output_sizes = tuple(output_sizes)
        self.num_heads = num_heads
        self._heads = () if num_heads is None else (num_heads,)
        self._layers = [
            GatedLayer(
                size,
                context_dim,
                heads=self._heads,
                hyp_w_init=hyp_w_init or NormalizedRandomNormal(axis=-2),
                hyp_b_init=hyp_b_init or hk.initializers.RandomNormal(0.05),
                name=f"{name}_layer_{index}",
            )
            for index, size in enumerate(output_sizes)
        ]

    @hk.transparent
    def _inference(self, neurons: Neurons, inputs: jax.Array, side_info: jax.Array) -> jax.Array:
        """Maps one example's inputs [d, ...] and side information [S] to [N, ...]."""
        if side_info.ndim != 1:
            raise ValueError(
                f"side_info: expected one example, of shape [S], got {side_info.shape}. "
                "Map over a batch with hk.vmap, or use batch_update."
            )

        def run(layers: list[LayerArrays]) -> jax.Array:
            outputs = [inputs]
            for layer in layers:
                rows = layer.rows(layer.contexts(side_info))
                outputs.append(neurons.predict(rows, neurons.with_bias(outputs[-1])))
            return jnp.concatenate(outputs[1:])

        layers = self._arrays(neurons, len(inputs), side_info)
        return jax.vmap(run)(layers) if self._heads else run(layers)

    @hk.transparent
    def _batch_update(
        self,
        neurons: Neurons,
        inputs: jax.Array,  # [B, d, ...]
        side_info: jax.Array,  # [B, S]
        target: jax.Array,  # [B]
        learning_rate: Scalar,
        clip_norm: Scalar | None,
        axis_name: str | None,
    ) -> Update:
        """Averages the examples' steps, without making a copy of the weights for each.

        The `learning_rate` may be an array that broadcasts to `target`, to weight the examples.
        """
        expected = (len(inputs), *self._heads)
        if side_info.ndim != 2 or len(side_info) != len(inputs) or target.shape != expected:
            raise ValueError(
                f"For a batch of {len(inputs)}, expected side_info [{len(inputs)}, S] and target "
                f"{list(expected)}, got {list(side_info.shape)} and {list(target.shape)}."
            )

        def learn(
            layer: LayerArrays, below: jax.Array, side: jax.Array, targets: jax.Array, rate: Scalar
        ) -> tuple[jax.Array, ...]:
            contexts = layer.contexts(side)
            rows = layer.rows(contexts)
            # A neuron's loss depends only on its row, so one pullback gives every gradient.
            losses, pullback, outputs = jax.vjp(
                lambda w: neurons.loss(w, neurons.with_bias(below), targets), rows, has_aux=True
            )
            (gradient,) = pullback(jnp.ones_like(losses))
            steps = neurons.limit(rows, -rate * _clip(gradient, clip_norm))
            return contexts, steps, outputs, losses

        def run(layers: list[LayerArrays], targets: jax.Array, rates: jax.Array) -> tuple[Any, ...]:
            weights, outputs, losses = [], [inputs], []
            for layer in layers:
                contexts, steps, output, loss = jax.vmap(learn, (None, 0, 0, 0, 0))(
                    layer, outputs[-1], side_info, targets, rates
                )
                if axis_name is not None:  # Only the chosen rows are sent, not all 2^C of them.
                    contexts, steps = jax.lax.all_gather((contexts, steps), axis_name, tiled=True)
                weights.append(layer.add(contexts, steps / len(steps)))
                outputs.append(output)
                losses.append(loss)
            return weights, jnp.concatenate(outputs[1:], axis=1), jnp.concatenate(losses, axis=1)

        layers = self._arrays(neurons, inputs.shape[1], side_info)
        runner: Callable[..., Any] = jax.vmap(run, (0, 1, 1), (0, 1, 1)) if self._heads else run
        weights, predictions, losses = runner(
            layers, target, jnp.broadcast_to(learning_rate, expected)
        )
        names = [layer.module_name for layer in self._layers]
        params = {name: {"weights": new} for name, new in zip(names, weights, strict=True)}
        return params, predictions, losses

    @hk.transparent
    def _update(
        self,
        neurons: Neurons,
        inputs: jax.Array,  # [d, ...]
        side_info: jax.Array,  # [S]
        target: Scalar,
        learning_rate: Scalar,
        clip_norm: Scalar | None,
    ) -> Update:
        batch = (jnp.asarray(array)[None] for array in (inputs, side_info, target))
        one_input, one_side, one_target = batch
        params, predictions, losses = self._batch_update(
            neurons, one_input, one_side, one_target, learning_rate, clip_norm, None
        )
        return params, predictions[0], losses[0]

    @hk.transparent
    def _arrays(self, neurons: Neurons, num_inputs: int, side_info: jax.Array) -> list[LayerArrays]:
        dtype = jnp.result_type(side_info, jnp.float32)
        widths = [size + neurons.num_bias for size in (num_inputs, *self.output_sizes[:-1])]
        return [
            layer(width, side_info.shape[-1], neurons.initial_weight(width), dtype)
            for layer, width in zip(self._layers, widths, strict=True)
        ]


def _clip(gradient: jax.Array, clip_norm: Scalar | None) -> jax.Array:
    """Scales each neuron's gradient, a row of [n, m], down to at most `clip_norm`."""
    if clip_norm is None:
        return gradient
    norm = jnp.linalg.norm(gradient, axis=-1, keepdims=True)
    return gradient * (clip_norm / jnp.maximum(norm, clip_norm))
