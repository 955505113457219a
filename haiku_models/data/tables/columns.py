"""Reading a table's columns as numbers, dates or text, by the conventions of its file."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from haiku_models import findings
from haiku_models.data.tables import cells, dates, kinds, numbers, rounding, vocabulary
from haiku_models.data.tables.conventions import Conventions, Dialect
from haiku_models.data.tables.distinct import Distinct
from haiku_models.data.tables.kinds import Kind
from haiku_models.data.tables.options import ReadOptions, items
from haiku_models.data.tables.quantities import Quantities
from haiku_models.data.tables.table import Table

logger = findings.logger(__name__)

_NO_ROWS = np.arange(0)
_CELLS_THAT_SHOW_A_POINT = 10_000


class Values(NamedTuple):
    """A column of N numbers or dates."""

    values: np.ndarray  # [N] float64; NaN where missing or unreadable. Do not write to it.
    unreadable: np.ndarray  # the rows that hold something else
    unit: str = ""


class Columns:
    """Typed views of a table's columns.

    Args:
      table: the cells.
      options: what the user has said about the file.
      training: the training file's conventions, when reading a later file.
      before: the conventions of this file's earlier chunks.
    """

    def __init__(
        self,
        table: Table,
        options: ReadOptions,
        training: Conventions | None = None,
        before: Conventions | None = None,
    ) -> None:
        self.table = table
        self.options = options
        self._training = training
        # The cells as their formats show them, such as "35%" for a workbook's 0.35.
        self._shown = table.with_columns(table.shown)
        self._dialect = Dialect(self._shown, options, training, before)
        self._quantities = Quantities(table, options, self.conventions, is_later=bool(training))
        self._missing = items(options.missing)
        self._kinds: dict[str, Kind] = {}
        self._numbers: dict[tuple[str, str | None], Values] = {}
        self._dates: dict[tuple[str, bool], Values] = {}
        self._last_distinct: tuple[str, Distinct] | None = None

    @property
    def conventions(self) -> Conventions:
        """The conventions found so far."""
        return self._dialect.found

    @functools.cached_property
    def afresh(self) -> "Columns":
        """A separate reading of the table, which neither uses nor changes these conventions."""
        return Columns(self.table, self.options)

    def kind(self, name: str) -> Kind:
        """Tells what a column holds."""
        if self.holds_numbers(name) and kinds.are_dates(
            name, self.numbers(name).values, self.table.is_json
        ):
            return "date"
        return self._kinds[name]

    def holds_numbers(self, name: str) -> bool:
        """Whether a column is written as numbers, even if they stand for dates."""
        if name not in self._kinds:
            kind = self._written_kind(name)
            is_coded = kind == "number" and name in self.table.categories
            self._kinds[name] = "text" if is_coded else kind
        return self._kinds[name] == "number"

    def text(self, name: str, *, classes: bool = False) -> pd.Series:
        """Returns [N] cleaned text, "" where missing. 8, 8.0 and "8,0" are all "8".

        Among `classes`, "none", "unknown" and "-" are values.
        """
        column = self._labels(name)
        texts = column.texts
        is_missing = self._is_missing(texts, classes=classes)
        is_word = texts.isin(cells.NAMES)
        others = texts[~is_missing]
        if len(others) and others.str.fullmatch("[A-Z]{2}").all():  # Namibia, or North America
            is_word |= texts == "NA"
        is_listed = texts.str.lower().isin([word.strip().lower() for word in self._missing])
        return column.blanked(is_missing & (is_listed | ~is_word) | self._is_marker(name)).column()

    def lookup(self, name: str, values: Sequence[str]) -> np.ndarray:
        """Returns the place in `values` of each of [N] cells, or `vocabulary`'s UNSEEN or MISSING.

        Each cell is looked up separately, so the result does not depend on other rows.
        """
        column = self._labels(name)
        is_missing = self._is_missing(column.texts, classes=False) | self._is_marker(name)
        found = vocabulary.indices(column.texts, values, is_missing)[column.codes]
        if name in self.table.shown:  # Training may have had the numbers without this format.
            return np.where(found == vocabulary.UNSEEN, self._as_stored.lookup(name, values), found)
        return found

    def numbers(self, name: str, unit: str | None = None) -> Values:
        """Reads numbers. Infinities and markers are gaps. `unit` is as for `numbers.parse`."""
        if (name, unit) not in self._numbers:
            read = self._read_numbers(name, unit)
            self._numbers[name, unit] = self._numbers[name, read.unit] = read
        return self._numbers[name, unit]

    def literal_numbers(self, name: str) -> np.ndarray:
        """Reads [N] numbers with no search for markers: a weight of 999 is a weight."""
        values = self._written_numbers(name, None)[0].values
        return np.where(np.isinf(values), np.nan, values)

    def dates(self, name: str, *, in_utc: bool = False) -> Values:
        """Reads dates as days since 1970: in local time, or `in_utc` for sorting."""
        in_utc = in_utc or not self.conventions.local_times
        if (name, in_utc) not in self._dates:
            self._dates[name, in_utc] = self._read_dates(name, in_utc)
        return self._dates[name, in_utc]

    @functools.cached_property
    def _as_stored(self) -> "Columns":
        """The columns without their cells' formats."""
        return Columns(dataclasses.replace(self.table, shown={}), self.options, self._training)

    def _written_kind(self, name: str) -> Kind:
        table = self._shown
        dtype = table.frame[name].dtype
        if dtype.kind == "M":
            return "date"
        is_doubtful = name in table.written and kinds.may_be_codes(table.written[name]())
        if dtype.kind in "iuf" and not is_doubtful:
            return "number"
        verdict = kinds.of_texts(self._present(name))
        if verdict.nearly:
            logger.warning(
                "%s: column %r is read as text, although most of its cells are %ss: %.3g%% are "
                "not. If those mean no value, list them in data.missing.",
                table.source,
                name,
                verdict.nearly,
                100 * verdict.others,
            )
        return verdict.kind

    def _read_numbers(self, name: str, unit: str | None) -> Values:
        is_formatted = name in self.table.shown
        if is_formatted and unit is None and self.conventions.literal_numbers:
            return self._as_stored.numbers(name)
        wanted = self._quantities.unit_of(name) if unit is None else unit
        read, is_bare = self._written_numbers(name, wanted)
        values, unreadable = read.values, read.unreadable
        if is_formatted and len(unreadable):  # Training had the numbers without this format.
            stored = self._as_stored.numbers(name, wanted)
            values[unreadable] = stored.values[unreadable]
            unreadable = np.intersect1d(unreadable, stored.unreadable)
        values = self._quantities.without_gaps(name, values)
        values = self._quantities.in_training_unit(name, values, read.unit, is_bare)
        return Values(values, unreadable, read.unit)

    def _written_numbers(self, name: str, unit: str | None) -> tuple[Values, np.ndarray | bool]:
        """Also returns which of the [N] cells carry no unit."""
        is_plain = name in self._shown.written and self._dialect.trusts_points
        if not (is_plain or self._shown.is_typed_number(name)):
            return self._parsed_numbers(name, unit)
        values = self._shown.frame[name].to_numpy(np.float64)
        if not rounding.are_whole(values[:_CELLS_THAT_SHOW_A_POINT]):
            self._dialect.note_plain(name)
        return Values(values, _NO_ROWS, unit or ""), True

    def _parsed_numbers(self, name: str, unit: str | None) -> tuple[Values, np.ndarray]:
        column = self._present(name)
        texts = column.texts
        marks = self._dialect.decimals(name, column)
        usual = "," if (marks == ",").any() else "."
        values, unit, is_bare = numbers.parse(texts, usual, unit, column.counts)
        again = marks != usual
        if self._dialect.is_later and not self.options.decimal:
            # In a later file, a cell that parses with only one decimal mark is read with that mark.
            again |= np.isnan(values) & (texts != "").to_numpy()
        if again.any():
            retried = numbers.parse(texts[again], "." if usual == "," else ",", unit)
            is_read = ~np.isnan(retried.values)
            values[again] = np.where(is_read, retried.values, values[again])
            is_bare[again] = np.where(is_read, retried.bare, is_bare[again])
        rest = np.isnan(values) & (texts != "").to_numpy()
        if rest.any() and not unit:
            values[rest] = self._quantities.other_forms(name, texts[rest], usual)
        unreadable = column.rows(np.isnan(values) & (texts != ""))
        return Values(values[column.codes], unreadable, unit), is_bare[column.codes]

    def _read_dates(self, name: str, in_utc: bool) -> Values:
        if self._shown.frame[name].dtype.kind == "M":
            return Values(dates.to_days(self.table.frame[name], in_utc=in_utc), _NO_ROWS)
        column = self._present(name)
        texts = column.texts
        days = dates.parse(texts, self._dialect.date_order(name, column), in_utc=in_utc)
        rest = np.flatnonzero(np.isnan(days))
        figures = numbers.parse(texts.iloc[rest].str.replace(",", "."), ".", "").values
        days[rest] = dates.from_numbers(figures)
        is_unreadable = np.isnan(days) & (texts != "").to_numpy()
        is_unreadable[rest[self._quantities.are_gaps(name, figures)]] = False
        short = column.rows(dates.has_short_year(texts))[:1]
        self._quantities.warn(name, short, "two-digit years are read as 1969 to 2068")
        return Values(days[column.codes], column.rows(is_unreadable))

    def _distinct(self, name: str) -> Distinct:
        """Caches only the last column: columns are read in turn, and may be large."""
        if self._last_distinct is None or self._last_distinct[0] != name:
            self._last_distinct = name, Distinct.of(self._shown.text(name))
        return self._last_distinct[1]

    def _present(self, name: str) -> Distinct:
        column = self._distinct(name)
        return column.blanked(self._is_missing(column.texts, classes=False))

    def _labels(self, name: str) -> Distinct:
        column = self._distinct(name)
        whole = column.texts.str.replace(r"^(-?[0-9]+)(?:\.0*|,00?)$", r"\1", regex=True)
        return column._replace(texts=whole)

    def _is_missing(self, texts: pd.Series, *, classes: bool) -> pd.Series:
        not_missing = items(self.options.not_missing)
        return cells.is_missing(texts, self._missing, not_missing, classes=classes)

    def _is_marker(self, name: str) -> np.ndarray | bool:
        """Marks the [K] distinct texts that are markers, as -999 is among numbered classes."""
        if self._shown.frame[name].dtype.kind in "iuf":
            self._quantities.find_markers(name, self._shown.frame[name].to_numpy(np.float64))
        if name not in self.conventions.markers:
            return False
        figures = numbers.parse(self._distinct(name).texts, ".", "").values
        return self._quantities.are_gaps(name, figures)
