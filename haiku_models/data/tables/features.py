"""Turning one input column into numbers for a model, by statistics of the training rows.

A column gives continuous inputs, with mean 0 and variance near 1, and 0/1 flags, which are
centred so that a value never seen in training encodes as the average value. raw.py lays out the
same inputs for exported programs, so `squashed` and `waves` take NumPy or JAX as `xp`.

Axes: N rows, P periods of a date, T targets.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from haiku_models.data.tables import cells, dates, markers, rounding, vocabulary
from haiku_models.data.tables.columns import Columns, Values
from haiku_models.errors import counted, listing

_FAR_OUTSIDE = 0.5  # of the training range's width, beyond either end
_IQR_OF_A_NORMAL = 1.349
_GAP_MARK = 1e-4  # too small to move a prediction, but intervals can detect the gap by it
_DAYS_A_YEAR = 365.2425


class Encoded(NamedTuple):
    """What one column gives for N rows."""

    continuous: np.ndarray  # [N, any]
    patterns: np.ndarray  # [any, any], a row for each way in which the flags can be set
    codes: np.ndarray  # [N], indices into `patterns`. Flags for all rows would be large.
    notes: dict[int, str]  # by row: why its prediction deserves less trust
    unreadable: dict[int, str]  # by row: why it cannot be used at all


@dataclasses.dataclass(frozen=True)
class NumberFeature:
    """A number, standardised after asinh has shrunk its tails. A gap becomes the median."""

    kind: ClassVar[str] = "number"

    name: str
    unit: str
    low: float
    high: float
    missing_share: float
    median: float
    spread: float
    mean: float
    std: float
    markers: Sequence[float] = ()  # numbers that stand for a gap, beside those of the conventions
    marks_gaps: bool = False  # set if training had no gap, and so no flag can show one: see `gap`
    words: Sequence[str] = ()  # texts among the numbers, such as "N.V.": each is a gap with a flag
    direction: int = 0  # 1 or -1, if the prediction must rise or fall with the column

    @classmethod
    def fit(cls, columns: Columns, name: str, rows: np.ndarray) -> Self:
        """Measures the training `rows`, which must hold two different values, or a gap."""
        read = cls._read(columns, name, None)
        values = read.values[rows]
        present = values[~np.isnan(values)]
        low, quartile_1, median, quartile_3, high = np.percentile(present, [0, 25, 50, 75, 100])
        is_constant = rounding.is_constant(present)  # Then only the missing flag is informative.
        is_bunched = rounding.are_equal(quartile_1, quartile_3)
        spread = present.std() if is_bunched else (quartile_3 - quartile_1) / _IQR_OF_A_NORMAL
        spread = 1.0 if is_constant else spread or 1.0
        unscaled = squashed(present - median, spread)
        std = 1.0 if is_constant else unscaled.std() or 1.0
        missing_share = 1 - len(present) / len(values)
        measured = (low, high, missing_share, median, spread, unscaled.mean(), std)
        feature = cls(name, read.unit, *map(float, measured))  # type: ignore[arg-type]
        return dataclasses.replace(feature, marks_gaps=not missing_share)

    @property
    def widths(self) -> tuple[int, int]:
        """The numbers of continuous inputs and of flags."""
        return self._continuous(np.empty(0)).shape[1], self._patterns.shape[1]

    @property
    def gap(self) -> np.ndarray:
        """A gap's continuous inputs: the median's, with the first one nudged if `marks_gaps`."""
        inputs = self._continuous(np.array([self.median]))[0]
        inputs[0] = np.float32(inputs[0] + _GAP_MARK) if self.marks_gaps else inputs[0]
        return inputs

    @property
    def usual_range(self) -> tuple[float, float]:
        """The range beyond which a value gets a note."""
        margin = _FAR_OUTSIDE * (self.high - self.low)
        return self.low - margin, self.high + margin

    def notes(self, values: np.ndarray) -> dict[int, str]:
        """Says, by row, which of the `values` [N] are unlike those of training. NaN is a gap."""
        low, high = self.usual_range
        far = np.flatnonzero((values < low) | (values > high))
        outside = f"is far outside the training range, {self._range()}"
        notes = {int(row): f"{self.name} {self._show(values[row])} {outside}" for row in far}
        if not self.missing_share:
            never = f"{self.name} is missing, which it never was in training"
            notes |= dict.fromkeys(np.flatnonzero(np.isnan(values)).tolist(), never)
        return notes

    def read(self, columns: Columns) -> np.ndarray:
        """Returns the column's [N] numbers, or days; NaN where there is none."""
        return self._values(columns).values

    def encode(self, columns: Columns) -> Encoded:
        """Encodes every row of the table."""
        read = self._values(columns)
        missing = np.isnan(read.values)
        values = np.where(missing, self.median, read.values)
        codes = missing.astype(np.int8)
        notes = self.notes(read.values)
        strays = read.unreadable
        if self.words and len(strays):  # The codes are 0 for a number, 1 for a gap, then the words.
            found = columns.lookup(self.name, self.words)[strays]
            codes[strays] = np.where(found < 0, 1, found + 2)
            is_new = (found < 0) & are_words(columns.text(self.name).iloc[strays])
            notes |= {
                row: f"{self.name} {columns.table.cell(row, self.name)} was not seen in training"
                for row in strays[is_new].tolist()
            }
            notes = {row: note for row, note in notes.items() if codes[row] < 2}
            strays = strays[(found < 0) & ~is_new]
        unreadable = {
            row: f"{self.name}: expected a {self.kind}, got {columns.table.cell(row, self.name)}"
            for row in strays.tolist()
        }
        continuous = self._continuous(values)
        if self.marks_gaps and missing.any():
            continuous[missing] = self.gap
        return Encoded(continuous, self._patterns, codes, notes, unreadable)

    def describe(self) -> str:
        """Says in a few words what the training rows held."""
        unit = f" {self.unit}" if self.unit else ""
        missing = f"; {self.missing_share:.1%} missing" if self.missing_share else ""
        words = f", or {listing([*map(cells.quoted, self.words)], 3)}" if self.words else ""
        direction = {1: "; increasing", -1: "; decreasing"}.get(self.direction, "")
        return f"{self._range()}{unit}{words}{missing}{direction}"

    @property
    def _patterns(self) -> np.ndarray:
        """The flags of a number, of a gap, and of each word. Only training's gaps have a flag."""
        flags = np.eye(2 + len(self.words))[:, 1:]
        flags[:, 0] = (np.arange(len(flags)) > 0) - self.missing_share
        return flags if self.missing_share else flags[:, :0]

    def _values(self, columns: Columns) -> Values:
        values, unreadable, _ = self._read(columns, self.name, self.unit)
        if len(unreadable) and (self.low, self.high) == (0, 1):  # Such a column takes yes and no.
            truths = columns.lookup(self.name, ["0", "1"])
            values = np.where(truths >= 0, truths, values)
            unreadable = unreadable[truths[unreadable] < 0]
        is_marker = markers.are_among(values, self.markers)
        values = np.where(is_marker, np.nan, values) if is_marker.any() else values
        return Values(values, unreadable)

    @staticmethod
    def _read(columns: Columns, name: str, unit: str | None) -> Values:
        return columns.numbers(name, unit)

    @staticmethod
    def _show(value: float) -> str:
        return f"{value:.6g}"

    def _range(self) -> str:
        return f"{self._show(self.low)} to {self._show(self.high)}"

    def _continuous(self, values: np.ndarray) -> np.ndarray:
        return squashed(values - self.median, self.spread, self.mean, self.std)[:, None]


@dataclasses.dataclass(frozen=True)
class DateFeature(NumberFeature):
    """A date: a number of days, and its phase in the day, week and year, where those repeat."""

    kind: ClassVar[str] = "date"

    @property
    def periods(self) -> list[float]:
        """The periods that the training rows span, in days. A monotone date has none."""
        span = 0 if self.direction else self.high - self.low
        return [days for days in (1, 7, _DAYS_A_YEAR) if days <= span]

    @staticmethod
    def _read(columns: Columns, name: str, unit: str | None) -> Values:
        return columns.dates(name)

    @staticmethod
    def _show(value: float) -> str:
        return dates.to_text(value)

    def _continuous(self, values: np.ndarray) -> np.ndarray:
        periods = np.array([self.periods])
        return np.hstack([super()._continuous(values), *waves(values[:, None] % periods, periods)])


@dataclasses.dataclass(frozen=True)
class CategoryFeature:
    """A category, one-hot over its commonest values. "" stands for missing, and is a value too.

    It may also give each value's mean targets, which target_means.py fits.
    """

    kind: ClassVar[str] = "category"
    direction: ClassVar[int] = 0

    name: str
    values: Sequence[str]
    shares: Sequence[float]
    num_rare: int  # values that training saw but that got no flag
    rarer: Sequence[str] = ()  # the rare values that have means
    means: Sequence[Sequence[float]] = ()  # [T] for each of `known`, or none
    # Other ways in which the training file wrote a value, and that value.
    spellings: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def fit(cls, name: str, counts: dict[str, int], max_categories: int) -> Self:
        """Keeps the most frequent of the training rows' values, which `counts` lists first."""
        kept = vocabulary.in_order(dict(list(counts.items())[:max_categories]))
        total = sum(counts.values())
        return cls(name, kept, [counts[value] / total for value in kept], len(counts) - len(kept))

    @property
    def widths(self) -> tuple[int, int]:
        """The numbers of continuous inputs and of flags."""
        return len(self.means[0]) if self.means else 0, len(self.values)

    @property
    def known(self) -> list[str]:
        """The values that have a flag or means."""
        return [*self.values, *self.rarer]

    def with_flags(self, count: int) -> Self:
        """Leaves a flag to only the `count` commonest values. All keep their means."""
        by_share = np.argsort(-np.array(self.shares), kind="stable").tolist()
        kept, others = sorted(by_share[:count]), by_share[count:]
        order = [*kept, *others, *range(len(self.values), len(self.means))]
        return dataclasses.replace(
            self,
            values=[self.values[index] for index in kept],
            shares=[self.shares[index] for index in kept],
            num_rare=self.num_rare + len(others),
            rarer=[*(self.values[index] for index in others), *self.rarer],
            means=[self.means[index] for index in order],
        )

    def codes(self, columns: Columns) -> np.ndarray:
        """Returns [N] indices into `known`, which are negative for any other value."""
        return columns.lookup(self.name, self.known)

    def encode(self, columns: Columns) -> Encoded:
        """Encodes every row of the table."""
        found = self.codes(columns)
        count = len(self.values)
        patterns = np.eye(count + 1, count, dtype=np.float32)
        patterns[:count] -= np.array(self.shares, np.float32)
        unseen = np.flatnonzero(found < 0)
        means = np.reshape(self.means, (len(self.known), self.widths[0]))[np.maximum(found, 0)]
        means[unseen] = 0
        has_unknown = self.num_rare > len(self.rarer)
        how = "was rare or unseen in training" if has_unknown else "was not seen in training"
        texts = columns.text(self.name, classes=True).iloc[unseen].tolist() if len(unseen) else []
        notes = {
            row: f"{self.name} {cells.quoted(value) if value else '(missing)'} {how}"
            for row, value in zip(unseen.tolist(), texts, strict=True)
        }
        codes = np.where(found < 0, count, found.clip(max=count))  # The last pattern is all zeros.
        return Encoded(means, patterns, codes, notes, {})

    def describe(self) -> str:
        """Says in a few words what the training rows held."""
        shares = dict(zip(self.values, self.shares, strict=True))
        missing = f"; {shares.pop(''):.1%} missing" if "" in shares else ""
        rare = f"; {counted(self.num_rare, 'rarer value')}" if self.num_rare else ""
        if self.means or rare:
            rare += "; with each one's mean target" if self.means else " pooled"
        return listing([cells.quoted(value) for value in shares], limit=5) + rare + missing


def squashed(centred: Any, spread: Any, mean: Any = 0.0, std: Any = 1.0, xp: Any = np) -> Any:
    """Shrinks the tails of values that are `centred` on their median, and standardises them."""
    return (xp.asinh(centred / (2 * spread)) - mean) / std


def waves(days: Any, periods: np.ndarray, xp: Any = np) -> list[Any]:
    """Returns the sines and the cosines less 1 [N, P] of `days` [N, P] into `periods` [1, P]."""
    angles = 2 * np.pi * days / periods
    return [xp.sin(angles), xp.cos(angles) - 1]


def are_words(texts: pd.Series) -> np.ndarray:
    """Marks the `texts` [N] that have a letter and no digit, and so are no mistyped numbers."""
    return np.array(
        [any(map(str.isalpha, t)) and not any(map(str.isdigit, t)) for t in texts], bool
    )
