"""Graphs of any sizes into arrays of a fixed size, on the host or on a device.

Axes: G stored graphs, B graphs of a pack, N its capacity for nodes, E its capacity for edges.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from haiku_models.data.graphs.store import Graphs

NO_GRAPH = -1


class Capacity(NamedTuple):
    """How many nodes and edges a pack has room for."""

    nodes: int
    edges: int


class Pack(NamedTuple):
    """B graphs, concatenated and padded.

    Attributes:
      nodes: arrays [N, ...].
      edges: arrays [E, ...], with "ends" [E, 2] among these N nodes. Padding has -1.
      graph: [N], the graph that a node belongs to; B for padding.
      num_nodes: [B].
    """

    nodes: dict[str, Any]
    edges: dict[str, Any]
    graph: Any
    num_nodes: Any


def arrays(graphs: Graphs) -> dict[str, Any]:
    """The arrays that `pack` gathers from. Each has an extra last row of zeros, for padding."""

    def indexed(members: dict[str, np.ndarray], counts: np.ndarray) -> dict[str, Any]:
        padded = {
            k: np.concatenate([v, np.zeros((1, *v.shape[1:]), v.dtype)]) for k, v in members.items()
        }
        return {
            "members": padded,
            "counts": counts,
            "starts": np.cumsum(counts, dtype="i4") - counts,
        }

    return {
        "nodes": indexed(graphs.nodes, graphs.num_nodes),
        "edges": indexed(graphs.edges, graphs.num_edges),
    }


def counts(stored: dict[str, Any], ids: Any) -> Any:
    """How many nodes or edges each of the graphs `ids` [B] has."""
    return stored["counts"][ids] * (ids != NO_GRAPH)


def pack(stored: dict[str, Any], ids: Any, capacity: Capacity) -> Pack:
    """Gathers the graphs `ids` [B], which must fit. Takes NumPy or JAX arrays."""
    xp = ids.__array_namespace__()

    def gather(kind: str, size: int) -> tuple[dict[str, Any], Any, Any]:
        sizes = counts(stored[kind], ids)
        firsts = xp.cumsum(sizes) - sizes
        slots = xp.arange(size)
        graph = xp.searchsorted(firsts + sizes, slots, side="right").astype("int32")
        shift = (stored[kind]["starts"][ids] - firsts)[xp.minimum(graph, len(ids) - 1)]
        rows = xp.where(graph < len(ids), slots + shift, -1)
        return {name: array[rows] for name, array in stored[kind]["members"].items()}, graph, firsts

    nodes, graph, firsts = gather("nodes", capacity.nodes)
    edges, edge_graph, _ = gather("edges", capacity.edges)
    shifted = edges["ends"] + firsts[xp.minimum(edge_graph, len(ids) - 1)][:, None]
    edges["ends"] = xp.where(edge_graph[:, None] < len(ids), shifted, -1).astype("int32")
    return Pack(nodes, edges, graph, counts(stored["nodes"], ids).astype("int32"))


def in_order(
    graphs: Graphs, capacity: Capacity, size: int
) -> Iterator[tuple[np.ndarray, Capacity]]:
    """Yields ids [`size`] that fit `capacity`, then each larger graph with a larger capacity."""
    sizes = np.stack([graphs.num_nodes, graphs.num_edges], axis=1)
    fits = (sizes <= capacity).all(axis=1)

    def padded(ids: np.ndarray) -> np.ndarray:
        return np.pad(ids, (0, size - len(ids)), constant_values=NO_GRAPH).astype(np.int32)

    remaining = np.flatnonzero(fits & (graphs.num_nodes > 0))
    while len(remaining):
        count = (np.cumsum(sizes[remaining[:size]], axis=0) <= capacity).all(axis=1).sum()
        yield padded(remaining[:count]), capacity
        remaining = remaining[count:]
    for index in np.flatnonzero(~fits):
        factor = 2 ** int(np.ceil(np.log2((sizes[index] / capacity).max())))
        yield padded(np.array([index])), Capacity(capacity.nodes * factor, capacity.edges * factor)
