"""Transformer-XL conditioned on a bag of words or on a graph (Wang et al. 2021).

Each method takes its condition first, and passes the rest to the same `TransformerXL` method.

Axes: B rows, T steps, V words.
"""

from typing import Any

import haiku as hk
import jax

from haiku_models.nets.text import graph_encoder
from haiku_models.nets.text.transformer_xl import TransformerXL

Array = jax.Array


class Bow2TextTransformer(hk.Module):
    """Attends to a few vectors that are made from `bow` [B, any size], which holds counts.

    Args:
      *args: passed to `TransformerXL`.
      bow_embedding_dim: each vector's width.
      bow_n_tokens: the number of vectors.
      name: the module's name.
      **kwargs: passed to `TransformerXL`.
    """

    def __init__(
        self,
        *args: Any,
        bow_embedding_dim: int = 256,
        bow_n_tokens: int = 1,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name)
        if min(bow_embedding_dim, bow_n_tokens) < 1:
            raise ValueError(
                "bow_embedding_dim and bow_n_tokens: expected 1 or more, "
                f"got {bow_embedding_dim} and {bow_n_tokens}."
            )
        self._shape = bow_n_tokens, bow_embedding_dim
        self._transformer: Any = TransformerXL(*args, **kwargs)

    def __call__(self, bow: Array, x: Array, *args: Any, **kwargs: Any) -> Array:
        """Returns log-probabilities [B, T, V]."""
        return self._transformer(x, *args, extra=self._encode(bow), **kwargs)

    def label_log_probs(self, bow: Array, *args: Any, **kwargs: Any) -> Array:
        """Returns the labels' log-probabilities [B, T]."""
        return self._transformer.label_log_probs(*args, extra=self._encode(bow), **kwargs)

    def loss(self, bow: Array, *args: Any, **kwargs: Any) -> tuple[Array, dict[str, Array]]:
        """Returns the mean loss, and metrics."""
        return self._transformer.loss(*args, extra=self._encode(bow), **kwargs)

    @hk.name_like("__call__")
    def _encode(self, bow: Array) -> Array:
        tokens, width = self._shape
        return graph_encoder.embed(bow, tokens * width, "bow").reshape(len(bow), tokens, width)


class Graph2TextTransformer(hk.Module):
    """Attends to the nodes of each row's graph, after message passing.

    A condition is `graphs`, any object with jraph's fields; `pad_n_nodes`, the most nodes a graph
    may have; and `batch_padded`, whether the last graph is a dummy. The last two must be static.

    Args:
      *args: passed to `TransformerXL`.
      gnn_embed_dim: the width of nodes and edges.
      gnn_num_layers: how many rounds of message passing.
      gnn_layer_norm: whether each round's change is normalised.
      check_sizes: whether a graph that is too large raises an error, which compiled code needs a
        callback for. Without it, as for `jax.export`, that graph's results are NaN.
      name: the module's name.
      **kwargs: passed to `TransformerXL`.
    """

    def __init__(
        self,
        *args: Any,
        gnn_embed_dim: int = 128,
        gnn_num_layers: int = 5,
        gnn_layer_norm: bool = False,
        check_sizes: bool = True,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name)
        self._check_sizes = check_sizes
        self._encoder = graph_encoder.GraphEncoder(gnn_embed_dim, gnn_num_layers, gnn_layer_norm)
        self._transformer: Any = TransformerXL(*args, **kwargs)

    def __call__(
        self, graphs: Any, pad_n_nodes: int, batch_padded: bool, x: Array, *args: Any, **kwargs: Any
    ) -> Array:
        """Returns log-probabilities [B, T, V]."""
        extra = self._encode(graphs, pad_n_nodes, batch_padded, len(x))
        return self._transformer(x, *args, **extra, **kwargs)

    def label_log_probs(
        self,
        graphs: Any,
        pad_n_nodes: int,
        batch_padded: bool,
        inputs: Array,
        *args: Any,
        **kwargs: Any,
    ) -> Array:
        """Returns the labels' log-probabilities [B, T]."""
        extra = self._encode(graphs, pad_n_nodes, batch_padded, len(inputs))
        return self._transformer.label_log_probs(inputs, *args, **extra, **kwargs)

    def loss(
        self,
        graphs: Any,
        pad_n_nodes: int,
        batch_padded: bool,
        inputs: Array,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Array, dict[str, Array]]:
        """Returns the mean loss, and metrics."""
        extra = self._encode(graphs, pad_n_nodes, batch_padded, len(inputs))
        return self._transformer.loss(inputs, *args, **extra, **kwargs)

    def _encode(self, graphs: Any, max_nodes: int, has_dummy: bool, rows: int) -> dict[str, Array]:
        graphs = graph_encoder.as_tuple(graphs)
        if len(graphs.n_node) != rows + has_dummy:
            raise ValueError(
                f"graphs: expected one for each of {rows} rows, and "
                f"{'a' if has_dummy else 'no'} dummy as batch_padded is {has_dummy}; "
                f"got {len(graphs.n_node)}."
            )
        if self._check_sizes:
            graph_encoder.refuse_large(graphs.n_node[:rows], max_nodes)
        return dict(
            zip(("extra", "extra_mask"), self._encoder(graphs, rows, max_nodes), strict=True)
        )
