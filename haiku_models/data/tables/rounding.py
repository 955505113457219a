"""Telling numbers that differ from numbers that were only rounded differently."""

import numpy as np

_DOUBLE_ULPS = 8  # A sum of a few terms may be off by this many.
_SINGLE_ULPS = 2


def are_equal(low: float, high: float) -> bool:
    """Whether two numbers differ in their last bits at most, as float64 or as float32."""
    if low == high:
        return True
    if low % 1 == 0 and high % 1 == 0:  # Whole numbers are exact.
        return False
    size = max(abs(low), abs(high))
    if high - low <= _DOUBLE_ULPS * np.spacing(size):
        return True
    return _is_float32(low) and _is_float32(high) and high - low <= _SINGLE_ULPS * size * 2.0**-23


def is_constant(values: np.ndarray) -> bool:
    """Whether [N] numbers, none of them NaN, are all equal but for rounding."""
    low, high = float(values.min()), float(values.max())
    return are_equal(low, high) and len(np.unique(values)) <= 2 * _DOUBLE_ULPS


def are_whole(values: np.ndarray) -> bool:
    """Whether [N] numbers, of which some may be NaN, have no fractions."""
    return not (np.floor(values) < values).any()


def _is_float32(value: float) -> bool:
    """Whether `value` is exactly a float32, or a float32 as printed."""
    with np.errstate(over="ignore"):
        single = np.float32(value)
    return value in (float(single), float(str(single)))
