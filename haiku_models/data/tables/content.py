"""What a table's rows hold, as hashes that neither the file's format nor its order changes.

Axes: N rows.
"""

import contextlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np
import pandas as pd

from haiku_models.data import hashing
from haiku_models.data.tables import free_text, rounding, vocabulary
from haiku_models.data.tables.choose_features import FEWEST_IDS, ID_NAME
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.kinds import Kind
from haiku_models.data.tables.options import items
from haiku_models.data.tables.spec import TableSpec
from haiku_models.data.tables.table import Table, loose_name
from haiku_models.data.weighting import Weighting
from haiku_models.errors import UsageError

_SECONDS_A_DAY = 86_400


def kinds_of(columns: Columns, names: Iterable[str]) -> dict[str, Kind]:
    """The kind by which each column is hashed: text, if its cells are ambiguous."""
    kinds: dict[str, Kind] = {}
    for name in names:
        kinds[name] = "text"
        with contextlib.suppress(UsageError):
            kind = columns.kind(name)
            if kind == "date":
                columns.dates(name)
            kinds[name] = kind
    return kinds


def distinguishing_columns(columns: Columns, targets: Collection[str]) -> list[str]:
    """Picks the columns that tell rows apart: neither targets, nor constants, nor the rows' ids."""
    names = sorted({*columns.table.names} - {*targets, *columns.table.nested}, key=loose_name)
    return [
        name
        for name, kind in kinds_of(columns, names).items()
        if _distinguishes(columns, name, kind)
    ]


def inputs_among(names: Iterable[str], table: Table, spec: TableSpec) -> list[str]:
    """Leaves out the columns that the user's keys do."""
    chosen = {*table.columns_named("data.features", items(spec.features))}
    ignored = {*table.columns_named("data.ignore", items(spec.ignore))}
    ignored |= {*Weighting.of(table, spec).names} - chosen
    return [name for name in names if name not in ignored and (name in chosen or not chosen)]


def cells(columns: Columns, kinds: Mapping[str, Kind]) -> Iterator[np.ndarray]:
    """Yields the hashes [N] of each column's cells."""
    for name, kind in kinds.items():
        if kind == "text":
            yield _of_labels(*_folded(columns, name))
        elif kind == "date":
            yield hashing.of_numbers(np.round(columns.dates(name).values * _SECONDS_A_DAY))
        else:
            yield hashing.of_numbers(columns.numbers(name).values)


def labels(columns: Columns, name: str) -> np.ndarray:
    """Returns [N] texts that are equal however a value is spelt, and "" where it is missing."""
    codes, distinct = _folded(columns, name)
    return np.array(distinct, object)[codes]


def _folded(columns: Columns, name: str) -> tuple[np.ndarray, list[str]]:
    codes, texts = pd.factorize(columns.text(name))
    return codes, [vocabulary.fold(text) for text in texts.tolist()]


def _of_labels(codes: np.ndarray, distinct: list[str]) -> np.ndarray:
    """Hashes booleans and numbered categories as the numbers that they may also come as."""
    if all(re.fullmatch("-?[0-9]{0,15}", text) and text != "-" for text in distinct):
        return hashing.of_numbers(np.array([text or "nan" for text in distinct], float))[codes]
    return hashing.of_texts(distinct)[codes]


def _distinguishes(columns: Columns, name: str, kind: Kind) -> bool:
    count = len(columns.table)
    if kind == "text":
        text = columns.text(name)
        may_be_id = text.nunique() == count > FEWEST_IDS
        return text.nunique() > 1 and (not may_be_id or free_text.is_prose(text))
    values = (columns.dates(name) if kind == "date" else columns.numbers(name)).values
    if np.isnan(values).all() or values.min() == values.max():
        return False
    counts_rows = values.min() in (0, 1) and np.ptp(values) == count - 1
    may_be_id = counts_rows or bool(ID_NAME.fullmatch(name))
    return not (may_be_id and rounding.are_whole(values) and len(pd.unique(values)) == count)
