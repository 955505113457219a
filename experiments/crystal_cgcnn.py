"""CGCNN on crystals.

Axes: N atoms, K elements of a site, E edges, I atom features, G bond features.
"""

import functools
import sys
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from haiku_models import platform
from haiku_models.data.crystals import elements, listings, structure
from haiku_models.data.crystals.neighbors import CrystalBuilder
from haiku_models.data.graphs.listings import Listing
from haiku_models.errors import require
from haiku_models.tasks.graphs.experiment import GraphExperiment
from haiku_models.tasks.graphs.packing import Pack, Room
from haiku_models.training.state import PyTree

_ATOMS_AT_ONCE = 2048


class CrystalCGCNN(GraphExperiment):
    """Stores elements and distances, and expands them into features on the device."""

    NOUN = "crystal"
    SPLITS = ("random", "composition")
    EXAMPLE = "--config.data.path=FOLDER, with CIF files and an id_prop.csv in it"

    def check_config(self) -> None:
        graph = self.config.graph
        require(
            1 <= graph.max_neighbors <= 100, "graph.max_neighbors", "1 to 100", graph.max_neighbors
        )
        require(1 <= graph.radius <= 20, "graph.radius", "1 to 20 angstroms", graph.radius)
        require(0.02 <= graph.step <= graph.radius, "graph.step", "0.02 to the radius", graph.step)
        super().check_config()

    def default_steps(self) -> int:
        """30 epochs of 2,000 crystals; more of fewer, and fewer of more."""
        count = self.num_examples or 1
        epochs = max(30 * (2000 / count) ** 0.18, 15)
        return max(int(round(epochs * count / self.config.batch_size, -2)), 1000)

    def fit_featurisation(self) -> dict[str, Any]:
        place = Path(self.spec.path or "").expanduser()
        own = (place if place.is_dir() else place.parent) / "atom_init.json"
        features = elements.read(own) if own.exists() else elements.built_in()
        return {**self.config.graph, "atom_features": features}

    def list_entries(self, path: str, *, labelled: bool) -> Listing:
        if labelled:
            return listings.labelled(path, self.spec)
        return listings.unlabelled(path, self.spec, self.fitted["column"])

    def builder(self) -> CrystalBuilder:
        options = self.featurisation
        known = frozenset(map(int, options["atom_features"]))
        return CrystalBuilder(options["max_neighbors"], options["radius"], known)

    def symbol(self, atomic_number: int) -> str:
        return structure.symbol(atomic_number)

    def evaluation_room(self) -> Room:
        return Room(_ATOMS_AT_ONCE, _ATOMS_AT_ONCE * (self.featurisation["max_neighbors"] + 2))

    def model_inputs(self, pack: Pack, largest: int | None) -> PyTree:
        radius, step = self.featurisation["radius"], self.featurisation["step"]
        centres = (step * np.arange(int(radius / step + 1e-6) + 1)).astype(self.precision.dtype)
        each = jnp.asarray(self._atom_features)[pack.nodes["elements"]]  # [N, K, I]
        return {
            "edges": pack.edges["ends"].T,
            "edge_weights": pack.edges["weights"],
            "atom_features": (pack.nodes["occupancies"][..., None] * each).sum(axis=1),
            "bond_features": jnp.exp(
                -(((pack.edges["distances"][:, None] - centres[None]) / step) ** 2)
            ),
            "num_atoms": pack.num_nodes,
            "segment_ids": pack.graph,
        }

    @functools.cached_property
    def _atom_features(self) -> np.ndarray:
        """[atomic number, I]."""
        given = self.featurisation["atom_features"]
        rows = np.array(list(given.values()), self.precision.dtype)
        table = np.zeros((elements.HEAVIEST + 1, rows.shape[1]), rows.dtype)
        table[list(map(int, given))] = rows
        return table


if __name__ == "__main__":
    platform.main(CrystalCGCNN, sys.argv)
