"""Target encoding (Micci-Barreca 2001): a category of many values, as the mean target of each.

A text has a regression in place of the means.

Axes: N training rows, V values of a category, T targets.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from haiku_models.data.examples import Examples
from haiku_models.data.tables import vocabulary
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.encoder import Feature, TableEncoder
from haiku_models.data.tables.features import CategoryFeature
from haiku_models.data.tables.free_text import ScaledTargets, TextFeature
from haiku_models.data.tables.targets import ClassTarget, Target

FEW_VALUES = 8
MOST_VALUES = 20_000
_MOST_TARGETS = 4
_FOLDS = 10
_LEAST_SHARE_BETWEEN = 0.01
_LEAST_PRIOR_ROWS = 0.05


def scaled_targets(target: Target, train: Examples) -> ScaledTargets:
    """The `train` targets as standardised numbers. T is 0 where there would be too many."""
    train = train.as_rates()
    count = len(target.classes) - 1 if isinstance(target, ClassTarget) else len(target.names)
    if count > _MOST_TARGETS:
        return ScaledTargets(*np.empty((2, len(train), 0)))
    if isinstance(target, ClassTarget):
        values = 1.0 * (train.targets[:, None] == np.arange(1, count + 1)[None])
    else:
        values = target.encode(train.targets)
    weights = ~np.isnan(values) * (1.0 if train.weights is None else train.weights[:, None])
    values = np.nan_to_num(values)
    values = values - np.average(values, 0, weights)
    std = np.sqrt(np.average(values**2, 0, weights))
    return ScaledTargets(values / np.maximum(std, 1e-12), weights)


def with_means(
    features: Sequence[Feature], columns: Columns, rows: np.ndarray, targets: ScaledTargets
) -> list[Feature]:
    """Gives each category of more than `FEW_VALUES` the means of the training `rows`' `targets`."""

    def add_means(feature: Feature) -> Feature:
        if isinstance(feature, TextFeature):
            return feature.with_targets(columns.text(feature.name).iloc[rows], targets)
        if not isinstance(feature, CategoryFeature):
            return feature
        if len(feature.values) + feature.num_rare <= FEW_VALUES:
            return feature
        counts, _ = vocabulary.count_values(columns.text(feature.name, classes=True).iloc[rows])
        rarer = list(counts)[len(feature.values) : MOST_VALUES]
        feature = dataclasses.replace(feature, rarer=rarer)
        means = _means(feature.codes(columns)[rows], targets, len(feature.known))
        return dataclasses.replace(feature, means=means.tolist())

    return list(map(add_means, features) if targets.values.size else features)


def use_out_of_fold_means(
    train: Examples, encoder: TableEncoder, columns: Columns, targets: ScaledTargets
) -> None:
    """Changes the training inputs [N, D], so that a row's means exclude its unit's targets.

    A training row then knows as little of its individual, period or copies as a new row will.
    Means that were fitted to other data, by the run of `init_from`, stay as they are.
    """
    units = train.unit_of_each
    folds = units.shuffled(0) % _FOLDS if units.by_position else units.folds(_FOLDS)
    for feature, (places, _) in zip(encoder.features, encoder.places, strict=True):
        if not places or len(places) != targets.values.shape[1]:
            continue
        if isinstance(feature, TextFeature):
            texts = columns.text(feature.name).iloc[train.rows]
            if feature.is_fitted_to(texts):
                found = feature.out_of_fold(texts, targets, folds)
                train.inputs[:, places.start : places.stop] = found
        if not isinstance(feature, CategoryFeature):
            continue
        codes = feature.codes(columns)[train.rows]
        count = len(feature.known)
        if not np.allclose(_means(codes, targets, count), feature.means):
            continue
        for fold in np.unique(folds):
            in_fold = folds == fold
            means = _means(codes[~in_fold], targets.take(~in_fold), count)
            found = np.where(codes[in_fold, None] < 0, 0, means[codes[in_fold]])
            train.inputs[in_fold, places.start : places.stop] = found


def _means(codes: np.ndarray, targets: ScaledTargets, count: int) -> np.ndarray:
    """Returns [V, T], shrunk towards 0 as far as chance would explain the values' differences."""
    known = codes >= 0
    codes = codes[known]
    values, weights = targets.take(known)
    sizes, sums = (
        np.stack([np.bincount(codes, column, count) for column in array.T], axis=1)
        for array in (weights, weights * values)
    )
    residuals = values - (sums / np.where(sizes > 0, sizes, 1))[codes]
    freedom = np.count_nonzero(weights, axis=0) - np.count_nonzero(sizes, axis=0)
    within = np.sum(weights * residuals**2, axis=0) / np.maximum(freedom, 1)
    between = np.maximum(1 - within, _LEAST_SHARE_BETWEEN)
    return sums / (sizes + np.maximum(within / between, _LEAST_PRIOR_ROWS))
