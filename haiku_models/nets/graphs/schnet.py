"""SchNet (Schütt et al. 2018): atoms pass messages through filters of their distances.

Axes: B crystals, N atoms, E edges, A atom features, H features of a distance, O outputs.
"""

from collections.abc import Mapping

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models.nets.graphs import segments
from haiku_models.nets.graphs.crystal import CrystalBatch

_USUAL_NEIGHBOURS = 12
# Few of an element's one-hot features, or of a distance's Gaussians, are far from 0.
_GAIN_FOR_ATOMS = 3.0
_GAIN_FOR_BONDS = 4.0


def _linear(
    x: jax.Array, size: int, name: str, gain: float = 1.0, *, with_bias: bool = True
) -> jax.Array:
    initializer = hk.initializers.TruncatedNormal(gain * x.shape[-1] ** -0.5)
    return hk.Linear(size, with_bias, initializer, name=name)(x)


def _normalised(v: jax.Array) -> jax.Array:
    """Gives each atom's features [N, A] a mean square of 1."""
    wide = v.astype(jnp.promote_types(v.dtype, jnp.float32))
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, axis=1, keepdims=True) + 1e-6)).astype(v.dtype)


class _Interaction(hk.Module):
    """Maps atoms [N, A] and weighted bonds [E, H] to a residual update [N, A]."""

    def __call__(self, v: jax.Array, bonds: jax.Array, crystals: CrystalBatch) -> jax.Array:
        size = v.shape[1]
        normed = _normalised(v)
        filters = _linear(bonds, size, "filter", 1.5, with_bias=False)  # [E, A]
        sent = segments.take(_linear(normed, size, "send"), crystals.senders)
        both = jnp.concatenate([crystals.gather(sent * filters), normed], axis=1)
        return _linear(jax.nn.silu(_linear(both, size, "mix")), size, "update", 0.5)


class SchNet(hk.Module):
    """Predicts O numbers for each of B crystals, as the mean of its atoms' predictions.

    It takes a dict of arrays, as `CGCNN.on_batch` does, and has no state.
    docs/reference-graphs.md lists its departures from the paper.

    Args:
      num_atom_features: A.
      num_interactions: how many rounds of messages.
      num_filter_features: H, the width of the hidden layer that all filters share.
      num_hidden_features: the width of the layer before the last.
      num_outputs: O.
      name: the module's name.
    """

    def __init__(
        self,
        num_atom_features: int = 64,
        num_interactions: int = 4,
        num_filter_features: int = 32,
        num_hidden_features: int = 32,
        *,
        num_outputs: int = 1,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name or "schnet")
        sizes = num_atom_features, num_interactions, num_filter_features, num_hidden_features
        if min(sizes) < 1:
            raise ValueError(f"Expected 1 or more interactions and features of each kind: {sizes}.")
        self._size = num_atom_features
        self._num_interactions = num_interactions
        self._filter_size = num_filter_features
        self._hidden_size = num_hidden_features
        self._num_outputs = num_outputs

    def __call__(self, batch: Mapping[str, jax.Array], is_training: bool) -> jax.Array:
        crystals = CrystalBatch.of(batch)
        v = _linear(crystals.atoms, self._size, "embedding", _GAIN_FOR_ATOMS)
        bonds = jax.nn.silu(_linear(crystals.bonds, self._filter_size, "bonds", _GAIN_FOR_BONDS))
        # The filters have no bias, so one product here weights every round's messages.
        bonds *= crystals.weights[:, None] * _USUAL_NEIGHBOURS**-0.5
        for index in range(self._num_interactions):
            v += _Interaction(f"interaction_{index}")(v, bonds, crystals)
        hidden = jax.nn.silu(_linear(v, self._hidden_size, "hidden"))
        return crystals.mean(_linear(hidden, self._num_outputs, "output"))
