"""The Bernoulli Gated Linear Network (Veness et al. 2021), for binary targets.

Axes: B batch, d inputs, n neurons of a layer, N neurons of all layers, S side information.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from haiku_models.nets.gln.layer import Initializer
from haiku_models.nets.gln.network import GatedLinearNetwork, Scalar, Update

EPSILON = 0.01
MAX_WEIGHT = 200.0


class _BernoulliNeurons:
    """Neurons that take a weighted sum of their input probabilities' logits."""

    num_bias = 1

    def initial_weight(self, num_inputs: int) -> float:
        return 0.0

    def with_bias(self, inputs: jax.Array) -> jax.Array:
        if inputs.ndim != 1:
            raise ValueError(
                f"inputs: expected [d] probabilities for each example, got {list(inputs.shape)}."
            )
        return jnp.append(inputs, jax.nn.sigmoid(jnp.ones((), jnp.result_type(inputs, float))))

    def predict(self, rows: jax.Array, inputs: jax.Array) -> jax.Array:
        clipped = jnp.clip(inputs, EPSILON, 1 - EPSILON)
        logits = jnp.log(clipped) - jnp.log1p(-clipped)
        return jax.nn.sigmoid(jnp.sum(rows * logits[None, :], axis=-1))

    def loss(
        self, rows: jax.Array, inputs: jax.Array, target: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        # As in the authors' code, a neuron beyond the clip gets no gradient, even when it is wrong.
        clipped = jnp.clip(self.predict(rows, inputs), EPSILON, 1 - EPSILON)
        target = target.astype(clipped.dtype)
        return -target * jnp.log(clipped) - (1 - target) * jnp.log1p(-clipped), clipped

    def limit(self, rows: jax.Array, steps: jax.Array) -> jax.Array:
        return jnp.clip(steps, -MAX_WEIGHT - rows, MAX_WEIGHT - rows)


class BernoulliGLN(GatedLinearNetwork):
    """A GLN whose inputs are probabilities, and whose neurons each predict P(target = 1).

    See `GatedLinearNetwork` for the arguments. `clip_norm`, which limits the norm of each neuron's
    gradient, is not in the paper.
    """

    def __init__(
        self,
        output_sizes: Sequence[int],
        context_dim: int,
        name: str = "bernoulli_gln",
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

    def inference(self, inputs: jax.Array, side_info: jax.Array) -> jax.Array:
        """Maps one example's inputs [d] and side information [S] to probabilities [N]."""
        return self._inference(_BernoulliNeurons(), inputs, side_info)

    def rows(self, side_info: jax.Array, num_inputs: int) -> jax.Array:
        """Maps one example's side information [S] to each neuron's row index, [N]."""
        layers = self._arrays(_BernoulliNeurons(), num_inputs, side_info)
        return jnp.concatenate([layer.contexts(side_info) for layer in layers], axis=-1)

    def update(
        self,
        inputs: jax.Array,  # [d]
        side_info: jax.Array,  # [S]
        target: Scalar,
        learning_rate: Scalar,
        *,
        clip_norm: Scalar | None = None,
    ) -> Update:
        """Learns from one example: returns new parameters, probabilities [N] and losses [N].

        Unlike those of `inference`, the probabilities are clipped to [0.01, 0.99].
        """
        return self._update(
            _BernoulliNeurons(), inputs, side_info, target, learning_rate, clip_norm
        )

    def batch_update(
        self,
        inputs: jax.Array,  # [B, d]
        side_info: jax.Array,  # [B, S]
        target: jax.Array,  # [B]
        learning_rate: Scalar,
        *,
        clip_norm: Scalar | None = None,
        axis_name: str | None = None,
    ) -> Update:
        """Averages `update`'s new parameters over a batch, and over the devices of `axis_name`.

        Returns them with clipped probabilities [B, N] and losses [B, N].
        """
        return self._batch_update(
            _BernoulliNeurons(), inputs, side_info, target, learning_rate, clip_norm, axis_name
        )
