"""An ensemble of MLPs for tables, which embeds each continuous input separately.

Axes: B batch, D inputs, C continuous inputs, E members, F frequencies, K bins, W numbers of an
embedding, O outputs.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.nets import mlp, parameters
from haiku_models.nets.dropout import hashed_dropout

_EMBEDDING_SIZE = 3
_NARROWEST_BIN = 1e-6
_FEWEST_ROUNDINGS = 1024  # across a fitted bin, so that an input's last bit moves no prediction
_SCALE_GAIN = 3.0  # The scales learn this many times faster, so they can switch an input off.


class PeriodicEmbedding(hk.Module):
    """Mixes F waves of each input, of learned frequency and phase: [B, C] to [E, B, CW].

    After Gorishniy et al. (2022), but the frequencies' initial scale rises across `scales` from
    member to member, and so is not tuned to the data. A wave is two parabolas, within 0.06 of a
    sine and many times faster on a CPU.
    """

    def __init__(
        self, num_members: int, num_frequencies: int, scales: Sequence[float], name: str
    ) -> None:
        super().__init__(name=name)
        self._num_members = num_members
        self._num_frequencies = num_frequencies
        self._initializer = mlp.frequency_initializer(num_members, scales)

    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self._num_members, x.shape[1], self._num_frequencies)
        bound = self._num_frequencies**-0.5
        uniform = hk.initializers.RandomUniform
        frequencies = hk.get_parameter("frequencies", shape, x.dtype, self._initializer)
        offset = hk.get_parameter("offset", shape, x.dtype, uniform(0, 1))
        mix = hk.get_parameter("mix", (*shape, _EMBEDDING_SIZE), x.dtype, uniform(-bound, bound))
        # The rows come last, as a CPU is slow on so short an axis as F.
        turns = frequencies[..., None] * x.T[None, :, None] + offset[..., None]  # [E, C, F, B]
        phase = turns - jnp.round(turns)
        waves = 16 * phase * (0.5 - jnp.abs(phase))
        mixed = mix.mT @ waves  # [E, C, W, B]
        return mixed.transpose(0, 3, 1, 2).reshape(shape[0], len(x), -1)


class PiecewiseLinearEmbedding(hk.Module):
    """Learns W piecewise linear functions of each input, initially 0: [B, C] to [E, B, CW].

    Also after Gorishniy et al. (2022). The bins' `edges` are Haiku state. They start evenly spread
    over standardised inputs, and `fitted_edges` fits them to the data.
    """

    def __init__(self, num_members: int, num_bins: int, name: str) -> None:
        super().__init__(name=name)
        self._num_members = num_members
        self._num_bins = num_bins

    def __call__(self, x: jax.Array) -> jax.Array:
        rows, columns = x.shape
        bins = self._num_bins
        edges = hk.get_state("edges", (columns, bins + 1), x.dtype, _even_edges)
        widths = jnp.diff(edges)
        has_width = widths > _NARROWEST_BIN  # Ties in the data give bins of no width.
        slopes = jnp.where(has_width, 1 / jnp.maximum(widths, _NARROWEST_BIN), 0).astype(x.dtype)
        mean_filled = has_width * np.linspace(1, 0, 2 * bins + 1)[None, 1::2]
        beyond = x.T[:, :, None] - edges[:, None, :-1].astype(x.dtype)  # [C, B, K]
        filled = jnp.clip(beyond * slopes[:, None], 0, 1) - mean_filled[:, None].astype(x.dtype)
        shape = (columns, bins, self._num_members * _EMBEDDING_SIZE)
        rises = hk.get_parameter("rises", shape, x.dtype, jnp.zeros)
        lines = jnp.matmul(filled, rises).reshape(columns, rows, self._num_members, -1)
        return lines.transpose(2, 1, 0, 3).reshape(self._num_members, rows, -1)


def _even_edges(shape: Sequence[int], dtype: Any) -> jax.Array:
    return jnp.broadcast_to(jnp.linspace(-2.5, 2.5, shape[1], dtype=dtype)[None], shape)


def fitted_edges(state: hk.State, inputs: np.ndarray) -> dict[str, dict[str, np.ndarray]]:
    """Returns the part of a model's `state` with edges at the quantiles of `inputs` [N, D].

    A bin that float32 can hardly resolve becomes part of the next bin.
    """

    def edges(count: int, size: int) -> np.ndarray:
        quantiles = np.quantile(inputs[:, :count], np.linspace(0, 1, size), axis=0)
        for lower, upper in itertools.pairwise(quantiles):
            least = _FEWEST_ROUNDINGS * np.spacing(np.abs(lower, dtype=np.float32))
            np.copyto(upper, lower, where=upper - lower < least)
        return quantiles.T

    return {
        module: {"edges": edges(*arrays["edges"].shape)}
        for module, arrays in state.items()
        if module.endswith("/piecewise")
    }


class TableEnsemble(mlp.Ensemble):
    """SiLU networks on the inputs and both their embeddings: [B, ...] to [B, E, O].

    Each member first multiplies the inputs and embeddings by learned scales (Holzmüller et al.
    2024). The arguments are `MLPEnsemble`'s, and K as `num_bins`. With `num_frequencies=0` there
    are no embeddings.

    With `linear_path`, the outputs also get a linear map of the scaled inputs and embeddings, which
    starts at 0. That path learns the effects that simply add up, from few rows.
    """

    default_name = "table_ensemble"

    def __init__(
        self, *args: Any, num_bins: int = 24, linear_path: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        if num_bins < 1:
            raise ValueError(f"num_bins: expected 1 or more, got {num_bins}.")
        self._num_bins = num_bins
        self._linear_path = linear_path

    def __call__(self, inputs: jax.Array, is_training: bool) -> jax.Array:
        members = self._num_members
        flat = inputs.reshape(len(inputs), -1)
        embedded = jnp.zeros((members, len(flat), 0), flat.dtype)
        continuous = flat[:, : self._num_continuous]
        if self._num_frequencies and continuous.size:
            waves = members, self._num_frequencies, self._frequency_scales
            periodic = PeriodicEmbedding(*waves, name="periodic")
            piecewise = PiecewiseLinearEmbedding(members, self._num_bins, name="piecewise")
            embedded = jnp.concatenate([periodic(continuous), piecewise(continuous)], axis=-1)
        shape = members, 1, flat.shape[1] + embedded.shape[2]
        scale = 1 + _SCALE_GAIN * hk.get_parameter("scale", shape, flat.dtype, jnp.zeros)
        sizes = [*self._hidden_sizes, self._num_outputs]
        names = [*(f"hidden_{index}" for index in range(len(self._hidden_sizes))), "output"]
        x = _InputLinear(sizes[0], name=names[0])(flat, embedded, scale)
        for size, name in zip(sizes[1:], names[1:], strict=True):
            x = x / 2 * (1 + jnp.tanh(x / 2))  # SiLU, which a CPU computes sooner in this form
            if is_training:
                x = hashed_dropout(self._dropout_rate, x.swapaxes(0, 1)).swapaxes(0, 1)
            x = mlp.EnsembleLinear(size, name=name)(x)
        if self._linear_path:
            with hk.name_scope("linear"):
                x += _InputLinear(sizes[-1], jnp.zeros, name="output")(flat, embedded, scale)
        return x.swapaxes(0, 1)


class _InputLinear(hk.Module):
    """An `EnsembleLinear` of the inputs [B, D] and their embeddings [E, B, .], times a scale.

    The scale [E, 1, .] multiplies the weights, so the inputs need no gradient.
    """

    def __init__(self, output_size: int, w_init: Any = None, *, name: str) -> None:
        super().__init__(name=name)
        self._output_size = output_size
        self._w_init = w_init

    def __call__(self, inputs: jax.Array, embedded: jax.Array, scale: jax.Array) -> jax.Array:
        members, _, size = scale.shape
        w_init = self._w_init or hk.initializers.TruncatedNormal(size**-0.5)
        w = hk.get_parameter("w", (members, size, self._output_size), inputs.dtype, w_init)
        b = hk.get_parameter("b", (members, self._output_size), inputs.dtype, jnp.zeros)
        of_inputs, of_embedded = jnp.split(w * scale.swapaxes(1, 2), [inputs.shape[1]], axis=1)
        # An einsum would give [E, O, B], and each later pass would have to transpose that.
        for_each = jnp.broadcast_to(inputs, (members, *inputs.shape))
        return for_each @ of_inputs + embedded @ of_embedded + b[:, None]


def with_penalty_on_scales(gradients: hk.Params, params: hk.Params, strength: Any) -> hk.Params:
    """Adds the gradient of the L1 norm of each member's input scales, which switches inputs off."""

    def penalised(path: Any, gradient: jax.Array, value: jax.Array) -> jax.Array:
        if parameters.names(path) != (TableEnsemble.default_name, "scale"):
            return gradient
        slope = _SCALE_GAIN * jnp.sign(1 + _SCALE_GAIN * value) / len(value)
        return gradient + (strength * slope).astype(gradient.dtype)

    return jax.tree.map_with_path(penalised, gradients, params)
