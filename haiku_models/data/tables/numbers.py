"""Numbers as people write them: decimal commas, thousands separators, signs and units."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_PLAIN = r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|(?i:inf|infinity))"
_CURRENCY = "(?:[A-Z]{0,2}[$]|[€£¥₹]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|Rs\\.?)"
_DIGITS = r"(?:[0-9](?:[0-9.,' \u2019]*[0-9.])?|[.,][0-9]+)(?:[eEdD][+-]?[0-9]+)?"
# Only after a space may a unit hold digits or a second word: "50 m2" and "5 sq ft", but not "1O5".
_UNIT = r"(?<= )[^\W\d_][^\s()]{0,7}(?: [^\W\d_]{1,3})?|(?:°|[^\W\d_])[^\s\d()]{0,7}"
_DECORATED = re.compile(
    rf"(?P<open>\()?(?P<sign>[+\u2013-])? ?(?P<prefix>{_CURRENCY})? ?(?P<late_sign>-)?"
    rf"(?P<digits>{_DIGITS})(?:,-|(?P<trailing_sign>-))?"
    rf" ?(?P<suffix>%|{_CURRENCY}|{_UNIT})?(?(open)\))"
)
_SPREADSHEET_FORMS = (
    (re.compile(r"""^'(.*)$|^="(.*)"$"""), r"\1\2"),  # a number that was forced to be text
    (re.compile(rf"^({_CURRENCY}) ?\((.*)\)$"), r"(\1\2)"),  # accounting's negative
    (re.compile(rf"^({_CURRENCY}) ?-$"), r"\g<1>0"),  # accounting's zero
)
_MULTIPLES = {"%": 0.01, "k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "bn": 1e9}
# "1,234" and "1.234" can be read either way; "0,123", "1,5" and "1234,567" cannot.
_AMBIGUOUS = r"[^0-9.,]*[1-9][0-9]{0,2}[.,][0-9]{3}[^0-9.,]*"
CELLS_THAT_VOTE = 200
_CELLS_TO_TRY = 64


def _grammar(decimal: str, thousands: str) -> re.Pattern[str]:
    separator = rf"[{thousands}' \u2019]"
    whole = rf"(?:[0-9]*|[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{2,3}})*{separator}[0-9]{{3}})"
    return re.compile(rf"{whole}(?:[{decimal}][0-9]*)?(?:[eEdD][+-]?[0-9]+)?")


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}


class Numbers(NamedTuple):
    """A column read as numbers."""

    values: np.ndarray  # [N] float64; NaN where the text is no number
    unit: str  # the currency or unit that the cells carry, or ""
    bare: np.ndarray  # [N], the cells that carry none


def of_plain_column(text: pa.ChunkedArray, blanks: Sequence[str]) -> np.ndarray | None:
    """Returns [N] float64 if each cell is a number as programs write them, or one of `blanks`."""
    # Arrow rounds correctly, so that "1.8e1" and "18.0" are the same float; pandas' parser may not.
    # A failed cast is slow, so a few cells are tried first.
    if len(text) > _CELLS_TO_TRY**2 and _cast(text[:_CELLS_TO_TRY], blanks) is None:
        return None
    values = _cast(text, blanks)
    return None if values is None or values.null_count == len(values) else values.to_numpy()


def _cast(cells: pa.ChunkedArray, blanks: Sequence[str]) -> pa.ChunkedArray | None:
    with contextlib.suppress(pa.ArrowInvalid):
        return cells.cast(pa.float64())
    with contextlib.suppress(pa.ArrowInvalid):
        return pc.if_else(pc.is_in(cells, pa.array(blanks)), None, cells).cast(pa.float64())
    return None


def looks_like_number(text: str) -> bool:
    """Whether a cleaned cell is a number under some convention. Words as units do not count."""
    match = _DECORATED.fullmatch(text)
    if match is None:
        return re.fullmatch(_PLAIN, text) is not None
    return not _has_word(match) and any(
        grammar.fullmatch(match["digits"]) for grammar in _GRAMMARS.values()
    )


def decimal_votes(column: pd.Series, *, with_words: bool) -> dict[str, int]:
    """Counts the cells that make sense only with a decimal point, or only with a decimal comma.

    Cells such as "1.6 TDI" count only `with_words`.
    """
    marked = column[column.str.contains("[.,]")]
    votes = dict.fromkeys(_GRAMMARS, 0)
    for text in marked[~marked.str.fullmatch(_AMBIGUOUS)].head(CELLS_THAT_VOTE):
        match = _DECORATED.fullmatch(text)
        fits = [m for m, rule in _GRAMMARS.items() if match and rule.fullmatch(match["digits"])]
        if match and len(fits) == 1 and (with_words or not _has_word(match)):
            votes[fits[0]] += 1
    return votes


def majority_mark(votes: Iterable[dict[str, int]]) -> str | None:
    """Returns the decimal mark with the most votes, or None if there were none."""
    ballots = list(votes)
    totals = {mark: sum(ballot[mark] for ballot in ballots) for mark in _GRAMMARS}
    return max(totals, key=lambda mark: totals[mark]) if any(totals.values()) else None


def is_ambiguous(column: pd.Series) -> pd.Series:
    """Marks cells such as "1,234", whose value depends on the decimal mark."""
    return column.str.fullmatch(_AMBIGUOUS)


def is_word(unit: str) -> bool:
    """Whether a number's unit is letters, so that the cell may be a name like "2Story"."""
    return unit[:1].isalpha() and not re.fullmatch(_CURRENCY, unit)


def is_unit(suffix: str) -> bool:
    """Whether a number followed by `suffix` is read with a unit, other than a currency."""
    unit = _parse_decorated(f"1{suffix}", ".")[1]
    return bool(unit) and not re.fullmatch(_CURRENCY, unit)


def multiple_of(unit: str) -> float:
    """Returns 0.01 for "%", 1000 for "k" or "$k", and so on; 1 for a unit that does not scale."""
    return _MULTIPLES.get(re.sub(f"^{_CURRENCY}", "", unit), 1.0)


def parse(
    column: pd.Series, decimal: str, unit: str | None = None, counts: np.ndarray | None = None
) -> Numbers:
    """Reads cleaned text as numbers.

    Args:
      column: [N] text.
      decimal: "." or ",".
      unit: the only unit that cells may carry. By default, the unit that most cells carry, so
        that a lone "12kg" or "1O" among plain numbers is unreadable.
      counts: [N], how many cells each text stands for.
    """
    swapped = column if decimal == "." else column.str.replace(".", "_").str.replace(",", ".")
    plain = swapped.str.fullmatch(_PLAIN).to_numpy()
    values = np.full(len(column), np.nan)
    values[plain] = pa.array(swapped[plain]).cast(pa.float64()).to_numpy()

    rest = ~plain & column.str.contains("[0-9-]").to_numpy()
    codes, texts = pd.factorize(column[rest])
    parsed = [_parse_decorated(text, decimal) for text in texts.tolist()]
    decorated = np.array([value for value, _ in parsed], np.float64)[codes]
    units = np.full(len(column), "", object)
    units[rest] = np.array([found for _, found in parsed], object)[codes]
    values[rest] = decorated
    if unit is None:
        weights = np.ones(len(column)) if counts is None else counts
        unit = _common_unit(units, weights * ~np.isnan(values))
    elif not unit:  # A currency sign may appear on numbers that had none: it is a cell's format.
        signs = [found for _, found in parsed if re.fullmatch(_CURRENCY, found)]
        units[np.isin(units, list(set(signs)))] = ""
    values[(units != "") & (units != unit)] = np.nan
    return Numbers(values, unit, units == "")


def _has_word(match: re.Match[str]) -> bool:
    return (match["suffix"] or "")[:1].isalpha()


def _parse_decorated(text: str, decimal: str) -> tuple[float, str]:
    for form, usual in _SPREADSHEET_FORMS:
        text = form.sub(usual, text)
    match = _DECORATED.fullmatch(text)
    if match is None or not _GRAMMARS[decimal].fullmatch(match["digits"]):
        return np.nan, ""
    signs = [match[part] for part in ("open", "sign", "late_sign", "trailing_sign") if match[part]]
    if len(signs) > 1:
        return np.nan, ""
    digits = re.sub(rf"[^0-9{decimal}eEdD+-]", "", match["digits"]).replace(",", ".")
    value = float(digits.lower().replace("d", "e"))
    unit = (match["prefix"] or "") + re.sub(r"(?<=[a-z]{3})s$", "", match["suffix"] or "")  # years
    return value if signs in ([], ["+"]) else -value, unit


def _common_unit(units: np.ndarray, weights: np.ndarray) -> str:
    has_unit = units != ""
    if not has_unit.any():
        return ""
    totals = pd.Series(weights[has_unit]).groupby(units[has_unit]).sum()
    is_most = 2 * totals.max() > weights.sum()
    return totals.idxmax() if is_most or re.fullmatch(_CURRENCY, totals.idxmax()) else ""
