"""The head for numbers: Gaussians, scored in the targets' units, with calibrated intervals.

Axes: B batch, E members of an ensemble, N examples, T targets.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from haiku_models import nets
from haiku_models.data.tables import targets
from haiku_models.data.tables.targets import NumberTargets
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks.heads import moments
from haiku_models.tasks.heads.intervals import USUAL_LEVEL, Shape, normal_reach
from haiku_models.tasks.heads.moments import Moments
from haiku_models.training.state import PyTree

ERROR_LOSSES = {"mae": jnp.abs, "mse": jnp.square, "huber": optax.huber_loss}
WITH_SCALE = ("nll", "laplace")
LOSSES = (*WITH_SCALE, *ERROR_LOSSES)
SCALE = "interval_scale"
SHAPE = "interval_shape"
LEVEL = "interval_level"
MOMENTS = "moments"
_MEDIAN_LOSSES = ("mae", "laplace", "huber")
_LEAST_SCALE = 1e-9  # A perfect fit would otherwise give a density of infinity.
_FEWEST_INSIDE = 20
_SHARE_FOR_SCALE = 0.3
_PENALTY_FOR_WORDS = 16.0  # Ridge's default of 1, scaled for rows of norm 4
NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(16)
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


class Forecast(NamedTuple):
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


class Options(NamedTuple):
    """How numbers are learned and predicted.

    Attributes:
      loss: one of `LOSSES`.
      beta: with "nll", from 0 for its plain gradient to 1 for that of the squared error.
    """

    loss: str = "nll"
    beta: float = 0.5


USUAL = Options()


class Regression:
    """With a loss of `WITH_SCALE`, a model gives T means and then T raw scales; else only means.

    Without scales, the variance is 1 until calibrated, and an interval depends on the mean alone.
    """

    def __init__(self, target: NumberTargets, options: Options = USUAL) -> None:
        self._target = target
        self._loss, self._beta = options
        self._has_scale = options.loss in WITH_SCALE
        self._predicts_medians = options.loss in _MEDIAN_LOSSES or target.transform != "none"
        self._suffixes = [f"_{name}" for name in target.names] if len(target.names) > 1 else [""]
        self.num_outputs = len(target.names) * (2 if self._has_scale else 1)

    def data_info(self) -> dict[str, int]:
        gaussian = {"num_targets": len(self._target.names)} if self._has_scale else {}
        return {"num_outputs": self.num_outputs} | gaussian

    def loss(self, outputs: jax.Array, batch: PyTree) -> jax.Array:
        truth = batch["targets"][:, None] if outputs.ndim == 3 else batch["targets"]
        if not self._has_scale:
            return ERROR_LOSSES[self._loss](outputs - truth)
        mean, std = nets.gaussian_head(outputs)
        if self._loss == "laplace":
            return _laplace_loss(truth - mean, std)
        nll = jnp.log(jnp.sqrt(2 * jnp.pi) * std) + ((truth - mean) / std) ** 2 / 2
        # The plain gradient neglects rows that have a large predicted variance. Scaling it by
        # a power of the std is beta-NLL (Seitzer et al. 2022); the value stays the NLL.
        weighted = nll * jax.lax.stop_gradient(std) ** (2 * self._beta)
        return weighted + jax.lax.stop_gradient(nll - weighted)

    def distribution(self, outputs: jax.Array) -> Gaussians:
        members = outputs.reshape(len(outputs), -1, outputs.shape[-1])
        if not self._has_scale:
            mean = members.mean(axis=1)
            return Gaussians(mean, jnp.ones_like(mean))
        mean, std = nets.gaussian_head(members)  # [B, E, T]
        return Gaussians(mean.mean(axis=1), (std**2).mean(axis=1) + mean.var(axis=1))

    def exported(self, predicted: Forecast) -> dict[str, jax.Array]:
        """As `quantities`, in JAX. Each array is [B, T]."""
        target = self._target
        low, high = target.bounds

        def decode(encoded: jax.Array) -> jax.Array:
            line = encoded * jnp.array([target.scale]) + jnp.array([target.center])
            values = low + (high - low) * _INVERSES[target.transform](line)
            return jnp.clip(values, *(end[None] for end in target.ends()))

        return self._quantities(predicted, decode)

    def about(self, level: float = USUAL_LEVEL) -> dict[str, Any]:
        return {"targets": self._target.names, LEVEL: level}

    def summarise(self, predicted: PyTree, truth: np.ndarray | None) -> PyTree:
        return predicted

    def validate(self, predicted: Gaussians, truth: np.ndarray) -> dict[str, float]:
        """Returns the metrics, with the `interval_scale` at which normal intervals cover 90%.

        This is split conformal prediction: the scale is the quantile of the standardised errors at
        rank 0.9 (N + 1), which a new error stays below with probability 0.9.
        """
        errors = np.abs(self._standardised(predicted, truth))
        reach = np.quantile(errors, USUAL_LEVEL, axis=0, method="weibull")
        fitted = self._named(SCALE, np.maximum(reach / normal_reach(USUAL_LEVEL), _LEAST_SCALE))
        return self.score(self.calibrate(predicted, fitted), truth) | fitted

    def calibration(
        self, predicted: Gaussians, truth: np.ndarray, clusters: np.ndarray | None = None
    ) -> dict[str, Any]:
        """Each target's `Shape`, and with `clusters` its `Moments`, if all predictions are finite.

        Rows that are predicted at a limit are left out of the shape. They are mostly exact, and
        would use up the coverage that the uncertain rows need.
        """
        if not np.isfinite(self._standardised(predicted, truth)).all():
            return {}
        lower, upper = self._target.encoded_ends()
        inside = (lower < predicted.mean) & (predicted.mean < upper)
        inside |= inside.sum(axis=0) < _FEWEST_INSIDE
        added = np.zeros(len(self._suffixes))
        if clusters is not None:
            plain = self._target.encode(truth) - self._within_limits(predicted.mean)
            for index, rows in enumerate(inside.T):
                added[index] = moments.added_variance(
                    plain[rows, index], predicted.variance[rows, index]
                )
        predicted = predicted._replace(variance=predicted.variance + added[None])
        errors = self._standardised(predicted, truth)
        fitted = {}
        for index, (suffix, rows) in enumerate(zip(self._suffixes, inside.T, strict=True)):
            labels = None if clusters is None else clusters[rows]
            shape = Shape.fit(predicted.mean[rows, index], errors[rows, index], labels)
            fitted[SHAPE + suffix] = shape._asdict()
        return fitted if clusters is None else fitted | self._fit_moments(predicted, truth, added)

    def calibrate(self, predicted: Gaussians, validation: Mapping[str, Any]) -> Forecast:
        """Without a `Shape`, as in an unfinished run, intervals are normal."""
        xp = predicted.mean.__array_namespace__()
        centres = self._within_limits(predicted.mean)
        level = validation.get(LEVEL, USUAL_LEVEL)
        by_target = []
        for index, suffix in enumerate(self._suffixes):
            scale = validation[SCALE + suffix]
            stored = validation.get(SHAPE + suffix)
            shape = Shape(**stored) if stored else Shape.normal(scale)
            fitted = Moments(**validation.get(MOMENTS + suffix) or {})
            variance = predicted.variance[:, index] + fitted.added_variance
            lower, upper = shape.ends(centres[:, index], xp.sqrt(variance), level)
            lowest = -np.inf if fitted.lowest is None else fitted.lowest  # NumPy 2.0 needs a bound.
            mean = xp.clip(centres[:, index], lowest, fitted.highest)
            ends = xp.minimum(lower, mean), xp.maximum(upper, mean)
            factors = (xp.full_like(mean, factor) for factor in (fitted.std_scale, fitted.skew))
            by_target.append((mean, variance * scale**2, *ends, *factors))
        return Forecast(*(xp.stack(field, axis=1) for field in zip(*by_target, strict=True)))

    def score(self, predicted: Forecast, truth: np.ndarray) -> dict[str, float]:
        """Returns the metrics of calibrated predictions of `truth` [N, T]."""
        target = self._target
        errors = target.decode(predicted.mean) - truth
        squared = np.mean(errors**2, axis=0)
        standardised = self._standardised(predicted, truth) ** 2
        nll = (np.log(2 * np.pi * predicted.variance) + standardised) / 2 - target.log_slope(truth)
        lower = target.decode(predicted.lower)
        upper = target.decode(predicted.upper)
        by_target = {
            "rmse": np.sqrt(squared),
            "mae": np.abs(errors).mean(axis=0),
            "nll": nll.mean(axis=0),
            "coverage": ((lower <= truth) & (truth <= upper)).mean(axis=0),
        }
        if self._predicts_medians:
            by_target["bias"] = errors.mean(axis=0)
        metrics = {name: float(values.mean()) for name, values in by_target.items()}
        metrics["rmse"] = float(np.sqrt(squared.mean()))
        for name, values in by_target.items():
            metrics |= self._named(name, values)
        return metrics | {
            "loss": float(np.mean(squared / np.square(target.std))),
            "count": len(truth),
        }

    def quantities(self, predicted: Forecast) -> dict[str, np.ndarray]:
        """Arrays [N, T] in the targets' units. Beside a predicted median is the mean."""
        with np.errstate(over="ignore", invalid="ignore"):
            return self._quantities(predicted, self._target.decode)

    def columns(self, predicted: Forecast) -> Predictions:
        quantities = self.quantities(predicted)
        return {
            name + suffix: values[:, index].tolist()
            for index, suffix in enumerate(self._suffixes)
            for name, values in quantities.items()
        }

    def truth_columns(self, truth: np.ndarray) -> Predictions:
        return {
            f"target{s}": column for s, column in zip(self._suffixes, truth.T.tolist(), strict=True)
        }

    def constant(self, train: np.ndarray, truth: np.ndarray) -> Gaussians:
        mean = np.tile(self._target.encode(train).mean(axis=0), (len(truth), 1))
        return Gaussians(mean, np.ones_like(mean))

    def linear(self, features: Any, train: np.ndarray) -> Callable[[Any], Gaussians]:
        """A ridge regression."""
        from sklearn import linear_model  # Takes over a second to import.

        ridge = linear_model.RidgeCV(alphas=np.logspace(-6, 4, 11))
        if not isinstance(features, np.ndarray):  # Sparse word counts: too wide to cross-validate.
            ridge = linear_model.Ridge(alpha=_PENALTY_FOR_WORDS)
        ridge.fit(features.astype(np.float64), self._target.encode(train))

        def predict(new: Any) -> Gaussians:
            mean = ridge.predict(new.astype(np.float64)).reshape(new.shape[0], -1)
            return Gaussians(mean, np.ones_like(mean))

        return predict

    def boosting(self, features: np.ndarray, train: np.ndarray) -> Callable[[Any], Gaussians]:
        from sklearn import ensemble, multioutput

        trees = ensemble.HistGradientBoostingRegressor(random_state=0)
        model = multioutput.MultiOutputRegressor(trees).fit(features, self._target.encode(train))

        def predict(new: np.ndarray) -> Gaussians:
            mean = model.predict(new)
            return Gaussians(mean, np.ones_like(mean))

        return predict

    def _named(self, name: str, values: np.ndarray) -> dict[str, float]:
        return {name + suffix: float(v) for suffix, v in zip(self._suffixes, values, strict=True)}

    def _standardised(self, predicted: Gaussians | Forecast, truth: np.ndarray) -> np.ndarray:
        errors = self._target.encode(truth) - self._within_limits(predicted.mean)
        return errors / np.sqrt(predicted.variance)

    def _within_limits(self, mean: Any) -> Any:
        lower, upper = self._target.encoded_ends()
        return mean.__array_namespace__().clip(mean, lower[None], upper[None])

    def _quantities(self, predicted: Forecast, decode: Callable[[Any], Any]) -> dict[str, Any]:
        """The mean and the standard deviation are integrated by Gauss-Hermite quadrature."""
        xp = predicted.mean.__array_namespace__()
        prediction = decode(predicted.mean)
        points = predicted.mean[None] + NODES[:, None, None] * xp.sqrt(predicted.variance)[None]
        offsets = (
            decode(points.reshape(-1, points.shape[2])).reshape(points.shape) - prediction[None]
        )
        weights = (NODE_WEIGHTS / NODE_WEIGHTS.sum())[:, None, None]
        shift = (offsets * weights).sum(axis=0)
        std = xp.sqrt(((offsets - shift[None]) ** 2 * weights).sum(axis=0)) * predicted.std_scale
        quantities = {
            "prediction": prediction,
            "std": std,
            "lower": decode(predicted.lower),
            "upper": decode(predicted.upper),
        }
        if self._predicts_medians:
            mean = prediction + shift + predicted.skew * std
            quantities["mean"] = xp.clip(mean, *(end[None] for end in self._target.ends()))
        return quantities

    def _fit_moments(
        self, predicted: Gaussians, truth: np.ndarray, added: np.ndarray
    ) -> dict[str, Any]:
        """Returns each target's `Moments`, with the scale at which its variance matches errors."""
        target = self._target
        mean = self._within_limits(predicted.mean)
        encoded = target.encode(truth)
        scales = map(moments.std_scale, (encoded - mean).T, np.sqrt(predicted.variance).T)
        fitted: dict[str, Any] = self._named(SCALE, np.maximum([*scales], _LEAST_SCALE))
        found = self.quantities(self.calibrate(predicted, fitted))
        for index, suffix in enumerate(self._suffixes):
            errors = (truth - found.get("mean", found["prediction"]))[:, index]
            std = found["std"][:, index]
            scale = moments.std_scale(errors, std)
            if self._predicts_medians:  # A median may well be at a limit.
                each = Moments(std_scale=scale, skew=moments.skew(errors, scale * std))
            else:
                ends = (end[index] for end in target.encoded_ends())
                each = Moments(
                    *moments.range_of_means(mean[:, index], encoded[:, index], *ends), scale
                )
            fitted[MOMENTS + suffix] = each._replace(added_variance=added[index].item())._asdict()
        return fitted


def _laplace_loss(errors: jax.Array, std: jax.Array) -> jax.Array:
    """The absolute error, with an extra gradient that fits a Laplace distribution's `std`.

    As in beta-NLL at 1, it is scaled so that no row counts for more because it looks easy.
    """
    fixed = jax.lax.stop_gradient
    scale = std / np.sqrt(2).item()
    nll = jnp.log(scale) + fixed(jnp.abs(errors)) / scale
    weighted = _SHARE_FOR_SCALE * fixed(scale) * nll
    return jnp.abs(errors) + (weighted - fixed(weighted))
