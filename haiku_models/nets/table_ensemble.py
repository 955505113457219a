"""An ensemble of MLPs for tables, which embeds each continuous input separately.

Axes: B batch, D inputs, C continuous inputs, E members, F frequencies, K bins, W numbers of an
embedding, O outputs.
"""

from collections.abc import Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.nets import mlp
from haiku_models.nets.dropout import hashed_dropout

_EMBEDDING_SIZE = 3
_BINS = 24
_NARROWEST_BIN = 1e-6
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
        turns = frequencies[:, :, None] * x.T[None, :, :, None] + offset[:, :, None]  # [E, C, B, F]
        phase = turns - jnp.round(turns)
        waves = 16 * phase * (0.5 - jnp.abs(phase))
        return jnp.matmul(waves, mix).swapaxes(1, 2).reshape(shape[0], len(x), -1)


class PiecewiseLinearEmbedding(hk.Module):
    """Learns W piecewise linear functions of each input, initially 0: [B, C] to [E, B, CW].

    Also after Gorishniy et al. (2022). The bins' `edges` are Haiku state. They start evenly spread
    over standardised inputs, and `fitted_edges` fits them to the data.
    """

    def __init__(self, num_members: int, name: str) -> None:
        super().__init__(name=name)
        self._num_members = num_members

    def __call__(self, x: jax.Array) -> jax.Array:
        rows, columns = x.shape
        edges = hk.get_state("edges", (columns, _BINS + 1), x.dtype, _even_edges)
        widths = jnp.diff(edges)
        has_width = widths > _NARROWEST_BIN  # Ties in the data give bins of no width.
        slopes = jnp.where(has_width, 1 / jnp.maximum(widths, _NARROWEST_BIN), 0).astype(x.dtype)
        mean_filled = has_width * np.linspace(1, 0, 2 * _BINS + 1)[None, 1::2]
        beyond = x.T[:, :, None] - edges[:, None, :-1].astype(x.dtype)  # [C, B, K]
        filled = jnp.clip(beyond * slopes[:, None], 0, 1) - mean_filled[:, None].astype(x.dtype)
        shape = (columns, _BINS, self._num_members * _EMBEDDING_SIZE)
        rises = hk.get_parameter("rises", shape, x.dtype, jnp.zeros)
        lines = jnp.matmul(filled, rises).reshape(columns, rows, self._num_members, -1)
        return lines.transpose(2, 1, 0, 3).reshape(self._num_members, rows, -1)


def _even_edges(shape: Sequence[int], dtype: Any) -> jax.Array:
    return jnp.broadcast_to(jnp.linspace(-2.5, 2.5, shape[1], dtype=dtype)[None], shape)


def fitted_edges(state: hk.State, inputs: np.ndarray) -> dict[str, dict[str, np.ndarray]]:
    """Returns the part of a model's `state` with edges at the quantiles of `inputs` [N, D]."""
    shares = np.linspace(0, 1, _BINS + 1)
    return {
        module: {"edges": np.quantile(inputs[:, : arrays["edges"].shape[0]], shares, axis=0).T}
        for module, arrays in state.items()
        if module.endswith("/piecewise")
    }


class TableEnsemble(mlp.Ensemble):
    """SiLU networks on the inputs and both their embeddings: [B, ...] to [B, E, O].

    Each member first multiplies the inputs and embeddings by learned scales (Holzmüller et al.
    2024). The arguments are `MLPEnsemble`'s. With `num_frequencies=0` there are no embeddings.
    """

    default_name = "table_ensemble"

    def __call__(self, inputs: jax.Array, is_training: bool) -> jax.Array:
        members = self._num_members
        flat = inputs.reshape(len(inputs), -1)
        parts = [jnp.broadcast_to(flat[None], (members, *flat.shape))]
        continuous = flat[:, : self._num_continuous]
        if self._num_frequencies and continuous.size:
            waves = members, self._num_frequencies, self._frequency_scales
            parts.append(PeriodicEmbedding(*waves, name="periodic")(continuous))
            parts.append(PiecewiseLinearEmbedding(members, name="piecewise")(continuous))
        x = jnp.concatenate(parts, axis=-1)
        scale = hk.get_parameter("scale", (members, 1, x.shape[-1]), x.dtype, jnp.zeros)
        x = x * (1 + _SCALE_GAIN * scale)
        for index, size in enumerate(self._hidden_sizes):
            x = jax.nn.silu(mlp.EnsembleLinear(size, name=f"hidden_{index}")(x))
            if is_training:
                x = hashed_dropout(self._dropout_rate, x.swapaxes(0, 1)).swapaxes(0, 1)
        return mlp.EnsembleLinear(self._num_outputs, name="output")(x).swapaxes(0, 1)
