"""Quarters, months and weeks, each read as its first day."""

import datetime
import re

MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]{0,6}\.?"
_MONTH_NAMES = "jan feb mar apr may jun jul aug sep oct nov dec"
_MONTHS_IN = {"q": 3, "h": 6, "s": 6}  # a quarter, a half or a semester

_YEAR = r"(?P<year>(?:1[6-9]|2[01])[0-9]{2})"
_GAP = r"[-/:._ ]?"
_DAY = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
_FORMS = (
    rf"{_YEAR}{_GAP}(?P<part>[Qq][1-4]|[HS][12])",
    rf"(?P<part>[Qq][1-4]|[HS][12]|[1-4]Q|[12]H),?{_GAP}{_YEAR}",
    rf"{_YEAR}(?:{_GAP}[Mm]0?|/0?|-)(?P<month>1[0-2]|[1-9])",
    rf"(?P<month>0[1-9]|1[0-2])[-/.]{_YEAR}",
    rf"(?P<month>[1-9])/{_YEAR}",
    rf"{_YEAR}{_GAP}(?P<name>{MONTH})",
    rf"{_YEAR}{_GAP}[Ww](?P<week>[0-5]?[0-9])(?:-?(?P<weekday>[1-7]))?",
    rf"(?P<start>{_DAY})/{_DAY}",  # as pandas writes a week
)
ANY = re.sub(r"\?P<\w+>", "?:", "|".join(_FORMS))
"""A pattern for every form."""


def first_day(text: str) -> str | None:
    """Returns a period's first day in ISO's form, "" for an impossible week, or else None."""
    match = next(filter(None, (re.fullmatch(form, text) for form in _FORMS)), None)
    if match is None:
        return None
    found = match.groupdict()
    if "start" in found:
        return found["start"]
    if "week" in found:
        calendar = int(found["year"]), int(found["week"]), int(found["weekday"] or 1)
        try:
            return str(datetime.date.fromisocalendar(*calendar))
        except ValueError:
            return ""
    if "part" in found:
        number, letter = sorted(found["part"].lower())
        month = 1 + (int(number) - 1) * _MONTHS_IN[letter]
    elif "name" in found:
        month = 1 + _MONTH_NAMES.split().index(found["name"][:3].lower())
    else:
        month = int(found["month"])
    return f"{found['year']}-{month:02}-01"
