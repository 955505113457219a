"""Molecules, as a dataset."""

from typing import Any

from haiku_models.data.graphs.dataset import GraphDataset
from haiku_models.data.graphs.listings import Listing
from haiku_models.data.molecules import features, listings
from haiku_models.data.tables.targets import AnyTarget


class Molecules(GraphDataset):
    """A table with a column of SMILES."""

    NOUN = "molecule"
    SPLITS = ("random", "scaffold")
    EXAMPLE = "--config.data.path=TABLE, with a column of SMILES, and --config.data.target=COLUMN"
    TAKES_TEXTS = True

    def list_entries(self, path: str, labelled: bool) -> Listing:
        if labelled:
            return listings.read(path, self.spec.table.read_options, self.spec.column)
        return listings.to_predict(path, self.spec.table, self.layout["column"])

    def builder(self, labelled: bool) -> features.MoleculeBuilder:
        """A run with no revision was split by scaffolds that had atom-map numbers, and stays so."""
        with_scaffold = labelled and self.spec.split == "scaffold"
        return features.MoleculeBuilder(with_scaffold, not self.stored or "revision" in self.stored)

    def symbol(self, atomic_number: int) -> str:
        return features.symbol(atomic_number)

    def to_json(self, target: AnyTarget) -> dict[str, Any]:
        revision = {"revision": 2} if self.spec.split == "scaffold" else {}
        return super().to_json(target) | revision

    def input_columns(self) -> list[list[str]]:
        return [["smiles"]]
