"""Estimates from a few seeds or folds, with 95% intervals.

Axes: S seeds or folds, X points of a curve.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy  # It imports `special` and `stats` at their first use.

_RESAMPLES = 2000


class Estimate(NamedTuple):
    """Numbers, or arrays [X]. From a single value, the bounds are NaN."""

    value: Any
    lower: Any
    upper: Any


def mean(values: Any, *, are_folds: bool = False) -> Estimate:
    """The mean of values [S, ...], with Student's interval.

    Folds share most of their training rows, so their interval is wider (Nadeau and Bengio 2003).
    """
    values = np.asarray(values, float)
    if (count := len(values)) == 1:
        return Estimate(values[0], values[0] * np.nan, values[0] * np.nan)
    overlap = 1 / (count - 1) if are_folds else 0
    variance = values.var(axis=0, ddof=1) * (1 / count + overlap)
    half_width = scipy.special.stdtrit(count - 1, 0.975) * np.sqrt(variance)
    centre = values.mean(axis=0)
    return Estimate(centre, centre - half_width, centre + half_width)


def difference(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """The first mean less the second, with Welch's interval. Each needs two values or more."""
    gap = float(np.mean(first) - np.mean(second))
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # for equal values
        bounds = scipy.stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    return Estimate(gap, *np.nan_to_num(bounds, nan=gap))


def interquartile_mean(values: Any, less: Any = None) -> Estimate:
    """The mean of the middle half of values [S, ...], or a difference of two such means.

    The interval is a percentile bootstrap (Agarwal et al. 2021), and is too narrow for few seeds.
    """

    def statistic(*samples: np.ndarray, axis: int = 0) -> Any:
        first, *second = (scipy.stats.trim_mean(sample, 0.25, axis) for sample in samples)
        return first - sum(second)

    groups = [np.asarray(group, float) for group in (values, less) if group is not None]
    return _bootstrap(groups, statistic, _RESAMPLES)


def over_rows(statistic: Callable[[np.ndarray], float], count: int) -> Estimate:
    """A statistic of `count` rows, given by index, with a percentile bootstrap over them."""
    resamples = int(np.clip(2e7 / count, 200, _RESAMPLES))
    return _bootstrap([np.arange(count)], statistic, resamples)


def of_metrics(runs: Sequence[Mapping[str, Any]], *, are_folds: bool = False) -> dict[str, Any]:
    """For result.json: the bounds of each metric that all of several seeds or folds have."""
    names = [name for name in runs[0] if all(run.get(name) is not None for run in runs)]
    with np.errstate(invalid="ignore"):
        means = {name: mean([run[name] for run in runs], are_folds=are_folds) for name in names}
    return {name: [float(found.lower), float(found.upper)] for name, found in means.items()}


def _bootstrap(groups: list[np.ndarray], statistic: Callable[..., Any], resamples: int) -> Estimate:
    value = statistic(*groups)
    if min(map(len, groups)) == 1:
        return Estimate(value, value * np.nan, value * np.nan)
    options = {"n_resamples": resamples, "batch": 100, "method": "percentile", "rng": 0}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # for a curve's gaps
        return Estimate(
            value, *scipy.stats.bootstrap(groups, statistic, **options).confidence_interval
        )
