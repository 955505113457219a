"""Bootstrap Your Own Latent (Grill et al. 2020): a network, its loss, and its target's schedule.

Axes: B batch, F features, P the projection's size.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models.nets.norms import BatchNorm

_MIN_SQUARED_NORM = 1e-12


class Encoded(NamedTuple):
    """A `BYOL` network's outputs for one view."""

    embedding: jax.Array  # [B, F]
    projection: jax.Array  # [B, P]
    prediction: jax.Array | None  # [B, P], of the other view's target projection


class _Head(hk.Module):
    def __call__(
        self, x: jax.Array, sizes: tuple[int, int], bn_config: Mapping[str, Any], is_training: bool
    ) -> jax.Array:
        x = hk.Linear(sizes[0], name="hidden")(x)
        x = jax.nn.relu(BatchNorm(**bn_config, name="batchnorm")(x, is_training))
        return hk.Linear(sizes[1], with_bias=False, name="output")(x)


class BYOL(hk.Module):
    """An encoder with a projector and a predictor. Training needs two: online, and its target.

    Args:
      encoder: builds a module that maps inputs and `is_training` to features [B, F].
      hidden_size: of the projector and the predictor.
      projection_size: P.
      predicts: whether there is a predictor, which a target network does not need.
      bn_config: arguments of the heads' `BatchNorm`.
      name: the module's name.
    """

    def __init__(
        self,
        encoder: Callable[[], Callable[[Any, bool], jax.Array]],
        hidden_size: int = 4096,
        projection_size: int = 256,
        *,
        predicts: bool = True,
        bn_config: Mapping[str, Any] | None = None,
        name: str = "online",
    ) -> None:
        super().__init__(name=name)
        self._sizes = hidden_size, projection_size
        if min(self._sizes) < 1:
            raise ValueError(f"Expected a positive hidden and projection size, got {self._sizes}.")
        self._encoder, self._predicts, self._bn_config = encoder, predicts, bn_config or {}

    def __call__(self, inputs: Any, is_training: bool) -> Encoded:
        embedding = self._encoder()(inputs, is_training)
        if embedding.ndim != 2:
            raise ValueError(
                f"{self.module_name}: expected the encoder to give [batch, features], got "
                f"{list(embedding.shape)}. Pool or flatten its output."
            )
        options = self._sizes, self._bn_config, is_training
        projection = _Head(name="projector")(embedding, *options)
        prediction = _Head(name="predictor")(projection, *options) if self._predicts else None
        return Encoded(embedding, projection, prediction)


def encoder_of(modules: Mapping[str, Any]) -> dict[str, Any]:
    """Picks the online encoder from Haiku parameters or state, without the prefix "online/"."""
    heads = "online/projector/", "online/predictor/"
    return {
        name.removeprefix("online/"): arrays
        for name, arrays in modules.items()
        if name.startswith("online/") and not name.startswith(heads)
    }


def unit(x: jax.Array) -> jax.Array:
    """Scales each row of [..., P] to length 1."""
    return x * jax.lax.rsqrt(jnp.maximum(jnp.sum(x**2, -1, keepdims=True), _MIN_SQUARED_NORM))


def loss(predictions: jax.Array, targets: jax.Array) -> jax.Array:
    """Each row's loss [B], 0 to 8, from two views' predictions and target projections [B, 2, P]."""
    errors = unit(predictions) - unit(jax.lax.stop_gradient(targets[:, ::-1]))
    return jnp.sum(errors**2, axis=(1, 2))


def target_decay(first: Any, step: Any, steps: Any) -> jax.Array:
    """The decay of the target's moving average: `first` at step 0, rising to 1 at `steps`."""
    return 1 - (1 - first) * (1 + jnp.cos(jnp.pi * jnp.minimum(step / steps, 1))) / 2
