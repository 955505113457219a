"""Statistics of rows that have weights. Weights of None make all rows count alike.

Axes: N rows, T targets.
"""

import numpy as np

RowWeights = np.ndarray | None
"""[N], above 0."""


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
    """Returns `count` indices, which hold each of as many rows in proportion to its weight."""
    if weights is None:
        return np.arange(count)
    shares = np.cumsum(weights) / np.sum(weights)
    return np.searchsorted(shares, (np.arange(count) + 0.5) / count)
