"""What a workbook's number format shows, where that says more than the stored number.

The codes are those of ECMA-376, part 1, section 18.8.31. No digit is rounded away.
"""

import decimal
import functools
import re
from typing import NamedTuple

from haiku_models.data.tables import numbers

_LAYOUT = r"\[[^\]]*\]|[_*]."  # a colour, a condition, a currency, or padding
_TOKEN = re.compile(rf'{_LAYOUT}|"[^"]*"|\\.|.')
_PLACEHOLDERS = ("0", "#", "?")


class _Format(NamedTuple):
    power: int  # of ten, by which the stored number is multiplied
    unit: str
    least_digits: int  # of a code that is padded with zeros; else 0


def shown(value: float, code: str) -> str | None:
    """Returns a text such as "35%", "60 kg" or "007"; None if the format only adorns the number."""
    power, unit, least_digits = _parsed(code)
    if not (power or unit or least_digits):
        return None
    stored = decimal.Decimal(f"{value:.15g}")  # A workbook keeps 15 digits.
    digits = f"{stored.scaleb(power).normalize():f}"
    return digits.zfill(least_digits) + unit


@functools.cache
def _parsed(code: str) -> _Format:
    """Reads the section for positive numbers. The others differ in sign and colour."""
    tokens = [token for token in _TOKEN.findall(code) if not re.fullmatch(_LAYOUT, token)]
    tokens = tokens[: [*tokens, ";"].index(";")]
    places = [index for index, token in enumerate(tokens) if token in _PLACEHOLDERS]
    if not places:
        return _Format(0, "", 0)
    after = tokens[places[-1] + 1 :]
    thousands = next(index for index, token in enumerate([*after, ""]) if token != ",")
    unit = "".join(token.strip('"').removeprefix("\\") for token in after[thousands:]).rstrip()
    unit = "%" if "%" in tokens else unit
    is_padded = len(tokens) > 1 and set(tokens) == {"0"}
    return _Format(
        2 * tokens.count("%") - 3 * thousands,
        unit if numbers.is_unit(unit) else "",
        len(tokens) if is_padded else 0,
    )
