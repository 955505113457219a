"""Warnings about tables on which a test score would look better than it is."""

import logging
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.features import CategoryFeature, DateFeature, Feature

logger = logging.getLogger(__name__)

_GIVES_AWAY = 0.997  # the share of the target that one column must explain
_FEWEST_ROWS = 20
_MOST_ROWS = 5000
_ROWS_A_CATEGORY = 5  # With fewer, any column of categories can memorise the target.
_ROWS_HASHED_AT_ONCE = 2**16
_FEWEST_DATES = 10
_ALIKE_IN_TIME = 0.3  # the correlation between targets that follow each other


def row_hashes(inputs: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Returns [N], equal for rows with equal inputs [N, D] and target."""
    weights = np.random.PCG64(0).random_raw(inputs.shape[1] + math.prod(target.shape[1:])) | 1
    hashes = np.zeros(len(inputs), np.uint64)
    for start in range(0, len(inputs), _ROWS_HASHED_AT_ONCE):
        rows = slice(start, start + _ROWS_HASHED_AT_ONCE)
        block = np.column_stack([inputs[rows], target[rows]]).astype(np.float64)
        each = pd.util.hash_array(block.ravel()).reshape(block.shape)
        hashes[rows] = (each * weights).sum(axis=1)
    return hashes


def warn_of_a_series(
    columns: Columns, features: Sequence[Feature], rows: np.ndarray, target: np.ndarray
) -> None:
    """For a random split: warns if the rows are sorted by a date, or `target` follows a date."""
    for feature in features:
        if not isinstance(feature, DateFeature):
            continue
        days = feature.read(columns)[rows]
        known = np.flatnonzero(~np.isnan(days))
        if len(np.unique(days[known])) < _FEWEST_DATES:
            continue
        steps = np.diff(days[known])
        is_sorted = (steps >= 0).all() or (steps <= 0).all()
        shuffled = np.random.default_rng(0).permutation(known)  # Ties are in no order.
        in_time = target[shuffled[days[shuffled].argsort(kind="stable")]]
        if is_sorted or _likeness_of_neighbours(in_time) > _ALIKE_IN_TIME:
            logger.warning(
                "%s: the rows are a series in %r, but are split at random, so the score is for "
                "filling gaps and will flatter a forecast. To split by time, set data.time=%s.",
                columns.table.source,
                feature.name,
                feature.name,
            )
            return


def _likeness_of_neighbours(target: np.ndarray) -> float:
    """0 if each value is as unlike the next as any other, and 1 if neighbours are equal."""
    if target.ndim == 1:
        by_chance = 1 - np.sum((np.bincount(target) / len(target)) ** 2)
        return _share_removed(np.mean(target[1:] != target[:-1]), by_chance)
    ranks = _centred_ranks(target)
    return max(map(_share_removed, np.mean(np.diff(ranks, axis=0) ** 2, axis=0), 2 * ranks.var(0)))


def warn_of_giveaways(
    columns: Columns, features: Sequence[Feature], rows: np.ndarray, target: np.ndarray
) -> None:
    """Names each column that alone almost determines `target`: [N, T] numbers or [N] classes."""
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
        else:
            values = np.nan_to_num(feature.read(columns)[rows], nan=feature.median)
            explained = _explained_by_order(values, target)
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
