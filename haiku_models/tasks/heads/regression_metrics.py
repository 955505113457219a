"""A regression's metrics, in the targets' units. docs/reference-tables.md defines them.

Axes: N rows.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from haiku_models.tasks.heads import losses, weighted
from haiku_models.tasks.heads.losses import RegressionLoss
from haiku_models.tasks.heads.weighted import RowWeights


class Rows(NamedTuple):
    """One target's labels [N], each with its prediction, interval and negative log density."""

    truth: np.ndarray
    prediction: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    nll: np.ndarray


def of_target(
    rows: Rows, weights: RowWeights, loss: RegressionLoss, unit: float, *, are_medians: bool
) -> dict[str, float]:
    """Returns the metrics. `loss` is measured in `unit`s, so that several targets count alike."""

    def mean(values: np.ndarray) -> float:
        return weighted.mean(values, weights)

    truth = rows.truth
    errors = rows.prediction - truth
    squared = mean(errors**2)
    spread = mean((truth - mean(truth)) ** 2)
    metrics = {
        "rmse": np.sqrt(squared),
        "mae": mean(np.abs(errors)),
        "r2": 1 - squared / spread if np.ptp(truth) else float(not squared),  # as in scikit-learn
    }
    coverage = mean((rows.lower <= truth) & (truth <= rows.upper))
    if loss.has_log_link:
        deviance = mean(losses.deviance(truth, rows.prediction, loss.power))
        ratio = mean(rows.prediction) / mean(truth) if truth.any() else np.nan
        metrics = {"deviance": deviance, "predicted_over_actual": ratio} | metrics
        return metrics | {"coverage": coverage, "loss": deviance / unit ** (2 - loss.power)}
    if loss.name == "quantile":
        pinball = mean(losses.pinball(-errors, loss.quantile))
        metrics = {"pinball": pinball, "share_below": mean(errors >= 0)} | metrics
        return metrics | {"coverage": coverage, "loss": pinball / unit}
    metrics |= {"nll": mean(rows.nll), "coverage": coverage}
    if are_medians:
        metrics["bias"] = mean(errors)
    # Huber's loss. Among few rows, one outlier would otherwise choose the weights.
    excess = np.fmax(np.abs(errors) - loss.outlier_rmses * float(metrics["rmse"]), 0)
    return metrics | {"loss": (squared - mean(excess**2)) / unit**2}


def joined(by_suffix: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Returns each metric's mean over the targets, and then each target's, by suffix."""
    names = dict.fromkeys(name for metrics in by_suffix.values() for name in metrics)
    joint = {
        name: _mean([found[name] for found in by_suffix.values() if name in found], name)
        for name in names
    }
    for name in (name for name in names if name != "loss"):
        joint |= {
            name + end: float(found[name]) for end, found in by_suffix.items() if name in found
        }
    return joint


def _mean(values: list[float], name: str) -> float:
    defined = values
    if name == "roc_auc":  # Undefined for a target whose labels are all equal.
        defined = [value for value in values if not np.isnan(value)] or values
    return float(np.sqrt(np.mean(np.square(defined))) if name == "rmse" else np.mean(defined))
