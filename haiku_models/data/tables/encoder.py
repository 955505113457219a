"""Everything that is fitted to a training table, so that new rows are encoded the same way."""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from haiku_models.data.tables import vocabulary
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.conventions import Conventions
from haiku_models.data.tables.features import CategoryFeature, DateFeature, NumberFeature
from haiku_models.data.tables.files import read_table
from haiku_models.data.tables.free_text import TextFeature
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.table import Table, bad_rows, left_out
from haiku_models.data.tables.targets import TARGET_KINDS, ClassTarget, Target
from haiku_models.errors import UsageError, listing, nearest

Feature = NumberFeature | CategoryFeature | TextFeature
_FEATURE_KINDS = {
    cls.kind: cls for cls in (NumberFeature, DateFeature, CategoryFeature, TextFeature)
}
MAX_ENCODED_VALUES = 2**30
_ROWS_AT_ONCE = 2**15


class Inputs(NamedTuple):
    """A table's N rows as a model takes them."""

    values: np.ndarray  # [N, D], the continuous inputs first
    notes: dict[int, list[str]]  # by row: why its prediction deserves less trust
    unreadable: dict[int, list[str]]  # by row: why it cannot be used at all


@dataclasses.dataclass(frozen=True)
class TableEncoder:
    """The training table's columns, and how each becomes part of the inputs or the target."""

    features: Sequence[Feature]
    target: Target
    columns: Sequence[str]
    has_header: bool
    conventions: Conventions

    def read(self, path: str, options: ReadOptions) -> Table:
        """Reads another table, which has a header if the training table did."""
        return read_table(path, self.options_for_other_file(options))

    def options_for_other_file(self, options: ReadOptions) -> ReadOptions:
        """Adds the training table's header, delimiter and categories, to help read another."""
        names = tuple(feature.name for feature in self.features) if self.has_header else ()
        values = [v for f in self.features if isinstance(f, CategoryFeature) for v in f.known]
        values += self.target.classes if isinstance(self.target, ClassTarget) else []
        return dataclasses.replace(
            options,
            header=self.has_header,
            expected=names,
            usual_delimiter=self.conventions.delimiter,
            values=frozenset(values),
        )

    @property
    def layouts(self) -> list[list[str]]:
        """Three orders of columns for rows with no names: the features, all but targets, all."""
        features = {feature.name for feature in self.features}
        without_target = [name for name in self.columns if name not in self.target.names]
        return [
            [name for name in self.columns if name in features],
            without_target,
            [*self.columns],
        ]

    def open(
        self,
        table: Table,
        options: ReadOptions,
        *,
        with_target: bool,
        before: Conventions | None = None,
        further: Sequence[str] = (),
        optional: Sequence[str] = (),
    ) -> Columns:
        """Gives another table's columns the names that they had in training.

        For a later chunk of a file, `before` is the conventions of the earlier chunks. The
        `further` columns are kept too, and so are the `optional` columns that the table has.
        """
        wanted = [feature.name for feature in self.features]
        table = self._with_left_out(table, wanted)
        wanted += self.target.names if with_target else []
        wanted += [name for name in further if name not in wanted]
        has_more = len(table.names) > len(wanted)
        present = filter(table.find, optional) if self.has_header else [*optional] * has_more
        wanted += [name for name in present if name not in wanted]
        # The features have their markers, so that no row's reading depends on other rows.
        targets = tuple(self.target.names)
        options = dataclasses.replace(options, marker_columns=targets, expected=targets)
        found = self._by_name(table, wanted) if self.has_header else self._by_place(table, wanted)
        renamed = table.renamed(dict(zip(wanted, found, strict=True)))
        return Columns(renamed, options, self.conventions, before)

    @property
    def num_continuous(self) -> int:
        """How many of the inputs are continuous. They come before the flags."""
        return sum(feature.widths[0] for feature in self.features)

    @property
    def places(self) -> list[tuple[range, range]]:
        """Where each feature's continuous inputs are among all inputs, and where its flags are."""
        widths = np.reshape([feature.widths for feature in self.features], (-1, 2)).astype(int)
        stops = np.cumsum(widths, axis=0) + np.array([0, widths[:, 0].sum()])
        return [
            (range(start[0], stop[0]), range(start[1], stop[1]))
            for start, stop in zip(stops - widths, stops, strict=True)
        ]

    def encode(self, columns: Columns, dtype: Any, rows: np.ndarray | None = None) -> Inputs:
        """Encodes every row, or these `rows` in order. Notes are keyed by the table's rows."""
        widths = np.array([feature.widths for feature in self.features])
        rows = np.arange(len(columns.table)) if rows is None else rows
        if len(columns.table) * int(widths.sum()) > MAX_ENCODED_VALUES:
            raise UsageError(
                f"{columns.table.source}: encodes to more than {MAX_ENCODED_VALUES:,} numbers, "
                "the limit. Use fewer rows or columns, or lower data.max_categories."
            )
        pa.default_memory_pool().release_unused()  # Reading and fitting have freed much text.
        values = np.empty((len(rows), widths.sum()), dtype)
        notes, unreadable = collections.defaultdict(list), collections.defaultdict(list)
        for feature, places in zip(self.features, self.places, strict=True):
            encoded = feature.encode(columns)
            continuous, flags = (slice(place.start, place.stop) for place in places)
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                block = slice(start, start + _ROWS_AT_ONCE)
                values[block, continuous] = encoded.continuous[rows[block]]
                values[block, flags] = encoded.patterns[encoded.codes[rows[block]]]
            for row, note in encoded.notes.items():
                notes[row].append(note)
            for row, reason in encoded.unreadable.items():
                unreadable[row].append(reason)
        broken = {row: [why] for row, why in columns.table.broken.items()}
        return Inputs(values, dict(notes), dict(unreadable) | broken)

    def only(self, names: Collection[str]) -> Self:
        """Keeps the features of the columns `names`."""
        return dataclasses.replace(self, features=[f for f in self.features if f.name in names])

    def raw_values(self, columns: Columns) -> np.ndarray:
        """Returns [N, F] numbers or indices of categories, as an exported program takes them.

        The F columns are in the training table's order. An unreadable cell is refused.
        """
        names = self.layouts[0]
        values = np.empty((len(columns.table), len(names)))
        for feature in self.features:
            assert not isinstance(feature, TextFeature)
            if isinstance(feature, CategoryFeature):
                codes = feature.codes(columns)
                column = np.where(codes == vocabulary.MISSING, np.nan, codes.clip(-1))
            elif unreadable := feature.encode(columns).unreadable:
                raise unreadable_error(columns.table, {row: [x] for row, x in unreadable.items()})
            else:
                column = feature.read(columns)
            values[:, names.index(feature.name)] = column
        return values

    def to_json(self) -> dict[str, Any]:
        """Returns plain data that `from_json` reads back."""
        return dataclasses.asdict(self) | {
            "features": [{"kind": f.kind, **dataclasses.asdict(f)} for f in self.features],
            "target": {"kind": self.target.task, **dataclasses.asdict(self.target)},
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Rebuilds the encoder that `to_json` described."""

        def build(kinds: Mapping[str, Any], fields: Mapping[str, Any]) -> Any:
            return kinds[fields["kind"]](**{k: v for k, v in fields.items() if k != "kind"})

        return cls(
            [build(_FEATURE_KINDS, feature) for feature in stored["features"]],
            build(TARGET_KINDS, stored["target"]),
            stored["columns"],
            stored["has_header"],
            Conventions.from_json(stored["conventions"]),
        )

    def _with_left_out(self, table: Table, wanted: Sequence[str]) -> Table:
        empty = left_out(wanted, table.names, self.columns, are_records=table.are_records)
        if not (empty and self.has_header):
            return table
        return table.with_columns(dict.fromkeys(empty, pd.Series([""] * len(table), dtype="str")))

    def _by_name(self, table: Table, wanted: Sequence[str]) -> list[str]:
        found = {name: table.find(name) for name in wanted}
        absent = [name for name, column in found.items() if column is None]
        if not absent:
            return [str(column) for column in found.values()]
        unused = [name for name in table.names if name not in found.values()]
        named = [
            repr(name) + (f" (is it {close!r}?)" if (close := nearest(name, unused)) else "")
            for name in absent[:8]
        ]
        raise UsageError(
            f"{table.source}: lacks columns that the model needs: {listing(named + absent[8:])}. "
            f"Its header has {listing(table.names, 12)}. Add or rename them; one may be left empty."
        )

    def _by_place(self, table: Table, wanted: Sequence[str]) -> list[str]:
        _, without_target, all_columns = self.layouts
        only_wanted = [name for name in self.columns if name in wanted]
        # An empty last column is a missing value, or else a delimiter at the end of each line.
        counts = [len(table.names), len(table.names) - table.is_blank(table.names[-1])]
        forms = (all_columns, without_target, only_wanted)
        for count, names in itertools.product(counts, forms):
            if len(names) == count and set(wanted) <= set(names):
                return [table.names[names.index(name)] for name in wanted]
        raise UsageError(
            f"{table.source}: has {len(table.names)} columns. The training table had no header, so "
            f"columns go by position: expected its {len(self.columns)}, or for predicting the "
            f"{len(without_target)} without the target."
        )


def unreadable_error(table: Table, unreadable: Mapping[int, Sequence[str]]) -> UsageError:
    """The error for the rows of `Inputs.unreadable`."""
    return bad_rows(
        table,
        {row: "column " + "; column ".join(why) for row, why in unreadable.items()},
        "Correct or empty those cells. If they mean no value, list them in data.missing; "
        "if the column holds codes, list it in data.categorical.",
    )
