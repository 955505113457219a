"""A ResNet with a Gaussian over its weights, for variational inference (Rudner et al. 2022).

Axes: S samples, B batch, M context inputs, F features, K classes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models.nets.convolution import Conv2D
from haiku_models.nets.resnet import sizes

_MEANS: dict[str, Callable[[int], hk.initializers.Initializer]] = {
    "uniform": lambda fan_in: hk.initializers.RandomUniform(-(fan_in**-0.5), fan_in**-0.5),
    "he_normal": lambda fan_in: hk.initializers.RandomNormal((2 / fan_in) ** 0.5),
    "zeros": lambda fan_in: jnp.zeros,
}


class Gaussian(NamedTuple):
    """Independent normal distributions, or with no `log_variance` fixed values."""

    mean: jax.Array
    log_variance: jax.Array | None

    def draw(self, stochastic: bool) -> jax.Array:
        """Draws a sample with a new key, or returns the mean."""
        if self.log_variance is None or not stochastic:
            return self.mean
        noise = jax.random.normal(hk.next_rng_key(), self.mean.shape, jnp.float32)
        return self.mean + jnp.exp(self.log_variance / 2) * noise.astype(self.mean.dtype)


class Samples(NamedTuple):
    """Several predictions [S, B, K], with their mean and population variance [B, K]."""

    samples: jax.Array
    mean: jax.Array
    variance: jax.Array


class _Weights(NamedTuple):
    """How a layer's parameters are initialised."""

    mean: str
    log_variance: Sequence[float] | None

    def get(self, name: str, shape: Sequence[int], dtype: Any, fan_in: int) -> Gaussian:
        mean = hk.get_parameter(f"{name}_mu", shape, dtype, _MEANS[self.mean](fan_in))
        if self.log_variance is None:
            return Gaussian(mean, None)
        between = hk.initializers.RandomUniform(*self.log_variance)
        return Gaussian(mean, hk.get_parameter(f"{name}_logvar", shape, dtype, between))


class _Convolution(Conv2D):
    def __init__(self, weights: _Weights, stochastic: bool, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._weights, self._stochastic = weights, stochastic

    @hk.transparent
    def kernel(self, shape: Sequence[int], dtype: Any, init: Any) -> jax.Array:
        return self._weights.get("w", shape, dtype, math.prod(shape[:-1])).draw(self._stochastic)


class _LastLayer(hk.Module):
    def __call__(self, x: jax.Array, size: int, weights: _Weights) -> Gaussian:
        """Returns the weights [F + 1, K] for features [B, F]. The last row is the bias."""
        fan_in = x.shape[1]
        w = weights.get("w", (fan_in, size), x.dtype, fan_in)
        b = weights.get("b", (size,), x.dtype, fan_in)
        return jax.tree.map(lambda w, b: jnp.concatenate([w, b[None]]), w, b)


class StochasticResNet(hk.Module):
    """Maps images [B, H, W, C] to logits [B, K], with one draw of the weights for the whole batch.

    Kernels are `w_mu`, with `w_logvar` where they are stochastic. Batch norm is never stochastic.

    Args:
      output_dim: K.
      activation_fn: "relu" or "tanh".
      stochastic_parameters: whether weights have a distribution.
      linear_model: whether only the last layer's weights have a distribution.
      dropout: whether `dropout_rate` applies.
      dropout_rate: as `ResNet`'s.
      size: the trunk, such as `nets.resnet50`.
      mean_init: "uniform" on ±1/√fan-in, "he_normal" or "zeros".
      log_variance_init: the range of a uniform distribution.
      name: the module's name.
      **options: further arguments of the trunk.
    """

    def __init__(
        self,
        output_dim: int,
        activation_fn: str = "relu",
        stochastic_parameters: bool = False,
        linear_model: bool = False,
        dropout: bool = False,
        dropout_rate: float = 0.0,
        *,
        size: sizes.Size = sizes.resnet50,
        mean_init: str = "uniform",
        log_variance_init: Sequence[float] = (-20.0, -18.0),
        name: str = "stochastic_resnet",
        **options: Any,
    ) -> None:
        super().__init__(name=name)
        if mean_init not in _MEANS:
            raise ValueError(f"mean_init: expected one of {', '.join(_MEANS)}, got {mean_init!r}.")
        if len(log_variance_init) != 2 or log_variance_init[0] > log_variance_init[1]:
            raise ValueError(f"log_variance_init: expected low,high; got {log_variance_init}.")
        self._output_dim = output_dim
        self._last = _Weights(mean_init, log_variance_init if stochastic_parameters else None)
        self._inner = _Weights(mean_init, None) if linear_model else self._last
        fixed = {"activation": activation_fn, "dropout_rate": dropout_rate * dropout}
        self._trunk = functools.partial(
            size, None, **{"zero_init_residual": True} | fixed | options
        )

    def __call__(self, inputs: jax.Array, is_training: bool, stochastic: bool = True) -> jax.Array:
        features, last = self.linearised(inputs, is_training, stochastic)
        return features @ last.draw(stochastic)

    @hk.name_like("__call__")
    def linearised(
        self, inputs: jax.Array, is_training: bool, stochastic: bool = True
    ) -> tuple[jax.Array, Gaussian]:
        """Returns the features with a 1 appended, [B, F + 1], and the last layer [F + 1, K]."""
        convolution = functools.partial(_Convolution, self._inner, stochastic)
        x = self._trunk(convolution=convolution)(inputs, is_training)
        last = _LastLayer(name="logits")(x, self._output_dim, self._last)
        return jnp.concatenate([x, jnp.ones_like(x[:, :1])], axis=1), last

    @hk.name_like("__call__")
    def sample(self, inputs: jax.Array, num_samples: int, probabilities: bool = True) -> Samples:
        """Evaluates with S draws of the weights. To predict, average probabilities, not logits."""
        if self._inner.log_variance is None:  # Then the trunk runs only once.
            features, last = self.linearised(inputs, False)
            samples = jnp.stack([features @ last.draw(True) for _ in range(num_samples)])
        else:
            samples = hk.map(lambda _: self(inputs, False), jnp.arange(num_samples))
        if probabilities:
            samples = jax.nn.softmax(samples.astype(jnp.promote_types(samples.dtype, jnp.float32)))
        return Samples(samples, samples.mean(axis=0), samples.var(axis=0))

    def distributions(self) -> list[Gaussian]:
        """The distributions of all stochastic weights. Call the module first."""
        params = self.params_dict()
        named = sorted(key.removesuffix("_logvar") for key in params if key.endswith("_logvar"))
        return [Gaussian(params[f"{name}_mu"], params[f"{name}_logvar"]) for name in named]


resnet50_fsvi = StochasticResNet


def weight_space_kl(weights: Sequence[Gaussian], prior_variance: Any) -> jax.Array:
    """KL(q ‖ p) summed over all weights, for a prior p with a mean of 0."""
    total = jnp.zeros(())
    for gaussian in weights:  # Half precision cannot sum millions of terms.
        mean, log_variance = (jnp.asarray(array).astype(total.dtype) for array in gaussian)
        log_ratio = log_variance - jnp.log(prior_variance)
        total += jnp.sum(jnp.exp(log_ratio) + mean**2 / prior_variance - 1 - log_ratio) / 2
    return total


def function_space_kl(
    features: jax.Array, last: Gaussian, prior_variance: Any, noise: float = 1e-2
) -> jax.Array:
    """KL(q ‖ p) of the logits [M, K] at context inputs, summed over classes.

    Under q each class's logits are normal, with the covariance J diag(σ²) Jᵀ, where the Jacobian J
    is the `features` [M, F + 1]. Under p they are independent, with a mean of 0. A variance of
    `noise` times the prior's is added to q's, so that it has a density when contexts are alike.
    """
    count, mean = len(features), features @ last.mean
    variances = jnp.exp(jnp.asarray(last.log_variance)) / prior_variance
    covariances = jnp.einsum("mf,fk,nf->kmn", features, variances, features, precision="highest")
    covariances += noise * jnp.eye(count, dtype=features.dtype)[None]
    roots = jnp.diagonal(jnp.linalg.cholesky(covariances), axis1=1, axis2=2)  # [K, M]
    traces = jnp.trace(covariances, axis1=1, axis2=2).sum()
    return (traces + jnp.sum(mean**2) / prior_variance - mean.size) / 2 - jnp.log(roots).sum()
