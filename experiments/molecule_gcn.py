"""A graph convolutional network on molecules.

Axes: B molecules, N atoms of a pack, W atoms of a padded molecule, E bonds, F features.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from haiku_models import platform
from haiku_models.data.graphs.listings import Listing
from haiku_models.data.molecules import features, listings
from haiku_models.nets.graphs import segments
from haiku_models.tasks.graphs.experiment import GraphExperiment
from haiku_models.tasks.graphs.packing import Pack, Room
from haiku_models.training.state import PyTree


class MoleculeGCN(GraphExperiment):
    """Packs molecules as one list of edges, and spreads that into matrices to train `pad_gcn`.

    Either model is evaluated in the sparse form, whose memory does not grow with a size squared.
    """

    TAKES_TEXTS = True
    NOUN = "molecule"
    SPLITS = ("random", "scaffold")
    EXAMPLE = "--config.data.path=TABLE, with a column of SMILES, and --config.data.target=COLUMN"

    def default_steps(self) -> int:
        """About 50 epochs, within limits that suit small and large tables."""
        return self.steps_of_epochs(50, 3000, 50_000)

    def list_entries(self, path: str, *, labelled: bool) -> Listing:
        if labelled:
            return listings.read(path, self.spec.table.read_options, self.spec.column)
        return listings.to_predict(path, self.spec.table, self.fitted["column"])

    def input_columns(self) -> Sequence[Sequence[str]]:
        return [["smiles"]]

    def builder(self) -> features.MoleculeBuilder:
        with_scaffold = self.spec.split == "scaffold" and self.mode != "predict"
        stored = self.stored_preprocessing
        return features.MoleculeBuilder(with_scaffold, stored is None or "revision" in stored)

    def preprocessing(self) -> Any:
        """A run with no revision was split by scaffolds that had atom-map numbers, and stays so."""
        is_new = self.stored_preprocessing is None and self.spec.split == "scaffold"
        return self.fitted | ({"revision": 2} if is_new else {})

    def symbol(self, atomic_number: int) -> str:
        return features.symbol(atomic_number)

    def evaluation_room(self) -> Room:
        return Room(2048, 4608)

    def model_section(self, inputs: PyTree) -> Mapping[str, Any]:
        return {**self.config.model, **({"name": "sparse_gcn"} if "graph_idx" in inputs else {})}

    def model_inputs(self, pack: Pack, largest: int | None) -> PyTree:
        nodes, edges = pack.nodes["features"].astype(self.precision.dtype), pack.edges["ends"].T
        if largest is None or self.config.model.name != "pad_gcn":
            return {
                "node_feats": nodes,
                "adj": edges,
                "graph_idx": pack.graph,
                "num_nodes": pack.num_nodes,
            }
        count, place = len(pack.num_nodes), segments.positions(pack.graph)
        graph = jnp.where(edges[1] < 0, count, pack.graph[edges[1]])  # Row B is dropped.
        matrices = jnp.zeros((count, largest, largest), nodes.dtype)
        padded = jnp.zeros((count, largest, nodes.shape[1]), nodes.dtype)
        return {
            "node_feats": padded.at[pack.graph, place].set(nodes, mode="drop"),
            "adj": matrices.at[graph, place[edges[1]], place[edges[0]]].set(1, mode="drop"),
            "node_mask": jnp.arange(largest)[None] < pack.num_nodes[:, None],
        }


if __name__ == "__main__":
    platform.main(MoleculeGCN, sys.argv)
