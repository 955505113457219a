"""How a table's file is to be read. Recipes import this, so it brings no library."""

import dataclasses

DATE_ORDERS = ("day_first", "month_first", "year_first")


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """What is known of a file, where guessing is wrong or impossible. None means: find out."""

    delimiter: str | None = None
    encoding: str | None = None
    header: bool | None = None
    skip_rows: int = 0
    decimal: str | None = None
    date_order: str | None = None
    missing: tuple[str, ...] = ()
    not_missing: tuple[str, ...] = ()
    expected: tuple[str, ...] = ()  # names that the header should have, which help to find it
    keep_rows: bool = False  # for predicting: what might be a row is one, even if it is empty
    holds_files: bool = False  # a cell may be a file's whole text, of any lines and length
    prose: bool = False  # a cell may be sentences, which say "total" or open with a quotation
    sheet: str | None = None
    usual_delimiter: str | None = None  # the training file's, which is tried first
    values: frozenset[str] = frozenset()  # the training file's categories, which label no total
    max_rows: int | None = None
