"""The Gaussian Gated Linear Network (Budden et al. 2020), for regression.

Axes: B batch, d inputs, m inputs with the bias inputs, n neurons of a layer, N neurons of all
layers, S side information. A trailing axis of 2 holds a mean and a variance.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from haiku_models.nets.gln.layer import Initializer
from haiku_models.nets.gln.network import GatedLinearNetwork, Scalar, Update

MAX_WEIGHT = 1000.0
MAX_SIGMA_SQ = 1e5


@dataclasses.dataclass(frozen=True)
class _GaussianNeurons:
    """Neurons that multiply their input Gaussians, each raised to the power of its weight."""

    num_bias: int
    bias_max_mu: float
    bias_sigma_sq: float
    min_sigma_sq: Scalar

    def initial_weight(self, num_inputs: int) -> float:
        return 1 / num_inputs

    def with_bias(self, inputs: jax.Array) -> jax.Array:
        if inputs.ndim != 2 or inputs.shape[1] != 2:
            raise ValueError(
                f"inputs: expected [d, 2] for each example, a mean and a variance, got "
                f"{list(inputs.shape)}. ConstantInputSigma adds the variances to plain means."
            )
        dtype = jnp.result_type(inputs, float)
        means = jnp.linspace(-self.bias_max_mu, self.bias_max_mu, self.num_bias, dtype=dtype)
        bias = jnp.stack([means, jnp.full_like(means, self.bias_sigma_sq)], axis=-1)
        return jnp.concatenate([inputs, bias])

    def predict(self, rows: jax.Array, inputs: jax.Array) -> jax.Array:
        precisions = 1 / inputs[:, 1]  # [m]
        natural = jnp.stack([precisions, precisions * inputs[:, 0]], axis=-1)  # [m, 2]
        rows = jnp.clip(rows, -MAX_WEIGHT, MAX_WEIGHT)
        precision, weighted_mean = jnp.dot(rows, natural, precision="highest").T  # each [n]
        # The limits are on the variance, so a negative precision counts as too small a variance.
        too_narrow = (precision < 0) | (precision * self.min_sigma_sq > 1)
        allowed = jnp.where(
            too_narrow, 1 / self.min_sigma_sq, jnp.maximum(precision, 1 / MAX_SIGMA_SQ)
        )
        # The effect of projecting each row, along `precisions`, to where it gives the allowed
        # precision. That is for this pass only: the stored weights stay as they are.
        along = jnp.sum(precisions * natural[:, 1]) / jnp.sum(precisions**2)
        mean = (weighted_mean - (precision - allowed) * along) / allowed
        return jnp.stack([mean, 1 / allowed], axis=-1)

    def loss(
        self, rows: jax.Array, inputs: jax.Array, target: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        predictions = self.predict(rows, inputs)
        mean, variance = predictions[:, 0], predictions[:, 1]
        return (jnp.log(2 * jnp.pi * variance) + (target - mean) ** 2 / variance) / 2, predictions

    def limit(self, rows: jax.Array, steps: jax.Array) -> jax.Array:
        return steps


class GaussianGLN(GatedLinearNetwork):
    """A GLN whose neurons each predict the target's mean and variance.

    Every layer appends `bias_len` Gaussians to its inputs, with means spread evenly over
    [-bias_max_mu, bias_max_mu] and variance `bias_sigma_sq`. `min_sigma_sq`, an argument of each
    method, is the minimum variance that a neuron may predict, in the units of the scaled target.
    See `GatedLinearNetwork` for the other arguments.

    The paper's update diverges easily. `clip_norm`, which limits the norm of each neuron's
    gradient, prevents that, and is not in the paper.
    """

    def __init__(
        self,
        output_sizes: Sequence[int],
        context_dim: int,
        bias_len: int = 3,
        bias_max_mu: float = 1.0,
        bias_sigma_sq: float = 1.0,
        name: str = "gaussian_gln",
        *,
        num_heads: int | None = None,
        hyp_w_init: Initializer | None = None,
        hyp_b_init: Initializer | None = None,
    ) -> None:
        super().__init__(
            output_sizes,
            context_dim,
            num_heads=num_heads,
            hyp_w_init=hyp_w_init,
            hyp_b_init=hyp_b_init,
            name=name,
        )
        self._bias = (bias_len, bias_max_mu, bias_sigma_sq)

    def inference(self, inputs: jax.Array, side_info: jax.Array, min_sigma_sq: Scalar) -> jax.Array:
        """Maps one example's inputs [d, 2] and side information [S] to predictions [N, 2]."""
        return self._inference(_GaussianNeurons(*self._bias, min_sigma_sq), inputs, side_info)

    def update(
        self,
        inputs: jax.Array,  # [d, 2]
        side_info: jax.Array,  # [S]
        target: Scalar,
        learning_rate: Scalar,
        min_sigma_sq: Scalar,
        *,
        clip_norm: Scalar | None = None,
    ) -> Update:
        """Learns from one example: returns new parameters, predictions [N, 2] and losses [N]."""
        neurons = _GaussianNeurons(*self._bias, min_sigma_sq)
        return self._update(neurons, inputs, side_info, target, learning_rate, clip_norm)

    def batch_update(
        self,
        inputs: jax.Array,  # [B, d, 2]
        side_info: jax.Array,  # [B, S]
        target: jax.Array,  # [B]
        learning_rate: Scalar,
        min_sigma_sq: Scalar,
        *,
        clip_norm: Scalar | None = None,
        axis_name: str | None = None,
    ) -> Update:
        """Averages `update`'s new parameters over a batch, and over the devices of `axis_name`.

        Returns them with predictions [B, N, 2] and losses [B, N].
        """
        neurons = _GaussianNeurons(*self._bias, min_sigma_sq)
        return self._batch_update(
            neurons, inputs, side_info, target, learning_rate, clip_norm, axis_name
        )
