"""The targets of a set of graphs: each column by itself, so that any label may be missing.

Axes: N rows, T targets.
"""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from haiku_models.data.graphs.listings import Listing
from haiku_models.data.graphs.spec import GraphSpec
from haiku_models.data.tables import choose_target
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.spec import items
from haiku_models.data.tables.targets import ClassTarget, Target
from haiku_models.errors import UsageError, counted, listing

logger = logging.getLogger(__name__)


def names(entries: Listing, spec: GraphSpec) -> list[str]:
    """The target columns: those asked for, or the only one beside the entries'."""
    table = entries.table
    others = [n for n in table.names if n != entries.column and not table.is_blank(n)]
    unindexed = [name for name in others if not name.startswith("Unnamed: ")] or others
    if not items(spec.target) and len(unindexed) == 1:
        return unindexed
    found = choose_target.target_names(table, spec.table)
    if entries.column in found:
        raise UsageError(
            f"data.target: {entries.column!r} holds the inputs. Choose from {listing(others)}."
        )
    return found


def choose(
    columns: Columns, spec: GraphSpec, wanted: Sequence[str], rows: np.ndarray
) -> list[Target]:
    """Fits each column to the training `rows`. If any holds quantities, all are taken to."""

    def fit(task: str | None) -> list[Target]:
        table = dataclasses.replace(spec.table, task=task)
        return [choose_target.choose_target(columns, table, [n], rows, "standard") for n in wanted]

    targets = fit(spec.task)
    return targets if len({target.task for target in targets}) == 1 else fit("regression")


def read(columns: Columns, targets: Sequence[Target], found: Sequence[str]) -> np.ndarray:
    """Returns [N, T] from the columns `found`: values, or class indices. A missing one is NaN."""
    table, each = columns.table, []
    for target, name in zip(targets, found, strict=True):
        renamed = dataclasses.replace(target, names=[name])
        values, usable = choose_target.read_target(columns, renamed, masks_missing=len(targets) > 1)
        each.append(np.where(usable, values.reshape(-1), np.nan))
    values = np.stack(each, axis=1)
    if len(targets) > 1 and len(dropped := np.flatnonzero(np.isnan(values).all(axis=1))):
        logger.warning(
            "%s: dropped %s with no label at all: %s.",
            *(table.source, counted(len(dropped), "row"), table.locate(dropped)),
        )
    return values


def describe(targets: Sequence[Target]) -> str:
    """Says what is predicted."""
    first, named = targets[0], listing([repr(target.names[0]) for target in targets], 12)
    if len(targets) > 1:
        return f"{first.task.capitalize()} of the columns {named}."
    classes = f": {listing(first.classes)}" if isinstance(first, ClassTarget) else ""
    return f"{first.task.capitalize()} of column {named}{classes}."
