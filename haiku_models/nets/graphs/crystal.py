"""Concatenated crystals as the networks read them, with their padding masked.

Axes: B crystals, N atoms, M neighbours of an atom, E edges, I atom features, G bond features.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from haiku_models.nets.graphs import segments

# CGCNN's authors pad with neighbours 1 A beyond the last Gaussian, whose features are below 1e-10.
_MIN_BOND_FEATURE = 1e-8


class CrystalBatch(NamedTuple):
    """Padding has features, a count and a weight of 0, and indices within range.

    Attributes:
      atoms: [N, I].
      counts: [N], how many of the cell's atoms each stands for.
      segment_ids: [N], each atom's crystal.
      size: B.
      senders: [E].
      receivers: [E].
      bonds: [E, G].
      weights: [E], how many neighbours each edge stands for.
    """

    atoms: jax.Array
    counts: jax.Array
    segment_ids: jax.Array
    size: int
    senders: jax.Array
    receivers: jax.Array
    bonds: jax.Array
    weights: jax.Array

    @classmethod
    def of(cls, batch: Mapping[str, jax.Array]) -> Self:
        """Reads a dict with the arguments of `CGCNN.__call__` or of `CGCNN.on_edges`."""
        edges, weights, bonds = _edge_list(batch)
        size = batch["num_atoms"].shape[0]
        is_real = batch["segment_ids"] < size
        senders, receivers, joins = segments.real_edges(edges, is_real)
        atoms = jnp.where(is_real[:, None], batch["atom_features"], 0)
        counts = jnp.where(is_real, batch.get("atom_counts", 1), 0)
        weights = jnp.where(joins, weights, 0).astype(atoms.dtype)
        bonds = jnp.where(weights[:, None] > 0, bonds, 0)
        return cls(atoms, counts, batch["segment_ids"], size, senders, receivers, bonds, weights)

    @property
    def edge_counts(self) -> jax.Array:
        """[E], how many of the cell's edges each stands for. That may overflow float16."""
        wide = jnp.promote_types(self.weights.dtype, jnp.float32)
        return self.weights.astype(wide) * segments.take(self.counts, self.receivers).astype(wide)

    def gather(self, messages: jax.Array) -> jax.Array:
        """Sums the edges' messages [E, F] at their receivers [N, F]."""
        return segments.total(messages, self.receivers, self.atoms.shape[0])

    def mean(self, values: jax.Array) -> jax.Array:
        """Averages [N, F] over each cell's atoms [B, F]."""
        return segments.weighted_mean(values, self.counts, self.segment_ids, self.size)


def _edge_list(batch: Mapping[str, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Edges [2, E], their weights [E] and their features [E, G]."""
    bonds = batch["bond_features"]
    if "edges" in batch:
        return batch["edges"], batch["edge_weights"], bonds
    indices = batch["neighbor_indices"]
    atoms = batch["atom_features"]
    if bonds.shape[:-1] != indices.shape or indices.shape[:-1] != atoms.shape[:-1]:
        raise ValueError(
            "Expected indices [N, M], atoms [N, I] and bonds [N, M, G], "
            f"got {indices.shape}, {atoms.shape} and {bonds.shape}."
        )
    has_bond = jnp.abs(bonds).max(axis=-1) > _MIN_BOND_FEATURE
    weights = jnp.where(has_bond, batch.get("neighbor_weights", 1), 0)
    receivers = jnp.broadcast_to(jnp.arange(len(indices))[:, None], indices.shape)
    edges = jnp.stack([indices.ravel(), receivers.ravel()])
    return edges, weights.ravel(), bonds.reshape(-1, bonds.shape[-1])
