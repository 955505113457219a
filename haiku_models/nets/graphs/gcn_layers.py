"""A graph convolution (Kipf and Welling 2017), on padded matrices and on lists of edges.

Both forms compute act(A' X W + b), then dropout, then batch norm, from the same parameters. A' is
the adjacency with self-loops, scaled by 1/sqrt(degree) on both sides.

Axes: B graphs, N nodes (of each graph if padded, and of all if sparse), E edges, F features.
"""

from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models.nets import dropout as masks
from haiku_models.nets.graphs import segments
from haiku_models.nets.norms import BatchNorm

Activation = Callable[[jax.Array], jax.Array]


class _Layer(hk.Module):
    """The base of the padded and the sparse layer.

    Args:
      in_feats: F of the input.
      out_feats: F of the output.
      activation: by default ReLU.
      bias: whether to add a bias, after aggregating.
      normalize: whether to scale by degrees; otherwise neighbours are summed.
      batch_norm: whether to end in batch norm, over the real nodes.
      dropout: the dropout rate.
      w_init: by default a truncated normal of variance 2 / `in_feats`.
      b_init: by default a truncated normal of variance 1.
      name: the module's name.
      cross_replica_axis: the device axis of batch norm. The harness sets a default.
    """

    def __init__(
        self,
        in_feats: int,
        out_feats: int,
        activation: Activation | None = None,
        bias: bool = True,
        normalize: bool = True,
        batch_norm: bool = False,
        dropout: float = 0.0,
        w_init: hk.initializers.Initializer | None = None,
        b_init: hk.initializers.Initializer | None = None,
        name: str | None = None,
        *,
        cross_replica_axis: str | None = None,
    ) -> None:
        super().__init__(name=name or "gcn_layer")
        self._shape, self._activation = (in_feats, out_feats), activation or jax.nn.relu
        self._bias, self._normalize = bias, normalize
        self._batch_norm, self._dropout, self._axis = batch_norm, dropout, cross_replica_axis
        self._w_init = w_init or hk.initializers.TruncatedNormal((2 / in_feats) ** 0.5)
        self._b_init = b_init or hk.initializers.TruncatedNormal()

    @hk.transparent
    def _project(self, x: jax.Array, is_real: jax.Array) -> jax.Array:
        if x.shape[-1] != self._shape[0]:
            raise ValueError(
                f"{self.module_name}: expected {self._shape[0]} features of a node (in_feats), got "
                f"shape {list(x.shape)}."
            )
        w = hk.get_parameter("w", self._shape, x.dtype, self._w_init)
        return jnp.where(is_real[..., None], x, 0) @ w

    @hk.transparent
    def _finish(self, x: jax.Array, is_real: jax.Array, ids: jax.Array, is_training: bool) -> Any:
        """Takes aggregated nodes [N, F], each with its graph's id."""
        if self._bias:
            x += hk.get_parameter("b", self._shape[1:], x.dtype, self._b_init)[None]
        x = self._activation(x)
        if is_training and self._dropout:
            x = masks.member_dropout(
                hk.next_rng_key(), self._dropout, x, ids, segments.positions(ids)
            )
        if self._batch_norm:
            x = BatchNorm(cross_replica_axis=self._axis)(x, is_training, mask=is_real)
        return jnp.where(is_real[:, None], x, 0)


class PadGCNLayer(_Layer):
    """Maps nodes [B, N, F] and adjacency [B, N, N], without self-loops, to nodes.

    Entry [i, j] of the adjacency is the edge from j to i. Padded nodes come out as zeros.
    """

    def __call__(
        self,
        node_feats: jax.Array,
        adj: jax.Array,
        is_training: bool,
        node_mask: jax.Array | None = None,
    ) -> jax.Array:
        is_real = real_nodes(node_feats, adj, node_mask)
        graphs, nodes = is_real.shape
        x = self._project(node_feats, is_real)
        pairs = is_real[:, :, None] & is_real[:, None, :]
        adj = jnp.where(pairs, adj, 0).astype(x.dtype) + jnp.eye(nodes, dtype=x.dtype)[None]
        scale = jax.lax.rsqrt(adj.sum(axis=2, keepdims=True)) if self._normalize else 1
        x = (scale * (adj @ (scale * x))).reshape(graphs * nodes, -1)
        x = self._finish(x, is_real.ravel(), jnp.arange(len(x)) // nodes, is_training)
        return x.reshape(graphs, nodes, -1)


class SparseGCNLayer(_Layer):
    """Maps nodes [N, F] and edges [2, E] (sources, destinations; each bond both ways) to nodes.

    An edge is padding if an end is negative, N or more, or outside `node_mask`. With `graph_idx`,
    a node's dropout does not depend on where its graph is in the batch's nodes.
    """

    def __call__(
        self,
        node_feats: jax.Array,
        adj: jax.Array,
        is_training: bool,
        node_mask: jax.Array | None = None,
        graph_idx: jax.Array | None = None,
    ) -> jax.Array:
        if node_feats.ndim != 2 or adj.ndim != 2 or len(adj) != 2:
            raise ValueError(
                f"{self.module_name}: expected nodes [N, F] and edges [2, E], got "
                f"{list(node_feats.shape)} and {list(adj.shape)}."
            )
        count = node_feats.shape[0]
        is_real = jnp.ones(count, bool) if node_mask is None else node_mask.astype(bool)
        x = self._project(node_feats, is_real)
        senders, receivers, counts = segments.real_edges(adj, is_real)
        receivers = jnp.where(counts, receivers, count)
        degrees = 1 + segments.total(jnp.ones((*senders.shape, 1), x.dtype), receivers, count)
        scale = jax.lax.rsqrt(degrees) if self._normalize else 1
        x = scale * x
        x = scale * (x + segments.total(segments.take(x, senders), receivers, count))
        ids = jnp.zeros(count, int) if graph_idx is None else graph_idx
        return self._finish(x, is_real, ids, is_training)


def real_nodes(node_feats: jax.Array, adj: jax.Array, node_mask: jax.Array | None) -> jax.Array:
    """The mask [B, N] of padded graphs; by default, of the nodes that have a feature or an edge."""
    if node_feats.ndim != 3 or adj.shape != (*node_feats.shape[:2], node_feats.shape[1]):
        raise ValueError(
            f"Expected nodes [B, N, F] and adjacency [B, N, N], got {list(node_feats.shape)} and "
            f"{list(adj.shape)}."
        )
    if node_mask is not None:
        return node_mask.astype(bool)
    return (node_feats != 0).any(axis=2) | (adj != 0).any(axis=2) | (adj != 0).any(axis=1)
