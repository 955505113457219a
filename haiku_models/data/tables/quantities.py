"""What a column's numbers mean: which of them stand for a gap, and whether 0.35 is 35%.

The training file decides, and its `Conventions` carry the decisions to later files.

Axes: N rows, K distinct texts.
"""

import functools
import math
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from haiku_models import findings
from haiku_models.data.tables import markers, numbers
from haiku_models.data.tables.conventions import Conventions
from haiku_models.data.tables.options import Listed, ReadOptions, items
from haiku_models.data.tables.table import Table
from haiku_models.errors import UsageError, listing

logger = findings.logger(__name__)

_TRUTH_VALUES = {"true": 1.0, "false": 0.0}
_DURATION = r"(?:-?[0-9]+ days?,? \+?)?[0-9]+:[0-9]{2}:[0-9]{2}(?:\.[0-9]+)?"
_HEADROOM = 1.5  # New values may exceed the training file's by this factor.
_CELLS_THAT_SHOW_FRACTIONS = 10_000


class Quantities:
    """Gives the numbers that were written in a table their meaning.

    Args:
      table: the cells.
      options: what the user has said about the file.
      conventions: what training decided, if anything. New decisions are added.
      is_later: whether this is a later file, read by the training file's conventions.
    """

    def __init__(
        self, table: Table, options: ReadOptions, conventions: Conventions, *, is_later: bool
    ) -> None:
        self._table = table
        self._conventions = conventions
        self._is_later = is_later
        self._listed = listed_numbers(options.missing)
        self._options = options
        searched = table.names if options.marker_columns is None else options.marker_columns
        self._unsearched = set(() if conventions.literal_numbers else searched)
        self._reported: set[float] = set()

    def unit_of(self, name: str) -> str | None:
        """The unit by which training scaled a column, such as %, if any."""
        return self._conventions.scaled.get(name, (None,))[0]

    def other_forms(self, name: str, texts: pd.Series, decimal: str) -> np.ndarray:
        """Reads [K] texts that are no numbers, in a column of plain numbers; NaN for most.

        A truth value is 0 or 1. A later file may also have a duration, or a percentage.
        """
        values = np.array([_TRUTH_VALUES.get(text.lower(), np.nan) for text in texts.tolist()])
        if not self._is_later or self._conventions.literal_numbers:
            return values
        durations = [text if re.fullmatch(_DURATION, text) else None for text in texts.tolist()]
        seconds = pd.to_timedelta(durations, errors="coerce").total_seconds().to_numpy()
        percents = self._as_plain(name, numbers.parse(texts, decimal, "%").values, "%")
        return np.fmin(values, np.fmin(seconds, percents))

    def without_gaps(self, name: str, values: np.ndarray) -> np.ndarray:
        """Puts NaN for the infinities, markers and `data.missing` among a column's [N] numbers."""
        is_infinite = np.isinf(values)
        self.warn(name, np.flatnonzero(is_infinite), "an infinite value counts as missing")
        self.find_markers(name, values)
        is_gap = is_infinite | self.are_gaps(name, values)
        return np.where(is_gap, np.nan, values) if is_gap.any() else values

    def are_gaps(self, name: str, values: np.ndarray) -> np.ndarray:
        """Marks the numbers that are in `data.missing`, or are the column's markers."""
        return markers.are_among(values, gaps_of(name, self._options, self._conventions))

    def find_markers(self, name: str, values: np.ndarray) -> None:
        """Adds the markers among a column's [N] numbers to the conventions, and reports them."""
        if name not in self._unsearched:
            return
        self._unsearched.remove(name)
        if found := self._markers_in(name, values):
            known = self._conventions.markers.get(name, [])
            self._conventions.markers[name] = sorted({*known, *found})
        for marker in sorted(set(found) - self._reported):
            self._report(name, marker)

    def in_training_unit(
        self, name: str, values: np.ndarray, unit: str, is_bare: np.ndarray | bool
    ) -> np.ndarray:
        """Converts [N] numbers that were read with `unit`, which the cells `is_bare` [N] lack."""
        conventions = self._conventions
        if numbers.multiple_of(unit) == 1:
            if not (self._is_later or unit) and _are_fractions(values):
                conventions.fractions.append(name)
            return values
        if self._is_later and not conventions.literal_numbers and name not in conventions.scaled:
            return np.where(is_bare, values, self._as_plain(name, values, unit))
        sizes = np.nan_to_num(np.abs(values))
        bare = np.flatnonzero(is_bare & (sizes > 0))
        own_size = float(np.where(is_bare, 0, sizes).max())
        _, size = conventions.scaled.setdefault(name, (unit, own_size))
        if not len(bare):
            return values
        factor = 1.0 if conventions.literal_numbers else _factor_of_bare(values[bare], unit, size)
        example = values[bare[0]]
        self.warn(name, bare, f"no {unit}, so {example:g} is read as {example * factor:g}{unit}")
        return np.where(is_bare, values * factor, values)

    def warn(self, name: str, rows: np.ndarray, what: str) -> None:
        """Says how some of a column's cells are read, if there are any."""
        if len(rows):
            where = self._table.locate(rows)
            logger.warning("%s, %s, column %r: %s.", self._table.source, where, name, what)

    def _as_plain(self, name: str, values: np.ndarray, unit: str) -> np.ndarray:
        """For a column that had no unit in training: 12.5k is 12500, and 35% is 0.35 or 35."""
        if unit != "%":
            return values * numbers.multiple_of(unit)
        return values / 100 if name in self._conventions.fractions else values

    def _markers_in(self, name: str, values: np.ndarray) -> list[float]:
        def is_shared(marker: float) -> bool:
            return bool(set(self._columns_ending_in(marker)) - {name})

        unlisted = values[~markers.are_among(values, self._listed)] if self._listed else values
        found = markers.find(unlisted, is_shared, is_target=name in self._targets)
        return _unless_real(found, self._options)

    @functools.cached_property
    def _targets(self) -> list[str]:
        """The columns that `data.target` gives, by name or by index."""
        try:
            return self._table.columns_named("data.target", self._options.expected)
        except UsageError:  # A file to predict for need not have the targets.
            return []

    def _columns_ending_in(self, value: float) -> list[str]:
        return [name for name, ends in self._ends.items() if value in ends]

    @functools.cached_property
    def _ends(self) -> dict[str, tuple[float, float]]:
        columns = self._table.frame.items()
        return {name: (c.min(), c.max()) for name, c in columns if c.dtype.kind in "iuf"}

    def _report(self, name: str, marker: float) -> None:
        """One warning names all the columns that have the marker."""
        self._reported.add(marker)
        names = [name]
        for other in self._columns_ending_in(marker):
            values = self._table.frame[other].to_numpy(np.float64)
            if other != name and marker in self._markers_in(other, values):
                names.append(other)
        logger.warning(
            "%s: %.10g is read as missing in %s, where it lies apart from all other values. If it "
            "is a real value, set data.not_missing=%.10g.",
            *(self._table.source, marker, listing(list(map(repr, names)), 20), marker),
        )


def gaps_of(name: str, options: ReadOptions, conventions: Conventions) -> list[float]:
    """The numbers that stand for a gap in a column: `data.missing`, and the column's markers."""
    found = _unless_real(conventions.markers.get(name, []), options)
    return [*listed_numbers(options.missing), *found]


def listed_numbers(key: Listed) -> list[float]:
    """The numbers in `data.missing` or `data.not_missing`."""
    return list(_parsed(*(word.strip() for word in items(key))))


@functools.lru_cache
def _parsed(*words: str) -> Sequence[float]:
    """Cached: each column asks, and parsing is slow."""
    values = numbers.parse(pd.Series(words, dtype="str"), ".").values if words else np.empty(0)
    return values[~np.isnan(values)].tolist()


def _unless_real(found: list[float], options: ReadOptions) -> list[float]:
    real = listed_numbers(options.not_missing)
    return [marker for marker in found if not markers.are_among(np.array(marker), real)]


def _are_fractions(values: np.ndarray) -> bool:
    """Whether most of [N] numbers, zeros aside, are below 1."""
    sizes = np.abs(values[:_CELLS_THAT_SHOW_FRACTIONS])
    return bool(2 * np.sum((sizes > 0) & (sizes < 1)) > np.sum(sizes > 0))


def _factor_of_bare(values: np.ndarray, unit: str, size: float) -> float:
    """Returns what brings numbers that lack their column's `unit` into that unit.

    A bare number either has lost its sign, as 35 for 35%, or is the full value, as 0.35 for 35% or
    12500 for 12.5k. The reading that suits `size`, the column's largest magnitude, is taken.
    """
    factor = 1 / numbers.multiple_of(unit)
    largest = float(np.abs(values).max())
    are_whole_percents = factor > 1 and not (values % 1).any()
    if are_whole_percents or largest * factor > _HEADROOM * size:
        return 1.0
    is_nearer = abs(math.log(largest * factor / size)) < abs(math.log(largest / size))
    return factor if is_nearer or factor > 1 else 1.0
