"""Molecules, as a dataset: finding the SMILES in a table."""

import dataclasses
import re
from typing import Any

from haiku_models import findings
from haiku_models.data.examples import UnreadableError
from haiku_models.data.graphs.dataset import GraphDataset
from haiku_models.data.graphs.listings import Listing
from haiku_models.data.molecules import features
from haiku_models.data.tables import cells
from haiku_models.data.tables.files import read_table
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.table import Table, loose_name
from haiku_models.data.tables.targets import AnyTarget
from haiku_models.errors import UsageError, listing

logger = findings.logger(__name__)

_SAMPLE_ROWS = 20
# The characters of a SMILES string, right or wrong, with an atom first.
_LIKE_SMILES = re.compile(r"(?=[A-Za-z*\[])(\[[^]]*]|Cl|Br|[BCNOPSFIbcnops0-9=#:/\\().%*-])+")


class Molecules(GraphDataset):
    """A table with a column of SMILES."""

    NOUN = "molecule"
    SPLITS = ("random", "scaffold")
    EXAMPLE = "--config.data.path=TABLE, with a column of SMILES, and --config.data.target=COLUMN"
    TAKES_TEXTS = True

    def list_entries(self, path: str, labelled: bool) -> Listing:
        if labelled:
            return list_molecules(path, self.spec.table.read_options, self.spec.column)
        options = self.spec.table.options_for_new_listing
        return list_molecules(path, options, None, self.layout["column"])

    def builder(self, labelled: bool) -> features.MoleculeBuilder:
        with_scaffold = labelled and self.spec.split == "scaffold"
        keeps_maps = self.layout.get("scaffolds_keep_atom_maps")
        return features.MoleculeBuilder(with_scaffold, ignores_maps=not keeps_maps)

    def symbol(self, atomic_number: int) -> str:
        return features.symbol(atomic_number)

    def to_json(self, target: AnyTarget) -> dict[str, Any]:
        of_split = {"scaffolds_keep_atom_maps": False} if self.spec.split == "scaffold" else {}
        return of_split | super().to_json(target)

    def input_columns(self) -> list[list[str]]:
        return [["smiles"]]


def list_molecules(
    path: str, options: ReadOptions, wanted: str | None, usual: str = "smiles"
) -> Listing:
    """Reads the column `wanted`, or else `usual`, or else a column named or parsed as SMILES."""
    named = dataclasses.replace(options, expected=(*options.expected, wanted or usual))
    table = read_table(path, named)
    column = _column(table, wanted, usual)
    # In a file of nothing but text, only chemistry tells the first row from a header.
    may_be_data = table.has_header and not wanted and column != usual
    if options.header is None and may_be_data and _LIKE_SMILES.fullmatch(column):
        table = read_table(path, dataclasses.replace(options, header=False))
        column = _column(table, wanted, usual)
    _name_other_molecules(table, column)
    texts = [cells.clean_text(text) for text in table.text(column)]
    return Listing(table, column, range(len(table)), lambda row: texts[row].encode())


def _column(table: Table, wanted: str | None, usual: str) -> str:
    if wanted:
        return table.column_named("data.column", wanted)
    if table.has_header and (found := table.find(usual) or table.find("smiles")):
        return found
    fitting = [name for name in table.names if "smiles" in loose_name(name)]
    fitting = fitting or [
        n for n in table.names if len(table.names) == 1 or _holds_smiles(table, n)
    ]
    if len(fitting) != 1:
        raise UsageError(
            f"{table.source}: expected one column of SMILES, found {listing(fitting) or 'none'} "
            f"among {listing(table.names, 20)}. Name it 'smiles', or in training set data.column."
        )
    return fitting[0]


def _name_other_molecules(table: Table, column: str) -> None:
    others = [name for name in table.names if name != column and _holds_smiles(table, name)]
    if others:
        logger.warning(
            "%s: the model sees only the molecules in %r, and not those in %s. data.column "
            "chooses which.",
            table.source,
            column,
            listing([repr(name) for name in others]),
        )


def _holds_smiles(table: Table, name: str) -> bool:
    sample = table.text(name).head(_SAMPLE_ROWS)
    return 2 * sum(map(_is_smiles, sample)) >= len(sample)


def _is_smiles(text: str) -> bool:
    try:
        features.parse(text)
    except UnreadableError:
        return False
    return True
