"""`predict` on a table: reading its rows, and answering each, whatever became of it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from haiku_models.data.tables import files, numeric
from haiku_models.data.tables.encoder import TableEncoder
from haiku_models.data.tables.spec import TableSpec
from haiku_models.data.tables.table import Table
from haiku_models.runs.predictions import Predictions


class Rows(NamedTuple):
    """A table's N rows, as D numbers each."""

    table: Table
    kept: Sequence[str]  # the columns that are to be copied through
    values: np.ndarray  # [N, D]
    unreadable: dict[int, list[str]]  # by row: why it cannot be used
    notes: Mapping[int, Sequence[str]]  # by row: why its prediction deserves less trust

    @classmethod
    def encoded(
        cls, path: str, keep: Sequence[str], encoder: TableEncoder, spec: TableSpec, dtype: Any
    ) -> Self:
        """Reads a table like the one that `encoder` was fitted to."""
        options = spec.options_for_new_rows
        table = encoder.read(path, options)
        kept = table.columns_named("--keep", keep)
        inputs = encoder.encode(encoder.open(table, options, with_target=False), dtype)
        return cls(table, kept, inputs.values, inputs.unreadable, inputs.notes)

    @classmethod
    def in_parts(
        cls, path: str, keep: Sequence[str], encoder: TableEncoder, spec: TableSpec, dtype: Any
    ) -> Iterator[Self]:
        """As `encoded`, some rows at a time. What one part shows of its conventions holds on."""
        options = spec.options_for_new_rows
        before = None
        for table in files.read_in_parts(path, encoder.with_own_header(options)):
            kept = table.columns_named("--keep", keep)
            columns = encoder.open(table, options, with_target=False, before=before)
            inputs = encoder.encode(columns, dtype)
            yield cls(table, kept, inputs.values, inputs.unreadable, inputs.notes)
            before = columns.conventions

    @classmethod
    def of_numbers(cls, path: str, keep: Sequence[str], names: Sequence[str]) -> Self:
        """Reads columns of plain numbers."""
        return cls(*numeric.read(path, names, keep), notes={})

    def answer(self, columns: Predictions, first_id: int = 0) -> Predictions:
        """Adds ids, notes and the kept columns, and empties the rows that were unreadable."""
        numbers = range(len(self.table))
        output: dict[str, list[Any]] = {"id": [first_id + row for row in numbers]}
        for name, values in columns.items():
            output[name] = [None if row in self.unreadable else v for row, v in enumerate(values)]
        reasons = {**self.notes, **self.unreadable}
        output["note"] = ["; ".join(reasons.get(row, ())) for row in numbers]
        for name in self.kept:
            label = name
            while label in output:
                label = f"input_{label}"
            output[label] = self.table.text(name).tolist()
        return output
