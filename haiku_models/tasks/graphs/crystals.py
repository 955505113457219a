"""Crystals as a model's inputs.

Axes: N atoms, K elements of a site, E edges, I atom features.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from haiku_models.data.crystals import elements
from haiku_models.data.crystals.dataset import Crystals
from haiku_models.tasks.graphs.encoder import Field, GraphEncoder, models
from haiku_models.tasks.graphs.packing import Capacity, Pack
from haiku_models.tasks.supervised import Supervised
from haiku_models.training.state import PyTree

_ATOMS_AT_ONCE = 2048


def task(experiment: Any) -> Supervised:
    """Predicts numbers or classes from a crystal's structure."""
    return Supervised(experiment, Crystals, CrystalEncoder, models("crystal"))


def default_steps(experiment: Any) -> int:
    """30 epochs of 2,000 crystals; more of fewer, and fewer of more.

    Merged sites make an epoch several times cheaper, so there are then three times as many.
    """
    count = experiment.num_examples or 1
    epochs = max(30 * (2000 / count) ** 0.18, 15)
    if experiment.featurisation.get("merge_equivalent"):
        epochs *= 3
    return max(int(round(epochs * count / experiment.config.batch_size, -2)), 1000)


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
        centres = (step * np.arange(int(radius / step + 1e-6) + 1)).astype(
            self.experiment.precision.dtype
        )
        each = jnp.asarray(self._atom_features)[pack.nodes["elements"]]  # [N, K, I]
        counts = {"atom_counts": pack.nodes["counts"]} if "counts" in pack.nodes else {}
        return counts | {
            "edges": pack.edges["ends"].T,
            "edge_weights": pack.edges["weights"],
            "atom_features": (pack.nodes["occupancies"][..., None] * each).sum(axis=1),
            "bond_features": jnp.exp(
                -(((pack.edges["distances"][:, None] - centres[None]) / step) ** 2)
            ),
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
        """[atomic number, I]."""
        given = self.featurisation["atom_features"]
        rows = np.array(list(given.values()), self.experiment.precision.dtype)
        table = np.zeros((elements.HEAVIEST + 1, rows.shape[1]), rows.dtype)
        table[list(map(int, given))] = rows
        return table
