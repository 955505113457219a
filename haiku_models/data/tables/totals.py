"""Finding the rows of totals that spreadsheets put under a table."""

import re

import numpy as np
import pandas as pd

from haiku_models.data.tables import cells, numbers

_TOTAL = r"(?i:(?:grand |sub-?)?totals?|sum|summe|gesamt)(?: \(.*\))?:?"
_AVERAGE = r"(?i:average|mean|mittelwert):?"
_MOST_ROWS = 3
_MOST_COLUMNS = 50
_FEWEST_ABOVE = 4


def count_at_end(frame: pd.DataFrame) -> int:
    """Returns how many of the last rows sum up the others."""
    for count in range(min(_MOST_ROWS, len(frame) - 2), 0, -1):
        above = frame.iloc[:-count]
        if all(_sums_up(row, above) for _, row in frame.iloc[-count:].iterrows()):
            return count
    return 0


def labelled_inside(frame: pd.DataFrame) -> np.ndarray:
    """Returns the rows whose first cell says that they are a total."""
    return np.flatnonzero(frame.iloc[:, 0].str.strip().str.fullmatch(_TOTAL))


def _sums_up(row: pd.Series, above: pd.DataFrame) -> bool:
    filled = {name: text for name, cell in row.items() if (text := cells.clean_text(cell))}
    name, label = next(iter(filled.items()), (None, ""))
    if re.fullmatch(_TOTAL, label):
        return not above[name].str.strip().str.fullmatch(_TOTAL).any()
    is_average = re.fullmatch(_AVERAGE, label) is not None
    values = {key: text for key, text in filled.items() if numbers.looks_like_number(text)}
    if len(above) < _FEWEST_ABOVE or (not is_average and len(values) < len(filled)):
        return False
    checked = list(values)[:_MOST_COLUMNS]
    matches = sum(_equals(values[key], above[key], is_average) for key in checked)
    return matches >= (1 if is_average else 2) and 2 * matches > len(checked)


def _equals(text: str, column: pd.Series, average: bool) -> bool:
    """Whether `text` is the column's mean or sum, to the rounding of a printed number."""
    for mark in ".,":
        value = numbers.parse(pd.Series([text], dtype="str"), mark).values[0]
        start = numbers.parse(cells.clean(column.head(50)), mark).values
        if not np.isfinite(value) or (not average and not abs(value) > np.nanmax([0, *abs(start)])):
            continue  # This spares reading the whole column for an ordinary last row.
        values = numbers.parse(cells.clean(column), mark).values
        values = values[np.isfinite(values)]
        if len(values) and np.isclose(value, values.mean() if average else values.sum(), rtol=5e-3):
            return True
    return False
