"""Reading the values of a table's target columns, and reporting the rows that have none.

Axes: N rows, T targets.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from haiku_models import findings
from haiku_models.data.tables import cells, totals, vocabulary
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.table import Table, warn_of_dropped
from haiku_models.data.tables.targets import (
    TRANSFORMS,
    AnyTarget,
    ClassTarget,
    NumberTargets,
    SeparateTargets,
    Target,
)
from haiku_models.errors import UsageError, listing

logger = findings.logger(__name__)


def read(
    columns: Columns, target: Target, *, keeps_rows: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Returns every row's target, and [N] whether it is usable. Warns of unusable rows.

    Numbers come as [N, T] in their own units, and classes as [N] indices: -1 for a class that
    the training rows lack. If the caller `keeps_rows` that have no label, only typos are reported.
    """
    table = columns.table
    if isinstance(target, ClassTarget):
        values = columns.lookup(target.names[0], target.classes)
        strays = mistyped_classes(columns, target.names[0])
        values[strays[values[strays] < 0]] = vocabulary.MISSING
        usable = values != vocabulary.MISSING
        values = np.maximum(values, vocabulary.UNSEEN)
        unseen = np.flatnonzero(usable & (values < 0))
        if len(unseen):
            logger.warning(
                "%s, %s: no training row has the class of these rows, so they count as mistakes.",
                *(table.source, table.locate(unseen)),
            )
        mistyped = {target.names[0]: strays[~usable[strays]]}
    else:
        values = read_numbers(columns, target)
        usable = are_usable(values, target)
        mistyped = {name: columns.numbers(name).unreadable for name in target.names}
    named = [
        f"{table.locate([row])} has {table.cell(row, name)} in column {name!r}"
        for name, rows in mistyped.items()
        for row in rows.tolist()
    ]
    if named and (keeps_rows or (isinstance(target, NumberTargets) and target.allows_gaps)):
        logger.warning("%s: %s. That counts as no label.", table.source, listing(named, 5))
        named = []
    if not keeps_rows and len(dropped := np.flatnonzero(~usable)):
        typos = f" Expected a number, but {listing(named, 5)}." if named else ""
        advice = typos or _missing_class_advice(table, target, dropped)
        warn_of_dropped(table, dropped, "without a usable target", advice)
    return values, usable


def read_named(
    columns: Columns, target: AnyTarget, names: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """As `read`, from the columns `names`. Separate targets need only one label a row."""
    if not isinstance(target, SeparateTargets):
        return read(columns, dataclasses.replace(target, names=names))
    each = []
    for column, name in zip(target.columns, names, strict=True):
        renamed = dataclasses.replace(column, names=[name])
        values, usable = read(columns, renamed, keeps_rows=len(names) > 1)
        each.append(np.where(usable, values.reshape(-1), np.nan))
    values = np.stack(each, axis=1)
    is_empty = np.isnan(values).all(axis=1)
    if len(names) > 1:
        warn_of_dropped(columns.table, np.flatnonzero(is_empty), "with no label at all")
    return values, ~is_empty


def subtotal_rows(columns: Columns, names: Sequence[str], table: Table) -> np.ndarray:
    """Finds and reports the rows of the whole `table` that only sum up a target's rows above."""
    rows = totals.labelled_rows(table)
    if not len(rows) or not columns.holds_numbers(names[0]):
        return rows[:0]
    rows = rows[totals.are_subtotals(columns.numbers(names[0]).values, rows)]
    if len(rows):
        logger.warning("%s: dropped the subtotals in %s.", table.source, table.locate(rows))
    return rows


def read_numbers(columns: Columns, target: NumberTargets) -> np.ndarray:
    """Returns [N, T] numbers, NaN for a gap. Refuses a number that the transform cannot take."""
    table = columns.table
    values = np.stack([columns.numbers(name).values for name in target.names], axis=1)
    refused = ~np.isnan(values) & ~target.allows(values)
    for name, column in zip(target.names, refused.T, strict=True):
        rows = np.flatnonzero(column)
        if len(rows):
            raise UsageError(
                f"{table.source}, {table.locate(rows)}: the {target.transform} transform needs "
                f"{name!r} to be {TRANSFORMS[target.transform].domain}, got "
                f"{table.cell(rows[0], name)}. Correct that, or change data.target_transform."
            )
    return values


def are_usable(values: np.ndarray, target: NumberTargets) -> np.ndarray:
    """Marks the rows of `values` [N, T] with every target, or with any if gaps are allowed."""
    is_known = ~np.isnan(values)
    return is_known.any(axis=1) if target.allows_gaps else is_known.all(axis=1)


def mistyped_classes(columns: Columns, name: str) -> np.ndarray:
    """The rows with a word among numbered classes, if they are too few to be a class themselves."""
    rows = columns.numbers(name).unreadable if columns.holds_numbers(name) else np.arange(0)
    return rows if len(rows) <= max(len(columns.table) // 200, 2) else rows[:0]


def _missing_class_advice(table: Table, target: Target, dropped: np.ndarray) -> str:
    """Offers the key that keeps rows whose class was taken for a spelling of "missing"."""
    if not isinstance(target, ClassTarget):
        return ""
    words = [word for word in table.text(target.names[0]).iloc[dropped].unique() if word.strip()]
    quoted = listing([cells.quoted(word) for word in words], 3)
    return f" If {quoted} is a class, list it in data.not_missing." if words else ""
