"""Dates and times as people write them, read as days since 1970 in UTC."""

import re

import numpy as np
import pandas as pd

ORDERS = ("day_first", "month_first")

_TIME = r"(?:[T ,]+[0-9]{1,2}:[0-9]{2}.*)?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]{0,6}\.?"
_YEAR_FIRST = rf"[12][0-9]{{3}}[-/.][0-9]{{1,2}}[-/.][0-9]{{1,2}}{_TIME}|[12][0-9]{{3}}-[01][0-9]"
_YEAR_LAST = rf"([0-9]{{1,2}})([-/.])([0-9]{{1,2}})[-/.]([0-9]{{4}}|[0-9]{{2}})({_TIME})"
_NAMED = (
    rf"(?:[A-Za-z]{{3,9}},? )?(?:[0-9]{{1,2}}\.?[ -]{_MONTH},?[ -][0-9]{{2,4}}"
    rf"|{_MONTH} [0-9]{{1,2}},? [0-9]{{4}}|{_MONTH}[ -][0-9]{{4}}){_TIME}"
)
_ANY = f"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED})"


def looks_like_date(text: str) -> bool:
    """Whether a cleaned cell has the form of a date."""
    return re.fullmatch(_ANY, text) is not None


def are_dates(column: pd.Series) -> pd.Series:
    """Marks the cleaned cells that have the form of a date."""
    return column.str.fullmatch(_ANY)


def needs_order(column: pd.Series) -> pd.Series:
    """Marks cells such as "01/02/2024", in which either number could be the day."""
    return column.str.fullmatch(_YEAR_LAST)


def evident_order(column: pd.Series) -> str | None:
    """Returns the order that a number above 12 gives away, or that dots imply; else None."""
    parts = column[needs_order(column)].drop_duplicates().str.extract(_YEAR_LAST)
    day_first, month_first = (int((parts[place].astype(int) > 12).sum()) for place in (0, 2))
    if day_first or month_first:
        return "day_first" if day_first >= month_first else "month_first"
    return "day_first" if len(parts) and (parts[1] == ".").all() else None


def parse(column: pd.Series, order: str | None) -> np.ndarray:
    """Reads [N] cleaned cells as days; NaN where one is no date. Times with no zone are UTC."""
    codes, uniques = pd.factorize(column.where(are_dates(column), ""))
    texts = pd.Series([_year_first(text, order) for text in uniques.tolist()], dtype="str")
    days = to_days(pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce"))
    rest = np.isnan(days) & ~texts.str.fullmatch(r"|[0-9-]+").to_numpy()
    # The general parser is slow, and would swap a month above 12 with the day: it comes second.
    days[rest] = to_days(pd.to_datetime(texts[rest], format="mixed", utc=True, errors="coerce"))
    return days[codes]


def to_days(times: pd.Series) -> np.ndarray:
    """Converts [N] times to float64 days since 1970; NaN where there is none."""
    naive = times.dt.tz_convert(None) if times.dt.tz is not None else times
    microseconds = naive.to_numpy().astype("datetime64[us]")
    return (microseconds - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def to_text(days: float) -> str:
    """Writes days since 1970 as an ISO date."""
    return str(np.datetime64(int(np.floor(days)), "D"))


def _year_first(text: str, order: str | None) -> str:
    match = re.fullmatch(_YEAR_LAST, text)
    if match is None:
        return text
    first, _, second, year, time = match.groups()
    day, month = (first, second) if order == "day_first" else (second, first)
    if len(year) == 2:  # The POSIX rule: 69 to 99 are in the 1900s.
        year = ("19" if int(year) >= 69 else "20") + year
    return f"{year}-{month:0>2}-{day:0>2}{time}" if int(month) <= 12 else ""
