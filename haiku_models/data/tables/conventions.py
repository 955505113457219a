"""What "1,234" and "01/02/2024" mean, judged by a file's other cells or by the training file."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from haiku_models.data.tables import cells, dates, numbers
from haiku_models.data.tables.distinct import Distinct
from haiku_models.data.tables.options import DATE_ORDERS, ReadOptions
from haiku_models.data.tables.table import Table
from haiku_models.errors import UsageError

_MOST_VOTES = 2000
_LEAST_NUMBERS = 0.8  # the share of a column's texts, for it to have a vote


class Style(NamedTuple):
    """How one column was written."""

    reading: str  # its decimal mark, or the order of its dates
    marks: str  # the punctuation that its cells showed, whose meaning is therefore known


@dataclasses.dataclass
class Conventions:
    """How a file was found to write its values. A run stores the training file's conventions.

    Attributes:
      delimiter: None for a format that has none.
      decimal: the decimal mark of the file as a whole.
      date_order: the order of dates in the file as a whole.
      styles: each column's style, by name.
      local_times: whether a time with a zone is read as local time, or else in UTC.
      markers: by column, the numbers that stand for a gap, such as -999.
      scaled: for each column with a unit that scales, such as %: the unit, and the largest size.
      fractions: the columns of plain numbers in which 35% would be 0.35.
      literal_numbers: whether numbers are taken as they are stored, with no marker or cell format.
    """

    delimiter: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    styles: dict[str, Style] = dataclasses.field(default_factory=dict)
    local_times: bool = True
    markers: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    scaled: dict[str, tuple[str, float]] = dataclasses.field(default_factory=dict)
    fractions: list[str] = dataclasses.field(default_factory=list)
    literal_numbers: bool = False

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Reads the "conventions" of preprocessing.json."""
        styles = {name: Style(*style) for name, style in stored["styles"].items()}
        return cls(**{**stored, "styles": styles})


class Dialect:
    """Resolves a table's ambiguous numbers and dates, and records the decisions in `found`.

    Args:
      table: the cells.
      options: the user's settings, which take precedence.
      training: the training file's conventions, when reading a later file. They apply to every
        cell that they cover, so that a row reads the same alone and among others.
      before: the conventions of this file's earlier chunks.
    """

    def __init__(
        self,
        table: Table,
        options: ReadOptions,
        training: Conventions | None,
        before: Conventions | None,
    ) -> None:
        self.is_later = training is not None
        self._table = table
        self._options = options
        self._training = training or Conventions(table.delimiter)
        self._before = before or Conventions()
        self.found = dataclasses.replace(
            copy.deepcopy(self._training),
            delimiter=table.delimiter,
            decimal=self._before.decimal,
            date_order=self._before.date_order,
            styles={},
        )

    @functools.cached_property
    def trusts_points(self) -> bool:
        """Whether columns that parse as plain floats surely use a decimal point."""
        if self._options.decimal:
            return self._options.decimal == "."
        marks = [style.reading for style in self._training.styles.values()]
        marks += [self._training.decimal or ".", self._before.decimal or "."]
        texts = [name for name in self._table.names if name not in self._table.written]
        if self._training_decimal is None:
            marks += ["," if self._table.delimiter == ";" else self._shown_decimal(texts) or "."]
        return "," not in marks

    def note_plain(self, name: str) -> None:
        """Records that a column has fractions, after a point."""
        self.found.styles[name] = Style(".", ".")
        if name in self._table.written:
            self.found.decimal = self.found.decimal or "."

    def decimals(self, name: str, column: Distinct) -> np.ndarray:
        """Returns the decimal mark by which to read each of a column's [K] texts."""
        texts = column.texts
        if name in self._table.mixed:  # The typed numbers were converted to text with a point.
            has_comma = texts.str.contains(",")
            others = column.blanked(~has_comma)
            doubtful = numbers.is_ambiguous(others.texts)
            mark = self._options.decimal or self._decimal(name, others, doubtful)
            return np.where(has_comma, mark, ".")
        if self._options.decimal:
            return np.full(len(texts), self._options.decimal)
        doubtful = numbers.is_ambiguous(texts)
        style = self._training.styles.get(name)
        delimiters = {self._table.delimiter, self._training.delimiter}
        # Another delimiter often comes with another decimal mark.
        if style is None or style.reading not in ".," or len(delimiters - {None}) > 1:
            style = Style(".", "")
        # The \0 matches no cleaned text, and keeps the pattern valid if there are no marks.
        is_known = doubtful & texts.str.contains(f"[{style.marks}\0]")
        mark = self._decimal(name, column, doubtful & ~is_known)
        shown = "".join(sign for sign in ".," if texts.str.contains(sign, regex=False).any())
        if shown:
            self.found.styles[name] = Style(mark, shown)
        return np.where(is_known, style.reading, mark)

    def date_order(self, name: str, column: Distinct) -> str | None:
        """Returns the order of a column's dates, if any date is ambiguous."""
        doubtful = dates.needs_order(column.texts)
        if not doubtful.any():
            return None
        marks = dates.separators(column.texts[doubtful])
        style = self._training.styles.get(name, Style("", ""))
        is_as_in_training = style.reading in DATE_ORDERS and {*marks} & {*style.marks}
        known = style.reading if is_as_in_training else None
        order = self._options.date_order or known or dates.evident_order(column.texts)
        order = order or self._file_date_order or self._before.date_order
        order = order or self._training.date_order
        if order is None:
            setting = f"date_order={', '.join(DATE_ORDERS[:-1])} or {DATE_ORDERS[-1]}"
            doubt = "have its day and month in another order"
            self._refuse(name, column.rows(doubtful), doubt, setting)
        else:
            self.found.styles[name] = Style(order, marks)
        self.found.date_order = self.found.date_order or order
        return order

    def _decimal(self, name: str, column: Distinct, doubtful: pd.Series) -> str:
        """The mark that the column shows throughout, or else the file's commonest mark."""
        texts, delimiter = column.texts, self._table.delimiter
        votes = numbers.decimal_votes(texts, with_words=True)
        mark = numbers.majority_mark([votes])
        if mark is None or 2 * votes[mark] < min((texts != "").sum(), numbers.CELLS_THAT_VOTE):
            mark = self._training_decimal or self._file_decimal or mark
        mark = mark or self._before.decimal
        if mark is None:
            if delimiter != ";" and self._training.decimal != ",":
                # Then the point is the usual mark, and in CSV the only mark.
                doubtful = doubtful & texts.str.contains(",") & (delimiter != ",")
                doubtful &= ~texts.str.contains("[$£]")
            doubt = "have a decimal mark or a thousands separator"
            self._refuse(name, column.rows(doubtful), doubt, "decimal=. or ,")
        self.found.decimal = self.found.decimal or mark
        return mark or "."

    @property
    def _training_decimal(self) -> str | None:
        return self._training.decimal if self._training.delimiter == self._table.delimiter else None

    @functools.cached_property
    def _file_decimal(self) -> str | None:
        return self._shown_decimal(self._table.names)

    def _shown_decimal(self, names: list[str]) -> str | None:
        votes = []
        for texts in self._texts(names):
            sample = [text for text in texts.head(20) if not cells.is_missing_text(text)]
            if sum(map(numbers.looks_like_number, sample)) < _LEAST_NUMBERS * len(sample):
                continue  # "1,2" among "A,B" is a list, and not a number.
            votes.append(numbers.decimal_votes(texts, with_words=False))
            if sum(sum(vote.values()) for vote in votes) > _MOST_VOTES:
                break
        return numbers.majority_mark(votes)

    @functools.cached_property
    def _file_date_order(self) -> str | None:
        names = [name for name in self._table.names if name not in self._table.written]
        return next(filter(None, map(dates.evident_order, self._texts(names))), None)

    def _texts(self, names: list[str]) -> Iterator[pd.Series]:
        table = self._table
        for name in names:
            if name in table.written or cells.is_text(table.frame[name]):
                yield Distinct.of(table.text(name)).texts

    def _refuse(self, name: str, rows: np.ndarray, doubt: str, setting: str) -> None:
        if len(rows):
            table = self._table
            raise UsageError(
                f"{table.source}, {table.locate(rows[:1])}, column {name!r}: "
                f"{table.cell(int(rows[0]), name)} could {doubt}, and no other cell shows which. "
                f"Write it plainly, or train with --config.data.{setting}"
            )
