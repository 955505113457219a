"""Finding the column in which a table is a series: its target resembles the one just before.

Axes: N rows, T targets or classes, K cells of a series and a time.
"""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from haiku_models.data import hashing
from haiku_models.data.tables import content, individuals
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.kinds import Kind
from haiku_models.data.tables.table import bad_rows
from haiku_models.errors import UsageError

# These dates describe the row's subject, and not when it was observed.
_FIXED_DATES = """
    birth birthdate birthday dob born hire hired built founded registration registered manufacture
    manufactured release released expiry expiration
"""
# Numbers are times only under these names, and with more values than a calendar's cycle has.
_COUNTED_TIMES = re.compile(
    r"(unix|epoch)? ?(time ?stamp|time ?step|time|ts|step|period|day|week|month|epoch)"
    r"( (s|ms|sec|seconds|idx|index|utc))?"
)
_CALENDAR = {"year": 372, "month": 31, "day": 1, "hour": 1 / 24}  # in days, of equal months
_FEWEST_COUNTED = 61
_FEWEST_DATES = 10
_LEAST_CORRELATION = 0.3  # between targets that follow each other
_MOSTLY = 0.9
_LEAST_DENSITY = 0.4  # the share of the ticks in a series' span that have rows
_MOMENT = 0.02  # of the usual gap between times
_EPOCH_SECONDS = 1e8
_MOST_CLASSES = 4
_MOST_COLUMNS = 200


def read_times(columns: Columns, names: Sequence[str]) -> np.ndarray:
    """Returns [N] numbers, or days in UTC; NaN where there are none.

    Several `names` are a year, a month and so on.
    """
    if len(names) > 1:
        days = zip(names, _CALENDAR.values(), strict=False)
        return np.sum([columns.numbers(name).values * length for name, length in days], axis=0)
    (name,) = names
    table = columns.table
    kind = columns.kind(name)
    is_number = kind == "number" or (kind == "text" and not len(columns.numbers(name).unreadable))
    read = columns.numbers(name) if is_number else columns.dates(name, in_utc=True)
    if len(read.unreadable):
        reasons = {
            row: f"column {name}: expected a date or a number, got {table.cell(row, name)}"
            for row in read.unreadable.tolist()
        }
        raise bad_rows(table, reasons, "Write dates as 2024-01-31, or change data.time.")
    return read.values


def time_candidates(kinds: Mapping[str, Kind]) -> list[list[str]]:
    """Picks the columns, alone or as a calendar, that may say when each row was observed."""
    words = {name: individuals.words(name) for name in kinds}
    dates = [n for n in kinds if kinds[n] == "date" and not {*words[n]} & {*_FIXED_DATES.split()}]
    numbers = {" ".join(words[name]): name for name in kinds if kinds[name] == "number"}
    counted = [name for text, name in numbers.items() if _COUNTED_TIMES.fullmatch(text)]
    calendar = [numbers[unit] for unit in itertools.takewhile(numbers.__contains__, _CALENDAR)]
    return [*([name] for name in dates + counted), *filter(None, [calendar])]


def best_time(
    columns: Columns,
    candidates: Sequence[list[str]],
    kinds: Mapping[str, Kind],
    targets: Collection[str],
) -> list[str]:
    """Returns the candidate in whose order the targets are most autocorrelated, or no columns.

    The `kinds` are of the columns that may tell several series apart.
    """
    if not candidates:
        return []
    scores = np.column_stack([_as_scores(columns, name) for name in targets])
    found: list[tuple[float, list[str]]] = [(_LEAST_CORRELATION, [])]
    for names in candidates:
        others = {name: kind for name, kind in kinds.items() if name not in names}
        with contextlib.suppress(UsageError):  # A column that cannot be read is no clock.
            found.append((_best_autocorrelation(columns, names, others, scores), names))
    return max(found)[1]


def _best_autocorrelation(
    columns: Columns, names: Sequence[str], others: Mapping[str, Kind], scores: np.ndarray
) -> float:
    """The `_autocorrelation` in the time of these `names`, under the best guess at the series."""
    times = read_times(columns, names)
    known = ~np.isnan(times) & ~np.isnan(scores).all(axis=1)
    distinct, ticks = np.unique(times[known], return_inverse=True)
    is_date = len(names) > 2 or columns.kind(names[0]) == "date"
    is_cyclic = not is_date and individuals.words(names[0]) != ["year"]
    fewest = _FEWEST_COUNTED if is_cyclic else _FEWEST_DATES
    if len(distinct) < fewest or np.isnan(times).mean() > 1 - _MOSTLY:
        return 0.0
    gaps = np.diff(distinct)
    is_regular = np.isclose(gaps, np.median(gaps), rtol=0.01).mean() > 0.5
    if not (is_date or is_regular or distinct[0] > _EPOCH_SECONDS):  # a duration, not a clock
        return 0.0
    # Readings that are a moment apart, beside the usual wait, are of one time.
    usual = np.quantile(gaps, 0.5, weights=gaps, method="inverted_cdf")
    merged = np.append(0, np.cumsum(gaps > _MOMENT * usual))
    ticks = merged[ticks] if merged[-1] >= fewest else ticks
    guesses = (key[known] for key in _series_keys(columns, others, int(ticks.max()) + 1))
    best = 0.0
    for series in (series for series in guesses if _are_dense(series, ticks)):
        is_grid = _have_one_value_a_time(scores[known], series, ticks)
        if not (is_date or is_grid):
            continue  # A year that many unrelated rows share is no time, as with cars.
        correlation = _autocorrelation(scores[known], series, ticks)
        is_panel = is_grid and (series != series[0]).any()
        if is_panel and correlation > 0:  # Several series on a grid need only a little.
            correlation += _LEAST_CORRELATION
        best = max(best, correlation)
    return best


def _as_scores(columns: Columns, name: str) -> np.ndarray:
    """A target as [N, T] ranks, or as flags of its commonest classes."""
    if columns.holds_numbers(name):
        return pd.DataFrame(columns.numbers(name).values).rank().to_numpy()
    labels = content.labels(columns, name)
    classes, counts = np.unique(labels, return_counts=True)
    common = classes[np.argsort(-counts, kind="stable")[:_MOST_CLASSES]]
    return (labels[:, None] == common[None]).astype(float)


def _series_keys(
    columns: Columns, kinds: Mapping[str, Kind], num_times: int
) -> Iterator[np.ndarray]:
    """Yields guesses [N] at each row's series: the only one, a column's, or all categories'."""
    count = len(columns.table)
    yield np.zeros(count, np.uint64)
    categories = []
    for name in list(kinds)[:_MOST_COLUMNS] if count > 1.5 * num_times else ():
        (cells,) = content.cells(columns, {name: kinds[name]})
        if len(pd.unique(cells)) * num_times <= 10 * count:
            yield cells
            is_id = individuals.words(name)[-1:] == ["id"]
            if kinds[name] == "text" or is_id or individuals.names_a_category(name):
                categories.append(cells)
    if len(categories) > 1:
        yield hashing.of_rows(categories, count)


def _are_dense(series: np.ndarray, ticks: np.ndarray) -> bool:
    """Whether the `series` [N] are long, and have rows at many `ticks` [N] within their spans."""
    spans = pd.Series(ticks).groupby(series).agg(["min", "max", "nunique"])
    is_dense = spans["nunique"].sum() >= _LEAST_DENSITY * (spans["max"] - spans["min"] + 1).sum()
    return bool(is_dense and spans["nunique"].median() >= _FEWEST_DATES)


def _have_one_value_a_time(scores: np.ndarray, series: np.ndarray, ticks: np.ndarray) -> bool:
    return bool(pd.Series(scores[:, 0]).groupby([series, ticks]).nunique().mean() <= 1 / _MOSTLY)


def _autocorrelation(scores: np.ndarray, series: np.ndarray, ticks: np.ndarray) -> float:
    """The correlation of `scores` [N, T] at consecutive times of a series, if beyond chance."""
    frame = pd.DataFrame(scores)
    centred = frame - frame.groupby(series).transform("mean")
    cells = centred.groupby([series, ticks])
    means = cells.mean()  # [K, T], in order of series and time
    products = means * means.groupby(level=0).shift()
    sizes = cells.size()
    covariance = products.mul(sizes, axis=0).sum() / products.notna().mul(sizes, axis=0).sum()
    correlation = float((covariance / centred.var().clip(lower=1e-12)).fillna(0).max())
    return correlation if correlation > 3 / len(means) ** 0.5 else 0.0
