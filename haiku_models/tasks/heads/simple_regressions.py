"""The baselines of a regression, each fitted by the loss's kind: a mean, a rate or a quantile.

Axes: N rows, D features.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from haiku_models.tasks.heads import weighted
from haiku_models.tasks.heads.losses import RegressionLoss
from haiku_models.tasks.heads.weighted import RowWeights

Predict = Callable[[Any], np.ndarray]
"""Maps features [N, D] to predictions [N]."""
Fit = Callable[[RegressionLoss, Any, np.ndarray, RowWeights], Predict]
"""Takes a loss, features [N, D], and one target [N] on the model's scale."""

_PENALTY_FOR_WORDS = 16.0  # Ridge's default of 1, scaled for rows of norm 4


def constant(loss: RegressionLoss, _: Any, target: np.ndarray, weights: RowWeights) -> Predict:
    """The mean, or the quantile."""
    value = weighted.mean(target, weights)
    if loss.name == "quantile":
        value = weighted.quantile(target, loss.quantile, weights)
    return lambda new: np.full(len(new), value)


def linear(loss: RegressionLoss, features: Any, target: np.ndarray, weights: RowWeights) -> Predict:
    """A generalised linear model for a log link. Else a ridge regression, moved to any quantile."""
    from sklearn import linear_model  # Takes over a second to import.

    features = features.astype(np.float64)
    if loss.has_log_link:
        model = linear_model.TweedieRegressor(
            power=loss.power, link="log", alpha=_PENALTY_FOR_WORDS / len(target), max_iter=1000
        )
    elif isinstance(features, np.ndarray):
        model = linear_model.RidgeCV(alphas=np.logspace(-6, 4, 11))
    else:  # Sparse word counts: too wide to cross-validate.
        model = linear_model.Ridge(alpha=_PENALTY_FOR_WORDS)
    model.fit(features, target, sample_weight=weights)
    shift = 0.0
    if loss.name == "quantile":
        shift = weighted.quantile(target - model.predict(features), loss.quantile, weights)
    return lambda new: model.predict(new.astype(np.float64)) + shift


def boosting(
    loss: RegressionLoss, features: Any, target: np.ndarray, weights: RowWeights
) -> Predict:
    """scikit-learn's defaults. It has no Tweedie loss, for which Poisson's stands in."""
    from sklearn import ensemble

    names = {"poisson": "poisson", "tweedie": "poisson", "gamma": "gamma", "quantile": "quantile"}
    model = ensemble.HistGradientBoostingRegressor(
        loss=names.get(loss.name, "squared_error"), quantile=loss.quantile, random_state=0
    )
    return model.fit(features, target, sample_weight=weights).predict
