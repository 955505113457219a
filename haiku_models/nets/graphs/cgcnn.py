"""The crystal graph convolutional network of Xie and Grossman (2018), with its padding masked.

Axes: B crystals, N atoms, M neighbours of an atom, E edges, I initial atom features, A atom
features, G bond features, O outputs.
"""

from collections.abc import Mapping
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models.nets.graphs import segments
from haiku_models.nets.norms import BatchNorm

# The original pads with neighbours 1 A beyond the last Gaussian, whose features are below 1e-10.
_LEAST_BOND_FEATURE = 1e-8


def _uniform(fan_in: int) -> hk.initializers.Initializer:
    return hk.initializers.RandomUniform(-(fan_in**-0.5), fan_in**-0.5)


def _linear(x: jax.Array, size: int, name: str) -> jax.Array:
    """A layer that starts as PyTorch's does."""
    initializer = _uniform(x.shape[-1])
    return hk.Linear(size, w_init=initializer, b_init=initializer, name=name)(x)


class _Convolution(hk.Module):
    """Adds to each atom the gated messages of its neighbours."""

    def __init__(self, axis: str | None, name: str) -> None:
        super().__init__(name=name)
        self._axis = axis

    def __call__(
        self, v: jax.Array, is_real: jax.Array, edges: tuple[jax.Array, ...], is_training: bool
    ) -> jax.Array:
        senders, receivers, bonds, weights = edges
        size, fan_in = v.shape[1], 2 * v.shape[1] + bonds.shape[1]
        w = hk.get_parameter("w", (fan_in, 2 * size), v.dtype, _uniform(fan_in))
        b = hk.get_parameter("b", (2 * size,), v.dtype, _uniform(fan_in))
        # One linear layer on [atom; neighbour; bond], applied to each atom once and not M times.
        own, other, bond = jnp.split(w, [size, 2 * size])
        t = segments.take(v @ own + b[None], receivers) + segments.take(v @ other, senders)
        norm = BatchNorm(cross_replica_axis=self._axis, name="edge_norm")
        gate, core = jnp.split(norm(t + bonds @ bond, is_training, mask=weights), 2, axis=1)
        messages = weights[:, None] * jax.nn.sigmoid(gate) * jax.nn.softplus(core)  # [E, A]
        norm = BatchNorm(cross_replica_axis=self._axis, name="atom_norm")
        total = norm(segments.total(messages, receivers, len(v)), is_training, mask=is_real)
        return jax.nn.softplus(v + total)


class CGCNN(hk.Module):
    """Predicts O numbers for each of B crystals, whose N atoms are concatenated.

    An atom whose segment id is B or more is padding. So is a neighbour of weight 0, of a negative
    index, or without bond features. Padding affects no output, gradient or statistic.

    Args:
      num_initial_atom_features: I.
      num_atom_features: A.
      num_bond_features: G.
      num_convs: how many convolutions.
      num_hidden_layers: after pooling.
      num_hidden_features: their width.
      max_num_neighbors: the usual M. Any other is taken too.
      batch_size: the usual B, likewise: the length of `num_atoms` decides.
      name: the module's name.
      num_outputs: O.
      cross_replica_axis: the device axis of batch norm. The harness supplies its own.
    """

    def __init__(
        self,
        num_initial_atom_features: int = 92,
        num_atom_features: int = 64,
        num_bond_features: int = 41,
        num_convs: int = 3,
        num_hidden_layers: int = 1,
        num_hidden_features: int = 128,
        max_num_neighbors: int = 12,
        batch_size: int = 256,
        name: str | None = None,
        *,
        num_outputs: int = 1,
        cross_replica_axis: str | None = None,
    ) -> None:
        super().__init__(name=name or "cgcnn")
        widths = num_atom_features, num_bond_features, num_hidden_features
        if min(widths) < 1 or min(num_convs, num_hidden_layers) < 0:
            raise ValueError(
                "Expected 1 or more atom, bond and hidden features, and 0 or more layers; got "
                f"{widths} and {(num_convs, num_hidden_layers)}."
            )
        self.max_num_neighbors, self.batch_size = max_num_neighbors, batch_size
        self._input_sizes = num_initial_atom_features, num_bond_features
        self._size, self._num_convs = num_atom_features, num_convs
        self._hidden_sizes = [num_hidden_features] * num_hidden_layers
        self._num_outputs, self._axis = num_outputs, cross_replica_axis

    def __call__(
        self,
        neighbor_indices: jax.Array,
        atom_features: jax.Array,
        bond_features: jax.Array,
        num_atoms: jax.Array,
        segment_ids: jax.Array,
        is_training: bool,
        *,
        neighbor_weights: jax.Array | None = None,
    ) -> jax.Array:
        """Maps [N, M], [N, I], [N, M, G], [B] and [N] to [B, O].

        `neighbor_weights` [N, M] count a neighbour in part, as one of a tied shell should be.
        """
        shape = neighbor_indices.shape
        if bond_features.shape[:-1] != shape or shape[:-1] != atom_features.shape[:-1]:
            raise ValueError(
                f"{self.module_name}: expected indices [N, M], atoms [N, I] and bonds [N, M, G], "
                f"got {shape}, {atom_features.shape} and {bond_features.shape}."
            )
        has_bond = jnp.abs(bond_features).max(axis=-1) > _LEAST_BOND_FEATURE
        weights = jnp.where(has_bond, 1 if neighbor_weights is None else neighbor_weights, 0)
        receivers = jnp.broadcast_to(jnp.arange(shape[0])[:, None], shape)
        edges = jnp.stack([neighbor_indices.ravel(), receivers.ravel()])
        bonds = bond_features.reshape(-1, bond_features.shape[-1])
        return self.on_edges(
            edges, weights.ravel(), atom_features, bonds, num_atoms, segment_ids, is_training
        )

    @hk.name_like("__call__")
    def on_edges(
        self,
        edges: jax.Array,
        edge_weights: jax.Array,
        atom_features: jax.Array,
        bond_features: jax.Array,
        num_atoms: jax.Array,
        segment_ids: jax.Array,
        is_training: bool,
    ) -> jax.Array:
        """The same for any number of neighbours, as `edges` [2, E] from neighbours to atoms."""
        if (found := (atom_features.shape[-1], bond_features.shape[-1])) != self._input_sizes:
            raise ValueError(
                f"{self.module_name}: expected {self._input_sizes} features of an atom and of a "
                f"bond, got {found}."
            )
        is_real = segment_ids < len(num_atoms)
        senders, receivers, counts = segments.real_edges(edges, is_real)
        weights = jnp.where(counts, edge_weights, 0).astype(atom_features.dtype)
        bonds = jnp.where(weights[:, None] > 0, bond_features, 0)
        v = _linear(jnp.where(is_real[:, None], atom_features, 0), self._size, "embedding")
        for index in range(self._num_convs):
            convolution = _Convolution(self._axis, f"conv_{index}")
            v = convolution(v, is_real, (senders, receivers, bonds, weights), is_training)
        x = jax.nn.softplus(segments.pool(v, segment_ids, len(num_atoms), "mean"))
        for index, size in enumerate(self._hidden_sizes):
            x = jax.nn.softplus(_linear(x, size, f"hidden_{index}"))
        return _linear(x, self._num_outputs, "output")


def get_model_fn_t(*sizes: Any, **named_sizes: Any) -> hk.TransformedWithState:
    """Returns the transform of `(batch, is_training)` for a `CGCNN` with these arguments.

    A batch is a dict of the arrays that the model is called with, by their names.
    """

    def forward(batch: Mapping[str, jax.Array], is_training: bool) -> jax.Array:
        return call(CGCNN(*sizes, **named_sizes), batch, is_training)

    return hk.transform_with_state(forward)


def call(model: CGCNN, batch: Mapping[str, jax.Array], is_training: bool) -> jax.Array:
    """Calls a model with a dict of the arguments of either of its forms. Other keys are ignored."""
    keys = "atom_features", "bond_features", "num_atoms", "segment_ids"
    shared: dict[str, Any] = {key: batch[key] for key in keys} | {"is_training": is_training}
    if "edges" in batch:
        return model.on_edges(batch["edges"], batch["edge_weights"], **shared)
    return model(
        batch["neighbor_indices"], **shared, neighbor_weights=batch.get("neighbor_weights")
    )
