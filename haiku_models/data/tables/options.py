"""How a table's file is to be read. Recipes import this module, so it imports no library.

The `*Keys` classes are groups of config keys, from which each recipe's `data` section is built.
None means that the reader finds out. docs/tables.md explains each key.
"""

import dataclasses
from collections.abc import Sequence

DATE_ORDERS = ("day_first", "month_first", "year_first")

Listed = str | int | Sequence[str | int] | None
"""One item or several: comma-separated text, or in a config file a list."""


@dataclasses.dataclass(frozen=True)
class FileKeys:
    """How a file splits into rows and columns."""

    delimiter: str | None = None
    encoding: str | None = None
    header: bool | None = None
    sheet: str | None = None


@dataclasses.dataclass(frozen=True)
class CellKeys(FileKeys):
    """Adds where the rows start, and how dates and missing values are written."""

    skip_rows: int = 0
    date_order: str | None = None
    missing: Listed = None
    not_missing: Listed = None


@dataclasses.dataclass(frozen=True)
class ReadKeys(CellKeys):
    """Every key that says how to read a table."""

    decimal: str | None = None


@dataclasses.dataclass(frozen=True)
class ReadOptions(ReadKeys):
    """The user's keys, and what the calling code knows about the file."""

    expected: tuple[str, ...] = ()  # names that the header should have, which help to find it
    keep_rows: bool = False  # for predicting: keep whatever might be a row, even an empty line
    holds_files: bool = False  # a cell may be a file's whole text, of any lines and length
    prose: bool = False  # a cell may be sentences, which say "total" or open with a quotation
    usual_delimiter: str | None = None  # the training file's, which is tried first
    values: frozenset[str] = frozenset()  # training categories: never the label of a totals row
    marker_columns: Sequence[str] | None = None  # where to look for markers like -999; None: all
    max_rows: int | None = None


def items(value: Listed) -> list[str]:
    """Returns the items of a `Listed` value."""
    if value is None or value == "":
        return []
    if isinstance(value, str | int | float):
        return str(value).split(",")
    return [str(item) for item in value]
