"""Reading a table's columns as numbers, dates or text, by the conventions of its file."""

import dataclasses
import functools
import logging
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from haiku_models.data.tables import cells, dates, numbers
from haiku_models.data.tables.table import ReadOptions, Table
from haiku_models.errors import UsageError

logger = logging.getLogger(__name__)

Kind = Literal["number", "date", "text"]
_SAMPLE_CELLS = 2000
_MOST_MISTYPED = 0.2  # With a larger share of words, a column is text that happens to hold numbers.


class Values(NamedTuple):
    """A column of N numbers or dates."""

    values: np.ndarray  # [N] float64; NaN where missing or unreadable
    unreadable: np.ndarray  # the rows that hold something else
    unit: str = ""


@dataclasses.dataclass
class Conventions:
    """How a file was found to write its values. It settles doubts about files like it."""

    delimiter: str | None = None
    decimal: str | None = None
    date_order: str | None = None


class Columns:
    """Typed views of a table's columns.

    Args:
      table: the cells.
      options: what the user has said about the file.
      earlier: the conventions of the training file. A few new rows may not show their own.
    """

    def __init__(
        self, table: Table, options: ReadOptions, earlier: Conventions | None = None
    ) -> None:
        self.table = table
        self.conventions = Conventions(table.delimiter)
        self._options = options
        alike = earlier is not None and earlier.delimiter == table.delimiter
        self._earlier = earlier if earlier is not None and alike else Conventions()
        self._cleaned = functools.cache(lambda name: cells.clean(table.frame[name]))
        self._present = functools.cache(self._without_missing)
        self._votes = functools.cache(lambda name: numbers.decimal_votes(self._present(name)))
        self.numbers = functools.cache(self._numbers)
        self.dates = functools.cache(self._dates)

    def kind(self, name: str) -> Kind:
        """Tells what a column holds. A few mistyped cells do not change that."""
        column = self.table.frame[name]
        if not cells.is_text(column):
            return "date" if column.dtype.kind == "M" else "number"
        present = self._present(name)
        present = present[present != ""]
        sample = present.iloc[:: len(present) // _SAMPLE_CELLS + 1]
        fitting: dict[Kind, int] = {
            "number": max(
                int(np.sum(~np.isnan(numbers.parse(sample, mark).values))) for mark in ".,"
            ),
            "date": int(dates.are_dates(sample).sum()),
        }
        for kind, count in fitting.items():
            others = len(sample) - count
            if count > others and others <= max(_MOST_MISTYPED * len(sample), 1):
                return kind
            if count > others:
                logger.warning(
                    "%s: column %r is read as text, although most of its cells are %ss: %.0f%% "
                    "are not. If those mean no value, list them in data.missing.",
                    *(self.table.source, name, kind, 100 * others / len(sample)),
                )
        return "text"

    def text(self, name: str, *, classes: bool = False) -> pd.Series:
        """Returns [N] cleaned text, "" where missing. 8, 8.0 and "8,0" are all "8"."""
        column = self.table.frame[name]
        text = self._cleaned(name) if cells.is_text(column) else column.astype("str").fillna("")
        text = text.str.replace(r"^(-?[0-9]+)(?:\.0*|,00?)$", r"\1", regex=True)
        return text.mask(cells.is_missing(text, self._options.missing, classes=classes), "")

    def _numbers(self, name: str, unit: str | None = None) -> Values:
        """Reads numbers. Infinities count as missing. `unit` is as for `numbers.parse`."""
        column = self.table.frame[name]
        if column.dtype.kind in "iuf":
            values, unreadable, unit = column.to_numpy(np.float64, copy=True), np.arange(0), ""
        else:
            text = self._present(name) if cells.is_text(column) else self.text(name)
            values, unit = numbers.parse(text, self._decimal(name, text), unit)
            unreadable = np.flatnonzero(np.isnan(values) & (text != "").to_numpy())
        if len(infinite := np.flatnonzero(np.isinf(values))):
            where = f"{self.table.source}, {self.table.locate(infinite)}"
            logger.warning("%s: an infinite value in column %r counts as missing.", where, name)
        codes = numbers.parse(pd.Series(self._options.missing, dtype="str").str.strip(), ".").values
        values[np.isinf(values) | np.isin(values, codes)] = np.nan
        return Values(values, unreadable, unit)

    def _dates(self, name: str) -> Values:
        """Reads dates as days since 1970."""
        column = self.table.frame[name]
        if column.dtype.kind == "M":
            return Values(dates.to_days(column), np.arange(0))
        text = self.text(name)
        days = dates.parse(text, self._date_order(name, text))
        return Values(days, np.flatnonzero(np.isnan(days) & (text != "").to_numpy()))

    def _without_missing(self, name: str) -> pd.Series:
        text = self._cleaned(name)
        return text.mask(cells.is_missing(text, self._options.missing), "")

    def _decimal(self, name: str, text: pd.Series) -> str:
        """The mark that the column shows throughout, else the one that the file mostly shows."""
        if self._options.decimal or not cells.is_text(self.table.frame[name]):
            return self._options.decimal or "."
        own = self._votes(name)
        mark = numbers.majority_mark([own])
        if mark is None or 2 * own[mark] < min((text != "").sum(), numbers.CELLS_THAT_VOTE):
            mark = self._file_decimal or self._earlier.decimal
        if mark is None:
            doubtful = numbers.is_ambiguous(text)
            if self.table.delimiter == ",":  # Where the comma parts cells, it is no decimal mark.
                doubtful[:] = False
            elif self.table.delimiter != ";":
                doubtful &= text.str.contains(",")
            self._refuse_doubt(
                name, doubtful, "have a decimal mark or a thousands separator", "decimal=. or ,"
            )
        self.conventions.decimal = self.conventions.decimal or mark
        return mark or "."

    @functools.cached_property
    def _file_decimal(self) -> str | None:
        texts = (name for name, column in self.table.frame.items() if cells.is_text(column))
        return numbers.majority_mark(map(self._votes, texts))

    def _date_order(self, name: str, text: pd.Series) -> str | None:
        order = self._options.date_order or dates.evident_order(text) or self._earlier.date_order
        if order is None:
            self._refuse_doubt(
                name,
                dates.needs_order(text),
                "have the day or the month first",
                "date_order=day_first or month_first",
            )
        self.conventions.date_order = self.conventions.date_order or order
        return order

    def _refuse_doubt(self, name: str, doubtful: pd.Series, doubt: str, setting: str) -> None:
        if doubtful.any():
            row = int(doubtful.to_numpy().argmax())
            raise UsageError(
                f"{self.table.source}, {self.table.locate([row])}, column {name!r}: "
                f"{self.table.cell(row, name)} could {doubt}, and no other cell shows which. "
                f"Set --config.data.{setting}"
            )
