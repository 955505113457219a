"""Reading a table's columns as numbers, dates or text, by the conventions of its file."""

import dataclasses
import functools
import logging
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from haiku_models.data.tables import cells, dates, numbers
from haiku_models.data.tables.table import ReadOptions, Table
from haiku_models.errors import UsageError

logger = logging.getLogger(__name__)

Kind = Literal["number", "date", "text"]
_SAMPLE_CELLS = 2000
_MANY_VALUES = 20
_DATE_NAME = re.compile(r"(?i:(?<![a-z])(date|day|datum)(?![a-z]))|[a-z]Date")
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
        self._earlier = earlier or Conventions(table.delimiter)
        self._cleaned = functools.cache(lambda name: cells.clean(table.frame[name]))
        self._present = functools.cache(lambda name: self._without_missing(self._cleaned(name)))
        self.kind = functools.cache(self._kind)
        self.numbers = functools.cache(self._numbers)
        self.dates = functools.cache(self._dates)

    def _kind(self, name: str) -> Kind:
        """Tells what a column holds. A few typos, or a word that means missing, change nothing."""
        column = self.table.frame[name]
        if column.dtype.kind == "M":
            return "date"
        kind = self._kind_of_text(name) if cells.is_text(column) else "number"
        if kind == "number" and _DATE_NAME.search(name):
            values = self.numbers(name, None).values
            if not np.isnan(dates.from_serial(values[~np.isnan(values)])).any():
                return "date"
        return kind

    def _kind_of_text(self, name: str) -> Kind:
        present = self._present(name)
        present = present[present != ""]
        sample = present.iloc[:: len(present) // _SAMPLE_CELLS + 1]
        is_date = dates.are_dates(sample).to_numpy()
        if len(sample) and is_date.all():  # 07.2022 is a number too.
            return "date"
        is_number = max((~np.isnan(numbers.parse(sample, mark).values) for mark in ".,"), key=sum)
        fitting: dict[Kind, np.ndarray] = {"number": is_number, "date": is_date}
        for kind, fits in fitting.items():
            count, others = fits.sum(), (~fits).sum()
            are_few = count > others and others <= max(_MOST_MISTYPED * len(sample), 1)
            if are_few or (sample[~fits].nunique() <= 2 and sample[fits].nunique() > _MANY_VALUES):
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
        return self._without_missing(text, classes=classes)

    def _numbers(self, name: str, unit: str | None = None) -> Values:
        """Reads numbers. Infinities count as missing. `unit` is as for `numbers.parse`."""
        column = self.table.frame[name]
        codes = numbers.parse(pd.Series(self._options.missing, dtype="str").str.strip(), ".").values
        if column.dtype.kind in "iuf":
            values, unreadable, unit = column.to_numpy(np.float64, copy=True), np.arange(0), ""
            codes = codes.astype(column.dtype) if column.dtype.kind == "f" else codes
        else:
            text = self._present(name) if cells.is_text(column) else self.text(name)
            values, unit, unscaled = numbers.parse(text, self._decimal(name, text), unit)
            unreadable = np.flatnonzero(np.isnan(values) & (text != "").to_numpy())
            self._warn(name, unscaled, f"a number with no {unit} is read as if it had one")
        self._warn(name, np.flatnonzero(np.isinf(values)), "an infinite value counts as missing")
        values[np.isinf(values) | np.isin(values, codes)] = np.nan
        return Values(values, unreadable, unit)

    def _dates(self, name: str) -> Values:
        """Reads dates, a spreadsheet's serial ones too, as days since 1970."""
        column = self.table.frame[name]
        if column.dtype.kind == "M":
            return Values(dates.to_days(column), np.arange(0))
        text = self.text(name)
        days = dates.parse(text, self._date_order(name, text))
        rest = np.isnan(days)
        days[rest] = dates.from_serial(numbers.parse(text[rest].str.replace(",", "."), ".").values)
        short = np.flatnonzero(dates.has_short_year(text))[:1]
        self._warn(name, short, "two-digit years are read as 1969 to 2068")
        return Values(days, np.flatnonzero(np.isnan(days) & (text != "").to_numpy()))

    def _without_missing(self, text: pd.Series, *, classes: bool = False) -> pd.Series:
        spellings = self._options.missing, self._options.not_missing
        return text.mask(cells.is_missing(text, *spellings, classes=classes), "")

    def _decimal(self, name: str, text: pd.Series) -> str:
        """The mark that the column shows throughout, else the one that the file mostly shows."""
        if self._options.decimal or not cells.is_text(self.table.frame[name]):
            return self._options.decimal or "."
        delimiter, earlier = self.table.delimiter, self._earlier
        own = numbers.decimal_votes(text, with_words=True)
        mark = numbers.majority_mark([own])
        if mark is None or 2 * own[mark] < min((text != "").sum(), numbers.CELLS_THAT_VOTE):
            mark = self._file_decimal or mark
        if mark is None and earlier.delimiter == delimiter:
            mark = earlier.decimal
        if mark is None:
            doubtful = numbers.is_ambiguous(text)
            if delimiter != ";" and earlier.decimal != ",":  # Then the point is the usual mark,
                doubtful &= text.str.contains(",") & (delimiter != ",")  # and in CSV the only one.
            self._refuse_doubt(
                name, doubtful, "have a decimal mark or a thousands separator", "decimal=. or ,"
            )
        self.conventions.decimal = self.conventions.decimal or mark
        return mark or "."

    @functools.cached_property
    def _file_decimal(self) -> str | None:
        return numbers.majority_mark(
            numbers.decimal_votes(t, with_words=False) for t in self._texts()
        )

    @functools.cached_property
    def _file_date_order(self) -> str | None:
        return next(filter(None, map(dates.evident_order, self._texts())), None)

    def _texts(self) -> Iterator[pd.Series]:
        frame = self.table.frame
        return (self._present(name) for name in frame if cells.is_text(frame[name]))

    def _date_order(self, name: str, text: pd.Series) -> str | None:
        doubtful = dates.needs_order(text)
        if not doubtful.any():
            return None
        order = self._options.date_order or dates.evident_order(text) or self._file_date_order
        if (order := order or self._earlier.date_order) is None:
            setting = f"date_order={', '.join(dates.ORDERS[:-1])} or {dates.ORDERS[-1]}"
            self._refuse_doubt(name, doubtful, "have its day and month in another order", setting)
        self.conventions.date_order = self.conventions.date_order or order
        return order

    def _warn(self, name: str, rows: np.ndarray, what: str) -> None:
        if len(rows):
            where = self.table.locate(rows)
            logger.warning("%s, %s, column %r: %s.", self.table.source, where, name, what)

    def _refuse_doubt(self, name: str, doubtful: pd.Series, doubt: str, setting: str) -> None:
        if doubtful.any():
            row = int(doubtful.to_numpy().argmax())
            raise UsageError(
                f"{self.table.source}, {self.table.locate([row])}, column {name!r}: "
                f"{self.table.cell(row, name)} could {doubt}, and no other cell shows which. "
                f"Write it plainly, or train with --config.data.{setting}"
            )
