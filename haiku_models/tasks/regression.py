"""Scoring Gaussian predictions in the targets' own units, and calibrating their intervals.

Axes: N examples, T targets.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from haiku_models.data.tables.targets import NumberTargets
from haiku_models.runs.predictions import Predictions

COVERAGE = 0.9
Z = 1.6448536269514722  # A normal holds COVERAGE within this many standard deviations.
_LEAST_SCALE = 1e-9  # A perfect fit would otherwise give a density of infinity.
_PENALTY_FOR_WORDS = 16.0  # the usual 1, for rows of length 4
NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(16)


class Gaussians(NamedTuple):
    """Predictions [N, T] on the model's scale: JAX arrays on the devices, NumPy's on the host."""

    mean: Any
    variance: Any


Baseline = Callable[[np.ndarray], Gaussians]


class Regression:
    """The metrics and the output columns of a model of `target`."""

    def __init__(self, target: NumberTargets) -> None:
        self._target = target
        self._suffixes = [f"_{name}" for name in target.names] if len(target.names) > 1 else [""]

    def validate(self, predicted: Gaussians, truth: np.ndarray) -> dict[str, float]:
        """Returns the metrics, with the `interval_scale` that makes the intervals cover 90%.

        This is split conformal prediction: the scale is the quantile of the standardised errors at
        rank 0.9 (N + 1), which a new error stays below with probability 0.9.
        """
        errors = np.abs(self._target.encode(truth) - predicted.mean) / np.sqrt(predicted.variance)
        scales = np.quantile(errors, COVERAGE, axis=0, method="weibull") / Z
        fitted = self._named("interval_scale", np.maximum(scales, _LEAST_SCALE))
        return self.score(self.calibrate(predicted, fitted), truth) | fitted

    def calibrate(self, predicted: Gaussians, validation: Mapping[str, float]) -> Gaussians:
        """Widens or narrows predictions by the scale that `validate` found."""
        scales = np.array([validation[f"interval_scale{suffix}"] for suffix in self._suffixes])
        return Gaussians(predicted.mean, predicted.variance * scales[None] ** 2)

    def score(self, predicted: Gaussians, truth: np.ndarray) -> dict[str, float]:
        """Returns the metrics of calibrated predictions of `truth` [N, T]."""
        target = self._target
        errors = target.decode(predicted.mean) - truth
        squared = np.mean(errors**2, axis=0)
        standardised = (target.encode(truth) - predicted.mean) ** 2 / predicted.variance
        nll = (np.log(2 * np.pi * predicted.variance) + standardised) / 2 - target.log_slope(truth)
        lower, upper = self._interval(predicted)
        each = {
            "rmse": np.sqrt(squared),
            "mae": np.abs(errors).mean(axis=0),
            "nll": nll.mean(axis=0),
            "coverage": ((lower <= truth) & (truth <= upper)).mean(axis=0),
        }
        metrics = {name: float(values.mean()) for name, values in each.items()}
        metrics["rmse"] = float(np.sqrt(squared.mean()))
        for name, values in each.items():
            metrics |= self._named(name, values)
        return metrics | {
            "loss": float(np.mean(squared / np.square(target.std))),
            "count": len(truth),
        }

    def columns(self, predicted: Gaussians) -> Predictions:
        """Returns the output columns. Under a transform, the prediction is the median."""
        lower, upper = self._interval(predicted)
        each = {
            "prediction": self._target.decode(predicted.mean),
            "std": self._std(predicted),
            "lower": lower,
            "upper": upper,
        }
        return {
            name + suffix: values[:, index].tolist()
            for index, suffix in enumerate(self._suffixes)
            for name, values in each.items()
        }

    def truth_columns(self, truth: np.ndarray) -> Predictions:
        """Returns the true values as output columns."""
        return {
            f"target{s}": column for s, column in zip(self._suffixes, truth.T.tolist(), strict=True)
        }

    def baselines(self, inputs: np.ndarray, truth: np.ndarray) -> dict[str, Baseline]:
        """Fits a ridge regression and a constant to the training `inputs` [N, D] and `truth`."""
        from sklearn import dummy, linear_model  # Takes over a second to import.

        def fit(model: Any) -> Baseline:
            model.fit(inputs.astype(np.float64), self._target.encode(truth))

            def predict(new: np.ndarray) -> Gaussians:
                mean = model.predict(new.astype(np.float64)).reshape(new.shape[0], -1)
                return Gaussians(mean, np.ones_like(mean))

            return predict

        ridge = linear_model.RidgeCV(alphas=np.logspace(-6, 4, 11))
        if not isinstance(inputs, np.ndarray):  # Sparse counts of words, too many for that search.
            ridge = linear_model.Ridge(alpha=_PENALTY_FOR_WORDS)
        return {"linear": fit(ridge), "constant": fit(dummy.DummyRegressor())}

    @staticmethod
    def pool(seeds: Sequence[Gaussians]) -> Gaussians:
        """Averages the seeds' calibrated predictions."""
        return Gaussians(*np.mean(seeds, axis=0))

    def _named(self, name: str, values: np.ndarray) -> dict[str, float]:
        return {name + suffix: float(v) for suffix, v in zip(self._suffixes, values, strict=True)}

    def _interval(self, predicted: Gaussians) -> tuple[np.ndarray, np.ndarray]:
        reach = Z * np.sqrt(predicted.variance)
        return self._target.decode(predicted.mean - reach), self._target.decode(
            predicted.mean + reach
        )

    def _std(self, predicted: Gaussians) -> np.ndarray:
        """The standard deviation in the target's units, by Gauss-Hermite quadrature."""
        points = predicted.mean[None] + NODES[:, None, None] * np.sqrt(predicted.variance)[None]
        values = self._target.decode(points)
        with np.errstate(over="ignore", invalid="ignore"):
            deviations = values - np.average(values, axis=0, weights=NODE_WEIGHTS)
            return np.sqrt(np.average(deviations**2, axis=0, weights=NODE_WEIGHTS))
