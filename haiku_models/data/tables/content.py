"""What a table's rows hold, as hashes that neither the file's format nor its order changes.

Axes: N rows.
"""

from collections.abc import Collection, Iterator, Mapping

import numpy as np
import pandas as pd

from haiku_models.data import hashing
from haiku_models.data.tables import choose_features, vocabulary
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.kinds import Kind
from haiku_models.data.tables.options import items
from haiku_models.data.tables.spec import TableSpec
from haiku_models.data.tables.table import loose_name

_SECONDS_A_DAY = 86_400
_FEWEST_IDS = 20


def telling_columns(columns: Columns, spec: TableSpec, targets: Collection[str]) -> dict[str, Kind]:
    """Returns the kinds of the columns that tell rows apart: possible inputs, but no row's id."""
    table = columns.table
    given = choose_features._given_kinds(table, spec)
    chosen = table.columns_named("data.features", items(spec.features))
    left_out = {*targets, *table.columns_named("data.ignore", items(spec.ignore))}
    names = sorted({*(chosen or table.names)} - left_out, key=loose_name)
    kinds = {name: given.get(name) or columns.kind(name) for name in names}
    return {name: kind for name, kind in kinds.items() if _tells(columns, name, kind)}


def cells(columns: Columns, kinds: Mapping[str, Kind]) -> Iterator[np.ndarray]:
    """Yields the hashes [N] of each column's cells."""
    for name, kind in kinds.items():
        if kind == "text":
            yield hashing.of_texts(labels(columns, name))
        elif kind == "date":
            yield hashing.of_numbers(np.round(columns.dates(name).values * _SECONDS_A_DAY))
        else:
            yield hashing.of_numbers(columns.numbers(name).values)


def of_targets(columns: Columns, names: Collection[str]) -> dict[str, Kind]:
    """The kinds by which to hash target columns."""
    return {name: "number" if columns.holds_numbers(name) else "text" for name in names}


def labels(columns: Columns, name: str) -> np.ndarray:
    """Returns [N] texts that are equal however a value is spelt, and "" where it is missing."""
    codes, texts = pd.factorize(columns.text(name))
    return np.array([vocabulary.fold(text) for text in texts.tolist()], object)[codes]


def are_whole(values: np.ndarray) -> bool:
    """Whether [N] numbers, of which some may be missing, have no fractions."""
    return not (np.floor(values) < values).any()


def _tells(columns: Columns, name: str, kind: Kind) -> bool:
    count = len(columns.table)
    if kind == "text":
        distinct = columns.text(name).nunique()
        return distinct > 1 and not distinct == count > _FEWEST_IDS
    values = (columns.dates(name) if kind == "date" else columns.numbers(name)).values
    if np.isnan(values).all() or values.min() == values.max():
        return False
    counts_rows = values.min() in (0, 1) and np.ptp(values) == count - 1
    may_be_id = counts_rows or choose_features._ID_NAME.fullmatch(name)
    return not (may_be_id and are_whole(values) and len(pd.unique(values)) == count)
