"""Dates and times as people write them, read as days since 1970."""

import re

import numpy as np
import pandas as pd

from haiku_models.data.tables import periods
from haiku_models.data.tables.options import DATE_ORDERS

_SERIAL_RANGE = (20_000, 80_000)  # A spreadsheet's numbers for the years 1954 to 2119.
_SERIAL_OF_1970 = 25_569
_COMPACT_RANGE = (1900_01_01, 2100_12_31)
_DAYS_TO_THE_END_OF_9999 = 2_932_896
_DAYS_IN_400_YEARS = 146_097
_MILLISECONDS_A_DAY = 86_400_000
_MILLISECONDS_RANGE = (1e11, 4.2e12)  # from 1973, or before 1967, to 2103

_TIME = r"(?:[T ,]+[0-9]{1,2}:[0-9]{2}.*)?"
_MONTH = periods.MONTH
_ISO = r"[0-9]{4}-(?:0[1-9]|1[0-2])-[0-3][0-9]"  # in any year, such as 0001 or 4712
_YEAR_FIRST = (
    rf"(?:[129][0-9]{{3}}[-/.][0-9]{{1,2}}[-/.][0-9]{{1,2}}|{_ISO}){_TIME}|[12][0-9]{{3}}-[01][0-9]"
)
_YEAR_LAST = rf"([0-9]{{1,2}})([-/.]) ?([0-9]{{1,2}})[-/.] ?([0-9]{{4}}|[0-9]{{2}})({_TIME})"
_NAMED = (
    rf"(?:[A-Za-z]{{3,9}},? )?(?:[0-9]{{1,2}}\.?[ -]?{_MONTH},?[ -]?[0-9]{{2,4}}"
    rf"|{_MONTH} [0-9]{{1,2}},? [0-9]{{4}}|{_MONTH}[ -][0-9]{{4}}){_TIME}"
)
_BASIC = r"[12][0-9]{3}[01][0-9][0-3][0-9]T[0-9]{4,6}(?:Z|[+-][0-9]{2,4})?"  # 20141013T000000
_ZONE = r"([0-9]{2}:?[0-9]{2}(?:\.[0-9]+)?(?: ?[AaPp][Mm])?) ?(?:Z|UTC|GMT)?(?:[+-][0-9:]{1,8})?$"
_ANY = f"(?:{_BASIC}|{_YEAR_FIRST}|{_YEAR_LAST}|{periods.ANY}|{_NAMED})"
_SHORT_YEAR = (
    rf"^([0-9]{{1,2}}(?:[-/.] ?[0-9]{{1,2}}[-/.] ?|\.?[ -]?{_MONTH},?[ -]?))([0-9]{{2}})({_TIME})$"
)
_USUAL_FORMS = ("%Y-%m-%d %I:%M:%S %p", "%Y-%m-%d %I:%M %p", "%d %b %Y %H:%M", "%d %b %Y %H:%M:%S")


def looks_like_date(text: str) -> bool:
    """Whether a cleaned cell has the form of a date."""
    return re.fullmatch(_ANY, text) is not None


def has_zone(text: str) -> bool:
    """Whether a cell's time ends in Z, UTC, GMT or an offset."""
    zone = re.search(_ZONE, text.strip())
    return zone is not None and zone.end(1) < zone.end()


def are_dates(column: pd.Series) -> pd.Series:
    """Marks the cleaned cells that have the form of a date."""
    return column.str.fullmatch(_ANY)


def are_surely_dates(column: pd.Series) -> bool:
    """Whether cells of a date's form are not look-alikes, such as 1.2.10 or 4-4-20."""
    is_short = has_short_year(column) & needs_order(column)
    is_padded = column.str.fullmatch(r"[0-9]{2}\W[0-9]{2}\W.*|.*/.*")
    if (is_short & ~is_padded).any():
        return False
    return any(not np.isnan(parse(column, order)).any() for order in DATE_ORDERS)


def separators(column: pd.Series) -> str:
    """The signs between day and month in cells that need an order."""
    return "".join(sign for sign in "-/." if column.str.match(f"[0-9]+[{sign}]").any())


def needs_order(column: pd.Series) -> pd.Series:
    """Marks cells such as "01/02/2024", in which either number could be the day."""
    return column.str.fullmatch(_YEAR_LAST)


def has_short_year(column: pd.Series) -> pd.Series:
    """Marks dates whose year has two digits."""
    return column.str.fullmatch(_SHORT_YEAR)


def evident_order(column: pd.Series) -> str | None:
    """Returns the order that a number above 12 gives away, or that dots imply; else None."""
    parts = column[needs_order(column)].drop_duplicates().str.extract(_YEAR_LAST)
    if (parts[1] == "-").all() and (parts[3].astype(int) <= 31).all():
        return None  # 22-07-03 may also have the year first.
    day_first, month_first = (int((parts[place].astype(int) > 12).sum()) for place in (0, 2))
    if day_first or month_first:
        return "day_first" if day_first >= month_first else "month_first"
    return "day_first" if len(parts) and (parts[1] == ".").all() else None


def parse(column: pd.Series, order: str | None, *, in_utc: bool = False) -> np.ndarray:
    """Reads [N] cleaned cells as days; NaN for other cells. Zones apply only `in_utc`."""
    texts = column.where(are_dates(column), "").reset_index(drop=True)
    is_iso = texts.str.fullmatch(r"[0-9]{4}-[0-9]{2}[0-9T :.Z+-]*|")
    texts[~is_iso] = [_year_first(text, order) for text in texts[~is_iso].tolist()]
    if not in_utc:
        has_time = texts.str.contains(":|[0-9]T[0-9]")
        texts = texts.mask(has_time, texts.str.replace(_ZONE, r"\1", regex=True))
    days = _parse_year_first(texts)
    rest = np.flatnonzero(np.isnan(days) & (texts != "").to_numpy())
    if len(rest):  # pandas may count nanoseconds, which reach only from 1677 to 2262.
        moved, cycles = zip(*map(_moved_near_2000, texts.iloc[rest]), strict=True)
        days[rest] = _parse_year_first(pd.Series(moved, dtype="str"))
        days[rest] += _DAYS_IN_400_YEARS * np.array(cycles)
    return days


def _moved_near_2000(text: str) -> tuple[str, int]:
    """The calendar repeats every 400 years. Returns the date, and by how many cycles it moved."""
    year = re.search("[0-9]{4}", text)
    if year is None:
        return text, 0
    cycles = (int(year[0]) - 1800) // 400
    return text.replace(year[0], str(int(year[0]) - 400 * cycles), 1), cycles


def _parse_year_first(texts: pd.Series) -> np.ndarray:
    days = to_days(pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce"))
    # A zone's name is ambiguous, and pandas 2 would drop the name in silence.
    has_zone_name = texts.str.contains(" [A-Z]{2,5}$") & ~texts.str.contains("(?:[AP]M|UTC|GMT)$")
    has_more = ~(texts.str.fullmatch(r"|[0-9-]+") | has_zone_name).to_numpy()
    # The general parser comes last: it is slow, and would swap a month above 12 with the day.
    for form in (*_USUAL_FORMS, "mixed"):
        rest = np.isnan(days) & has_more
        if rest.any():
            times = pd.to_datetime(texts[rest], format=form, utc=True, errors="coerce")
            days[rest] = to_days(times)
    return days


def from_numbers(numbers: np.ndarray) -> np.ndarray:
    """Reads [N] numbers as days, by whichever of the three forms below fits each; else NaN."""
    days = np.fmin(from_compact(numbers), from_serial(numbers))
    return np.fmin(days, from_milliseconds(numbers))


def from_compact(numbers: np.ndarray) -> np.ndarray:
    """Reads [N] numbers like 20240131 as days; NaN for other numbers."""
    fits = (_COMPACT_RANGE[0] <= numbers) & (numbers <= _COMPACT_RANGE[1])
    fits &= numbers == np.floor(numbers)
    days = np.full(len(numbers), np.nan)
    if fits.any():
        texts = pd.Series(numbers[fits].astype(np.int64)).astype("str")
        days[fits] = to_days(pd.to_datetime(texts, format="%Y%m%d", errors="coerce"))
    days[numbers == 9999_12_31] = _DAYS_TO_THE_END_OF_9999  # Databases write this for "no end".
    return days


def from_milliseconds(numbers: np.ndarray) -> np.ndarray:
    """Reads [N] counts of milliseconds since 1970, as pandas writes to JSON; NaN for others."""
    size = np.abs(numbers)
    least, most = _MILLISECONDS_RANGE
    fits = ((size >= least) | are_midnights(numbers)) & (size < most)
    return np.where(fits, numbers / _MILLISECONDS_A_DAY, np.nan)


def are_midnights(milliseconds: np.ndarray) -> np.ndarray:
    """Marks the [N] counts that are whole days."""
    days = milliseconds / _MILLISECONDS_A_DAY
    return days == np.floor(days)


def from_serial(numbers: np.ndarray) -> np.ndarray:
    """Reads [N] of a spreadsheet's serial dates as days; NaN if out of range."""
    in_range = (_SERIAL_RANGE[0] <= numbers) & (numbers < _SERIAL_RANGE[1])
    return np.where(in_range, numbers - _SERIAL_OF_1970, np.nan)


def to_days(times: pd.Series, *, in_utc: bool = False) -> np.ndarray:
    """Converts [N] times to float64 days since 1970; NaN where there is none."""
    if in_utc and times.dt.tz is not None:
        times = times.dt.tz_convert("UTC")
    naive = times.dt.tz_localize(None)
    microseconds = naive.to_numpy().astype("datetime64[us]")
    return (microseconds - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def to_text(days: float) -> str:
    """Writes days since 1970 as an ISO date."""
    return str(np.datetime64(int(np.floor(days)), "D"))


def _year_first(text: str, order: str | None) -> str:
    """Rewrites a period, or a date of numbers in this `order`, as ISO does. Expands short years."""
    text = re.sub(r" ?(?:GMT|UTC)(?=[+-])", "", text)  # dateutil would turn GMT+1 into GMT-1.
    if (match := re.fullmatch(_YEAR_LAST, text)) is None:
        if (day := periods.first_day(text)) is not None:
            return day
        return re.sub(_SHORT_YEAR, lambda short: short[1] + _full_year(short[2]) + short[3], text)
    first, _, second, third, time = match.groups()
    year, month, day = {
        "day_first": (third, second, first),
        "year_first": (first, second, third),
    }.get(order or "", (third, first, second))
    return f"{_full_year(year)}-{month:0>2}-{day:0>2}{time}" if int(month) <= 12 else ""


def _full_year(year: str) -> str:
    """Expands a two-digit year by the POSIX rule, which, unlike dateutil's, is fixed."""
    return year if len(year) == 4 else f"{19 if int(year) >= 69 else 20}{year:0>2}"
