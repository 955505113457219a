"""A graph convolutional network on molecules.

Axes: B molecules, N atoms of a pack, W atoms of a padded molecule, E bonds, F features.
"""

import sys

import jax.numpy as jnp
import numpy as np

from haiku_models import platform
from haiku_models.data.graphs.listings import Listing
from haiku_models.data.molecules import features, listings
from haiku_models.nets.graphs import segments
from haiku_models.tasks.graphs.experiment import GraphExperiment
from haiku_models.tasks.graphs.packing import Pack, Room
from haiku_models.training.state import PyTree


class MoleculeGCN(GraphExperiment):
    """Packs molecules as one list of edges, and spreads that into matrices for `pad_gcn`."""

    NOUN = "molecule"
    SPLITS = ("random", "scaffold")
    EXAMPLE = "--config.data.path=TABLE, with a column of SMILES, and --config.data.target=COLUMN"

    def default_steps(self) -> int:
        """About 50 epochs, within limits that suit small and large tables."""
        steps = 50 * (self.num_examples or 0) / self.config.batch_size
        return int(np.clip(round(steps, -2), 1500, 50_000))

    def list_entries(self, path: str, *, labelled: bool) -> Listing:
        if labelled:
            return listings.read(path, self.spec.table.read_options, self.spec.column)
        return listings.to_predict(path, self.spec.table, self.fitted["column"])

    def builder(self) -> features.MoleculeBuilder:
        return features.MoleculeBuilder(self.spec.split == "scaffold" and self.mode != "predict")

    def symbol(self, atomic_number: int) -> str:
        return features.symbol(atomic_number)

    def evaluation_room(self) -> Room:
        return Room(2048, 4608)

    def padded_width(self, largest: int) -> int:
        return max(2 ** (largest - 1).bit_length(), 64) if self._pads else 1

    def model_inputs(self, pack: Pack, largest: int) -> PyTree:
        nodes, edges = pack.nodes["features"].astype(self.precision.dtype), pack.edges["ends"].T
        if not self._pads:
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

    @property
    def _pads(self) -> bool:
        return self.config.model.name == "pad_gcn"


if __name__ == "__main__":
    platform.main(MoleculeGCN, sys.argv)
