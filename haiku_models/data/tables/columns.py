"""Reading a table's columns as numbers, dates or text, by the conventions of its file."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from haiku_models.data.tables import cells, dates, kinds, numbers, vocabulary
from haiku_models.data.tables.conventions import Conventions, Dialect
from haiku_models.data.tables.distinct import Distinct
from haiku_models.data.tables.kinds import Kind
from haiku_models.data.tables.options import ReadOptions, items
from haiku_models.data.tables.table import Table

logger = logging.getLogger(__name__)

_NO_ROWS = np.arange(0)
_CELLS_THAT_SHOW_A_POINT = 10_000


class Values(NamedTuple):
    """A column of N numbers or dates."""

    values: np.ndarray  # [N] float64; NaN where missing or unreadable. Do not write to it.
    unreadable: np.ndarray  # the rows that hold something else
    unit: str = ""


def _as_numbers(words: Sequence[str]) -> np.ndarray:
    """Reads `data.missing` as numbers, such as -999. It is usually empty, and parsing is slow."""
    if not words:
        return np.empty(0)
    return numbers.parse(pd.Series(words, dtype="str").str.strip(), ".").values


class Columns:
    """Typed views of a table's columns.

    Args:
      table: the cells.
      options: what the user has said about the file.
      earlier: the training file's conventions, when reading a later file.
      before: the conventions of this file's earlier chunks.
    """

    def __init__(
        self,
        table: Table,
        options: ReadOptions,
        earlier: Conventions | None = None,
        before: Conventions | None = None,
    ) -> None:
        self.table = table
        self._options = options
        self._dialect = Dialect(table, options, earlier, before)
        self._missing = items(options.missing)
        self._codes = _as_numbers(self._missing)
        self._kinds: dict[str, Kind] = {}
        self._numbers: dict[tuple[str, str | None], Values] = {}
        self._dates: dict[tuple[str, bool], Values] = {}
        self._last_distinct: tuple[str, Distinct] | None = None

    @property
    def conventions(self) -> Conventions:
        """The conventions found so far."""
        return self._dialect.found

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
            self._kinds[name] = self._written_kind(name)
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
        return column.blanked(is_missing & (is_listed | ~is_word)).column()

    def lookup(self, name: str, values: Sequence[str]) -> np.ndarray:
        """Returns the place in `values` of each of [N] cells, or `vocabulary`'s UNSEEN or MISSING.

        Each cell is looked up separately, so the result does not depend on other rows.
        """
        column = self._labels(name)
        is_missing = self._is_missing(column.texts, classes=False)
        is_number = self.table.is_typed_number(name)
        return vocabulary.indices(column.texts, values, is_missing, by_value=is_number)[
            column.codes
        ]

    def numbers(self, name: str, unit: str | None = None) -> Values:
        """Reads numbers. Infinities count as missing. `unit` is as for `numbers.parse`."""
        if (name, unit) not in self._numbers:
            read = self._read_numbers(name, unit)
            self._numbers[name, unit] = self._numbers[name, read.unit] = read
        return self._numbers[name, unit]

    def dates(self, name: str, *, in_utc: bool = False) -> Values:
        """Reads dates as days since 1970: in local time, or `in_utc` for sorting."""
        in_utc = in_utc or not self.conventions.local_times
        if (name, in_utc) not in self._dates:
            self._dates[name, in_utc] = self._read_dates(name, in_utc)
        return self._dates[name, in_utc]

    def _written_kind(self, name: str) -> Kind:
        table = self.table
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
        column, codes = self.table.frame[name], self._codes
        is_plain = name in self.table.written and self._dialect.trusts_points
        if self.table.is_typed_number(name) or is_plain:
            read = Values(column.to_numpy(np.float64), _NO_ROWS)
            codes = codes.astype(column.dtype) if column.dtype.kind == "f" else codes
            start = read.values[:_CELLS_THAT_SHOW_A_POINT]
            if (np.floor(start) < start).any():
                self._dialect.note_plain(name)
        else:
            read = self._parsed_numbers(name, unit)
        is_infinite = np.isinf(read.values)
        self._warn(name, np.flatnonzero(is_infinite), "an infinite value counts as missing")
        is_missing = is_infinite | np.isin(read.values, codes)
        if is_missing.any():
            return read._replace(values=np.where(is_missing, np.nan, read.values))
        return read

    def _parsed_numbers(self, name: str, unit: str | None) -> Values:
        column = self._present(name)
        marks = self._dialect.decimals(name, column)
        usual = "," if (marks == ",").any() else "."
        values, unit, is_unscaled = numbers.parse(column.texts, usual, unit, column.counts)
        again = marks != usual
        if self._dialect.is_new_file and not self._options.decimal:
            # In a later file, a cell that parses with only one decimal mark is read with that mark.
            again |= np.isnan(values) & (column.texts != "").to_numpy()
        if again.any():
            other = "." if usual == "," else ","
            retried = numbers.parse(column.texts[again], other, unit).values
            values[again] = np.where(np.isnan(retried), values[again], retried)
        self._warn(
            name, column.rows(is_unscaled), f"a number with no {unit} is read as if it had one"
        )
        unreadable = column.rows(np.isnan(values) & (column.texts != ""))
        return Values(values[column.codes], unreadable, unit)

    def _read_dates(self, name: str, in_utc: bool) -> Values:
        if self.table.frame[name].dtype.kind == "M":
            return Values(dates.to_days(self.table.frame[name], in_utc=in_utc), _NO_ROWS)
        column = self._present(name)
        texts = column.texts
        days = dates.parse(texts, self._dialect.date_order(name, column), in_utc=in_utc)
        rest = np.flatnonzero(np.isnan(days))
        figures = numbers.parse(texts.iloc[rest].str.replace(",", "."), ".", "").values
        days[rest] = dates.from_numbers(figures)
        is_unreadable = np.isnan(days) & (texts != "").to_numpy()
        is_unreadable[rest[np.isin(figures, self._codes)]] = False
        short = column.rows(dates.has_short_year(texts))[:1]
        self._warn(name, short, "two-digit years are read as 1969 to 2068")
        return Values(days[column.codes], column.rows(is_unreadable))

    def _distinct(self, name: str) -> Distinct:
        """Caches only the last column: columns are read in turn, and may be large."""
        if self._last_distinct is None or self._last_distinct[0] != name:
            self._last_distinct = name, Distinct.of(self.table.text(name))
        return self._last_distinct[1]

    def _present(self, name: str) -> Distinct:
        column = self._distinct(name)
        return column.blanked(self._is_missing(column.texts, classes=False))

    def _labels(self, name: str) -> Distinct:
        column = self._distinct(name)
        whole = column.texts.str.replace(r"^(-?[0-9]+)(?:\.0*|,00?)$", r"\1", regex=True)
        return column._replace(texts=whole)

    def _is_missing(self, texts: pd.Series, *, classes: bool) -> pd.Series:
        not_missing = items(self._options.not_missing)
        return cells.is_missing(texts, self._missing, not_missing, classes=classes)

    def _warn(self, name: str, rows: np.ndarray, what: str) -> None:
        if len(rows):
            where = self.table.locate(rows)
            logger.warning("%s, %s, column %r: %s.", self.table.source, where, name, what)
