"""Reading a table whose columns are known to be numbers, such as an environment's observations."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from haiku_models import findings
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.files import read_table
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.table import Table
from haiku_models.errors import UsageError, counted, listing

logger = findings.logger(__name__)


class Numeric(NamedTuple):
    """A table's N rows of D numbers."""

    table: Table
    kept: list[str]  # the columns that are to be copied through
    values: np.ndarray  # [N, D], with 0 where there is no number
    unreadable: dict[int, list[str]]  # by row: why it cannot be used


def read(path: str, names: Sequence[str], keep: Sequence[str] = ()) -> Numeric:
    """Reads the columns `names`. If the table lacks them, reads all but `keep` by position."""
    options = ReadOptions(keep_rows=True)
    return of_named(read_table(path, options), options, names, keep)


def of_named(
    table: Table,
    options: ReadOptions,
    names: Sequence[str],
    keep: Sequence[str],
    apart: Sequence[str] = (),
) -> Numeric:
    """As `read`, for a table that is open. The columns `apart` have another use."""
    kept = table.columns_named("--keep", keep)
    found = [table.find(name) for name in names] if table.has_header else [None]
    chosen = [name for name in found if name is not None]
    if len(chosen) < len(names):
        others = [name for name in table.names if name not in (*kept, *apart)]
        if others and table.is_blank(others[-1]) and len(others) > len(names):
            others.pop()  # Each line ends in a delimiter.
        fitting = [
            form for form in ([] if apart else table.names, others) if len(form) == len(names)
        ]
        if chosen or not fitting:
            raise UsageError(
                f"{table.source}: expected the columns {listing(names)}, or any "
                f"{counted(len(names), 'column')} in that order; got {listing(table.names)}. Name "
                "further columns in --keep."
            )
        chosen = fitting[0]
        if table.has_header:
            pairs = [f"{given} as {name}" for given, name in zip(chosen, names, strict=True)]
            logger.warning("%s: read by position: %s.", table.source, listing(pairs))
    return of_columns(table, chosen, options)._replace(kept=kept)


def of_columns(table: Table, chosen: Sequence[str], options: ReadOptions) -> Numeric:
    """Reads the `chosen` columns of a table that is open."""
    columns = Columns(table, dataclasses.replace(options, marker_columns=()))
    values = np.stack([columns.numbers(name).values for name in chosen], axis=1)
    unreadable = collections.defaultdict(list)
    for index, row in np.argwhere(np.isnan(values).T).tolist():  # A column's text is fetched once.
        name = chosen[index]
        unreadable[row].append(f"{name}: expected a number, got {table.cell(row, name)}")
    broken = {row: [why] for row, why in table.broken.items()}
    return Numeric(table, [], np.nan_to_num(values), dict(unreadable) | broken)
