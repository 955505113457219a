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

    The interval is Yuen's (1974). A bootstrap's would be far too narrow for a few seeds.
    """
    groups = [np.asarray(group, float) for group in (values, less) if group is not None]
    first, *second = (scipy.stats.trim_mean(group, 0.25, axis=0) for group in groups)
    centre = first - sum(second)
    if min(map(len, groups)) == 1:
        return Estimate(centre, centre * np.nan, centre * np.nan)
    variances, freedoms = zip(*map(_trimmed_variance, groups), strict=True)
    variance = sum(variances)
    with np.errstate(invalid="ignore"):  # for equal values
        freedom = variance**2 / sum(v**2 / f for v, f in zip(variances, freedoms, strict=True))
    half_width = scipy.special.stdtrit(np.nan_to_num(freedom, nan=1), 0.975) * np.sqrt(variance)
    return Estimate(centre, centre - half_width, centre + half_width)


def over_rows(statistic: Callable[[np.ndarray], float], count: int) -> Estimate:
    """A statistic of `count` rows, given by index, with a percentile bootstrap over them."""
    resamples = int(np.clip(2e7 / count, 200, _RESAMPLES))
    rows = np.arange(count)
    value = statistic(rows)
    if count == 1:
        return Estimate(value, np.nan, np.nan)
    options = {"n_resamples": resamples, "batch": 100, "method": "percentile"}
    options["random_state"] = np.random.default_rng(0)  # SciPy 1.14 has no `rng`.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # for equal values
        return Estimate(
            value, *scipy.stats.bootstrap([rows], statistic, **options).confidence_interval
        )


def of_metrics(runs: Sequence[Mapping[str, Any]], *, are_folds: bool = False) -> dict[str, Any]:
    """For result.json: the bounds of each metric that all of several seeds or folds have."""
    names = [name for name in runs[0] if all(run.get(name) is not None for run in runs)]
    with np.errstate(invalid="ignore"):
        means = {name: mean([run[name] for run in runs], are_folds=are_folds) for name in names}
    return {name: [float(found.lower), float(found.upper)] for name, found in means.items()}


def _trimmed_variance(values: np.ndarray) -> tuple[Any, int]:
    """The variance of the interquartile mean of values [S, ...], and its degrees of freedom."""
    ordered = np.sort(values, axis=0)
    cut = len(values) // 4
    kept = len(values) - 2 * cut
    winsorized = np.clip(values, ordered[cut], ordered[-1 - cut])
    return winsorized.var(axis=0) * len(values) / (kept * (kept - 1)), kept - 1
