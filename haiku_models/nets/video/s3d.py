"""S3D-G: an Inception network with separable 3-D convolutions and gates (Xie et al. 2018).

Axes: B batch, T time, H height, W width, C channels, K classes.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models.nets.dropout import row_dropout
from haiku_models.nets.norms import BatchNorm
from haiku_models.nets.pooling import max_pool_same
from haiku_models.nets.video.convolution import Conv3D

NormalizeFn = Callable[[jax.Array, bool], jax.Array]

_MIXED = {  # Widths: one for branch 0, two each for branches 1 and 2, and one for branch 3.
    "Mixed_3b": (64, 96, 128, 16, 32, 32),
    "Mixed_3c": (128, 128, 192, 32, 96, 64),
    "Mixed_4b": (192, 96, 208, 16, 48, 64),
    "Mixed_4c": (160, 112, 224, 24, 64, 64),
    "Mixed_4d": (128, 128, 256, 24, 64, 64),
    "Mixed_4e": (112, 144, 288, 32, 64, 64),
    "Mixed_4f": (256, 160, 320, 32, 128, 128),
    "Mixed_5b": (256, 160, 320, 32, 128, 128),
    "Mixed_5c": (384, 192, 384, 48, 128, 128),
}
_POOLS = {  # window, strides
    "MaxPool_2a_3x3": ((1, 3, 3), (1, 2, 2)),
    "MaxPool_3a_3x3": ((1, 3, 3), (1, 2, 2)),
    "MaxPool_4a_3x3": ((3, 3, 3), (2, 2, 2)),
    "MaxPool_5a_2x2": ((2, 2, 2), (2, 2, 2)),
}
_STEM, _POINTWISE, _SEPARABLE = "Conv2d_1a_7x7", "Conv2d_2b_1x1", "Conv2d_2c_3x3"
ENDPOINTS = (
    *sorted([_STEM, _POINTWISE, _SEPARABLE, *_MIXED, *_POOLS], key=lambda n: n.split("_")[1]),
    "Embeddings",
)


def get_normalize_fn(
    normalizer_name: str = "batch_norm", normalizer_kwargs: Mapping[str, Any] | None = None
) -> NormalizeFn:
    """Returns a function of `(x, is_training)` that builds a new norm at each use.

    Args:
      normalizer_name: "batch_norm", which the harness synchronises over devices; or
        "cross_replica_batch_norm", which does so itself, over the axis "i"; or "layer_norm".
      normalizer_kwargs: arguments of `BatchNorm` or `hk.LayerNorm`.
    """
    given = dict(normalizer_kwargs or {})
    if normalizer_name == "layer_norm":
        options: dict[str, Any] = {"axis": (1, 2, 3, 4), "param_axis": -1} | given
        options = {"create_scale": True, "create_offset": True} | options
        return lambda x, is_training: hk.LayerNorm(**options)(x)
    if normalizer_name == "cross_replica_batch_norm":
        given.setdefault("cross_replica_axis", "i")
    elif normalizer_name != "batch_norm":
        raise ValueError(
            "normalizer_name: expected batch_norm, cross_replica_batch_norm or layer_norm, got "
            f"{normalizer_name!r}."
        )
    return lambda x, is_training: BatchNorm(**given)(x, is_training)


@dataclasses.dataclass(frozen=True)
class _Layers:
    """Builds an endpoint's layers, for training or for evaluation."""

    normalize_fn: NormalizeFn | None
    is_training: bool
    width_multiplier: float
    temporal_size: int
    is_gated: bool

    def unit(
        self, x: jax.Array, width: int, name: str, kernel: Any = (1, 1, 1), stride: int = 1
    ) -> jax.Array:
        channels = max(round(width * self.width_multiplier), 1)
        return _Unit(name=name)(x, self, channels, kernel, stride)

    def separable(self, x: jax.Array, width: int) -> jax.Array:
        x = self.unit(x, width, "spatial", (1, 3, 3))
        return self.unit(x, width, "temporal", (self.temporal_size, 1, 1))

    def gate(self, x: jax.Array) -> jax.Array:
        if not self.is_gated:
            return x
        gates = jax.nn.sigmoid(hk.Linear(x.shape[-1], name="gate")(x.mean(axis=(1, 2, 3))))
        return x * gates[:, None, None, None]


class _Unit(hk.Module):
    def __call__(
        self, x: jax.Array, layers: _Layers, channels: int, kernel: Any, stride: int
    ) -> jax.Array:
        x = Conv3D(channels, kernel, stride, name="conv")(x)
        return jax.nn.relu(layers.normalize_fn(x, layers.is_training) if layers.normalize_fn else x)


class _Branch(hk.Module):
    """A pointwise unit, a separable unit, or both in turn; then the gate."""

    def __call__(
        self, x: jax.Array, layers: _Layers, pointwise: int | None, separable: int | None = None
    ) -> jax.Array:
        x = layers.unit(x, pointwise, "pointwise") if pointwise else x
        return layers.gate(layers.separable(x, separable) if separable else x)


class _Mixed(hk.Module):
    def __call__(self, x: jax.Array, layers: _Layers, widths: Sequence[int]) -> jax.Array:
        inputs = x, x, x, max_pool_same(x, (3, 3, 3), (1, 1, 1))
        each = zip(inputs, (widths[:1], widths[1:3], widths[3:5], widths[5:]), strict=True)
        branches = [
            _Branch(name=f"branch_{i}")(x, layers, *sizes) for i, (x, sizes) in enumerate(each)
        ]
        return jnp.concatenate(branches, axis=-1)


class S3D(hk.Module):
    """Maps clips [B, T, H, W, 3] to one of `ENDPOINTS`: by default, embeddings [B, 1024].

    Clips with another number of channels are taken to be packed by space-to-depth, in blocks of 2
    on each axis, and get a stem of stride 1.

    Args:
      normalize_fn: from `get_normalize_fn`, or None for no norm.
      first_temporal_kernel_size: the frames that the stem spans: 1, 3, 5 or 7.
      temporal_conv_startat: the first endpoint whose separable units span 3 frames, or None.
      gating_startat: the first endpoint with gates, or None.
      name: the module's name.
      width_multiplier: scales every layer's channels.
    """

    def __init__(
        self,
        normalize_fn: NormalizeFn | None = None,
        first_temporal_kernel_size: int = 7,
        temporal_conv_startat: str | None = _SEPARABLE,
        gating_startat: str | None = _SEPARABLE,
        name: str = "S3D",
        *,
        width_multiplier: float = 1.0,
    ) -> None:
        super().__init__(name=name)
        if (first := first_temporal_kernel_size) not in (1, 3, 5, 7):
            raise ValueError(f"first_temporal_kernel_size: expected 1, 3, 5 or 7, got {first!r}.")
        if not width_multiplier > 0:
            raise ValueError(f"width_multiplier: expected more than 0, got {width_multiplier}.")
        self._normalize_fn, self._first, self._width = normalize_fn, first, width_multiplier
        starts = {"temporal_conv_startat": temporal_conv_startat, "gating_startat": gating_startat}
        self._temporal_from, self._gated_from = (
            len(ENDPOINTS) if start is None else _endpoint_index(key, start)
            for key, start in starts.items()
        )

    def __call__(
        self, inputs: jax.Array, is_training: bool, final_endpoint: str = "Embeddings"
    ) -> jax.Array:
        if inputs.ndim != 5:
            raise ValueError(
                f"{self.module_name}: expected clips [batch, time, height, width, channels], got "
                f"{list(inputs.shape)}."
            )
        x = inputs
        for index, name in enumerate(
            ENDPOINTS[: _endpoint_index("final_endpoint", final_endpoint) + 1]
        ):
            temporal, gated = 3 if index >= self._temporal_from else 1, index >= self._gated_from
            layers = _Layers(self._normalize_fn, is_training, self._width, temporal, gated)
            if name in _MIXED:
                x = _Mixed(name=name)(x, layers, _MIXED[name])
            elif name in _POOLS:
                x = max_pool_same(x, *_POOLS[name])
            elif name == _STEM:
                stem = ((self._first, 7, 7), 2) if x.shape[-1] == 3 else ((2, 4, 4), 1)
                x = layers.unit(x, 64, name, *stem)
            elif name == _POINTWISE:
                x = layers.unit(x, 64, name)
            elif name == _SEPARABLE:
                x = _Branch(name=name)(x, layers, None, 192)
            else:
                x = x.mean(axis=(1, 2, 3))
        return x


class S3DClassifier(hk.Module):
    """Maps clips [B, T, H, W, 3] to logits [B, K], from the mean of an `S3D`'s `final_endpoint`."""

    def __init__(
        self,
        num_classes: int,
        *,
        final_endpoint: str = "Embeddings",
        dropout_rate: float = 0.0,
        name: str = "s3d_classifier",
        **options: Any,
    ) -> None:
        super().__init__(name=name)
        self._num_classes, self._endpoint = num_classes, final_endpoint
        self._dropout_rate, self._options = dropout_rate, options

    def __call__(self, inputs: jax.Array, is_training: bool) -> jax.Array:
        x = S3D(**self._options)(inputs, is_training, self._endpoint)
        x = x.mean(axis=(1, 2, 3)) if x.ndim == 5 else x
        if is_training and self._dropout_rate:
            x = row_dropout(hk.next_rng_key(), self._dropout_rate, x)
        return hk.Linear(self._num_classes, name="logits")(x)


def _endpoint_index(key: str, endpoint: str) -> int:
    if endpoint not in ENDPOINTS:
        raise ValueError(f"{key}: expected one of {', '.join(ENDPOINTS)}; got {endpoint!r}.")
    return ENDPOINTS.index(endpoint)
