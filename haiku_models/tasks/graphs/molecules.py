"""Molecules as a model's inputs.

Axes: B molecules, N atoms of a pack, E bonds, F features.
"""

import jax.numpy as jnp

from haiku_models.data.molecules import features
from haiku_models.nets.graphs import segments
from haiku_models.tasks.graphs.encoder import Field, GraphEncoder
from haiku_models.tasks.graphs.packing import Capacity, Pack
from haiku_models.training.state import PyTree


class MoleculeEncoder(GraphEncoder):
    """Packs molecules as one list of edges, or as adjacency matrices to train `pad_gcn`."""

    def evaluation_capacity(self) -> Capacity:
        return Capacity(2048, 4608)

    def export_fields(self) -> tuple[dict[str, Field], dict[str, Field]]:
        meaning = f"each heavy atom's, as {features.__name__}.MoleculeBuilder makes them"
        return {"features": Field((features.SIZE,), float, meaning)}, {}

    def model_inputs(self, pack: Pack, largest: int | None) -> PyTree:
        nodes = pack.nodes["features"].astype(self.precision.dtype)
        edges = pack.edges["ends"].T
        if largest is None or self.config.model.name != "pad_gcn":
            return {
                "node_feats": nodes,
                "adj": edges,
                "graph_idx": pack.graph,
                "num_nodes": pack.num_nodes,
            }
        count = len(pack.num_nodes)
        place = segments.positions(pack.graph)
        graph = jnp.where(edges[1] < 0, count, pack.graph[edges[1]])  # Row B is dropped.
        matrices = jnp.zeros((count, largest, largest), nodes.dtype)
        padded = jnp.zeros((count, largest, nodes.shape[1]), nodes.dtype)
        return {
            "node_feats": padded.at[pack.graph, place].set(nodes, mode="drop"),
            "adj": matrices.at[graph, place[edges[1]], place[edges[0]]].set(1, mode="drop"),
            "node_mask": jnp.arange(largest)[None] < pack.num_nodes[:, None],
        }
