"""How much each example counts: its weight, and the exposure that its target is proportional to.

Axes: R rows of a table.
"""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from haiku_models import findings
from haiku_models.data.examples import Examples
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.spec import TableSpec
from haiku_models.data.tables.table import Table, bad_rows, warn_of_dropped
from haiku_models.errors import UsageError

logger = findings.logger(__name__)

_KEY = "weighting"


class Weighting(NamedTuple):
    """The columns that `data.weight` and `data.exposure` name in the training table."""

    weight: str | None = None
    exposure: str | None = None

    @classmethod
    def of(cls, table: Table, spec: TableSpec) -> Self:
        """Finds the columns in the training table."""
        given = {key: getattr(spec, key) for key in cls._fields if getattr(spec, key) is not None}
        return cls(**{key: table.column_named(f"data.{key}", name) for key, name in given.items()})

    @classmethod
    def stored_in(cls, preprocessing: Mapping[str, Any] | None) -> Self:
        """The columns of the run that wrote `preprocessing`."""
        return cls(**(preprocessing or {}).get(_KEY, {}))

    def to_json(self) -> dict[str, Any]:
        """Returns the columns' key of preprocessing.json, if there are any columns."""
        return {_KEY: self._asdict()} if self.names else {}

    @property
    def names(self) -> list[str]:
        """The columns that are given."""
        return [name for name in self if name is not None]

    def weightless_rows(self, columns: Columns) -> np.ndarray:
        """Marks the [R] rows with a weight or an exposure of 0, which are as good as absent."""
        zeros = np.zeros(len(columns.table), bool)
        for key, name in self._found_in(columns.table).items():
            is_zero = columns.literal_numbers(name) == 0
            if key == "exposure":
                warn_of_dropped(columns.table, np.flatnonzero(is_zero), "with no exposure")
            zeros |= is_zero
        return zeros

    def of_labelled(self, examples: Examples, columns: Columns | None) -> Examples:
        """Gives examples that have targets their weights and exposure, from their `columns`."""
        found = self._found_in(columns.table) if columns else {}
        if self.exposure is not None and "exposure" not in found:
            raise UsageError(
                f"{examples.source}: lacks the column {self.exposure!r}, the exposure that its "
                "targets are proportional to. Add that column."
            )
        if self.weight is not None and "weight" not in found:
            logger.warning(
                "%s: has no column %r, so its rows count alike.", examples.source, self.weight
            )
        if columns is None or not found:
            return examples
        examples = examples.take(~self.weightless_rows(columns)[examples.rows])
        read = {}
        for key, name in found.items():
            read[key], errors = _read(columns, key, name, examples.rows)
            if errors:
                raise bad_rows(columns.table, errors, "Correct those cells, or remove the rows.")
        return dataclasses.replace(
            examples, weights=read.get("weight"), exposure=read.get("exposure")
        )

    def of_unlabelled(self, examples: Examples, columns: Columns | None) -> Examples:
        """Gives examples to predict for their exposure, if their `columns` have one."""
        name = self._found_in(columns.table).get("exposure") if columns else None
        if columns is None or name is None:
            return examples
        exposure, errors = _read(columns, "exposure", name, examples.rows)
        return dataclasses.replace(
            examples, exposure=exposure, errors=collections.ChainMap(errors, examples.errors)
        )

    def _found_in(self, table: Table) -> dict[str, str]:
        found = {key: name and table.find(name) for key, name in self._asdict().items()}
        return {key: name for key, name in found.items() if name}


def _read(
    columns: Columns, key: str, name: str, rows: np.ndarray
) -> tuple[np.ndarray, dict[int, str]]:
    """Returns a column's numbers in these `rows`, and by row what is wrong with a cell."""
    values = columns.literal_numbers(name)[rows]
    return values, {
        row: f"{name}: expected 0 or more as the {key}, got {columns.table.cell(row, name)}"
        for row in rows[~(values >= 0)].tolist()
    }
