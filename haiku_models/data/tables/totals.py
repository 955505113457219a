"""Finding the rows of totals that spreadsheets put under a table.

A row is dropped only if it has a label or an empty cell, and its numbers are the sums.
"""

import re
from collections.abc import Callable, Collection, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from haiku_models.data.tables import cells, layout, numbers
from haiku_models.data.tables.table import Table

MOST_ROWS = 3
_TOTAL = r"(?i:(?:grand |sub-?)?totals?|sum|summe|gesamt)(?: \(.*\))?:?"
_AVERAGE = r"(?i:average|mean|mittelwert):?"
_MOST_COLUMNS = 50
_FEWEST_ABOVE = 4
_FIRST_CELLS = 50
_ROUNDING_ABOVE = 5e-3  # The cells above a labelled total may each have been rounded.

Column = Callable[[int], pa.ChunkedArray]
Above = Callable[..., pd.Series]
"""Maps a column's index, and optionally a count, to its cells above the totals."""


def count_at_end(
    column: Column, last_rows: Sequence[Sequence[str]], values: Collection[str]
) -> int:
    """Returns how many of the `last_rows` sum up the others.

    Args:
      column: gives any column's text.
      last_rows: the cells of the last few rows.
      values: words that are known to be data.
    """
    total = len(column(0))
    for count in range(min(len(last_rows), total - 2), 0, -1):

        def above(index: int, most: int = total, rows: int = total - count) -> pd.Series:
            return cells.clean(column(index)[: min(most, rows)].to_pandas())

        if all(_sums_up(row, above, values) for row in last_rows[-count:]):
            return count
    return 0


def labelled_rows(table: Table) -> np.ndarray:
    """The rows whose first cell says that they are a total, as "Subtotal" or "North Total" does."""
    first = table.frame.iloc[:, 0]
    if not cells.is_text(first):
        return np.arange(0)
    return np.flatnonzero(first.str.strip().str.fullmatch(f"(?:.* )?{_TOTAL}"))


def are_subtotals(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Whether each of the labelled `rows` has the sum of two or more of the `values` just above."""
    data = np.nan_to_num(values)
    data[rows] = 0
    starts = np.append(0, rows[:-1] + 1)
    sums = np.append(0, np.cumsum(data))
    is_sum = np.isclose(values[rows], sums[rows] - sums[starts], rtol=_ROUNDING_ABOVE, atol=0)
    return is_sum & (rows - starts >= 2)


def _sums_up(row: Sequence[str], above: Above, values: Collection[str]) -> bool:
    texts = [cells.clean_text(cell) for cell in row]
    filled = [index for index, text in enumerate(texts) if text]
    if not filled:
        return False
    numeric = [index for index in filled if numbers.looks_like_number(texts[index])]
    figures = {index: texts[index] for index in numeric[:_MOST_COLUMNS]}
    label = texts[filled[0]]
    if re.fullmatch(f"{_TOTAL}|{_AVERAGE}", label):
        return label not in values and _is_labelled_summary(
            label, above(filled[0]), figures, above, len(filled) == 1 < len(row)
        )
    gaps = [index for index, text in enumerate(texts) if not text][:_MOST_COLUMNS]
    if numeric != filled or len(figures) < 2 or not gaps:
        return False
    # The first cells rule out an ordinary last row, which saves reading whole columns.
    large = sum(_exceeds(text, above(i, _FIRST_CELLS)) for i, text in figures.items())
    if 2 * large <= len(figures) or not any((above(i) != "").all() for i in gaps):
        return False
    exact = sum("sum" in _roles(text, above(i), 0) for i, text in figures.items())
    return exact >= 2 and 2 * exact > len(figures) and len(above(0)) >= _FEWEST_ABOVE


def _is_labelled_summary(
    label: str, labels: pd.Series, figures: dict[int, str], above: Above, is_alone: bool
) -> bool:
    """Whether a row that is called `label`, below the `labels`, holds sums or means."""
    if (labels == label).any():
        return False
    sample = labels[labels != ""].head(_FIRST_CELLS)
    if len(sample) and all(map(layout.is_value, sample)):
        return True  # Among numbers or dates, the word cannot be a value.
    is_data = ~labels.str.fullmatch(_TOTAL)  # Subtotals do not count twice.
    roles = [_roles(text, above(i)[is_data], _ROUNDING_ABOVE) for i, text in figures.items()]
    is_total = re.fullmatch(_TOTAL, label) is not None
    if is_total and any("sum" in role for role in roles):
        return 2 * sum(map(bool, roles)) >= len(roles)
    # A mean is a likely value, and more so when it is rounded to a whole number.
    has_decimals = any(re.search(r"[.,][0-9]", text) for text in figures.values())
    is_sure = has_decimals or (not is_total and len(labels) >= _FEWEST_ABOVE)
    return is_alone or (is_sure and bool(roles) and all("mean" in role for role in roles))


def _exceeds(text: str, column: pd.Series) -> bool:
    both = pd.concat([pd.Series([text], dtype="str"), column], ignore_index=True)
    sizes = (np.abs(np.nan_to_num(numbers.parse(both, mark).values)) for mark in ".,")
    return any(size[0] > size[1:].max() for size in sizes)


def _roles(text: str, column: pd.Series, tolerance: float) -> set[str]:
    """Which of the column's "sum" and "mean" a number is, to the digits that it shows."""
    found = set()
    for mark in ".,":
        value = numbers.parse(pd.Series([text], dtype="str"), mark).values[0]
        if not np.isfinite(value):
            continue
        values = numbers.parse(column, mark).values
        values = values[np.isfinite(values)]
        if np.count_nonzero(values) < 2:
            continue
        decimals = re.search(rf"[{mark}]([0-9]+)", text)
        half_a_digit = 0.5 * 10.0 ** -len(decimals[1] if decimals else "")
        figures = {"sum": values.sum()}
        figures |= {"mean": values.mean()} if np.ptp(values) else {}
        for role, figure in figures.items():
            if np.isclose(value, figure, rtol=tolerance + 1e-12, atol=half_a_digit):
                found.add(role)
    return found
