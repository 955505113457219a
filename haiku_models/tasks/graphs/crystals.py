"""Crystals as a model's inputs.

Axes: N atoms, K elements of a site, E edges, I atom features.
"""

import functools

import jax.numpy as jnp
import numpy as np

from haiku_models.data.crystals import elements
from haiku_models.tasks.graphs.encoder import Field, GraphEncoder
from haiku_models.tasks.graphs.packing import Capacity, Pack
from haiku_models.training.state import PyTree

_ATOMS_AT_ONCE = 2048


class CrystalEncoder(GraphEncoder):
    """Stores elements and distances, and expands them into features on the device."""

    @property
    def featurisation(self) -> PyTree:
        """The config's `graph` section, and each element's features."""
        return self.fitted["featurisation"]

    def evaluation_capacity(self) -> Capacity:
        return Capacity(_ATOMS_AT_ONCE, _ATOMS_AT_ONCE * (self.featurisation["max_neighbors"] + 2))

    def model_inputs(self, pack: Pack, largest: int | None) -> PyTree:
        radius = self.featurisation["radius"]
        step = self.featurisation["step"]
        centres = (step * np.arange(int(radius / step + 1e-6) + 1)).astype(self.precision.dtype)
        features = jnp.asarray(self._atom_features)[pack.nodes["elements"]]  # [N, K, I]
        offsets = pack.edges["distances"][:, None] - centres[None]
        counts = {"atom_counts": pack.nodes["counts"]} if "counts" in pack.nodes else {}
        return counts | {
            "edges": pack.edges["ends"].T,
            "edge_weights": pack.edges["weights"],
            "atom_features": (pack.nodes["occupancies"][..., None] * features).sum(axis=1),
            "bond_features": jnp.exp(-((offsets / step) ** 2)),
            "num_atoms": pack.num_nodes,
            "segment_ids": pack.graph,
        }

    def export_fields(self) -> tuple[dict[str, Field], dict[str, Field]]:
        nearest = "{max_neighbors} nearest within {radius:g} angstroms".format(**self.featurisation)
        nodes = {
            "elements": Field(("mixed",), int, "the atomic numbers at each site; 0 fills a row"),
            "occupancies": Field(("mixed",), float, "their shares of the site"),
        }
        edges = {
            "distances": Field((), float, f"to each site from its {nearest}, images included"),
            "weights": Field((), float, "1; neighbours that tie for the last places share them"),
        }
        return nodes, edges

    @functools.cached_property
    def _atom_features(self) -> np.ndarray:
        """The features [I] of each element, indexed by atomic number."""
        given = self.featurisation["atom_features"]
        rows = np.array(list(given.values()), self.precision.dtype)
        table = np.zeros((elements.HEAVIEST + 1, rows.shape[1]), rows.dtype)
        table[list(map(int, given))] = rows
        return table
