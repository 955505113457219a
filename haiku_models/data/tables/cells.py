"""Tidying the text of cells, and telling which of them mean "no value"."""

import re
import unicodedata
from collections.abc import Sequence

import pandas as pd

_NO_VALUE = ("", "na", "n/a", "n.a.", "n.a", "nan", "-nan", "<na>", "nat", "null", "\\n", "?")
_SPREADSHEET_ERRORS = (
    *("#n/a", "#na", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"),
    *("#nv", "#wert!", "#zahl!", "#bezug!", "#valeur!"),
)
MISSING = frozenset({*_NO_VALUE, *_SPREADSHEET_ERRORS, "missing", "(null)", "(blank)"})
"""Spellings of "missing" in any column, in lower case."""

MISSING_UNLESS_CLASS = frozenset(
    {"none", "nil", "unknown", "n.d.", "-", "--", "---", "\u2013", "\u2014", ".", "..", "..."}
)
"""Spellings of "missing" that can also be the name of a class, as in none, mild and severe."""

NAMES = frozenset({"Na", "Nan", "Nat"})
"""Sodium and two first names. They mean "missing" only among numbers or dates."""

_IN_EXPORTS = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "?", "#N/A", "\\N")
_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1f\x7f-\x9f\u200b\u200e\u200f\ufeff]")
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x2212: ord("-")}
_NEEDS_WORK = r"[^\x20-\x7e]|  "


def is_text(column: pd.Series) -> bool:
    """Whether a column holds text, as opposed to numbers or times."""
    return column.dtype.kind == "O"


def as_text(column: pd.Series) -> pd.Series:
    """Writes [N] values of any type as text, with "" for a gap."""
    return column.astype("str").mask(column.isna(), "")  # Before pandas 3, a gap becomes "nan".


def clean_text(text: str) -> str:
    """Removes invisible differences: spacing, control codes, full-width forms, split accents.

    NFKC would do most of this, but it also turns "10²" into "102".
    """
    if text.isascii() and text.isprintable() and " " not in text:
        return text
    visible = _INVISIBLE.sub("", unicodedata.normalize("NFC", text))
    return " ".join(visible.translate(_TO_ASCII).split())


def clean(column: pd.Series) -> pd.Series:
    """`clean_text` for a whole column, at array speed for plain ASCII."""
    column = column.str.strip()
    unusual = column.str.contains(_NEEDS_WORK)
    if not unusual.any():
        return column
    originals = column[unusual]
    cleaned = {text: clean_text(text) for text in originals.unique()}
    return column.mask(unusual, originals.map(cleaned))


def standard_missing(fewer: Sequence[str]) -> list[str]:
    """What programs write for a missing number, except the spellings in `fewer`."""
    removed = {clean_text(word).lower() for word in fewer if word}
    return [word for word in _IN_EXPORTS if word.lower() not in removed]


def is_missing(
    column: pd.Series, more: Sequence[str], fewer: Sequence[str], *, classes: bool
) -> pd.Series:
    """Marks a cleaned column's missing cells. `more` and `fewer` adjust the usual spellings."""
    added = {clean_text(word).lower() for word in more}
    removed = {clean_text(word).lower() for word in fewer}
    usual = MISSING if classes else MISSING | MISSING_UNLESS_CLASS
    return column.str.lower().isin(list((usual - removed) | added | {""}))


def is_missing_text(text: str) -> bool:
    """Whether one cleaned cell holds no value."""
    return text.lower() in MISSING or text.lower() in MISSING_UNLESS_CLASS


def quoted(text: str) -> str:
    """Quotes user's text for a message: short, and with control codes escaped."""
    return repr(text if len(text) <= 40 else text[:37] + "...")
