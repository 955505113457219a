"""The head for numbers: Gaussians, scored in the targets' units, with calibrated intervals.

Axes: B batch, E members of an ensemble, N examples, T targets.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from haiku_models import nets
from haiku_models.data.tables import targets
from haiku_models.data.tables.targets import NumberTargets
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks.heads.intervals import USUAL_LEVEL, Shape, normal_reach
from haiku_models.training.state import PyTree

ERROR_LOSSES = {"mae": jnp.abs, "mse": jnp.square, "huber": optax.huber_loss}
WITH_SCALE = ("nll", "laplace")
LOSSES = (*WITH_SCALE, *ERROR_LOSSES)
SCALE = "interval_scale"
SHAPE = "interval_shape"
LEVEL = "interval_level"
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
    """`Gaussians` once calibrated, with the ends of their intervals."""

    mean: Any
    variance: Any
    lower: Any
    upper: Any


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

        prediction = decode(predicted.mean)
        points = predicted.mean[None] + NODES[:, None, None] * jnp.sqrt(predicted.variance)[None]
        values = jax.vmap(decode)(points) - prediction[None]
        weights = (NODE_WEIGHTS / NODE_WEIGHTS.sum())[:, None, None]
        spread = values - (values * weights).sum(axis=0, keepdims=True)
        return {
            "prediction": prediction,
            "std": jnp.sqrt((spread**2 * weights).sum(axis=0)),
            "lower": decode(predicted.lower),
            "upper": decode(predicted.upper),
        }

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

    def calibration(self, predicted: Gaussians, truth: np.ndarray) -> dict[str, Any]:
        """Each target's `Shape`, unless its predictions are not finite.

        Rows that are predicted at a limit are left out. They are mostly exact, and would use up
        the coverage that the uncertain rows need.
        """
        lower, upper = self._target.encoded_ends()
        inside = (lower < predicted.mean) & (predicted.mean < upper)
        inside |= inside.sum(axis=0) < _FEWEST_INSIDE
        columns = self._suffixes, predicted.mean.T, self._standardised(predicted, truth).T, inside.T
        return {
            SHAPE + suffix: Shape.fit(mean[rows], errors[rows])._asdict()
            for suffix, mean, errors, rows in zip(*columns, strict=True)
            if np.isfinite(errors).all()
        }

    def calibrate(self, predicted: Gaussians, validation: Mapping[str, Any]) -> Forecast:
        """Without a `Shape`, as in an unfinished run, intervals are normal."""
        xp = predicted.mean.__array_namespace__()
        mean = self._within_limits(predicted.mean)
        std = xp.sqrt(predicted.variance)
        scales = [validation[SCALE + suffix] for suffix in self._suffixes]
        level = validation.get(LEVEL, USUAL_LEVEL)
        ends = []
        for index, suffix in enumerate(self._suffixes):
            stored = validation.get(SHAPE + suffix)
            shape = Shape(**stored) if stored else Shape.normal(scales[index])
            ends.append(shape.ends(mean[:, index], std[:, index], level))
        lower, upper = (xp.stack(side, axis=1) for side in zip(*ends, strict=True))
        return Forecast(mean, predicted.variance * np.square([scales]), lower, upper)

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
        metrics = {name: float(values.mean()) for name, values in by_target.items()}
        metrics["rmse"] = float(np.sqrt(squared.mean()))
        for name, values in by_target.items():
            metrics |= self._named(name, values)
        return metrics | {
            "loss": float(np.mean(squared / np.square(target.std))),
            "count": len(truth),
        }

    def quantities(self, predicted: Forecast) -> dict[str, np.ndarray]:
        """Arrays [N, T] in the targets' units. Under a transform, the prediction is the median."""
        return {
            "prediction": self._target.decode(predicted.mean),
            "std": self._std(predicted),
            "lower": self._target.decode(predicted.lower),
            "upper": self._target.decode(predicted.upper),
        }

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

    def _std(self, predicted: Forecast) -> np.ndarray:
        """The standard deviation in the target's units, by Gauss-Hermite quadrature."""
        points = predicted.mean[None] + NODES[:, None, None] * np.sqrt(predicted.variance)[None]
        values = self._target.decode(points)
        with np.errstate(over="ignore", invalid="ignore"):
            deviations = values - np.average(values, axis=0, weights=NODE_WEIGHTS)
            return np.sqrt(np.average(deviations**2, axis=0, weights=NODE_WEIGHTS))


def _laplace_loss(errors: jax.Array, std: jax.Array) -> jax.Array:
    """The absolute error, with an extra gradient that fits a Laplace distribution's `std`.

    As in beta-NLL at 1, it is scaled so that no row counts for more because it looks easy.
    """
    fixed = jax.lax.stop_gradient
    scale = std / np.sqrt(2).item()
    nll = jnp.log(scale) + fixed(jnp.abs(errors)) / scale
    weighted = _SHARE_FOR_SCALE * fixed(scale) * nll
    return jnp.abs(errors) + (weighted - fixed(weighted))
