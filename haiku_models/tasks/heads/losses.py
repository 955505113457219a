"""The losses by which numbers are learnt, and what each makes of a model's outputs.

Axes: B batch, E members of an ensemble, O outputs, T targets.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from haiku_models import nets
from haiku_models.data.tables.targets import LOG_LINKS

_OF_ERRORS = {"mae": jnp.abs, "mse": jnp.square, "huber": optax.huber_loss}
WITH_SCALE = ("nll", "laplace")
NAMES = (*WITH_SCALE, *_OF_ERRORS, *LOG_LINKS, "quantile")
_SHARE_FOR_SCALE = 0.3
_LARGEST_LOG = 20.0  # A mean's square must stay finite, and above 0, in float32.


class RegressionLoss(NamedTuple):
    """How numbers are learnt. The config's keys are `regression_loss` and the other attributes.

    Attributes:
      name: one of `NAMES`.
      nll_beta: with "nll", from 0 for its plain gradient to 1 for that of the squared error.
      quantile: with "quantile", the share of targets that are to lie below the prediction.
      tweedie_power: with "tweedie", the power of the mean by which the variance grows.
      outlier_rmses: in validation's `loss`, errors beyond this many RMSEs count only linearly.
    """

    name: str = "nll"
    nll_beta: float = 0.5
    quantile: float = 0.5
    tweedie_power: float = 1.5
    outlier_rmses: float = np.inf

    @property
    def has_scale(self) -> bool:
        """Whether a model gives T raw scales after its T means."""
        return self.name in WITH_SCALE

    @property
    def has_log_link(self) -> bool:
        """Whether a model gives the means' logarithms."""
        return self.name in LOG_LINKS

    @property
    def power(self) -> float:
        """The power of the mean by which the variance grows."""
        return {"poisson": 1, "gamma": 2, "tweedie": self.tweedie_power}.get(self.name, 0)

    def values(self, outputs: jax.Array, truth: jax.Array) -> jax.Array:
        """Returns the losses [..., T] of outputs [..., O]."""
        if self.has_log_link:
            return deviance(truth, _from_logs(outputs), self.power) / 2
        if self.name == "quantile":
            return pinball(truth - outputs, self.quantile)
        if not self.has_scale:
            return _OF_ERRORS[self.name](outputs - truth)
        mean, std = nets.gaussian_head(outputs)
        if self.name == "laplace":
            return _laplace(truth - mean, std)
        nll = jnp.log(jnp.sqrt(2 * jnp.pi) * std) + ((truth - mean) / std) ** 2 / 2
        # The plain gradient neglects rows that have a large predicted variance. Scaling it by
        # a power of the std is beta-NLL (Seitzer et al. 2022); the value stays the NLL.
        weighted = nll * jax.lax.stop_gradient(std) ** (2 * self.nll_beta)
        return weighted + jax.lax.stop_gradient(nll - weighted)

    def moments(self, members: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Maps outputs [B, E, O] to the mean and the variance [B, T] of the members' mixture."""
        if self.has_scale:
            mean, std = nets.gaussian_head(members)  # [B, E, T]
            return mean.mean(axis=1), (std**2).mean(axis=1) + mean.var(axis=1)
        mean = (_from_logs(members) if self.has_log_link else members).mean(axis=1)
        return mean, mean**self.power


def deviance(truth: Any, mean: Any, power: float) -> Any:
    """Tweedie's unit deviance: Poisson's at a `power` of 1, gamma's at 2. For NumPy or JAX."""
    xp = mean.__array_namespace__()
    if power == 1:
        return 2 * (truth * xp.log(xp.where(truth > 0, truth, 1) / mean) - truth + mean)
    if power == 2:
        return 2 * (xp.log(mean / truth) + truth / mean - 1)
    low, high = 1 - power, 2 - power
    return 2 * (truth**high / (low * high) - truth * mean**low / low + mean**high / high)


def pinball(errors: Any, quantile: float) -> Any:
    """The loss whose minimum is at a `quantile`, for targets less predictions. For NumPy or JAX."""
    return errors * (quantile - (errors < 0).astype(errors.dtype))


def _from_logs(outputs: jax.Array) -> jax.Array:
    return jnp.exp(jnp.clip(outputs, -_LARGEST_LOG, _LARGEST_LOG))


def _laplace(errors: jax.Array, std: jax.Array) -> jax.Array:
    """The absolute error, with an extra gradient that fits a Laplace distribution's `std`.

    As in beta-NLL at 1, it is scaled so that no row counts for more because it looks easy.
    """
    fixed = jax.lax.stop_gradient
    scale = std / np.sqrt(2).item()
    nll = jnp.log(scale) + fixed(jnp.abs(errors)) / scale
    weighted = _SHARE_FOR_SCALE * fixed(scale) * nll
    return jnp.abs(errors) + (weighted - fixed(weighted))
