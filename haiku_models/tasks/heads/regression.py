"""The head for numbers: Gaussians, scored in the targets' units, with calibrated intervals.

Axes: B batch, E members of an ensemble, N examples, T targets.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.data.tables import targets
from haiku_models.data.tables.targets import NumberTargets
from haiku_models.errors import require
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks.heads import moments, regression_metrics, simple_regressions, weighted
from haiku_models.tasks.heads.intervals import USUAL_LEVEL, Shape, normal_reach
from haiku_models.tasks.heads.losses import RegressionLoss
from haiku_models.tasks.heads.moments import Moments
from haiku_models.tasks.heads.weighted import RowWeights
from haiku_models.training.objective import Loss
from haiku_models.training.selection import Checkpoints
from haiku_models.training.servable import require_float32
from haiku_models.training.state import PyTree

SCALE = "interval_scale"
SHAPE = "interval_shape"
LEVEL = "interval_level"
MOMENTS = "moments"
_USUAL_LOSS = RegressionLoss()
_MEDIAN_LOSSES = ("mae", "laplace", "huber", "quantile")
_LEAST_SCALE = 1e-9  # A perfect fit would otherwise give a density of infinity.
_FEWEST_INSIDE = 20
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(16)
_INVERSES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "none": lambda z: z,
    "log": jnp.exp,
    "log1p": lambda z: jnp.expm1(jnp.maximum(z, 0)),
    "logit": lambda z: jnp.clip((jax.nn.sigmoid(z) - targets.EDGE) / (1 - 2 * targets.EDGE), 0, 1),
}


class Gaussians(NamedTuple):
    """Predictions [N, T] on the model's scale: JAX arrays on the devices, NumPy's on the host."""

    mean: Any
    variance: Any


class Calibrated(NamedTuple):
    """`Gaussians` once calibrated, with the ends of their intervals and their `Moments`."""

    mean: Any
    variance: Any
    lower: Any
    upper: Any
    std_scale: Any
    skew: Any

    def widened(self, variance: Any, level: float) -> Self:
        """Adds an independent normal error of this `variance` [N, T]."""
        xp = self.mean.__array_namespace__()
        reach = normal_reach(level) * xp.sqrt(variance)
        return self._replace(
            variance=self.variance + variance / self.std_scale**2,
            lower=self.mean - xp.hypot(self.mean - self.lower, reach),
            upper=self.mean + xp.hypot(self.upper - self.mean, reach),
        )


class Regression:
    """With a loss that has a scale, a model gives T means and then T raw scales; else only means.

    Without scales, the variance goes by the mean alone, and so does an interval. A target of NaN
    is a gap, if the `target` allows gaps.
    """

    def __init__(self, target: NumberTargets, loss: RegressionLoss = _USUAL_LOSS) -> None:
        self._target = target
        self._loss = loss
        self._predicts_medians = loss.name in _MEDIAN_LOSSES or target.transform != "none"
        self.suffixes = [f"_{name}" for name in target.names] if len(target.names) > 1 else [""]
        self.num_outputs = len(target.names) * (2 if loss.has_scale else 1)

    def data_info(self) -> dict[str, int]:
        gaussian = {"num_targets": len(self._target.names)} if self._loss.has_scale else {}
        return {"num_outputs": self.num_outputs} | gaussian

    def output_directions(self) -> list[int]:
        return [int(index < len(self.suffixes)) for index in range(self.num_outputs)]

    def loss(self, outputs: jax.Array, batch: PyTree) -> jax.Array | Loss:
        truth = batch["targets"][:, None] if outputs.ndim == 3 else batch["targets"]
        if not self._target.allows_gaps:
            return self._loss.values(outputs, truth)
        is_known = ~jnp.isnan(truth)
        values = self._loss.values(outputs, jnp.where(is_known, truth, 1))
        return Loss(values, jnp.broadcast_to(is_known, values.shape).astype(values.dtype))

    def distribution(self, outputs: jax.Array) -> Gaussians:
        return Gaussians(*self._loss.moments(outputs.reshape(len(outputs), -1, outputs.shape[-1])))

    def exported(self, predicted: Calibrated) -> dict[str, jax.Array]:
        """As `quantities`, in JAX. Each array is [B, T]."""
        target = self._target
        low, high = target.bounds

        def decode(encoded: jax.Array) -> jax.Array:
            line = encoded * jnp.array([target.scale]) + jnp.array([target.center])
            values = low + (high - low) * _INVERSES[target.transform](line)
            return jnp.clip(values, *(end[None] for end in target.ends))

        return self._quantities(predicted, decode)

    def served(self, predicted: Calibrated) -> dict[str, jax.Array]:
        target = self._target
        for name, centre, scale in zip(target.names, target.center, target.scale, strict=True):
            require_float32(f"the target {name!r}", centre, scale)
        return self._by_column(self.exported(predicted))

    def labels(self) -> dict[str, np.ndarray]:
        return {}

    def about(self, level: float = USUAL_LEVEL) -> dict[str, Any]:
        return {"targets": self._target.names, LEVEL: level}

    def summarise(self, predicted: PyTree, truth: np.ndarray | None) -> PyTree:
        return predicted

    def validate(
        self, predicted: Gaussians, truth: np.ndarray, weights: RowWeights = None
    ) -> dict[str, float]:
        """Returns the metrics, with the `interval_scale` at which normal intervals cover 90%.

        This is split conformal prediction: the scale is the quantile of the standardised errors at
        rank 0.9 (N + 1), which a new error stays below with probability 0.9.
        """
        errors = np.abs(self._standardised(predicted, truth))
        fitted = {}
        for index, suffix, rows in self._labelled(truth):
            drawn = rows[weighted.resampled(weighted.take(weights, rows), len(rows))]
            reach = np.quantile(errors[drawn, index], USUAL_LEVEL, method="weibull")
            fitted[SCALE + suffix] = max(float(reach) / normal_reach(USUAL_LEVEL), _LEAST_SCALE)
        # A target with no validation labels takes the mean scale of the other targets.
        usual = float(np.mean([*fitted.values()]))
        fitted = {SCALE + suffix: usual for suffix in self.suffixes} | fitted
        return self._metrics(self.calibrate(predicted, fitted), truth, weights, self._loss) | fitted

    def calibration(
        self,
        predicted: Gaussians,
        truth: np.ndarray,
        clusters: np.ndarray | None = None,
        weights: RowWeights = None,
    ) -> dict[str, Any]:
        """Each target's `Shape`, and with `clusters` its `Moments`, if predictions are finite."""
        if not np.isfinite(predicted).all():
            return {}
        fitted: dict[str, Any] = {}
        for index, suffix, rows in self._labelled(truth):
            places = rows, slice(index, index + 1)
            found = Regression(self._target.column(index), self._loss)._fit_one(
                Gaussians(predicted.mean[places], predicted.variance[places]),
                truth[places],
                None if clusters is None else clusters[rows],
                weighted.take(weights, rows),
            )
            fitted |= {name + suffix: value for name, value in found.items()}
        return fitted

    def calibrate(self, predicted: Gaussians, validation: Mapping[str, Any]) -> Calibrated:
        """Without a `Shape`, as in an unfinished run, intervals are normal."""
        xp = predicted.mean.__array_namespace__()
        level = validation.get(LEVEL, USUAL_LEVEL)
        by_target = []
        for index, suffix in enumerate(self.suffixes):
            scale = validation[SCALE + suffix]
            stored = validation.get(SHAPE + suffix)
            shape = Shape(**stored) if stored else Shape.normal(scale)
            fitted = Moments(**validation.get(MOMENTS + suffix) or {})
            limits = [end[index] for end in self._target.encoded_ends]
            centre = (fitted.factor * predicted.mean[:, index] + fitted.shift).clip(*limits)
            variance = predicted.variance[:, index] + fitted.added_variance
            lower, upper = shape.ends(centre, xp.sqrt(variance), level)
            if fitted.lower_pile is not None:
                lower = xp.where(centre <= fitted.lower_pile, limits[0] - 1, lower)
            if fitted.upper_pile is not None:
                upper = xp.where(-centre <= fitted.upper_pile, limits[1] + 1, upper)
            lowest = -np.inf if fitted.lowest is None else fitted.lowest  # NumPy 2.0 needs a bound.
            mean = centre.clip(lowest, fitted.highest)
            ends = xp.minimum(lower, mean), xp.maximum(upper, mean)
            factors = (xp.full_like(mean, factor) for factor in (fitted.std_scale, fitted.skew))
            by_target.append((mean, variance * scale**2, *ends, *factors))
        return Calibrated(*(xp.asarray(field).T for field in zip(*by_target, strict=True)))

    def score(
        self, predicted: Calibrated, truth: np.ndarray, weights: RowWeights = None
    ) -> dict[str, float]:
        """Returns the metrics of calibrated predictions of `truth` [N, T]."""
        return self._metrics(predicted, truth, weights, self._loss._replace(outlier_rmses=np.inf))

    def points(self, predicted: Calibrated) -> np.ndarray:
        """The predictions [N, T] in the targets' units, or with a log link their logarithms."""
        values = self._target.decode(predicted.mean)
        return np.log(values) if self._loss.has_log_link else values

    def quantities(self, predicted: Calibrated) -> dict[str, np.ndarray]:
        """Arrays [N, T] in the targets' units. Beside a predicted median is the mean."""
        with np.errstate(over="ignore", invalid="ignore"):
            return self._quantities(predicted, self._target.decode)

    def columns(self, predicted: Calibrated) -> Predictions:
        return self._by_column(self.quantities(predicted))

    def truth_columns(self, truth: np.ndarray) -> Predictions:
        return {name: x.tolist() for name, x in self._by_column({"target": truth}).items()}

    def constant(
        self, train: np.ndarray, truth: np.ndarray, weights: RowWeights = None
    ) -> Gaussians:
        return self._baseline(simple_regressions.constant, train, train, weights)(truth)

    def linear(
        self, features: Any, train: np.ndarray, weights: RowWeights = None
    ) -> Callable[[Any], Gaussians]:
        return self._baseline(simple_regressions.linear, features, train, weights)

    def boosting(
        self, features: np.ndarray, train: np.ndarray, weights: RowWeights = None
    ) -> Callable[[Any], Gaussians]:
        return self._baseline(simple_regressions.boosting, features, train, weights)

    def _baseline(
        self, fit: simple_regressions.Fit, features: Any, train: np.ndarray, weights: RowWeights
    ) -> Callable[[Any], Gaussians]:
        encoded = self._target.encode(train)
        models = [
            fit(self._loss, features[rows], encoded[rows, index], weighted.take(weights, rows))
            for index, _, rows in self._labelled(train)
        ]

        def predict(new: Any) -> Gaussians:
            mean = np.stack([model(new) for model in models], axis=1)
            return Gaussians(mean, mean**self._loss.power)

        return predict

    def _by_column(self, quantities: Mapping[str, Any]) -> dict[str, Any]:
        """Splits arrays [N, T] into columns [N], whose names end in their targets'."""
        return {
            name + suffix: values[:, index]
            for index, suffix in enumerate(self.suffixes)
            for name, values in quantities.items()
        }

    def _labelled(self, truth: np.ndarray) -> Iterator[tuple[int, str, np.ndarray]]:
        """Yields each target that has labels: its index, its suffix, and the labelled rows."""
        for index, suffix in enumerate(self.suffixes):
            if len(rows := np.flatnonzero(~np.isnan(truth[:, index]))):
                yield index, suffix, rows

    def _metrics(
        self, predicted: Calibrated, truth: np.ndarray, weights: RowWeights, loss: RegressionLoss
    ) -> dict[str, float]:
        target = self._target
        ends = map(target.decode, (predicted.mean, predicted.lower, predicted.upper))
        with np.errstate(divide="ignore"):
            squares = self._standardised(predicted, truth) ** 2
            nll = (np.log(2 * np.pi * predicted.variance) + squares) / 2 - target.log_slope(truth)
        table = np.stack([truth, *ends, nll])
        by_target = {
            suffix: regression_metrics.of_target(
                regression_metrics.Rows(*table[:, rows, index]),
                weighted.take(weights, rows),
                loss,
                target.scale[index] if loss.has_log_link else target.std[index],
                are_medians=self._predicts_medians,
            )
            for index, suffix, rows in self._labelled(truth)
        }
        return regression_metrics.joined(by_target) | {"count": len(truth)}

    def _standardised(self, predicted: Gaussians | Calibrated, truth: np.ndarray) -> np.ndarray:
        lower, upper = self._target.encoded_ends
        errors = self._target.encode(truth) - np.clip(predicted.mean, lower[None], upper[None])
        return errors / np.sqrt(predicted.variance)

    def _quantities(self, predicted: Calibrated, decode: Callable[[Any], Any]) -> dict[str, Any]:
        """The mean and the standard deviation are integrated by Gauss-Hermite quadrature."""
        xp = predicted.mean.__array_namespace__()
        prediction = decode(predicted.mean)
        points = predicted.mean[None] + _NODES[:, None, None] * xp.sqrt(predicted.variance)[None]
        values = decode(points.reshape(-1, points.shape[2])).reshape(points.shape)
        offsets = values - prediction[None]
        weights = (_NODE_WEIGHTS / _NODE_WEIGHTS.sum())[:, None, None]
        shift = (offsets * weights).sum(axis=0)
        std = xp.sqrt(((offsets - shift[None]) ** 2 * weights).sum(axis=0)) * predicted.std_scale
        if self._loss.has_log_link:  # Quadrature would cut a normal distribution off at 0.
            std = decode(xp.sqrt(predicted.variance))
        quantities = {
            "prediction": prediction,
            "std": std,
            "lower": decode(predicted.lower),
            "upper": decode(predicted.upper),
        }
        if self._predicts_medians:
            mean = prediction + shift + predicted.skew * std
            quantities["mean"] = xp.clip(mean, *(end[None] for end in self._target.ends))
        return quantities

    def _fit_one(
        self,
        predicted: Gaussians,
        truth: np.ndarray,
        clusters: np.ndarray | None,
        weights: RowWeights,
    ) -> dict[str, Any]:
        """`calibration`, for a head of one target and rows that all have labels.

        Rows that are almost surely at a limit do not shape the intervals. They count towards the
        coverage only so far that the other rows miss at most one and a half times their share.
        """
        encoded = self._target.encode(truth)[:, 0]
        fitted = moments.centring(self._loss, predicted.mean[:, 0], encoded, weights)
        rows = weighted.resampled(weights, len(truth))
        encoded = encoded[rows]
        unclipped = fitted.factor * predicted.mean[rows, 0] + fitted.shift
        lower, upper = (end[0] for end in self._target.encoded_ends)
        mean = np.clip(unclipped, lower, upper)
        errors = encoded - mean
        variance = predicted.variance[rows, 0]
        inside = (lower < unclipped) & (unclipped < upper)
        inside |= inside.sum() < _FEWEST_INSIDE
        if clusters is None:
            shape = Shape.fit(unclipped[inside], (errors / np.sqrt(variance))[inside])
            return {SHAPE: shape._asdict()}
        if not self._loss.has_log_link:
            added = moments.added_variance(errors[inside], variance[inside])
            fitted = fitted._replace(added_variance=added)
        lower_pile, is_lowest = moments.pile(mean, encoded, lower)
        upper_pile, is_highest = moments.pile(-mean, -encoded, -upper)
        fitted = fitted._replace(lower_pile=lower_pile, upper_pile=upper_pile)
        is_unsure = inside & ~is_lowest & ~is_highest
        inside = is_unsure if is_unsure.sum() >= _FEWEST_INSIDE else inside
        std = np.sqrt(variance + fitted.added_variance)
        # A rare count's zeros would leave no width for any row.
        is_covered = fitted.are_in_piles(mean, errors) & (not self._loss.has_log_link)
        shape = Shape.fit(
            unclipped[inside],
            (errors / std)[inside],
            clusters[rows][inside],
            is_covered[inside],
            min(np.sum(is_covered & ~inside), inside.sum() // 2),
        )
        scale = max(moments.std_scale(errors, std), _LEAST_SCALE)
        calibrated = self.calibrate(predicted, {SCALE: scale, MOMENTS: fitted._asdict()})
        found = {name: values[rows, 0] for name, values in self.quantities(calibrated).items()}
        misses = truth[rows, 0] - found.get("mean", found["prediction"])
        fitted = fitted._replace(std_scale=moments.std_scale(misses, found["std"]))
        if self._predicts_medians:  # A median may well be at a limit.
            fitted = fitted._replace(skew=moments.skew(misses, fitted.std_scale * found["std"]))
        elif not self._loss.has_log_link:
            lowest, highest = moments.range_of_means(mean, encoded, lower, upper)
            fitted = fitted._replace(lowest=lowest, highest=highest)
        return {SHAPE: shape._asdict(), SCALE: scale, MOMENTS: fitted._asdict()}


def at_level(best_checkpoints: Checkpoints, level: float) -> Checkpoints:
    """Returns the checkpoints, with intervals that hold the share `level` of the targets."""
    require(0 < level < 1, "level", "a share, such as 0.95", level)
    return [
        best._replace(calibration={**(best.calibration or {}), LEVEL: level})
        for best in best_checkpoints
    ]


def level_of(best_checkpoints: Checkpoints) -> float:
    """The share of targets that the checkpoints' intervals are to hold."""
    return (best_checkpoints[0].calibration or {}).get(LEVEL, USUAL_LEVEL)


def uncentred(calibration: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the corrections of the predictions themselves, for a method that needs none."""
    return {
        key: value | {"factor": 1.0, "shift": 0.0} if key.startswith(MOMENTS) else value
        for key, value in calibration.items()
    }
