"""Encoding a few rows that are given in Python, in a fraction of a millisecond.

The readers of files take a millisecond or more for each column. Plain cells need none of their
work: a number in a column of numbers, a date, a category's text, or a gap. Anything else is left
to those readers, which give the same inputs and notes.

Axes: N rows, F features, U numbers and dates.
"""

import dataclasses
import datetime
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from haiku_models.data.examples import Examples
from haiku_models.data.tables import typed
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.encoder import TableEncoder
from haiku_models.data.tables.features import CategoryFeature, DateFeature
from haiku_models.data.tables.free_text import TextFeature
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.raw import RawEncoder

_MOST_ROWS = 2048
_MOST_REMEMBERED = 10_000  # further texts of a category
_SOURCE = "the input"
_INTEGERS = {int, np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32}
_FLOATS = {float, np.float32, np.float64}
_NUMBERS = _INTEGERS | _FLOATS
_GAPS = {type(None), type(pd.NA), type(pd.NaT)}
_TEXTS = {str, bool, np.str_, np.bool_, *_INTEGERS}
_ISO_TIME = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([ T][0-9]{2}:[0-9]{2}(:[0-9]{2})?)?")
_EPOCH = datetime.datetime(1970, 1, 1)
_DAY = datetime.timedelta(days=1)


class _NotPlainError(Exception):
    """The rows need the readers of files."""


class Cells(NamedTuple):
    """N rows of Python's values. An array's columns have no `names`."""

    names: Sequence[Any] | None
    rows: Sequence[Sequence[Any]]


def cells_of(given: Any) -> Cells | None:
    """Takes a small DataFrame, array or list of rows, or dicts with the same keys; or one dict."""
    given = [given] if type(given) is dict else given
    if type(given) not in (pd.DataFrame, np.ndarray, list) or not 0 < len(given) <= _MOST_ROWS:
        return None
    if isinstance(given, pd.DataFrame):
        return Cells(given.columns.tolist(), given.to_numpy(object).tolist())
    if isinstance(given, np.ndarray):
        is_matrix = given.ndim == 2 and given.dtype.kind in "iufO"
        return Cells(None, given.tolist()) if is_matrix else None
    first = given[0]
    if all(type(row) is dict and row.keys() == first.keys() for row in given):
        return Cells(list(first), [[row[name] for name in first] for row in given])
    is_matrix = all(type(row) is list and len(row) == len(first) for row in given)
    return Cells(None, given) if is_matrix else None


class PlainRows:
    """Reads plain cells for an `encoder`, and the column `exposure` if the rows have it."""

    def __init__(
        self, encoder: TableEncoder, options: ReadOptions, exposure: str | None, dtype: Any
    ) -> None:
        self._encoder = encoder
        self._options = dataclasses.replace(options, marker_columns=())
        self._exposure = exposure
        self._dtype = dtype
        self._names = [feature.name for feature in encoder.features]
        self._layouts = encoder.layouts
        self._raw = RawEncoder(encoder, options)
        features = self._raw.features
        self._numbers: list[Any] = [features[column] for column in self._raw.numbers.columns]
        self._low, self._high = np.reshape([f.usual_range for f in self._numbers], (-1, 2)).T
        self._had_gaps = np.array([bool(feature.missing_share) for feature in self._numbers])
        # By column and text: the code, and any note.
        self._categories: dict[str, dict[str, tuple[int, str | None]]] = {
            feature.name: {text: (code, None) for code, text in enumerate(feature.known)}
            for feature in features
            if isinstance(feature, CategoryFeature)
        }

    @staticmethod
    def suits(encoder: TableEncoder) -> bool:
        """Whether this class can serve: no column is free text, or has a unit such as %."""
        return not any(
            isinstance(feature, TextFeature) or feature.name in encoder.conventions.scaled
            for feature in encoder.features
        )

    def read(self, cells: Cells) -> Examples | None:
        """Returns the encoded rows with their notes, or None if any cell is not plain."""
        try:
            return self._read(self._by_name(cells))
        except (_NotPlainError, OverflowError):
            return None

    def _by_name(self, cells: Cells) -> Mapping[Any, Sequence[Any]]:
        width = len(cells.rows[0])
        names = cells.names or next((each for each in self._layouts if len(each) == width), ())
        columns = dict(zip(names, zip(*cells.rows, strict=True), strict=False))
        # Without a header in training, a frame's columns go by their places.
        is_named = self._encoder.has_header or cells.names is None
        # A column with an unknown name may be the exposure, spelt in another way.
        may_hide = self._exposure not in (None, *columns) and columns.keys() - self._layouts[2]
        lacks_features = not columns.keys() >= {*self._names}
        if may_hide or not is_named or len(columns) != width or lacks_features:
            raise _NotPlainError
        return columns

    def _read(self, columns: Mapping[Any, Sequence[Any]]) -> Examples:
        by_feature: list[Sequence[float]] = []
        notes: dict[str, Mapping[int, str]] = {}
        for feature in self._raw.features:
            cells = columns[feature.name]
            if isinstance(feature, CategoryFeature):
                codes, notes[feature.name] = self._look_up(feature, list(map(_text, cells)))
                by_feature.append(codes)
            else:
                read = _days if isinstance(feature, DateFeature) else _number
                by_feature.append(list(map(read, cells)))
        raw = np.array(by_feature, float).T
        notes |= self._notes_on_numbers(raw[:, self._raw.numbers.columns])
        by_row: dict[int, list[str]] = {}
        for name in self._names if any(notes.values()) else ():
            for row, note in notes.get(name, {}).items():
                by_row.setdefault(row, []).append(note)
        exposure = None
        if self._exposure is not None and self._exposure in columns:
            exposure = np.array(list(map(_number, columns[self._exposure])), float)
            if not (exposure >= 0).all():
                raise _NotPlainError
        inputs = self._raw.encode(raw).astype(self._dtype)
        return Examples(_SOURCE, inputs, np.arange(len(raw)), exposure=exposure, notes=by_row)

    def _notes_on_numbers(self, values: np.ndarray) -> dict[str, dict[int, str]]:
        """Returns notes by row, for the columns of `values` [N, U] that need any."""
        is_missing = self._raw.numbers.are_missing(values)
        is_within = (values >= self._low) & (values <= self._high)
        is_usual = np.where(is_missing, self._had_gaps, is_within).all(axis=0)
        return {
            self._numbers[index].name: self._numbers[index].notes(
                np.where(is_missing[:, index], np.nan, values[:, index])
            )
            for index in np.flatnonzero(~is_usual)
        }

    def _look_up(
        self, feature: CategoryFeature, texts: Sequence[str]
    ) -> tuple[list[int], dict[int, str]]:
        """Returns each text's code, and notes by row. The readers judge a text that is new."""
        found = self._categories[feature.name]
        if new := list({text for text in texts if text not in found}):
            table = typed.from_columns(_SOURCE, {feature.name: pd.Series(new, dtype="str")})
            columns = Columns(table, self._options, self._encoder.conventions)
            notes = feature.encode(columns).notes
            codes = enumerate(feature.codes(columns).tolist())
            found = found | {new[index]: (code, notes.get(index)) for index, code in codes}
            if len(found) <= len(feature.known) + _MOST_REMEMBERED:
                self._categories[feature.name] = found
        pairs = [found[text] for text in texts]
        noted = {row: note for row, (_, note) in enumerate(pairs) if note}
        return [code for code, _ in pairs], noted


def _number(cell: Any) -> float:
    kind = type(cell)
    if kind in _NUMBERS and not math.isinf(cell):
        return cell
    if kind in _GAPS:
        return math.nan
    raise _NotPlainError


def _text(cell: Any) -> str:
    kind = type(cell)
    if kind in _TEXTS or (kind in _FLOATS and abs(cell) < 2**24 and cell % 1 == 0):
        return str(cell)
    if math.isnan(_number(cell)):
        return ""
    raise _NotPlainError  # A float32's digits depend on who prints it.


def _days(cell: Any) -> float:
    if type(cell) is str and _ISO_TIME.fullmatch(cell):
        try:
            cell = datetime.datetime.fromisoformat(cell)
        except ValueError as error:
            raise _NotPlainError from error
    if type(cell) is datetime.date:
        return (cell - _EPOCH.date()).days
    if type(cell) in (datetime.datetime, pd.Timestamp) and cell.tzinfo is None:
        cell = cell.to_pydatetime(warn=False) if isinstance(cell, pd.Timestamp) else cell
        return (cell - _EPOCH) / _DAY
    if math.isnan(_number(cell)):
        return math.nan
    raise _NotPlainError
