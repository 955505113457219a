"""Crystals, as a dataset."""

import functools
from collections.abc import Mapping
from typing import Any

from haiku_models import stores
from haiku_models.data.crystals import elements, listings, structure
from haiku_models.data.crystals.builder import CrystalBuilder
from haiku_models.data.graphs.dataset import GraphDataset
from haiku_models.data.graphs.listings import Listing
from haiku_models.data.in_memory import InMemory
from haiku_models.errors import require

_FEATURES = "atom_init.json"


class Crystals(GraphDataset):
    """The config's `graph` section says which atoms are neighbours."""

    NOUN = "crystal"
    SPLITS = ("random", "composition")
    EXAMPLE = "--config.data.path=FOLDER, with CIF files and an id_prop.csv in it"

    def __init__(self, config: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> None:
        super().__init__(config, stored)
        most = config["graph"]["max_neighbors"]
        radius = config["graph"]["radius"]
        step = config["graph"]["step"]
        require(1 <= most <= 100, "graph.max_neighbors", "1 to 100", most)
        require(1 <= radius <= 20, "graph.radius", "1 to 20 angstroms", radius)
        require(0.02 <= step <= radius, "graph.step", "0.02 to the radius", step)

    @functools.cached_property
    def featurisation(self) -> dict[str, Any]:
        """The stored settings, or those of the `init_from` run, or else the config's."""
        known = self.stored or self.earlier
        if known:
            return known["featurisation"]
        features = _atom_features(self.spec.path or "")
        given = {key: value for key, value in self.config["graph"].items() if value is not None}
        return given | {"atom_features": features}

    def list_entries(self, path: str, labelled: bool) -> Listing:
        if labelled:
            return listings.labelled(path, self.spec)
        return listings.unlabelled(path, self.spec, self.layout["column"])

    def builder(self, labelled: bool) -> CrystalBuilder:
        options = self.featurisation
        known = frozenset(map(int, options["atom_features"]))
        merges = options.get("merge_equivalent", False)
        return CrystalBuilder(options["max_neighbors"], options["radius"], known, merges)

    def symbol(self, atomic_number: int) -> str:
        return structure.symbol(atomic_number)


def _atom_features(path: str) -> elements.Features:
    """Reads the atom_init.json beside the data, or else returns the built-in features."""
    if isinstance(path, InMemory):
        return elements.built_in()
    place = stores.local(path)
    file = place / _FEATURES if place.is_dir() else stores.beside(path, _FEATURES)
    return elements.read(file) if file.exists() else elements.built_in()
