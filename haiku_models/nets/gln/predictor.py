"""A GLN as a model of standardised features, with the interface of the registry's models.

The prediction is the mean over the last layer. With one neuron there, that is the papers' last
neuron; with more, the jumps at their different gates average out.

Axes: B batch, D inputs, H heads: one for each target, or for each class against the rest.
"""

from collections.abc import Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models.nets.gln.bernoulli import BernoulliGLN
from haiku_models.nets.gln.gaussian import GaussianGLN
from haiku_models.nets.gln.layer import NormalizedRandomNormal
from haiku_models.nets.gln.network import Scalar
from haiku_models.nets.gln.wrappers import ConstantInputSigma


def _gates(offset_std: float) -> dict[str, Any]:
    """Hyperplanes that cut standardised data in every direction, near and far from its middle."""
    return {
        "hyp_w_init": NormalizedRandomNormal(axis=-1),
        "hyp_b_init": hk.initializers.RandomNormal(offset_std),
    }


class GLNRegressor:
    """A Gaussian GLN for each target. The features are both input means and side information.

    Targets should be scaled to [-1, 1].
    """

    def __init__(
        self,
        num_targets: int,
        output_sizes: Sequence[int],
        context_dim: int,
        offset_std: float,
        bias_max_mu: float,
        min_sigma_sq: float,
    ) -> None:
        if min_sigma_sq <= 0:
            raise ValueError(f"min_sigma_sq: expected a positive number, got {min_sigma_sq}.")
        options = {"bias_max_mu": bias_max_mu, "num_heads": num_targets, **_gates(offset_std)}
        self._network = ConstantInputSigma(
            lambda: GaussianGLN(output_sizes, context_dim, **options), input_sigma_sq=1.0
        )
        self._last_size = output_sizes[-1]
        self._min_sigma_sq = min_sigma_sq

    def __call__(self, inputs: jax.Array, is_training: bool) -> jax.Array:
        """Maps [B, ...] to [B, H, 2]: a mean and a variance."""
        infer = hk.vmap(
            lambda x: self._network.inference(x, x, self._min_sigma_sq), split_rng=False
        )
        return infer(inputs.reshape(len(inputs), -1))[:, :, -self._last_size :].mean(axis=2)

    def learn(
        self, inputs: jax.Array, targets: jax.Array, learning_rate: Scalar, **options: Any
    ) -> tuple[hk.Params, jax.Array]:
        """Returns new parameters and losses [B, H] for targets [B, H], by `batch_update`."""
        x = inputs.reshape(len(inputs), -1)
        params, _, losses = self._network.batch_update(
            x, x, targets, learning_rate, self._min_sigma_sq, **options
        )
        return params, losses[:, :, -self._last_size :].mean(axis=2)


class GLNClassifier:
    """A Bernoulli GLN for each class against the rest, on the features' sigmoids."""

    def __init__(
        self, num_classes: int, output_sizes: Sequence[int], context_dim: int, offset_std: float
    ) -> None:
        self._network = BernoulliGLN(
            output_sizes, context_dim, num_heads=num_classes, **_gates(offset_std)
        )
        self._last_size = output_sizes[-1]
        self._num_classes = num_classes

    def __call__(self, inputs: jax.Array, is_training: bool) -> jax.Array:
        """Maps [B, ...] to [B, H]: each class's probability. They need not add up to 1."""
        infer = hk.vmap(lambda x: self._network.inference(jax.nn.sigmoid(x), x), split_rng=False)
        return infer(inputs.reshape(len(inputs), -1))[:, :, -self._last_size :].mean(axis=2)

    def learn(
        self, inputs: jax.Array, labels: jax.Array, learning_rate: Scalar, **options: Any
    ) -> tuple[hk.Params, jax.Array]:
        """Returns new parameters and losses [B, H] for class indices [B], by `batch_update`."""
        targets = jnp.equal(labels[:, None], jnp.arange(self._num_classes)[None, :])
        return self.learn_shares(inputs, targets, learning_rate, **options)

    def rows(self, inputs: jax.Array) -> jax.Array:
        """Maps [B, ...] to the row of weights that each of all N neurons uses: [B, H, N]."""
        gated = hk.vmap(lambda x: self._network.rows(x, len(x)), split_rng=False)
        return gated(inputs.reshape(len(inputs), -1))

    def learn_shares(
        self, inputs: jax.Array, targets: jax.Array, learning_rate: Scalar, **options: Any
    ) -> tuple[hk.Params, jax.Array]:
        """As `learn`, with a target [B, H] from 0 to 1 for each head."""
        x = inputs.reshape(len(inputs), -1)
        params, _, losses = self._network.batch_update(
            jax.nn.sigmoid(x), x, targets, learning_rate, **options
        )
        return params, losses[:, :, -self._last_size :].mean(axis=2)
