"""The crystal graph convolutional network of Xie and Grossman (2018), with its padding masked.

Axes: B crystals, N atoms, M neighbours of an atom, E edges, I initial atom features, A atom
features, G bond features, O outputs.
"""

from collections.abc import Mapping
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models.nets import activations, products
from haiku_models.nets.graphs import segments
from haiku_models.nets.graphs.crystal import CrystalBatch
from haiku_models.nets.norms import BatchNorm


def _uniform(fan_in: int) -> hk.initializers.Initializer:
    return hk.initializers.RandomUniform(-(fan_in**-0.5), fan_in**-0.5)


def _linear(x: jax.Array, size: int, name: str) -> jax.Array:
    """A linear layer with PyTorch's initialisation."""
    initializer = _uniform(x.shape[-1])
    return hk.Linear(size, w_init=initializer, b_init=initializer, name=name)(x)


class _Convolution(hk.Module):
    """Adds to each atom the gated messages of its neighbours."""

    def __init__(self, axis: str | None, name: str) -> None:
        super().__init__(name=name)
        self._axis = axis

    def __call__(self, v: jax.Array, crystals: CrystalBatch, is_training: bool) -> jax.Array:
        size = v.shape[1]
        fan_in = 2 * size + crystals.bonds.shape[1]
        w = hk.get_parameter("w", (fan_in, 2 * size), v.dtype, _uniform(fan_in))
        b = hk.get_parameter("b", (2 * size,), v.dtype, _uniform(fan_in))
        # One linear layer on [atom; neighbour; bond], applied to each atom once and not M times.
        w_atom, w_neighbour, w_bond = jnp.split(w, [size, 2 * size])
        t = segments.take(products.matmul(v, w_atom) + b[None], crystals.receivers)
        t += segments.take(products.matmul(v, w_neighbour), crystals.senders)
        t += products.matmul(crystals.bonds, w_bond)
        norm = BatchNorm(cross_replica_axis=self._axis, name="edge_norm")
        gate, core = jnp.split(norm(t, is_training, mask=crystals.edge_counts), 2, axis=1)
        messages = crystals.weights[:, None] * jax.nn.sigmoid(gate) * activations.softplus(core)
        norm = BatchNorm(cross_replica_axis=self._axis, name="atom_norm")
        total = norm(crystals.gather(messages), is_training, mask=crystals.counts)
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
      num_hidden_features: the hidden layers' width.
      max_num_neighbors: the usual M. Inputs may have any other M.
      batch_size: the usual B, likewise: the length of `num_atoms` decides.
      name: the module's name.
      num_outputs: O.
      cross_replica_axis: the device axis of batch norm. The harness sets a default.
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

        `neighbor_weights` [N, M] count a neighbour in part, for a shell of tied distances.
        """
        batch = {
            "neighbor_indices": neighbor_indices,
            "atom_features": atom_features,
            "bond_features": bond_features,
            "num_atoms": num_atoms,
            "segment_ids": segment_ids,
        }
        if neighbor_weights is not None:
            batch["neighbor_weights"] = neighbor_weights
        return self.on_batch(batch, is_training)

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
        """As `__call__`, with any number of neighbours: `edges` [2, E] go from them to atoms."""
        batch = {
            "edges": edges,
            "edge_weights": edge_weights,
            "atom_features": atom_features,
            "bond_features": bond_features,
            "num_atoms": num_atoms,
            "segment_ids": segment_ids,
        }
        return self.on_batch(batch, is_training)

    @hk.name_like("__call__")
    def on_batch(self, batch: Mapping[str, jax.Array], is_training: bool) -> jax.Array:
        """Takes the arguments of `__call__` or `on_edges` as a dict. Other keys are ignored.

        With "atom_counts" [N], each atom stands for that many equivalent atoms.
        """
        crystals = CrystalBatch.of(batch)
        found = crystals.atoms.shape[-1], crystals.bonds.shape[-1]
        if found != self._input_sizes:
            raise ValueError(
                f"{self.module_name}: expected {self._input_sizes} features of an atom and of a "
                f"bond, got {found}."
            )
        v = _linear(crystals.atoms, self._size, "embedding")
        for index in range(self._num_convs):
            v = _Convolution(self._axis, f"conv_{index}")(v, crystals, is_training)
        x = jax.nn.softplus(crystals.mean(v))
        for index, size in enumerate(self._hidden_sizes):
            x = jax.nn.softplus(_linear(x, size, f"hidden_{index}"))
        return _linear(x, self._num_outputs, "output")


def get_model_fn_t(*sizes: Any, **named_sizes: Any) -> hk.TransformedWithState:
    """Returns the transform of `(batch, is_training)` for a `CGCNN` with these arguments.

    A batch is a dict of the arrays that the model is called with, by their names.
    """

    def forward(batch: Mapping[str, jax.Array], is_training: bool) -> jax.Array:
        return CGCNN(*sizes, **named_sizes).on_batch(batch, is_training)

    return hk.transform_with_state(forward)
