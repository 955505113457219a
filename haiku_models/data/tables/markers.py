"""Numbers that stand for "no value", such as -999, told from a column's real values.

A marker has one of the customary forms, lies at an end of the column, and is cut off from the other
values. Zero never is a marker, and neither is a cap that the other values reach up to.
"""

import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

USUAL = (-99.0, -999.0, -9999.0, -99999.0)
"""Markers that new rows may bring, although training had none."""

# Repeated nines, well logs' -999.25, and the ends of the integer types.
_SELDOM_REAL = re.compile(
    r"-?(9{2,8}(\.9+)?|9{2,4}[678]|8{3,6}|7{3,6})|-999\.25"
    r"|-?(3276[78]|214748364[78])|65535|4294967295"
)
# These are often real, as a lost stake or a basement is.
_ROUND = re.compile(r"-[19]|-[1-9]0{2,4}")
_FILL_VALUE = 1e30  # netCDF and GIS rasters fill gaps with numbers beyond this.
_FAR = 3  # widths of the real values' range
_NEIGHBOURS = 5
_MANY_VALUES = 20
_MOST_UNSHARED = 1 / 3


def find(
    values: np.ndarray, is_shared: Callable[[float], bool], *, is_target: bool = False
) -> list[float]:
    """Returns the markers among a column's [N] numbers, in which a known gap is NaN.

    `is_shared` says whether another column of the table also ends in a number. A target's gap
    costs its row, so there a round number that no other column shares must lie far away.
    """
    present = values[np.isfinite(values)]
    if not len(present) or not (
        _looks_like_marker(present.min()) or _looks_like_marker(present.max())
    ):
        return []
    distinct, counts = np.unique(present, return_counts=True)
    plain = (index for index in range(len(distinct)) if not _looks_like_marker(distinct[index]))
    first = next(plain, None)
    if first is None:
        return []
    last = next(i for i in reversed(range(len(distinct))) if not _looks_like_marker(distinct[i]))
    found = []
    # From the inside outwards, so that the -1 of -100, -1, 0, 1 counts as real when -100 is judged.
    for index in (*reversed(range(first)), *range(last + 1, len(distinct))):
        value = float(distinct[index])
        inwards = slice(None, None, 1 if index < first else -1)
        real = distinct[first : last + 1][inwards], counts[first : last + 1][inwards]
        is_near = abs(real[0][0] - value) <= _FAR * np.ptp(real[0])
        is_rare = counts[index] <= _MOST_UNSHARED * len(present)
        is_credible = _is_seldom_real(value) or (is_rare and not (is_target and is_near))
        if _is_cut_off(value, counts[index], *real) and (is_credible or is_shared(value)):
            found.append(value)
        else:
            first, last = min(first, index), max(last, index)
    return found


def beyond(candidates: Iterable[float], low: float, high: float) -> list[float]:
    """Returns the markers that cannot be real in a column that ran from `low` to `high`."""
    margin = _FAR * (high - low)
    return [
        marker
        for marker in sorted(set(candidates))
        if (marker <= max(USUAL) and low >= 0)
        or (abs(marker) >= -max(USUAL) and not low - margin <= marker <= high + margin)
    ]


def are_among(values: np.ndarray, markers: Sequence[float]) -> np.ndarray:
    """Marks the [N] numbers that equal a marker, in float64 or in float32."""
    return np.isin(values, in_any_precision(markers))


def in_any_precision(markers: Sequence[float]) -> list[float]:
    """Adds what the markers become in float32, and when that is printed."""
    with np.errstate(over="ignore"):
        singles = np.array(markers, np.float32)
    printed = [float(str(single)) for single in singles]
    return list(dict.fromkeys([*markers, *singles.tolist(), *printed]))


def _is_cut_off(value: float, count: int, real: np.ndarray, counts: np.ndarray) -> bool:
    """`real` [K] and their `counts` [K] begin with the value that is nearest to `value`."""
    if len(real) < 2:
        return False
    gap = abs(real[0] - value)
    width = abs(real[-1] - real[0])
    steps = np.abs(np.diff(real[: _NEIGHBOURS + 1]))
    has_wrong_sign = value < 0 <= real[0]
    is_far = gap > _FAR * width
    if not _is_seldom_real(value):
        has_many = len(real) > _MANY_VALUES
        if is_far and abs(value) >= 100 and (has_many or has_wrong_sign):
            return count > 1
        is_apart = len(real) > 3 and gap >= 2 * steps.max()
        # The commonest neighbour is passed over, as it may be a pile of zeros.
        is_piled_up = has_many and count >= 3 * np.sort(counts[:_NEIGHBOURS])[-2]
        return has_wrong_sign and count > 2 and (is_apart or is_piled_up)
    if has_wrong_sign:
        return True
    are_prices = np.mean(np.floor(real) % 10 == 9) > 0.5  # 19, 29, 49 and then 199
    may_be_an_outlier = count == 1 and (abs(value) < 999 or len(real) <= _NEIGHBOURS)
    if are_prices or may_be_an_outlier:
        return False
    ends_abruptly = gap > width / 2 and gap > 25 * steps.mean()
    return is_far or (count > 1 and ends_abruptly)


def _looks_like_marker(value: float) -> bool:
    return _is_seldom_real(value) or _ROUND.fullmatch(_digits(value)) is not None


def _is_seldom_real(value: float) -> bool:
    return abs(value) >= _FILL_VALUE or _SELDOM_REAL.fullmatch(_digits(value)) is not None


def _digits(value: float) -> str:
    """Whole numbers are exact. Any other is rounded, as float32 holds -999.9 only nearly."""
    return f"{value:.0f}" if value % 1 == 0 else f"{value:.7g}"
