"""Encoding a table's raw values: a number, days since 1970, or a category's index.

The features of features.py read and encode a file one column at a time. This gives the same inputs
from values that need no reading, for all columns at once, in NumPy or in JAX. Exports use it, and
so do predictions for a few rows.

Axes: B rows, F features in the training table's order, D encoded inputs, U numbers and dates,
C categories, T targets.
"""

from typing import Any

import numpy as np

from haiku_models.data.tables import markers, quantities
from haiku_models.data.tables.encoder import TableEncoder
from haiku_models.data.tables.features import (
    CategoryFeature,
    DateFeature,
    NumberFeature,
    squashed,
    waves,
)
from haiku_models.data.tables.free_text import TextFeature
from haiku_models.data.tables.options import ReadOptions
from haiku_models.errors import UsageError

_MEANINGS = {
    "number": "the number, or NaN if it is missing",
    "date": "days since 1970-01-01, or NaN if it is missing",
    "category": "an index into `values`, whatever the case and spacing, or -1 for any other",
}
_NO_OPTIONS = ReadOptions()


class RawEncoder:
    """Maps raw values [B, F] to what `encoder.encode` gives, [B, D]. It refuses a free text.

    Args:
      encoder: what was fitted to the training table.
      options: the user's `missing` and `not_missing`, which say what numbers are gaps.

    Attributes:
      features: the F features.
      numbers: encodes the U numbers and dates among the features.
    """

    def __init__(self, encoder: TableEncoder, options: ReadOptions = _NO_OPTIONS) -> None:
        by_name = {feature.name: feature for feature in encoder.features}
        self.features: list[NumberFeature | CategoryFeature] = []
        for name in encoder.layouts[0]:
            feature = by_name[name]
            if isinstance(feature, TextFeature):
                raise UsageError(
                    f"export: column {name!r} is free text, which an exported program cannot read. "
                    "Use predict, or train with that column in data.ignore."
                )
            self.features.append(feature)
        places = dict(zip(by_name, encoder.places, strict=True))
        self.numbers = _Numbers(self.features, places, encoder, options)
        self._categories = _Categories(self.features, places)
        self._order = np.argsort([*self.numbers.places, *self._categories.places])

    def encode(self, raw: Any, rest: Any = None) -> Any:
        """`rest` [B, F] is what rounding to float32 has left out. A date needs it for its time."""
        xp = raw.__array_namespace__()
        blocks = [*self.numbers.blocks(raw, rest), *self._categories.blocks(raw)]
        return _columns(xp.concat([x.astype(raw.dtype) for x in blocks], axis=1), self._order)

    def about(self) -> list[dict[str, Any]]:
        """Returns JSON that says what each raw value is."""
        columns = []
        for feature in self.features:
            about: dict[str, Any] = {"name": feature.name, "give": _MEANINGS[feature.kind]}
            if isinstance(feature, CategoryFeature):
                about["values"] = list(_codes(feature))
            else:
                about |= {"unit": feature.unit} if feature.unit else {}
                codes = dict(zip(feature.words, word_codes(feature), strict=True))
                about |= {"numbers_for_words": codes} if codes else {}
            columns.append(about)
        return columns


_Places = dict[str, tuple[range, range]]


class _Numbers:
    """The numbers and the dates. Their statistics are arrays [1, U].

    Attributes:
      columns: [U], their indices among the raw values.
      places: where each column of the `blocks` belongs among the encoded inputs.
    """

    def __init__(
        self, features: list[Any], places: _Places, encoder: TableEncoder, options: ReadOptions
    ) -> None:
        self.columns = np.flatnonzero([isinstance(each, NumberFeature) for each in features])
        numbers = [features[column] for column in self.columns]
        statistics = [(f.median, f.spread, f.mean, f.std, f.gap[0]) for f in numbers]
        self._statistics = list(np.reshape(statistics, (-1, 5)).T[:, None])
        gaps = [
            markers.in_any_precision(
                [*f.markers, *quantities.gaps_of(f.name, options, encoder.conventions)]
            )
            + word_codes(f)
            for f in numbers
        ]
        self._markers = np.full((max(map(len, gaps), default=0), 1, len(numbers)), np.nan)
        for index, values in enumerate(gaps):
            self._markers[: len(values), 0, index] = values
        # Each tuple has an index among the U columns, a constant, and places among the inputs.
        cycles, flags, words = [], [], []
        for index, feature in enumerate(numbers):
            continuous, of_flags = places[feature.name]
            periods = feature.periods if isinstance(feature, DateFeature) else []
            sines, cosines = continuous[1:], continuous[1 + len(periods) :]
            cycles += [(index, *cycle) for cycle in zip(periods, sines, cosines, strict=False)]
            flags += [(index, feature.missing_share, place) for place in of_flags[:1]]
            pairs = zip(word_codes(feature), of_flags[1:], strict=False)
            words += [(index, *pair) for pair in pairs]
        self._cycles = _fields(cycles)
        self._flags = _fields(flags)
        self._words = _fields(words)
        self.places = [places[feature.name][0][0] for feature in numbers]
        for fields in (self._cycles, self._flags, self._words):
            self.places += [place for column in fields[2:] for place in column]

    def are_missing(self, values: Any) -> Any:
        """Marks the gaps, the markers and the words among the `values` [B, U]."""
        is_missing = ~values.__array_namespace__().isfinite(values)
        for marker in self._markers:
            is_missing |= values == marker
        return is_missing

    def blocks(self, raw: Any, rest: Any) -> list[Any]:
        """Returns the squashed values; the dates' sines and cosines; and the flags."""
        if not len(self.columns):
            return []
        xp = raw.__array_namespace__()
        median, spread, mean, std, gap = self._statistics
        given = _columns(raw, self.columns)
        is_missing = self.are_missing(given)
        x = xp.where(is_missing, median, given)
        rounded = median.astype(raw.dtype)  # Subtracting in two steps keeps the median's digits.
        centred = x - rounded - (median - rounded)
        if rest is not None:
            rest = xp.where(is_missing, median - rounded, _columns(rest, self.columns))
            centred += rest
        blocks = [xp.where(is_missing, gap, squashed(centred, spread, mean, std, xp))]
        if self._cycles:
            columns, periods, *_ = self._cycles
            days = _columns(x, columns) % periods[None]
            days = days if rest is None else days + _columns(rest, columns)
            blocks += waves(days, periods[None], xp)
        if self._flags:
            columns, shares, _ = self._flags
            blocks.append(_columns(is_missing, columns) - shares[None])
        if self._words:
            columns, codes, _ = self._words
            blocks.append(_columns(given, columns) == codes[None])
        return blocks


class _Categories:
    """The categories. All their values are rows of two tables, which end in a row for any other.

    Attributes:
      places: where each column of the `blocks` belongs among the encoded inputs.
    """

    def __init__(self, features: list[Any], places: _Places) -> None:
        self._columns = np.flatnonzero([isinstance(each, CategoryFeature) for each in features])
        categories = [features[column] for column in self._columns]
        codes = [list(_codes(feature).values()) for feature in categories]
        self._counts = np.array([list(map(len, codes))])
        self._starts = np.cumsum(self._counts, axis=1) - self._counts
        width = max((feature.widths[0] for feature in categories), default=0)
        flag_rows, mean_rows, flags, with_means = [], [], [], []
        for index, feature in enumerate(categories):
            continuous, of_flags = places[feature.name]
            flag_rows += [code if code < len(of_flags) else -1 for code in codes[index]]
            mean_rows += [feature.means[c] if feature.means else [0] * width for c in codes[index]]
            shares = np.array(feature.shares, np.float32).tolist()
            flags += [(index, flag, shares[flag], place) for flag, place in enumerate(of_flags)]
            with_means += [(index * width + t, place) for t, place in enumerate(continuous)]
        self._flag_of_value = np.array([*flag_rows, -1], np.int32)
        self._means_of_value = np.array([*mean_rows, [0] * width], float)
        self._flags, self._means = _fields(flags), _fields(with_means)
        self.places = [
            place for fields in (self._flags, self._means) if fields for place in fields[-1]
        ]

    def blocks(self, raw: Any) -> list[Any]:
        """Returns the centred flags, and the mean targets."""
        xp = raw.__array_namespace__()
        if not len(self._columns):
            return []
        given = _columns(raw, self._columns)
        is_known = (given >= 0) & (given < self._counts)
        rows = xp.where(is_known, given + self._starts, self._counts.sum()).astype(np.int32)
        blocks = []
        if self._flags:
            columns, flags, shares, _ = self._flags
            flag = _columns(xp.asarray(self._flag_of_value)[rows], columns)
            blocks.append(xp.where(flag >= 0, (flag == flags[None]) - shares[None], 0))
        if self._means:
            means = xp.asarray(self._means_of_value)[rows]  # [B, C, T]
            blocks.append(_columns(means.reshape(raw.shape[0], -1), self._means[0]))
        return blocks


def word_codes(feature: NumberFeature) -> list[float]:
    """The number that stands for each word: too large to be a value, and exact in float32."""
    return [-(2.0**100) * (1 + index) for index in range(len(feature.words))]


def _fields(records: list[Any]) -> list[np.ndarray]:
    """Turns tuples into an array for each field."""
    return list(map(np.array, zip(*records, strict=True)))


def _columns(x: Any, indices: np.ndarray) -> Any:
    return x.take(indices, axis=1, mode="clip")


def _codes(feature: CategoryFeature) -> dict[str, int]:
    """The index into `known` of each known value, and then of each other spelling of one."""
    codes = {value: index for index, value in enumerate(feature.known)}
    spellings = feature.spellings.items()
    return codes | {text: codes[value] for text, value in spellings if value in codes}
