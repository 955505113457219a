"""One ResNet for the whole family (He et al. 2016a, 2016b; Xie et al. 2017).

Axes: B batch, H height, W width, C channels, F features, K classes.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models.nets.convolution import Conv2D
from haiku_models.nets.dropout import hashed_dropout
from haiku_models.nets.norms import BatchNorm, FilterResponseNorm
from haiku_models.nets.pooling import max_pool

_ACTIVATIONS = {"relu": jax.nn.relu, "swish": jax.nn.swish, "tanh": jnp.tanh}
_STEMS = {"imagenet": {"kernel_shape": 7, "stride": 2}, "small": {"kernel_shape": 3, "stride": 1}}
_BASE_WIDTH = 64


@dataclasses.dataclass(frozen=True)
class _Layers:
    """Builds a network's layers, for training or for evaluation."""

    activation: Callable[[jax.Array], jax.Array]
    convolution: Callable[..., Conv2D]
    dropout_rate: float
    bn_config: Mapping[str, Any] | None  # None for filter response norm
    is_training: bool
    test_local_stats: bool

    def conv(self, x: jax.Array, name: str, **options: Any) -> jax.Array:
        return self.convolution(name=name, **options)(x)

    def drop(self, x: jax.Array) -> jax.Array:
        return hashed_dropout(self.dropout_rate, x) if self.is_training else x

    def norm(self, x: jax.Array, name: str, from_zero: bool = False) -> jax.Array:
        zero: dict[str, Any] = {"scale_init": jnp.zeros} if from_zero else {}
        if self.bn_config is None:
            return FilterResponseNorm(**zero, name=name.replace("batchnorm", "frn"))(x)
        norm = BatchNorm(**{**self.bn_config, **zero, "name": name})
        return norm(x, self.is_training, self.test_local_stats)


class _Block(hk.Module):
    """A branch of convolutions, each given by its options, added to a shortcut."""

    def __init__(
        self,
        layers: _Layers,
        convolutions: Sequence[Mapping[str, int]],
        *,
        projects: bool,
        preactivates: bool,
        from_zero: bool,
        name: str,
    ) -> None:
        super().__init__(name=name)
        self._layers, self._convolutions = layers, convolutions
        self._projects, self._preactivates, self._from_zero = projects, preactivates, from_zero

    def __call__(self, inputs: jax.Array) -> jax.Array:
        layers, x = self._layers, inputs
        for index, options in enumerate(self._convolutions):
            conv, norm = f"conv_{index}", f"batchnorm_{index}"
            is_last = index == len(self._convolutions) - 1
            if self._preactivates:
                x = layers.activation(layers.norm(x, norm))
                inputs = x if index == 0 and self._projects else inputs
                x = layers.drop(x) if index else x
                # No norm follows the convolution here, so its kernel starts at zero.
                zero = {"w_init": jnp.zeros} if is_last and self._from_zero else {}
                x = layers.conv(x, conv, **options, **zero)
            else:
                x = layers.norm(layers.conv(x, conv, **options), norm, is_last and self._from_zero)
                x = x if is_last else layers.drop(layers.activation(x))
        x += self._shortcut(inputs, x.shape[-1])
        return x if self._preactivates else layers.activation(x)

    @hk.transparent
    def _shortcut(self, x: jax.Array, channels: int) -> jax.Array:
        stride = max(options.get("stride", 1) for options in self._convolutions)
        if self._projects:
            options = {"output_channels": channels, "kernel_shape": 1, "stride": stride}
            x = self._layers.conv(x, "shortcut_conv", **options)
            x = x if self._preactivates else self._layers.norm(x, "shortcut_batchnorm")
            return self._layers.drop(x)
        if channels < x.shape[-1]:
            raise ValueError(
                f"{self.module_name}: narrows {x.shape[-1]} channels to {channels}, which needs "
                "use_projection."
            )
        if stride == 1 and channels == x.shape[-1]:
            return x
        return jnp.pad(x[:, ::stride, ::stride], [(0, 0)] * 3 + [(0, channels - x.shape[-1])])


class _Group(hk.Module):
    """A sequence of blocks of one width."""

    def __call__(self, x: jax.Array, blocks: Sequence[Mapping[str, Any]]) -> jax.Array:
        for index, options in enumerate(blocks):
            x = _Block(**options, name=f"block_{index}")(x)
        return x


class ResNet(hk.Module):
    """Maps images [B, H, W, C] to logits [B, K]. It takes `hk.nets.ResNet`'s arguments, and more.

    Unlike Haiku's, it pads as PyTorch does, and takes any number of groups.

    Args:
      blocks_per_group: the depth of each group of blocks.
      num_classes: K; with None the result is the pooled features [B, F].
      bn_config: arguments of `BatchNorm`.
      resnet_v2: whether norms and activations come before their convolutions.
      bottleneck: whether a block is 1x1, 3x3, 1x1 rather than 3x3, 3x3.
      channels_per_group: each group's output channels.
      use_projection: whether each group's first shortcut is a convolution; by default yes.
        Otherwise it is the identity, subsampled and padded with zeros if the shape changes.
      logits_config: arguments of the last `hk.Linear`, whose weights start at zero by default.
      name: the module's name.
      initial_conv_config: arguments of the stem's `Conv2D`.
      strides: of each group's first block; by default 1, then 2.
      groups: of a bottleneck's 3x3 convolution.
      width_per_group: the channels of each convolution group, in a block with 256 outputs.
      replace_stride_with_dilation: for each group but the first, whether it keeps its resolution.
      zero_init_residual: whether each branch starts at zero, so that a block equals its shortcut.
      stem: "imagenet", a 7x7 convolution and a max pool, each of stride 2; or "small", only a 3x3.
      norm: "batch" or "frn".
      activation: "relu", "swish" or "tanh".
      with_bias: whether convolutions have a bias.
      w_init: of kernels; by default normal with variance 2 / fan-out.
      dropout_rate: in training, after the stem, inside each branch, and after each projection.
      convolution: makes each layer from `Conv2D`'s arguments.
    """

    def __init__(
        self,
        blocks_per_group: Sequence[int],
        num_classes: int | None,
        bn_config: Mapping[str, Any] | None = None,
        resnet_v2: bool = False,
        bottleneck: bool = True,
        channels_per_group: Sequence[int] = (256, 512, 1024, 2048),
        use_projection: Sequence[bool] | None = None,
        logits_config: Mapping[str, Any] | None = None,
        name: str | None = None,
        initial_conv_config: Mapping[str, Any] | None = None,
        strides: Sequence[int] | None = None,
        *,
        groups: int = 1,
        width_per_group: int = _BASE_WIDTH,
        replace_stride_with_dilation: Sequence[bool] | None = None,
        zero_init_residual: bool = False,
        stem: str = "imagenet",
        norm: str = "batch",
        activation: str = "relu",
        with_bias: bool = False,
        w_init: hk.initializers.Initializer | None = None,
        dropout_rate: float = 0.0,
        convolution: Callable[..., Conv2D] = Conv2D,
    ) -> None:
        super().__init__(name=name or "resnet")
        count = len(blocks_per_group)
        self._depths, self._channels = blocks_per_group, channels_per_group
        self._strides = strides or (1, *[2] * (count - 1))
        self._projects = use_projection or [True] * count
        self._dilates = (False, *(replace_stride_with_dilation or [False] * (count - 1)))
        _check_sizes("blocks_per_group", blocks_per_group, max(count, 1))
        _check_sizes("channels_per_group", channels_per_group, count)
        _check_sizes("strides", self._strides, count)
        _check_length("use_projection", self._projects, count)
        _check_length("replace_stride_with_dilation", self._dilates[1:], count - 1)
        _check_choice("stem", stem, _STEMS)
        _check_choice("norm", norm, ("batch", "frn"))
        _check_choice("activation", activation, _ACTIVATIONS)
        if bottleneck:
            narrowest = min(channels_per_group) * width_per_group // (4 * _BASE_WIDTH)
            _check_sizes("groups, and the channels of each", (groups, narrowest), 2)
        elif (groups, width_per_group) != (1, _BASE_WIDTH):
            raise ValueError("groups and width_per_group apply only to bottleneck blocks.")

        self._num_classes, self._v2, self._bottleneck = num_classes, resnet_v2, bottleneck
        self._groups, self._width, self._from_zero = groups, width_per_group, zero_init_residual
        self._pools = stem == "imagenet"
        self._stem = {"output_channels": 64, **_STEMS[stem], **(initial_conv_config or {})}
        self._logits = {"w_init": jnp.zeros, "name": "logits", **(logits_config or {})}
        self._activation = _ACTIVATIONS[activation]
        self._bn_config = dict(bn_config or {}) if norm == "batch" else None
        kernels = w_init or hk.initializers.VarianceScaling(2.0, "fan_out", "normal")
        self._convolution = functools.partial(convolution, with_bias=with_bias, w_init=kernels)
        self._dropout_rate = dropout_rate

    def __call__(
        self, inputs: jax.Array, is_training: bool, test_local_stats: bool = False
    ) -> jax.Array:
        features = self.feature_map(inputs, is_training, test_local_stats).mean(axis=(1, 2))
        if self._num_classes is None:
            return features
        return hk.Linear(self._num_classes, **self._logits)(features)

    @hk.name_like("__call__")
    def feature_map(
        self, inputs: jax.Array, is_training: bool, test_local_stats: bool = False
    ) -> jax.Array:
        """Returns the last group's output [B, height, width, F], before pooling."""
        kinds = self._activation, self._convolution, self._dropout_rate, self._bn_config
        layers = _Layers(*kinds, is_training, test_local_stats)
        x = layers.conv(inputs, **{"name": "initial_conv", **self._stem})
        if not self._v2:
            x = layers.drop(layers.activation(layers.norm(x, "initial_batchnorm")))
        if self._pools:
            x = max_pool(x, 3, 2, padding=1)
        rate = 1
        for group, depth in enumerate(self._depths):
            # A dilated group's first block still has the rate of the group before it.
            stride, rates = self._strides[group], [rate]
            if self._dilates[group]:
                stride, rate = 1, rate * stride
            rates += [rate] * (depth - 1)
            blocks = [
                {
                    "layers": layers,
                    "convolutions": self._branch(group, 1 if index else stride, rates[index]),
                    "projects": self._projects[group] and index == 0,
                    "preactivates": self._v2,
                    "from_zero": self._from_zero,
                }
                for index in range(depth)
            ]
            x = _Group(name=f"block_group_{group}")(x, blocks)
        return layers.activation(layers.norm(x, "final_batchnorm")) if self._v2 else x

    @hk.transparent
    def _branch(self, group: int, stride: int, rate: int) -> list[dict[str, int]]:
        channels = self._channels[group]
        spatial = {"output_channels": channels, "kernel_shape": 3, "rate": rate}
        if not self._bottleneck:
            return [spatial | {"stride": stride}, spatial]
        width = channels * self._width // (4 * _BASE_WIDTH) * self._groups
        return [
            {"output_channels": width, "kernel_shape": 1},
            spatial | {"output_channels": width, "stride": stride, "groups": self._groups},
            {"output_channels": channels, "kernel_shape": 1},
        ]


def _check_length(name: str, values: Sequence[Any], count: int) -> None:
    if len(values) != count:
        raise ValueError(f"{name}: expected {count} values, got {tuple(values)}.")


def _check_sizes(name: str, values: Sequence[int], count: int) -> None:
    _check_length(name, values, count)
    if min(values) < 1:
        raise ValueError(f"{name}: expected 1 or more, got {tuple(values)}.")


def _check_choice(name: str, value: str, choices: Any) -> None:
    if value not in choices:
        raise ValueError(f"{name}: expected one of {', '.join(choices)}, got {value!r}.")
