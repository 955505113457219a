"""Warning of a column that gives the target away. Only its user knows if that is a leak."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from haiku_models import findings
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.encoder import Feature
from haiku_models.data.tables.features import CategoryFeature, NumberFeature

logger = findings.logger(__name__)

_GIVES_AWAY = 0.997  # the share of the target that one column must explain
_FEWEST_ROWS = 20
_MOST_ROWS = 5000
_ROWS_A_CATEGORY = 5  # With fewer, any column of categories can memorise the target.


def warn_of_giveaways(
    columns: Columns, features: Sequence[Feature], rows: np.ndarray, target: np.ndarray
) -> None:
    """Names each column that alone almost determines `target`: [N, T] numbers or [N] classes."""
    if target.ndim > 1 and np.isnan(target).any():
        for column in target.T:
            is_known = ~np.isnan(column)
            warn_of_giveaways(columns, features, rows[is_known], column[is_known, None])
        return
    if len(rows) < _FEWEST_ROWS:
        return
    # Shuffled, so that a file sorted by class does not look sorted by a column with ties.
    sample = np.random.default_rng(0).permutation(len(rows))[:_MOST_ROWS]
    rows = rows[sample]
    target = target[sample]
    for feature in features:
        if isinstance(feature, CategoryFeature):
            values = pd.factorize(columns.text(feature.name, classes=True).iloc[rows])[0]
            explained = _explained_by_categories(values, target)
        elif isinstance(feature, NumberFeature):
            values = np.nan_to_num(feature.read(columns)[rows], nan=feature.median)
            explained = _explained_by_order(values, target)
        else:
            continue
        if explained >= _GIVES_AWAY:
            logger.warning(
                "%s: column %r by itself gives the target away. If it will not be known when "
                "you predict, add it to data.ignore.",
                *(columns.table.source, feature.name),
            )


def _explained_by_categories(codes: np.ndarray, target: np.ndarray) -> float:
    if _ROWS_A_CATEGORY * (codes.max() + 1) > len(codes):
        return 0.0
    if target.ndim == 1:
        right = pd.crosstab(codes, target).max(axis=1).sum()
        return _share_removed(len(target) - right, len(target) - np.bincount(target).max())
    residual = target - pd.DataFrame(target).groupby(codes).transform("mean").to_numpy()
    return max(map(_share_removed, residual.var(axis=0), target.var(axis=0)))


def _explained_by_order(values: np.ndarray, target: np.ndarray) -> float:
    if target.ndim == 1:  # Sorted by a giveaway, each class is one unbroken run.
        runs = 1 + np.count_nonzero(np.diff(target[values.argsort(kind="stable")]))
        counts = np.bincount(target)
        return _share_removed(int(runs - np.count_nonzero(counts)), len(target) - counts.max())
    ranks = _centred_ranks(np.column_stack([values, target]))
    products = ranks[:, 0] @ ranks[:, 1:]
    squares = np.sum(ranks**2, axis=0)
    return float(np.max(products**2 / np.maximum(squares[0] * squares[1:], 1e-300)))


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    """For each column of [N, C]. Equal values share their mean rank."""
    return pd.DataFrame(values).rank().to_numpy() - (len(values) + 1) / 2


def _share_removed(error: float, error_of_a_constant: float) -> float:
    return 1 - error / error_of_a_constant if error_of_a_constant else 0.0
