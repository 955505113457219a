"""Stacks of graph convolutions, and predictors of a whole graph's properties, after jaxchem's.

The padded and the sparse form have the same parameters, and give the same results.

Axes: B graphs, N nodes (of each graph if padded, and of all if sparse), E edges, F features,
O outputs.
"""

from collections.abc import Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.nets.dropout import row_dropout
from haiku_models.nets.graphs import segments
from haiku_models.nets.graphs.gcn_layers import Activation, PadGCNLayer, SparseGCNLayer, real_nodes


class _Stack(hk.Module):
    """Layers of `hidden_feats`. Each option lists a value per layer: by default ReLU, False, 0."""

    def __init__(
        self,
        in_feats: int,
        hidden_feats: Sequence[int],
        activation: Sequence[Activation | None] | None = None,
        batch_norm: Sequence[bool] | None = None,
        dropout: Sequence[float] | None = None,
        name: str | None = None,
        *,
        cross_replica_axis: str | None = None,
    ) -> None:
        super().__init__(name=name or "gcn")
        options = {"activation": activation, "batch_norm": batch_norm, "dropout": dropout}
        given: dict[str, Any] = {
            key: values for key, values in options.items() if values is not None
        }
        for key, values in given.items():
            if len(values) != len(hidden_feats):
                raise ValueError(
                    f"{key}: expected one for each of {len(hidden_feats)} layers, got {values}."
                )
        if min(hidden_feats, default=0) < 1:
            raise ValueError(
                f"hidden_feats: expected one or more positive sizes, got {hidden_feats}."
            )
        self._layers: list[dict[str, Any]] = [
            {
                "in_feats": [in_feats, *hidden_feats][index],
                "out_feats": size,
                "name": f"layer_{index}",
            }
            | {key: values[index] for key, values in given.items()}
            | {"cross_replica_axis": cross_replica_axis}
            for index, size in enumerate(hidden_feats)
        ]


class PadGCN(_Stack):
    """A stack of `PadGCNLayer`s, called with the same arguments as a layer."""

    def __call__(
        self,
        node_feats: jax.Array,
        adj: jax.Array,
        is_training: bool,
        node_mask: jax.Array | None = None,
    ) -> jax.Array:
        is_real = real_nodes(node_feats, adj, node_mask)
        for options in self._layers:
            node_feats = PadGCNLayer(**options)(node_feats, adj, is_training, is_real)
        return node_feats


class SparseGCN(_Stack):
    """A stack of `SparseGCNLayer`s, called with the same arguments as a layer."""

    def __call__(
        self,
        node_feats: jax.Array,
        adj: jax.Array,
        is_training: bool,
        node_mask: jax.Array | None = None,
        graph_idx: jax.Array | None = None,
    ) -> jax.Array:
        for options in self._layers:
            layer = SparseGCNLayer(**options)
            node_feats = layer(node_feats, adj, is_training, node_mask, graph_idx)
        return node_feats


class _Predicator(hk.Module):
    """A stack, then pooling ("mean", "sum", "max" or "min"), dropout and two linear layers."""

    def __init__(
        self,
        in_feats: int,
        hidden_feats: Sequence[int],
        activation: Sequence[Activation | None] | None = None,
        batch_norm: Sequence[bool] | None = None,
        dropout: Sequence[float] | None = None,
        pooling_method: str = "mean",
        predicator_hidden_feats: int = 128,
        predicator_dropout: float = 0.0,
        n_out: int = 1,
        name: str | None = None,
        *,
        cross_replica_axis: str | None = None,
    ) -> None:
        super().__init__(name=name or "gcn_predicator")
        if pooling_method not in segments.POOLINGS:
            choices = ", ".join(segments.POOLINGS)
            raise ValueError(f"pooling_method: expected one of {choices}, got {pooling_method!r}.")
        if predicator_hidden_feats < 1:
            raise ValueError(
                f"predicator_hidden_feats: expected 1 or more, got {predicator_hidden_feats}."
            )
        self._stack = in_feats, hidden_feats, activation, batch_norm, dropout
        self._pooling, self._dropout = pooling_method, predicator_dropout
        self._hidden_size, self._num_outputs = predicator_hidden_feats, n_out
        self._axis = cross_replica_axis

    @hk.transparent
    def _head(self, nodes: jax.Array, ids: jax.Array, count: int, is_training: bool) -> jax.Array:
        x = segments.pool(nodes, ids, count, self._pooling)
        if is_training and self._dropout:
            x = row_dropout(hk.next_rng_key(), self._dropout, x)
        x = jax.nn.relu(hk.Linear(self._hidden_size, name="hidden")(x))
        return hk.Linear(self._num_outputs, name="output")(x)


class PadGCNPredicator(_Predicator):
    """Maps nodes [B, N, F] and adjacency [B, N, N] to [B, O].

    Nodes outside `node_mask` [B, N] are padding; by default, nodes with no feature and no edge.
    """

    def __call__(
        self,
        node_feats: jax.Array,
        adj: jax.Array,
        is_training: bool,
        node_mask: jax.Array | None = None,
    ) -> jax.Array:
        is_real, count = real_nodes(node_feats, adj, node_mask), len(node_feats)
        stack = PadGCN(*self._stack, cross_replica_axis=self._axis)
        nodes = stack(node_feats, adj, is_training, is_real)
        ids = jnp.where(is_real, jnp.arange(count)[:, None], count).ravel()
        return self._head(nodes.reshape(len(ids), -1), ids, count, is_training)


class SparseGCNPredicator(_Predicator):
    """Maps nodes [N, F], edges [2, E] and each node's `graph_idx` [N] to [B, O].

    `num_graphs` is B, and nodes of graph B or more are padding. It may be left out only where
    `graph_idx` is not traced, since it decides the result's shape.
    """

    def __call__(
        self,
        node_feats: jax.Array,
        adj: jax.Array,
        graph_idx: jax.Array,
        is_training: bool,
        num_graphs: int | None = None,
    ) -> jax.Array:
        if num_graphs is None:
            if isinstance(graph_idx, jax.core.Tracer):
                raise ValueError(f"{self.module_name}: under jit, give num_graphs as a Python int.")
            num_graphs = int(np.max(graph_idx)) + 1
        stack = SparseGCN(*self._stack, cross_replica_axis=self._axis)
        nodes = stack(node_feats, adj, is_training, graph_idx < num_graphs, graph_idx)
        return self._head(nodes, graph_idx, num_graphs, is_training)
