"""The models for text.

A language model takes a dict of "tokens" [B, T] and, as it needs them, "bow" [B, any size] or
"graphs", of which the last is a dummy. With "labels" [B, T] it returns their log-probabilities, and
otherwise every word's. Its `DataInfo` has "vocab_size", "memory_length", "max_nodes",
and "max_distance", which is used when `relative_pos_clamp_len` is 0.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.nets.case import Case, Causality, Padding
from haiku_models.nets.cases import CLASSES, Build, Cases
from haiku_models.nets.entries.entry import CLASSIFICATION, REGRESSION, DataInfo, Entry, num_outputs
from haiku_models.nets.text.cnn_lstm import CNNLSTM
from haiku_models.nets.text.conditioned import Bow2TextTransformer, Graph2TextTransformer
from haiku_models.nets.text.graph_encoder import GraphsTuple
from haiku_models.nets.text.transformer_xl import TransformerXL

Arrays = Mapping[str, Any]

_TRANSFORMER = {
    "emb_dim": 128,
    "num_layers": 3,
    "num_heads": 4,
    "dense_dim": 384,
    "dropout_prob": 0.1,
    "dropout_attn_prob": 0.0,
    "self_att_init_scale": 0.02,
    "dense_init_scale": 0.02,
    "cutoffs": (1000, 4000, 20_000),
    "tail_shrink_factor": 1,
    "relative_pos_clamp_len": 0,
    "remat": False,
}
_CNN_LSTM = {
    "embedding_dim": 128,
    "num_filters": 64,
    "hidden_size": 128,
    "dropout_rate": 0.5,
    "embedding_std": 0.1,
}
_WORDS = 7
_DIM = 4


def _language_model(cls: Any, condition: Callable[[Arrays, DataInfo], Any], **fixed: Any) -> Any:
    def build(info: DataInfo, *, cutoffs: tuple[int, ...], **arguments: Any) -> Any:
        size = info.get("vocab_size", 256)
        clamp = "relative_pos_clamp_len"
        arguments[clamp] = arguments[clamp] or info.get("max_distance")
        arguments["fused_attention"] = info.get("fused_attention", False)
        network = cls(size, cutoffs=[c for c in cutoffs if c < size], **arguments, **fixed)

        def model(batch: Arrays, is_training: bool) -> jax.Array:
            given = *condition(batch, info), batch["tokens"]
            options = batch.get("mask"), is_training, None, info.get("memory_length", 0)
            if "labels" in batch:
                return network.label_log_probs(*given, batch["labels"], *options)
            return network(*given, *options)

        return model

    return build


def _cnn_lstm(smooth: bool) -> Callable[..., CNNLSTM]:
    def build(info: DataInfo, **arguments: Any) -> CNNLSTM:
        size = info.get("vocab_size", 20_000)
        return CNNLSTM(num_outputs(info), size, smooth=smooth, **arguments)

    return build


def _sentences(filler: int) -> dict[str, np.ndarray]:
    """Four rows of three tokens. One starts a new document, and one ends in padding."""
    tokens = np.array([[1, 4, 6, 2], [3, 1, 5, 6], [2, 5, 0, 0], [6, 3, 4, 5]], np.int32)
    mask = tokens[:, 1:] > 0
    return {"tokens": np.where(mask, tokens[:, :-1], filler), "labels": tokens[:, 1:], "mask": mask}


def _node_rows(max_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Features [B, P, F], with noise in the padding, and the mask of real nodes [B, P]."""
    x = np.random.default_rng(0).normal(size=(4, 3, _DIM)).astype("f")
    return x[:, :max_nodes], np.arange(max_nodes)[None] < np.array([[2], [1], [2], [2]])


def _as_graphs(x: jax.Array, is_real: jax.Array) -> Arrays:
    """Each graph has one edge, from its first node to its last. Padding goes to a dummy graph."""
    is_real = jnp.asarray(is_real).at[:, 0].set(True)
    sizes = is_real.sum(axis=1)
    order = jnp.argsort(~is_real.ravel(), stable=True)
    last = jnp.cumsum(sizes) - 1
    n_node = jnp.append(sizes, (~is_real).sum())
    nodes = x.reshape(is_real.size, -1)[order]
    return {"graphs": GraphsTuple(nodes, x[:, 0], last, last - sizes + 1, None, n_node, None)}


def _as_bow(x: jax.Array, is_real: jax.Array) -> Arrays:
    return {"bow": jnp.where(is_real[..., None], x, 0).sum(axis=1)}


def _language_cases(to_condition: Callable[..., Arrays] | None, **arguments: Any) -> Cases:
    """Cases for the blocked softmax and dropout, or with `to_condition` for the full softmax."""
    small: dict[str, Any] = {"emb_dim": _DIM, "num_layers": 1, "num_heads": 2, "dense_dim": _DIM}
    small |= {"self_att_init_scale": 0.5, "dense_init_scale": 0.5, "dropout_prob": 0.2}

    def cases(build: Build) -> dict[str, Case]:
        def forward(text: Arrays, nodes: Any, is_training: bool) -> jax.Array:
            info = {"vocab_size": _WORDS, "memory_length": 2, "max_nodes": nodes[0].shape[1]}
            model = build(info, **small, **arguments)
            if to_condition is None:
                return model(text, is_training)
            given = {"tokens": text["tokens"], "mask": text["mask"], **to_condition(*nodes)}
            return model(given, is_training)

        def case(is_training: bool) -> Case:
            return Case(
                forward,
                (_sentences(0), _node_rows(2), is_training),
                batch_independence=True,
                padding=Padding((_sentences(5), _node_rows(3), is_training)),
                causality=Causality(axis=(1, None, None), streams=not is_training),
                updates_state=True,
                stochastic=is_training,
            )

        return ({} if to_condition else {"training": case(True)}) | {"predicting": case(False)}

    return cases


def _classifier_cases(build: Build) -> dict[str, Case]:
    def forward(tokens: jax.Array, is_training: bool) -> jax.Array:
        sizes = dict.fromkeys(("embedding_dim", "num_filters", "hidden_size"), _DIM)
        model = build(CLASSES | {"vocab_size": _WORDS}, embedding_std=1.0, **sizes)
        return model(tokens, is_training)

    tokens = np.random.default_rng(0).integers(1, _WORDS, (4, 16), np.int32)
    tokens[np.arange(16)[None] >= np.array([[12], [9], [3], [12]])] = 0
    case = Case(
        forward,
        (tokens[:, :12], True),
        batch_independence=True,
        data_parallel=True,
        padding=Padding((tokens, True)),
    )
    return {"training": case}


ENTRIES = {
    "transformer_xl": Entry(
        "a language model with relative attention and a memory",
        "language",
        ("text", "triples"),
        _language_model(TransformerXL, lambda batch, info: ()),
        _TRANSFORMER,
        _language_cases(None, cutoffs=(4,), tail_shrink_factor=2),
    ),
    "bow2text": Entry(
        "transformer_xl that also attends to a graph's bag of words",
        "language",
        ("triples",),
        _language_model(Bow2TextTransformer, lambda batch, info: (batch["bow"],)),
        _TRANSFORMER | {"bow_embedding_dim": 128, "bow_n_tokens": 4},
        _language_cases(_as_bow, bow_embedding_dim=2, bow_n_tokens=2),
    ),
    "graph2text": Entry(
        "transformer_xl that also attends to a graph network's nodes",
        "language",
        ("triples",),
        _language_model(
            Graph2TextTransformer,
            lambda batch, info: (batch["graphs"], info.get("max_nodes", 64), True),
            check_sizes=False,  # The reader checks them, and can name the file.
        ),
        _TRANSFORMER | {"gnn_embed_dim": 128, "gnn_num_layers": 1, "gnn_layer_norm": True},
        _language_cases(_as_graphs, gnn_embed_dim=_DIM),
    ),
    "cnn_lstm": Entry(
        "a convolution, max pooling and an LSTM, to classify texts",
        "sentence",
        REGRESSION + CLASSIFICATION,
        _cnn_lstm(smooth=False),
        _CNN_LSTM,
        _classifier_cases,
    ),
    "smooth_cnn_lstm": Entry(
        "cnn_lstm with swish and no pooling",
        "sentence",
        REGRESSION + CLASSIFICATION,
        _cnn_lstm(smooth=True),
        _CNN_LSTM,
        _classifier_cases,
    ),
}
