"""Examples of any kind of data: a whole file, or a part of the split.

Axes: N examples, R rows of the file that they are from.
"""

import dataclasses
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from haiku_models.data.splits import Units
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.table import Table


class UnreadableError(ValueError):
    """Why one example cannot be used, in words that follow its name: "is empty"."""


@dataclasses.dataclass(frozen=True)
class Examples:
    """N examples, which are some of the R rows of a file or folder.

    Attributes:
      source: the file or folder, for messages.
      inputs: [N], as an encoder takes them: a list, or anything that an array of rows can index.
      rows: [N], their row numbers, from 0 to R - 1.
      targets: [N, T] numbers in their own units, or [N] class indices, once they have been read.
      weights: [N], how much each counts, or None if all count alike.
      exposure: [N], what each one's expected target is proportional to, or None for 1.
      columns: the table that has a row for each of the R examples, or None.
      column: the column that holds the inputs, or names their files.
      fingerprint: a hash of the content.
      digests: [R], equal for copies.
      groups: [R], equal for rows that a split must keep together.
      units: [R], what the split has kept together, once the examples have been split.
      errors: by row, why the example cannot be used.
      notes: by row, why its prediction deserves less trust.
      name: maps a row to its `id` in predictions.
      place: maps a row to where a user finds it. By default, its line in the table.
    """

    source: str
    inputs: Any
    rows: np.ndarray
    targets: Any = None
    weights: np.ndarray | None = None
    exposure: np.ndarray | None = None
    columns: Columns | None = None
    column: str | None = None
    fingerprint: str = ""
    digests: np.ndarray | None = None
    groups: np.ndarray | None = None
    units: Units | None = None
    errors: dict[int, str] | ChainMap[int, str] = dataclasses.field(default_factory=dict)
    notes: Mapping[int, Sequence[str]] = dataclasses.field(default_factory=dict)
    name: Callable[[int], Any] = int
    place: Callable[[int], str] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def table(self) -> Table:
        """The table of `columns`, which must not be None."""
        assert self.columns is not None
        return self.columns.table

    @property
    def ids(self) -> list[Any]:
        """[N], each example's `id` in predictions."""
        return list(map(self.name, self.rows.tolist()))

    @property
    def is_readable(self) -> np.ndarray:
        """[N], true for the examples with no error."""
        return ~np.isin(self.rows, list(self.errors)) if self.errors else np.ones(len(self), bool)

    @property
    def unit_of_each(self) -> Units:
        """[N], the examples' units. In a file that was not split, each example is a unit."""
        return self.units.take(self.rows) if self.units else Units(self.rows)

    def locate(self, row: int) -> str:
        """Names a row of the file for a message."""
        if self.place:
            return self.place(row)
        where = self.table.locate([row]) if self.columns else f"row {row}"
        return f"{self.source}, {where}"

    def take(self, chosen: np.ndarray) -> Self:
        """The examples that a mask [N] picks."""
        if chosen.all():
            return self
        indices = np.flatnonzero(chosen)
        is_list = isinstance(self.inputs, list)
        inputs = [self.inputs[index] for index in indices] if is_list else self.inputs[indices]
        arrays = {name: getattr(self, name) for name in ("rows", "targets", "weights", "exposure")}
        taken = {name: array[indices] for name, array in arrays.items() if array is not None}
        return dataclasses.replace(self, inputs=inputs, **taken)

    def sample(self, most: int) -> Self:
        """Up to `most` of the examples. Their order in the file has no effect on which."""
        return self.take(self.unit_of_each.shuffled(0).argsort() < most)

    def as_rates(self) -> Self:
        """The examples as a model learns from them, with weights that average 1.

        A target over its exposure is a rate, which is the surer the longer the exposure. For
        counts, weighting a rate so equals the usual offset of the exposure's logarithm.
        """
        given = [array for array in (self.weights, self.exposure) if array is not None]
        if not given:
            return self
        weights = np.prod(given, axis=0)
        rates = self.targets if self.exposure is None else self.targets / self.exposure[:, None]
        return dataclasses.replace(
            self, targets=rates, weights=weights / weights.mean(), exposure=None
        )
