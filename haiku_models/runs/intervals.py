"""Estimates from a few seeds or folds, with 95% intervals.

Axes: S seeds or folds, X points of a curve.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy  # It imports `special` at the first use.

_RESAMPLES = 2000


class Estimate(NamedTuple):
    """Numbers, or arrays [X]. From a single value, the bounds are NaN."""

    value: Any
    lower: Any
    upper: Any


def mean(values: Any, *, are_folds: bool = False) -> Estimate:
    """The mean of values [S, ...], with Student's interval.

    Folds share most of their training rows, so theirs is widened after Nadeau and Bengio (2003).
    """
    values = np.asarray(values, float)
    if (count := len(values)) == 1:
        return Estimate(values[0], values[0] * np.nan, values[0] * np.nan)
    variance = values.var(axis=0, ddof=1) * (1 / count + are_folds / (count - 1))
    return _student(values.mean(axis=0), variance, count - 1)


def difference(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """The first mean less the second, with Welch's interval. Each needs two values or more."""
    parts, sizes = np.array([(np.var(x, ddof=1) / len(x), len(x)) for x in (first, second)]).T
    freedom = parts.sum() ** 2 / (parts**2 / (sizes - 1)).sum() if parts.any() else 1
    return _student(np.mean(first) - np.mean(second), parts.sum(), freedom)


def interquartile_mean(values: Any, less: Any = None) -> Estimate:
    """The mean of the middle half of values [S, ...], or a difference of two such means.

    The interval is a percentile bootstrap (Agarwal et al. 2021), and is too narrow for few seeds.
    """
    rng, value, draws = np.random.default_rng(0), 0.0, 0.0
    groups = [np.asarray(own, float) for own in (values, less) if own is not None]
    for sign, own in zip((1, -1), groups, strict=False):
        value += sign * _middle(own)
        draws += sign * _middle(own[rng.integers(len(own), size=(len(own), _RESAMPLES))])
    if min(map(len, groups)) == 1:
        return Estimate(value, value * np.nan, value * np.nan)
    return Estimate(value, *np.quantile(draws, [0.025, 0.975], axis=0))


def over_rows(statistic: Callable[[np.ndarray], float], count: int) -> Estimate:
    """A statistic of `count` rows, given by index, with a percentile bootstrap over them."""
    rng, resamples = np.random.default_rng(0), int(np.clip(2e7 / count, 200, _RESAMPLES))
    draws = [statistic(rng.integers(count, size=count)) for _ in range(resamples)]
    return Estimate(statistic(np.arange(count)), *np.quantile(draws, [0.025, 0.975]))


def of_metrics(each: Sequence[Mapping[str, Any]], *, are_folds: bool = False) -> dict[str, Any]:
    """For result.json: the bounds of each metric that all of several seeds or folds have."""
    names = [name for name in each[0] if all(own.get(name) is not None for own in each)]
    with np.errstate(invalid="ignore"):
        found = {name: mean([own[name] for own in each], are_folds=are_folds) for name in names}
    return {name: [float(own.lower), float(own.upper)] for name, own in found.items()}


def _student(centre: Any, variance: Any, freedom: float) -> Estimate:
    reach = scipy.special.stdtrit(freedom, 0.975) * np.sqrt(variance)
    return Estimate(centre, centre - reach, centre + reach)


def _middle(values: np.ndarray) -> Any:
    cut = len(values) // 4
    return np.sort(values, axis=0)[cut : len(values) - cut].mean(axis=0)
