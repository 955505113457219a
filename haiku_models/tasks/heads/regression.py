"""The head for numbers: Gaussians, scored in the targets' own units, with calibrated intervals.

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
from haiku_models.training.state import PyTree

ERROR_LOSSES = {"mae": jnp.abs, "mse": jnp.square, "huber": optax.huber_loss}
LOSSES = ("nll", *ERROR_LOSSES)
COVERAGE = 0.9
Z = 1.6448536269514722  # A normal holds COVERAGE within this many standard deviations.
_LEAST_SCALE = 1e-9  # A perfect fit would otherwise give a density of infinity.
_PENALTY_FOR_WORDS = 16.0  # the usual 1, for rows of length 4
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


class Regression:
    """With the loss "nll", a model gives T means and then T raw scales. With another, only means.

    Their variance is then 1 until it is calibrated, so all intervals are equally wide.
    """

    def __init__(self, target: NumberTargets, loss: str = "nll") -> None:
        self._target = target
        self._loss = loss
        self._suffixes = [f"_{name}" for name in target.names] if len(target.names) > 1 else [""]
        self.num_outputs = len(target.names) * (2 if loss == "nll" else 1)

    def data_info(self) -> dict[str, int]:
        gaussian = {"num_targets": len(self._target.names)} if self._loss == "nll" else {}
        return {"num_outputs": self.num_outputs} | gaussian

    def loss(self, outputs: jax.Array, batch: PyTree) -> jax.Array:
        truth = batch["targets"][:, None] if outputs.ndim == 3 else batch["targets"]
        if self._loss != "nll":
            return ERROR_LOSSES[self._loss](outputs - truth)
        mean, std = nets.gaussian_head(outputs)
        nll = jnp.log(jnp.sqrt(2 * jnp.pi) * std) + ((truth - mean) / std) ** 2 / 2
        # The plain gradient neglects rows to which the model has given a large variance. Scaling it
        # by the std is beta-NLL at beta 0.5 (Seitzer et al. 2022); the value stays the NLL.
        weighted = nll * jax.lax.stop_gradient(std)
        return weighted + jax.lax.stop_gradient(nll - weighted)

    def distribution(self, outputs: jax.Array) -> Gaussians:
        members = outputs.reshape(len(outputs), -1, outputs.shape[-1])
        if self._loss != "nll":
            mean = members.mean(axis=1)
            return Gaussians(mean, jnp.ones_like(mean))
        mean, std = nets.gaussian_head(members)  # [B, E, T]
        return Gaussians(mean.mean(axis=1), (std**2).mean(axis=1) + mean.var(axis=1))

    def exported(self, predicted: Gaussians) -> dict[str, jax.Array]:
        """`columns` once more, in JAX: each is [B, T]."""
        target = self._target
        low, high = target.bounds

        def at(deviations: float | jax.Array) -> jax.Array:
            encoded = predicted.mean + deviations * jnp.sqrt(predicted.variance)
            line = encoded * jnp.array([target.scale]) + jnp.array([target.center])
            return low + (high - low) * _INVERSES[target.transform](line)

        weights = (NODE_WEIGHTS / NODE_WEIGHTS.sum())[:, None, None]
        values = jax.vmap(at)(jnp.asarray(NODES)) - at(0)[None]
        spread = values - (values * weights).sum(axis=0, keepdims=True)
        std = jnp.sqrt((spread**2 * weights).sum(axis=0))
        return {"prediction": at(0), "std": std, "lower": at(-Z), "upper": at(Z)}

    def about(self) -> dict[str, Any]:
        return {"targets": self._target.names}

    def summarise(self, predicted: Gaussians, truth: np.ndarray | None) -> Gaussians:
        return predicted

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

    def constant(self, train: np.ndarray, truth: np.ndarray) -> Gaussians:
        mean = np.tile(self._target.encode(train).mean(axis=0), (len(truth), 1))
        return Gaussians(mean, np.ones_like(mean))

    def linear(self, features: Any, train: np.ndarray) -> Callable[[Any], Gaussians]:
        """A ridge regression."""
        from sklearn import linear_model  # Takes over a second to import.

        ridge = linear_model.RidgeCV(alphas=np.logspace(-6, 4, 11))
        if not isinstance(
            features, np.ndarray
        ):  # Sparse counts of words, too many for that search.
            ridge = linear_model.Ridge(alpha=_PENALTY_FOR_WORDS)
        ridge.fit(features.astype(np.float64), self._target.encode(train))

        def predict(new: Any) -> Gaussians:
            mean = ridge.predict(new.astype(np.float64)).reshape(new.shape[0], -1)
            return Gaussians(mean, np.ones_like(mean))

        return predict

    def _named(self, name: str, values: np.ndarray) -> dict[str, float]:
        return {name + suffix: float(v) for suffix, v in zip(self._suffixes, values, strict=True)}

    def _interval(self, predicted: Gaussians) -> tuple[np.ndarray, np.ndarray]:
        reach = Z * np.sqrt(predicted.variance)
        decode = self._target.decode
        return decode(predicted.mean - reach), decode(predicted.mean + reach)

    def _std(self, predicted: Gaussians) -> np.ndarray:
        """The standard deviation in the target's units, by Gauss-Hermite quadrature."""
        points = predicted.mean[None] + NODES[:, None, None] * np.sqrt(predicted.variance)[None]
        values = self._target.decode(points)
        with np.errstate(over="ignore", invalid="ignore"):
            deviations = values - np.average(values, axis=0, weights=NODE_WEIGHTS)
            return np.sqrt(np.average(deviations**2, axis=0, weights=NODE_WEIGHTS))
