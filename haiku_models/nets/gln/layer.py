"""One layer of a Gated Linear Network: its weights, and the gates that choose their rows.

Axes: B batch, n neurons, m inputs with the bias inputs, C hyperplanes of a neuron,
S side information, K rows of weights.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models.nets import platforms

Initializer = hk.initializers.Initializer


class LayerArrays(NamedTuple):
    """A layer's parameter and state, with the pure functions on them."""

    weights: jax.Array  # [n, 2^C, m]
    hyperplanes: jax.Array  # [n, C, S]
    hyperplane_bias: jax.Array  # [n, C]

    def contexts(self, side_info: jax.Array) -> jax.Array:
        """Maps side information [S] to each neuron's row of weights, [n]."""
        # At an accelerator's default precision, rounding would flip gates with the batch size.
        projection = jnp.dot(self.hyperplanes, side_info, precision="highest")  # [n, C]
        bits = (projection > self.hyperplane_bias).astype(jnp.int32)
        place = jnp.broadcast_to(jnp.arange(bits.shape[-1], dtype=jnp.int32), bits.shape)
        return jnp.sum(bits << place, axis=-1, dtype=jnp.int32)

    def rows(self, contexts: jax.Array) -> jax.Array:
        """Picks the weights [n, m] that `contexts` [n] select."""
        return jnp.asarray(self.weights)[jnp.arange(len(contexts)), contexts]

    def add(self, contexts: jax.Array, steps: jax.Array) -> jax.Array:
        """Returns the weights with `steps` [B, n, m] added to the rows `contexts` [B, n]."""
        return platforms.choose(
            _scattered, _added_in_order, self.weights, contexts, steps.astype(self.weights.dtype)
        )


def _scattered(weights: jax.Array, contexts: jax.Array, steps: jax.Array) -> jax.Array:
    return weights.at[jnp.arange(len(weights))[None], contexts].add(steps)


def _added_in_order(weights: jax.Array, contexts: jax.Array, steps: jax.Array) -> jax.Array:
    """Sums each row's steps by a matrix product.

    A GPU scatters with atomic additions, in any order, so that replicas would drift apart.
    """

    def totals(rows: jax.Array) -> jax.Array:  # [K, n] to [K, n, m]
        chosen = (rows[:, None] == contexts[None]).astype(steps.dtype)
        return jnp.einsum("kbn,bnm->knm", chosen, steps, precision="highest")

    count = weights.shape[1]
    if count <= len(contexts):
        every_row = jnp.broadcast_to(jnp.arange(count)[:, None], (count, len(weights)))
        return weights + totals(every_row).swapaxes(0, 1)
    # The first example that chose a row adds the sum over all examples that chose it.
    first = (contexts[:, None] == contexts[None]).argmax(axis=1)
    rows = jnp.where(first == jnp.arange(len(contexts))[:, None], contexts, count)
    return weights.at[jnp.arange(len(weights))[None], rows].add(totals(contexts), mode="drop")


class NormalizedRandomNormal:
    """Standard normal entries, scaled to unit length along `axis`.

    For hyperplanes [n, C, S], the authors' released code normalises along C (`axis=-2`).
    `axis=-1` gives unit normal vectors, so that an offset is a distance from the origin.
    """

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def __call__(self, shape: Sequence[int], dtype: Any) -> jax.Array:
        normal = jax.random.normal(hk.next_rng_key(), shape, dtype)
        squares = jnp.sum(normal**2, axis=self.axis, keepdims=True)
        return normal / jnp.sqrt(jnp.maximum(squares, 1e-12))


class GatedLayer(hk.Module):
    """Owns the parameter `weights`, and the random, fixed gates as Haiku state."""

    def __init__(
        self,
        size: int,
        context_dim: int,
        *,
        heads: tuple[int, ...],
        hyp_w_init: Initializer,
        hyp_b_init: Initializer,
        name: str,
    ) -> None:
        super().__init__(name=name)
        self.size = size
        self._leading = (*heads, size)
        self._context_dim = context_dim
        self._hyp_w_init = hyp_w_init
        self._hyp_b_init = hyp_b_init

    def __call__(
        self, num_inputs: int, side_size: int, initial_weight: float, dtype: Any
    ) -> LayerArrays:
        gates = (*self._leading, self._context_dim)
        return LayerArrays(
            hk.get_parameter(
                "weights",
                (*self._leading, 2**self._context_dim, num_inputs),
                dtype,
                hk.initializers.Constant(initial_weight),
            ),
            hk.get_state("hyperplanes", (*gates, side_size), dtype, self._hyp_w_init),
            hk.get_state("hyperplane_bias", gates, dtype, self._hyp_b_init),
        )
