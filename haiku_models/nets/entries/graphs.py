"""The models for crystals and molecules, which take a dict of arrays, and for point clouds.

Axes: B graphs, N nodes of each, M neighbours of a node.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.nets import points
from haiku_models.nets.case import Case, Padding, Permutation
from haiku_models.nets.cases import OUTPUTS, WIDTH, Build, Cases
from haiku_models.nets.entries.entry import (
    CLASSIFICATION,
    REGRESSION,
    DataInfo,
    Entry,
    num_point_outputs,
)
from haiku_models.nets.graphs import cgcnn, gcn, schnet

Arrays = Mapping[str, Any]
Model = Callable[[Arrays, bool], jax.Array]

_PYTHON_ARGUMENTS = ("cross_replica_axis",)
_SIZES = np.array([3, 2, 3, 1])
_GCN = {
    "hidden_feats": (128, 128, 128),
    "batch_norm": False,
    "dropout": 0.0,
    "pooling_method": "sum",
    "predicator_hidden_feats": 128,
    "predicator_dropout": 0.05,
}


def _cgcnn(info: DataInfo, **arguments: Any) -> Model:
    def model(batch: Arrays, is_training: bool) -> jax.Array:
        network = cgcnn.CGCNN(
            batch["atom_features"].shape[-1],
            num_bond_features=batch["bond_features"].shape[-1],
            num_outputs=num_point_outputs(info),
            **arguments,
        )
        return network.on_batch(batch, is_training)

    return model


def _schnet(info: DataInfo, **arguments: Any) -> Model:
    return schnet.SchNet(num_outputs=num_point_outputs(info), **arguments)


def _gcn(is_sparse: bool) -> Callable[..., Model]:
    def build(info: DataInfo, *, batch_norm: bool, dropout: float, **arguments: Any) -> Model:
        layers = len(arguments["hidden_feats"])
        arguments |= {"batch_norm": [batch_norm] * layers, "dropout": [dropout] * layers}

        def model(batch: Arrays, is_training: bool) -> jax.Array:
            nodes, adj = batch["node_feats"], batch["adj"]
            cls = gcn.SparseGCNPredicator if is_sparse else gcn.PadGCNPredicator
            network: Any = cls(nodes.shape[-1], n_out=num_point_outputs(info), **arguments)
            if is_sparse:
                return network(nodes, adj, batch["graph_idx"], is_training, len(batch["num_nodes"]))
            return network(nodes, adj, is_training, batch.get("node_mask"))

        return model

    return build


def _graphs(nodes: int, slots: int) -> tuple[np.ndarray, ...]:
    """Graphs with a batch axis: nodes [B, N, F], a mask [B, N], neighbours [B, N, M], and bonds.

    The real part is the same at any size. Padding holds noise, and -1 means no neighbour.
    """
    rng = np.random.default_rng(0)
    x, bonds = rng.normal(size=(4, 4, WIDTH)), rng.uniform(0.1, 1, (4, 4, 3, 2))
    neighbours = (np.arange(4)[None, :, None] + [[[1, 2, 0]]]) % _SIZES[:, None, None]
    neighbours[..., 2] = neighbours[1:, 1, 1] = -1
    is_real = np.arange(4)[None] < _SIZES[:, None]
    wanted = np.s_[:, :nodes, :slots]
    return (
        x[:, :nodes].astype("f"),
        is_real[:, :nodes],
        neighbours[wanted],
        bonds[wanted].astype("f"),
    )


def _concatenated(is_real: jax.Array, neighbours: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each node's graph [BN], and its neighbours [BN, M] among all nodes."""
    rows = jnp.arange(len(is_real))[:, None]
    shifted = jnp.where(neighbours < 0, -1, neighbours + rows[..., None] * is_real.shape[1])
    return jnp.where(is_real, rows, len(rows)).ravel(), shifted.reshape(is_real.size, -1)


def _as_crystals(x: Any, is_real: Any, neighbours: Any, bonds: Any) -> Arrays:
    ids, indices = _concatenated(is_real, neighbours)
    return {
        "neighbor_indices": indices,
        "atom_features": x.reshape(len(ids), -1),
        "bond_features": bonds.reshape(*indices.shape, -1),
        "num_atoms": is_real.sum(axis=1),
        "segment_ids": ids,
    }


def _as_sparse(x: Any, is_real: Any, neighbours: Any) -> Arrays:
    ids, senders = _concatenated(is_real, neighbours)
    adj = jnp.stack([senders.ravel(), jnp.arange(senders.size) // senders.shape[1]])
    nodes = x.reshape(len(ids), -1)
    return {"node_feats": nodes, "adj": adj, "graph_idx": ids, "num_nodes": is_real.sum(axis=1)}


def _as_padded(x: Any, is_real: Any, neighbours: Any) -> Arrays:
    adj = jax.nn.one_hot(neighbours, x.shape[1], dtype=int).sum(axis=2)
    return {"node_feats": x, "adj": adj, "node_mask": is_real}


def _relabel(order: np.ndarray, arrays: tuple[Any, ...], is_training: bool) -> tuple[Any, ...]:
    x, is_real, neighbours, *rest = arrays
    renamed = np.where(neighbours < 0, -1, np.argsort(order)[neighbours]).astype(neighbours.dtype)
    return (x, is_real, renamed, *rest), is_training


def _graph_cases(to_batch: Callable[..., Arrays], num_arrays: int, **arguments: Any) -> Cases:
    """Cases in training, where batch norm mixes graphs, and in prediction, which must not."""

    def cases(build: Build) -> dict[str, Case]:
        def forward(graphs: tuple[Any, ...], is_training: bool) -> jax.Array:
            model = build({"num_targets": OUTPUTS}, **arguments)
            return model(to_batch(*graphs), is_training)

        def case(is_training: bool) -> Case:
            return Case(
                forward,
                (_graphs(3, 2)[:num_arrays], is_training),
                axis_name="i",
                padding=Padding((_graphs(4, 3)[:num_arrays], is_training)),
                permutation=Permutation(relabel=_relabel),
                updates_state=is_training and "cross_replica_axis" in arguments,
                stochastic=None if is_training else False,
            )

        predicting = dataclasses.replace(case(False), batch_independence=True)
        return {"training": case(True), "predicting": predicting}

    return cases


def _gcn_entry(summary: str, to_batch: Callable[..., Arrays]) -> Entry:
    # The case has no dropout of nodes: masks depend on position, so reordering would change them.
    cases = _graph_cases(
        to_batch,
        3,
        hidden_feats=(WIDTH,),
        predicator_hidden_feats=WIDTH,
        batch_norm=True,
        cross_replica_axis="i",
    )
    build = _gcn(is_sparse=to_batch is _as_sparse)
    return Entry(
        summary, "molecule", REGRESSION + CLASSIFICATION, build, _GCN, cases, _PYTHON_ARGUMENTS
    )


def _point_cases(build: Build) -> dict[str, Case]:
    def distance(source: Any, is_real: Any, target: Any) -> Any:
        moved = build({}, width=WIDTH, depth=1)(source, True)
        return points.chamfer_distance(moved, target, is_real)

    source, target = np.random.default_rng(0).normal(size=(2, 6, 3)).astype(np.float32)
    is_real = np.arange(6) < 4
    with_loss = Case(
        distance,
        (source[:5], is_real[:5], target),
        padding=Padding((np.where(is_real[:, None], source, target), is_real, target)),
        permutation=Permutation((0, 0, None)),
    )
    return {"with its loss": with_loss}


ENTRIES = {
    "point_mlp": Entry(
        "an MLP that moves each point of a cloud",
        "points",
        REGRESSION,
        lambda info, **arguments: points.PointMLP(**arguments),
        {"width": 128, "depth": 2},
        _point_cases,
    ),
    "cgcnn": Entry(
        "a crystal graph convolutional network",
        "crystal",
        REGRESSION + CLASSIFICATION,
        _cgcnn,
        {
            "num_atom_features": 64,
            "num_convs": 3,
            "num_hidden_layers": 1,
            "num_hidden_features": 128,
        },
        _graph_cases(
            _as_crystals,
            4,
            num_atom_features=WIDTH,
            num_convs=1,
            num_hidden_features=WIDTH,
            cross_replica_axis="i",
        ),
        _PYTHON_ARGUMENTS,
    ),
    "schnet": Entry(
        "SchNet, a network of filters of the distances in a crystal",
        "crystal",
        REGRESSION + CLASSIFICATION,
        _schnet,
        {
            "num_atom_features": 64,
            "num_interactions": 4,
            "num_filter_features": 32,
            "num_hidden_features": 32,
        },
        _graph_cases(
            _as_crystals,
            4,
            num_atom_features=WIDTH,
            num_interactions=1,
            num_filter_features=WIDTH,
            num_hidden_features=WIDTH,
        ),
    ),
    "sparse_gcn": _gcn_entry("a graph convolutional network on lists of edges", _as_sparse),
    "pad_gcn": _gcn_entry("the same network on padded adjacency matrices", _as_padded),
}
