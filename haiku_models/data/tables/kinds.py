"""Telling whether a column holds numbers, dates or text.

A few texts that repeat are text, whatever they look like. A stray word among numbers leaves them
numbers, and does not make a category of each.
"""

import re
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from haiku_models.data.tables import dates, numbers
from haiku_models.data.tables.distinct import Distinct

Kind = Literal["number", "date", "text"]

FEW_VALUES = 20
_MOST_NAMED_SIZES = 10  # With more than these, "60 kg" is a measurement and no longer a name.
_SAMPLE_TEXTS = 2000
_MOST_MISTYPED = 0.2  # With a larger share of words, a column is text that happens to hold numbers.
_ZERO_PADDED = r"^0[0-9]+$"
_DATE_NAME = re.compile(r"(?i:(?<![a-z])(?<!to.)(date|datum)(?![a-z])|^day$)|[a-z](?<!To)Date")
_TIME_NAME = re.compile(r"(?i)timestamp|datetime|modified|_at$|(^|[ _])time$")
_FEWEST_UNNAMED_DATES = 5


class KindGuess(NamedTuple):
    """A column's kind. Text that is `nearly` another kind also has the share of `others`."""

    kind: Kind
    nearly: Kind | None = None
    others: float = 0.0


def may_be_codes(written: pa.ChunkedArray) -> bool:
    """Whether cells that all cast to floats could yet be codes like 007, or months like 07.2022."""
    sample = written.take(np.arange(0, len(written), len(written) // _SAMPLE_TEXTS + 1))
    if pc.any(pc.match_substring_regex(sample, _ZERO_PADDED)).as_py():
        return True
    return pc.all(pc.match_substring_regex(sample, r"^([01][0-9]\.[12][0-9]{3}|[^0-9]*)$")).as_py()


def of_texts(column: Distinct) -> KindGuess:
    """Judges a column whose missing cells have been emptied."""
    present = np.flatnonzero(column.texts != "")
    sample = present[:: len(present) // _SAMPLE_TEXTS + 1]
    texts = column.texts.iloc[sample].reset_index(drop=True)
    counts = column.counts[sample]
    if not len(texts):
        return KindGuess("text")
    repeats = len(present) <= FEW_VALUES and counts.sum() >= 2 * len(present)
    is_date = dates.are_dates(texts).to_numpy()
    if is_date.all():  # 07.2022 is a number too.
        return KindGuess("text" if repeats and not dates.are_surely_dates(texts) else "date")
    each = (numbers.parse(texts, mark, counts=counts) for mark in ".,")
    read = max(each, key=lambda parsed: counts[~np.isnan(parsed.values)].sum())
    is_number = ~np.isnan(read.values)
    is_measure = len(texts) > _MOST_NAMED_SIZES and is_number.all() and are_spaced(texts)
    has_words = numbers.is_word(read.unit) and not is_measure
    if repeats and (has_words or texts.str.contains(_ZERO_PADDED).any()):
        return KindGuess("text")
    if counts[is_date].sum() > counts[is_number].sum():
        return _by_share("date", is_date, counts, repeats)
    are_codes = (~is_number).sum() > FEW_VALUES and not (read.values[is_number] % 1).any()
    return KindGuess("text") if are_codes else _by_share("number", is_number, counts, repeats)


def are_spaced(texts: pd.Series) -> bool:
    """Whether every text is like "12 days", and not like "2Story" or "1. Poor"."""
    return bool(texts.str.fullmatch(r"|.*[0-9] .*").all())


def _by_share(kind: Kind, fits: np.ndarray, counts: np.ndarray, repeats: bool) -> KindGuess:
    fitting, others = counts[fits].sum(), counts[~fits].sum()
    is_minority = fitting > others and others <= max(_MOST_MISTYPED * counts.sum(), 1)
    if repeats:
        are_strays = is_minority and others <= 2 and (counts[~fits] == 1).all()
    else:
        are_strays = is_minority or ((~fits).sum() <= 2 and fits.sum() > FEW_VALUES)
    if are_strays:
        return KindGuess(kind)
    return KindGuess("text", kind, others / counts.sum()) if fitting > others else KindGuess("text")


def are_dates(name: str, values: np.ndarray, is_json: bool) -> bool:
    """Whether [N] numbers are dates: 20240131, a spreadsheet's serials, or JSON's milliseconds."""
    is_named = _DATE_NAME.search(name) is not None
    for some in (values[:_SAMPLE_TEXTS], values):  # Most columns are ruled out by their start.
        present = some[~np.isnan(some)]
        is_compact = not np.isnan(dates.from_compact(present)).any()
        are_midnights = dates.are_midnights(present).all()
        is_instant = not np.isnan(dates.from_milliseconds(present)).any()
        is_serial = not np.isnan(dates.from_serial(present)).any()
        if not (is_compact or is_instant or is_serial):
            return False
    distinct = len(pd.unique(present))
    if is_named or (is_instant and _TIME_NAME.search(name)):
        return bool(present.any())
    are_seconds = is_json and is_instant and not (present % 1000).any()
    return bool(is_compact or are_midnights or are_seconds) and distinct >= _FEWEST_UNNAMED_DATES
