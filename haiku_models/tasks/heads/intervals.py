"""Conformal intervals that follow the data, at any level.

Errors are divided by the predicted standard deviation. Their "reach", the distance from the
prediction to an interval's end, is measured below and above, along the range of predictions. So an
interval is skewed, and wide where the model was overconfident. Scaling both reaches sets the level.

Axes: N validation examples, G groups of them, Q stored quantiles, B examples to predict for.
"""

import bisect
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import scipy  # SciPy imports `special` on first use.

USUAL_LEVEL = 0.9
_ROWS_A_GROUP = 35
_MOST_GROUPS = 12
_PRIOR_ROWS = 150  # A group of this size is shrunk halfway to the skew of all rows.
_FOLDS = 10
_MOST_QUANTILES = 400
_TAIL_LEVELS = np.array([0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999])
_LEAST_REACH = 0.05  # as a share of the symmetric reach
_TINY = 1e-9  # A perfect fit would otherwise have no width to multiply.


class Shape(NamedTuple):
    """One target's intervals, on the model's scale and in its standard deviations.

    Attributes:
      knots: [G], rising predictions, between which the reaches are interpolated.
      below: [G], the reach below the prediction at each knot.
      above: [G], the reach above it.
      levels: [Q], rising.
      factors: [Q], by which the reaches are multiplied at those levels.
    """

    knots: Any
    below: Any
    above: Any
    levels: Any
    factors: Any

    @classmethod
    def normal(cls, scale: float) -> Self:
        """The intervals of a normal distribution that is `scale` times as wide as the model's."""
        return cls([0.0], [scale], [scale], [], [])

    @classmethod
    def fit(
        cls,
        mean: np.ndarray,
        errors: np.ndarray,
        clusters: np.ndarray | None = None,
        is_covered: np.ndarray | None = None,
        num_covered: int = 0,
    ) -> Self:
        """Measures signed, standardised `errors` [N] of the predictions `mean` [N].

        Each error is scored against reaches that were measured without it, or it would look small.
        Errors with the same label in `clusters` [N] may go together, and then count as fewer.
        The rows `is_covered` [N], and `num_covered` more, are inside an interval of any width.
        """
        scores = np.empty(len(errors))
        labels = np.arange(len(errors)) if clusters is None else clusters
        labels = np.unique(labels, return_inverse=True)[1]
        folds = np.random.default_rng(0).permutation(labels.max() + 1)[labels] % _FOLDS
        for fold in np.unique(folds):
            held_out = folds == fold
            knots, below, above = _reaches(mean[~held_out], errors[~held_out], errors)
            sides = (np.interp(mean[held_out], knots, side) for side in (-below, above))
            scores[held_out] = np.maximum(*(errors[held_out] / side for side in sides))
        scores = scores if is_covered is None else np.where(is_covered, 0, scores)
        scores = np.append(scores, np.zeros(num_covered))
        # A new score is below the k-th of N with probability k / (N + 1).
        angles = np.linspace(0, np.pi / 2, _MOST_QUANTILES)
        ranks = np.unique(np.round(np.sin(angles) * (len(scores) - 1))).astype(int)
        quantiles = (ranks + 1) / (len(scores) + 1), np.sort(scores)[ranks]
        if clusters is not None:
            # The same again for clusters, which also allows for having picked the weights.
            count = _independent_count(errors, labels)
            quantiles = _with_tail(quantiles[0] * count / (count + 1), quantiles[1], count)
        return cls(*(array.tolist() for array in (*_reaches(mean, errors, errors), *quantiles)))

    def ends(self, mean: Any, std: Any, level: float, at: Any = None) -> tuple[Any, Any]:
        """The lower and the upper ends [B], for NumPy or JAX arrays.

        If `fit` was given something else in place of the means, `at` has its values.
        """
        at = mean if at is None else at
        shape = (-1, *[1] * at.ndim)
        knots, *sides = (np.reshape(each, shape) for each in (self.knots, self.below, self.above))
        # Linear interpolation as a sum of ramps: `interp` would be a loop in an exported program.
        ramps = ((at[None] - knots[:-1]) / (knots[1:] - knots[:-1])).clip(0, 1)
        below, above = (side[0] + (ramps * (side[1:] - side[:-1])).sum(axis=0) for side in sides)
        width = self.factor(level) * std
        return mean - width * below, mean + width * above

    def factor(self, level: float) -> float:
        """The reaches' multiplier. Past the usual and the measured levels, the tail is normal."""
        if not self.levels:
            return normal_reach(level)
        last = max(self.levels[-1], USUAL_LEVEL)
        if level > last:
            return self.factors[-1] * normal_reach(level) / normal_reach(last)
        index = bisect.bisect(self.levels, level)
        near = slice(max(index - 1, 0), index + 1)
        return float(np.interp(level, [0, *self.levels[near]], [0, *self.factors[near]]))


def normal_reach(level: float) -> float:
    """The standard deviations within which a normal distribution has the share `level`."""
    return statistics.NormalDist().inv_cdf((1 + level) / 2)


def _independent_count(errors: np.ndarray, labels: np.ndarray) -> float:
    """How many independent errors are worth as much as these [N] (Kish's effective size)."""
    sums = np.bincount(labels, errors)
    design_effect = (np.sum(sums**2) + _TINY) / (np.sum(errors**2) + _TINY)
    return float(np.clip(len(errors) / design_effect, len(sums), len(errors)))


def _with_tail(levels: np.ndarray, factors: np.ndarray, count: float) -> tuple[Any, Any]:
    """Goes on past the highest level that `count` errors can show, as Student's t does."""
    higher = _TAIL_LEVELS[levels[-1] < _TAIL_LEVELS]
    reaches = scipy.special.stdtrit(max(count, 2), (1 + np.append(levels[-1], higher)) / 2)
    return np.append(levels, higher), np.append(factors, factors[-1] * reaches[1:] / reaches[0])


def _reaches(
    mean: np.ndarray, errors: np.ndarray, all_errors: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The knots, and the reaches below and above. With too few rows the reaches are equal."""
    count = min(len(errors) // _ROWS_A_GROUP, _MOST_GROUPS)
    if count < 2:
        reach = np.full(1, _symmetric_reach(all_errors))
        return np.zeros(1), reach, reach
    edges = np.unique(np.quantile(mean, np.arange(1, count) / count))
    places = np.searchsorted(edges, mean)  # Equal predictions stay together.
    groups = [places == place for place in np.unique(places)]
    knots = np.array([np.median(mean[group]) for group in groups])
    sizes = _relative_sizes([np.abs(errors[group]) + _TINY for group in groups])
    evened = errors / np.interp(mean, knots, sizes)
    symmetric = _symmetric_reach(evened)
    overall = _shrunk(evened, np.full(2, symmetric))
    sides = np.array([_shrunk(evened[group], overall) for group in groups])
    below, above = np.maximum(sides, _LEAST_REACH * symmetric).T
    return knots, below * sizes, above * sizes


def _symmetric_reach(errors: np.ndarray) -> float:
    return float(max(np.quantile(np.abs(errors), USUAL_LEVEL), _TINY))


def _relative_sizes(groups: Sequence[np.ndarray]) -> np.ndarray:
    """The mean [G] of each group's absolute errors, relative to the typical group.

    Each is shrunk towards 1 by as much as chance explains their spread (empirical Bayes).
    """
    counts = np.array([len(group) for group in groups])
    logs = np.log([group.mean() for group in groups])
    logs -= np.average(logs, weights=counts)
    by_chance = np.mean([np.var(group / group.mean()) for group in groups]) / counts + _TINY
    real = max(np.average(logs**2 - by_chance, weights=counts), 0)
    return np.exp(logs * real / (real + by_chance))


def _shrunk(errors: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """The reaches of the shortest interval that holds the usual share, shrunk towards a `prior`."""
    tails = np.linspace(0.01, 0.99 - USUAL_LEVEL, 9)
    lower = np.quantile(errors, tails)
    upper = np.quantile(errors, tails + USUAL_LEVEL)
    shortest = np.argmin(upper - lower)
    trust = len(errors) / (len(errors) + _PRIOR_ROWS)
    return trust * np.array([-lower[shortest], upper[shortest]]) + (1 - trust) * prior
