"""Corrections that make a regression's mean and standard deviation match held-out errors.

Axes: N held-out examples.
"""

from typing import NamedTuple

import numpy as np
import scipy  # SciPy imports `optimize` on first use.

from haiku_models.tasks.heads import weighted
from haiku_models.tasks.heads.losses import RegressionLoss
from haiku_models.tasks.heads.weighted import RowWeights

_ADDED_VARIANCES = np.array([0, 0.1, 0.3, 1, 3, 10, 100])  # to try, in median variances
_USUAL_IMBALANCE = 0.03  # by which the noise of training puts a total out
_ROWS_A_GROUP = 30
_MOST_GROUPS = 50
_COMMON = 0.1  # An interval of 90% cannot leave out more.
_ALMOST_SURE = 0.95
_LEAST_GAP = 1e-3  # from a limit, as a share of its distance from the middle of the model's scale


class Moments(NamedTuple):
    """One target's corrections. The defaults change nothing.

    Attributes:
      lowest: the least mean to predict, on the model's scale.
      highest: the greatest.
      std_scale: the factor on the standard deviation, in the target's units.
      skew: how many such standard deviations the mean lies above the normal distribution's.
      added_variance: evens out the model's variances, as far as their differences mislead.
      factor: multiplies the model's mean, so that a log link's predictions sum to the total.
      shift: is then added, so that a quantile has its share of the targets below it.
      lower_pile: the mean up to which targets are often at the lower limit, so intervals reach it.
      upper_pile: likewise for the upper limit, as a negated mean.
    """

    lowest: float | None = None
    highest: float | None = None
    std_scale: float = 1.0
    skew: float = 0.0
    added_variance: float = 0.0
    factor: float = 1.0
    shift: float = 0.0
    lower_pile: float | None = None
    upper_pile: float | None = None

    def are_in_piles(self, mean: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Marks the `errors` [N] towards a limit that the interval of their `mean` [N] reaches."""
        low, high = (-np.inf if end is None else end for end in (self.lower_pile, self.upper_pile))
        return ((errors <= 0) & (mean <= low)) | ((errors >= 0) & (-mean <= high))


def centring(
    loss: RegressionLoss, mean: np.ndarray, truth: np.ndarray, weights: RowWeights
) -> Moments:
    """Fits the `factor` or the `shift`, as far as chance does not explain the need for either."""
    shares = np.ones(len(mean)) if weights is None else weights
    if loss.has_log_link:
        errors = shares * (truth - mean) / np.sum(shares * mean)
        by_chance = np.sum(errors**2)
        real = max(errors.sum() ** 2 - by_chance, _USUAL_IMBALANCE**2)
        return Moments(factor=float(1 + errors.sum() * real / (real + by_chance)))
    if loss.name != "quantile":
        return Moments()
    are_below = truth <= mean
    lacking = skew(shares * (loss.quantile - are_below), shares)
    wanted = np.clip(weighted.mean(are_below, weights) + lacking, 0, 1)
    return Moments(shift=weighted.quantile(truth - mean, wanted, weights) if lacking else 0.0)


def pile(mean: np.ndarray, truth: np.ndarray, limit: float) -> tuple[float | None, np.ndarray]:
    """Finds the predicted means [N] at which `truth` [N] is often at its lower `limit`.

    Returns:
      The highest such mean, if any, and a mask [N] of the rows that are almost surely at the limit.
    """
    count = int(np.clip(len(mean) // _ROWS_A_GROUP, 1, _MOST_GROUPS))
    groups = np.array_split(np.argsort(mean, kind="stable"), count)
    found = [np.mean(truth[rows] <= limit) for rows in groups]
    if not any(found):
        return None, np.zeros(len(mean), bool)
    shares = scipy.optimize.isotonic_regression(found, increasing=False).x
    tops = np.array([*(mean[rows[-1]] for rows in groups[:-1]), np.finfo(np.float32).max])
    is_sure = mean <= tops[shares >= _ALMOST_SURE].max(initial=-np.inf)
    return (float(tops[shares > _COMMON].max()) if shares.max() > _COMMON else None), is_sure


def range_of_means(
    mean: np.ndarray, truth: np.ndarray, lower: float, upper: float
) -> tuple[float | None, float | None]:
    """The least and the greatest mean to predict, for a target that often reaches its limits.

    Such a target has a mean inside the limits, however sure the model is. Each end is the mean
    `truth` [N] of the rows whose predicted `mean` [N] is beyond that end: the first block of an
    isotonic regression.
    """
    highest = _lowest(-mean, -truth, -upper)
    return _lowest(mean, truth, lower), None if highest is None else -highest


def added_variance(errors: np.ndarray, variance: np.ndarray) -> float:
    """The constant that makes `variance` [N] best foretell the sizes of the `errors` [N].

    A model that has memorised few rows is far too sure of some new ones. The measure is a Laplace
    likelihood, which a lone large error does not sway.
    """
    constants = _ADDED_VARIANCES * np.median(variance)
    std = np.sqrt(variance[:, None] + constants[None])
    losses = np.log(np.mean(np.abs(errors)[:, None] / std, axis=0) + 1e-300) + np.log(std).mean(0)
    return float(constants[np.argmin(losses)])


def std_scale(errors: np.ndarray, std: np.ndarray) -> float:
    """The factor that gives `std` [N] the root mean square of the `errors` [N]."""
    with np.errstate(all="ignore"):
        scale = np.sqrt(np.sum(errors**2) / np.sum(std**2))
    return float(scale) if 0 < scale < np.inf else 1.0


def skew(errors: np.ndarray, std: np.ndarray) -> float:
    """The multiple of `std` [N] that cancels the `errors`' sum, shrunk by its standard error."""
    total = errors.sum()
    with np.errstate(all="ignore"):
        multiple = total / std.sum() * max(1 - np.sum(errors**2) / total**2, 0)
    return float(multiple) if np.isfinite(multiple) else 0.0


def _lowest(mean: np.ndarray, truth: np.ndarray, limit: float) -> float | None:
    if not (truth <= limit).any():
        return None
    running = np.cumsum(truth[np.argsort(mean, kind="stable")]) / np.arange(1, len(mean) + 1)
    at_limit = int(np.sum(mean <= limit))
    floor = running[at_limit - 1 :].min() if at_limit else limit
    return float(max(floor, limit + _LEAST_GAP * abs(limit)))
