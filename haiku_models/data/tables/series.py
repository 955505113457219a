"""Finding the column in which a table is a series: its target resembles the one just before.

Axes: N rows, T targets or classes, K cells of a series and a time.
"""

from collections.abc import Collection, Iterator, Mapping

import numpy as np
import pandas as pd

from haiku_models.data import hashing
from haiku_models.data.tables import content, individuals
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.kinds import Kind
from haiku_models.data.tables.table import bad_rows

# These dates are a trait of the row's subject. New rows will not have later ones.
_TRAITS = "birth birthdate birthday dob born hire hired built founded expiry expiration"
# Numbers are times only under these names, and with more values than a calendar's cycle has.
_COUNTED_TIMES = {"year": 15} | dict.fromkeys(
    ("time", "timestamp", "step", "period", "day", "week", "month"), 61
)
_FEWEST_DATES = 10
_ALIKE = 0.3  # the correlation between targets that follow each other
_MOSTLY = 0.9
_MOST_CLASSES = 4
_MOST_COLUMNS = 200


def read_times(columns: Columns, name: str) -> np.ndarray:
    """Returns a column's [N] numbers, or days in UTC; NaN where it has none."""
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


def may_be_time(name: str, kind: Kind) -> bool:
    """Whether a column may say when each row was observed."""
    words = individuals.words(name)
    if kind == "date":
        return not {*words} & {*_TRAITS.split()}
    return kind == "number" and "".join(words) in _COUNTED_TIMES


def of_series(
    columns: Columns,
    clocks: Mapping[str, np.ndarray],
    kinds: Mapping[str, Kind],
    targets: Collection[str],
) -> list[str]:
    """Picks the `clocks` that the targets follow, the most closely followed first.

    Args:
      columns: the table.
      clocks: the times [N] of the columns that `may_be_time`.
      kinds: the columns that may tell several series apart.
      targets: the target columns.
    """
    if not clocks:
        return []
    scores = np.column_stack([_as_scores(columns, name) for name in targets])
    likeness = {}
    for name, times in clocks.items():
        known = ~np.isnan(times) & ~np.isnan(scores).all(axis=1)
        ticks, distinct = pd.factorize(times[known], sort=True)
        fewest = _COUNTED_TIMES.get("".join(individuals.words(name)), 0)
        is_counted = bool(fewest) and columns.table.frame[name].dtype.kind in "iuf"
        has_many = len(distinct) >= (fewest if is_counted else _FEWEST_DATES)
        if not has_many or np.isnan(times).mean() > 1 - _MOSTLY:
            continue
        others = {other: kind for other, kind in kinds.items() if other != name}
        guesses = (key[known] for key in _series_keys(columns, others, len(distinct)))
        fitting = (series for series in guesses if _are_unbroken(series, ticks))
        if is_counted:  # A year with many unrelated rows is a trait of theirs, as a car's is.
            fitting = (s for s in fitting if _have_one_value_a_time(scores[known], s, ticks))
        likeness[name] = max((_likeness(scores[known], s, ticks) for s in fitting), default=0)
    return sorted((n for n in likeness if likeness[n] > _ALIKE), key=lambda n: (-likeness[n], n))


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


def _are_unbroken(series: np.ndarray, ticks: np.ndarray) -> bool:
    """Whether the `series` [N] are long, and have rows at most `ticks` [N] within their spans."""
    spans = pd.Series(ticks).groupby(series).agg(["min", "max", "nunique"])
    is_dense = spans["nunique"].sum() >= _MOSTLY * (spans["max"] - spans["min"] + 1).sum()
    return bool(is_dense and spans["nunique"].median() >= _FEWEST_DATES)


def _have_one_value_a_time(scores: np.ndarray, series: np.ndarray, ticks: np.ndarray) -> bool:
    return bool(pd.Series(scores[:, 0]).groupby([series, ticks]).nunique().mean() <= 1 / _MOSTLY)


def _likeness(scores: np.ndarray, series: np.ndarray, ticks: np.ndarray) -> float:
    """The correlation of `scores` [N, T] at consecutive times of a series, if beyond chance."""
    frame = pd.DataFrame(scores)
    centred = frame - frame.groupby(series).transform("mean")
    cells = centred.groupby([series, ticks])
    means = cells.mean()  # [K, T], in order of series and time
    products = means * means.groupby(level=0).shift()
    sizes = cells.size()
    covariance = products.mul(sizes, axis=0).sum() / products.notna().mul(sizes, axis=0).sum()
    likeness = float((covariance / centred.var().clip(lower=1e-12)).fillna(0).max())
    return likeness if likeness > 3 / len(means) ** 0.5 else 0.0
