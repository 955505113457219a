"""Forecasts with intervals that are calibrated for each step ahead, and their metrics.

Axes: N forecasts, H steps ahead.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from haiku_models.tasks.heads.head import pool
from haiku_models.tasks.heads.intervals import USUAL_LEVEL, Shape, normal_reach
from haiku_models.tasks.heads.losses import pinball
from haiku_models.tasks.heads.regression import LEVEL, SHAPE, Gaussians
from haiku_models.tasks.series.windows import Frame
from haiku_models.training.state import PyTree

INFORMED_SHAPE = "informed_interval_shape"
"""A calibration's key for the forecasts that know covariates ahead, as their errors differ."""
_QUANTITIES = ("prediction", "lower", "upper")
_MOST_ERRORS = 100_000
_MARGIN = 0.08
_FEW_FORECASTS = 10  # With so few, an interval may be twice as wide as their errors show.
_LEAST_FACTOR = 1e-3
_LEVELS_OF_DECILES = (0.2, 0.4, 0.6, 0.8)


class Predicted(NamedTuple):
    """One method's uncalibrated forecasts [N, H], in their frames. For NumPy or JAX."""

    scaled: Gaussians
    frame: Frame
    is_informed: Any  # [N, 1], whether any covariate was known ahead

    @classmethod
    def of(cls, scaled: Gaussians, window: PyTree, frame: Frame) -> Self:
        """Notes which of the windows had covariates ahead."""
        ahead = window["covariates"][:, -scaled.mean.shape[1] :]
        is_unknown = ahead.__array_namespace__().isnan(ahead).all(axis=(1, 2))
        return cls(scaled, frame, ~is_unknown[:, None])

    def quantities(self, calibration: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the prediction and its interval's ends, in the series' units."""
        mean, variance = self.scaled
        xp = mean.__array_namespace__()
        steps = xp.arange(mean.shape[1], dtype=mean.dtype)[None]
        level = calibration.get(LEVEL, USUAL_LEVEL)

        def ends(key: str) -> tuple[Any, Any]:
            shape = Shape(**calibration[key]) if key in calibration else Shape.normal(1.0)
            return shape.ends(mean, xp.sqrt(variance), level, at=steps)

        pairs = zip(ends(INFORMED_SHAPE), ends(SHAPE), strict=True)
        chosen = (xp.where(self.is_informed, *pair) for pair in pairs)
        return dict(zip(_QUANTITIES, map(self.frame.decode, (mean, *chosen)), strict=True))


class Truth(NamedTuple):
    """What came after N origins."""

    values: np.ndarray  # [N, H], NaN where there is none
    scales: np.ndarray  # [N, 1], MASE's; NaN for a series that had not yet changed
    ticks: np.ndarray  # [N, H]


SeedForecasts = tuple[Predicted, Mapping[str, Any]]
"""One seed's forecasts, and their calibration."""


def pooled(seeds: Sequence[SeedForecasts], level: float | None = None) -> dict[str, Any]:
    """Returns the mean of the seeds' `quantities`, at the calibration's level or at `level`."""
    changes = {} if level is None else {LEVEL: level}
    means = pool([predicted.quantities({**fitted, **changes}) for predicted, fitted in seeds])
    return {name: means[name] for name in _QUANTITIES}


def fit_shape(held_out: Sequence[tuple[Predicted, Truth]]) -> dict[str, Any]:
    """Fits the intervals' reaches along the steps ahead, to errors in standard deviations.

    The errors at one time may go together, and the held-out period may have been calm. So an
    interval that comes out narrower than the model's keeps a margin.
    """
    ((mean, variance), frame, _), truth = jax.tree.map(lambda *x: np.concatenate(x), *held_out)
    errors = ((truth.values - frame.centre) / frame.unit - mean) / np.sqrt(variance)
    known = np.random.default_rng(0).permutation(np.flatnonzero(np.isfinite(errors)))[:_MOST_ERRORS]
    shape = Shape.fit(known % mean.shape[1], errors.flat[known], truth.ticks.flat[known])
    usual = normal_reach(USUAL_LEVEL) / max(shape.factor(USUAL_LEVEL), _LEAST_FACTOR)
    sides = np.array([shape.below, shape.above])
    margin = _MARGIN + _FEW_FORECASTS / len(mean)
    below, above = (sides * np.clip(usual / sides.mean(axis=0), 1, 1 + margin)).tolist()
    return shape._replace(below=below, above=above)._asdict()


def point_metrics(prediction: np.ndarray, truth: Truth) -> dict[str, float]:
    """Scores predictions [N, H]."""
    errors = prediction - truth.values
    return {
        "mase": _mean_of_forecasts(np.abs(errors) / truth.scales),
        "rmsse": _mean_of_forecasts((errors / truth.scales) ** 2) ** 0.5,
        "mae": _mean(np.abs(errors), truth),
        "rmse": _mean(errors**2, truth) ** 0.5,
        "count": int(np.isfinite(truth.values).sum()),
    }


def metrics(seeds: Sequence[SeedForecasts], truth: Truth) -> dict[str, float]:
    """Adds the coverage, and the scaled quantile loss: twice the pinball loss, over the deciles."""
    found = pooled(seeds)
    losses = [pinball(truth.values - found["prediction"], 0.5)]
    for level in _LEVELS_OF_DECILES:
        ends = pooled(seeds, level)
        losses.append(pinball(truth.values - ends["lower"], (1 - level) / 2))
        losses.append(pinball(truth.values - ends["upper"], (1 + level) / 2))
    scores = point_metrics(found["prediction"], truth)
    return {
        "mase": scores.pop("mase"),
        "quantile_loss": _mean_of_forecasts(2 * np.mean(losses, axis=0) / truth.scales),
        "coverage": _mean(_are_covered(found, truth), truth),
        **scores,
    }


def by_step(found: Mapping[str, np.ndarray], truth: Truth) -> dict[str, list[float]]:
    """Returns the MASE and the coverage [H] of each step ahead, given `pooled`'s result."""
    covered = np.where(np.isnan(truth.values), np.nan, _are_covered(found, truth))
    arrays = {
        "mase": np.abs(found["prediction"] - truth.values) / truth.scales,
        "coverage": covered,
    }
    return {name: _known_mean(array, axis=0).tolist() for name, array in arrays.items()}


def _are_covered(found: Mapping[str, np.ndarray], truth: Truth) -> np.ndarray:
    return (found["lower"] <= truth.values) & (truth.values <= found["upper"])


def _mean(values: np.ndarray, truth: Truth) -> float:
    return float(values[np.isfinite(truth.values)].mean())


def _mean_of_forecasts(values: np.ndarray) -> float:
    return float(_known_mean(_known_mean(values, axis=1), axis=0))


def _known_mean(values: np.ndarray, axis: int) -> np.ndarray:
    """As `np.nanmean`, with no warning where all are NaN."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / np.sum(~np.isnan(values), axis)
