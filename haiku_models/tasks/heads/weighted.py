"""Statistics of rows that have weights. Weights of None make all rows count alike.

Axes: N rows, T targets.
"""

import numpy as np

RowWeights = np.ndarray | None
"""[N], above 0."""
_LARGEST_SHARE = 0.01  # of the total weight
_LARGEST_MULTIPLE = 3  # of the mean weight, among rows too few for that share


def mean(values: np.ndarray, weights: RowWeights) -> float:
    """The mean of `values` [N]."""
    return float(np.average(values, weights=weights))


def quantile(values: np.ndarray, share: float, weights: RowWeights) -> float:
    """The least of `values` [N] that has this `share` of the weight at or below it."""
    return float(np.quantile(values, share, method="inverted_cdf", weights=weights))


def take(weights: RowWeights, rows: np.ndarray) -> RowWeights:
    """The weights of some rows, by their indices or by a mask."""
    return None if weights is None else weights[rows]


def resampled(weights: RowWeights, count: int) -> np.ndarray:
    """Returns `count` indices, which hold each of as many rows in proportion to its weight.

    A weight is first capped, as a few rows' errors cannot show how errors are spread.
    """
    if weights is None:
        return np.arange(count)
    share = max(_LARGEST_SHARE, _LARGEST_MULTIPLE / count)
    rising = np.sort(weights)
    totals = np.cumsum(rising) + rising * np.arange(count)[::-1]  # with each weight as the cap
    capped = np.minimum(weights, share * totals[rising <= share * totals].max())
    return np.searchsorted(np.cumsum(capped) / np.sum(capped), (np.arange(count) + 0.5) / count)
