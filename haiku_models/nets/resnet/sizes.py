"""The published ResNets, each a function of `num_classes` and `ResNet`'s options."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import haiku as hk

from haiku_models.nets.resnet.network import ResNet


@dataclasses.dataclass(frozen=True)
class Size:
    """Builds a `ResNet` with these `arguments`, inside a Haiku transform."""

    arguments: Mapping[str, Any]

    def __call__(self, num_classes: int | None = 1000, **options: Any) -> ResNet:
        return ResNet(num_classes=num_classes, **{**self.arguments, **options})


def plain(channels_per_group: tuple[int, ...], **arguments: Any) -> Size:
    """A network of 3x3 blocks, whose stem is as wide as its first group."""
    if not channels_per_group:
        raise ValueError("channels_per_group: expected a number for each group, got none.")
    return Size(
        {
            "bottleneck": False,
            "channels_per_group": channels_per_group,
            "use_projection": (False, *[True] * (len(channels_per_group) - 1)),
            "initial_conv_config": {"output_channels": channels_per_group[0]},
            **arguments,
        }
    )


def _bottleneck(*depths: int, groups: int = 1, width: int = 64) -> Size:
    return Size({"blocks_per_group": depths, "groups": groups, "width_per_group": width})


def _cifar(**arguments: Any) -> Size:
    """ResNet-20 as in Izmailov et al. (2021), with biases and projections."""
    he = hk.initializers.VarianceScaling(2.0, "fan_in", "truncated_normal")
    options = {"stem": "small", "with_bias": True, "w_init": he, "logits_config": {"w_init": he}}
    return plain((16, 32, 64), blocks_per_group=(3, 3, 3), **options, **arguments)


resnet1 = plain((64,), blocks_per_group=(1,))
resnet18 = plain((64, 128, 256, 512), blocks_per_group=(2, 2, 2, 2))
resnet34 = plain((64, 128, 256, 512), blocks_per_group=(3, 4, 6, 3))
resnet50 = _bottleneck(3, 4, 6, 3)
resnet101 = _bottleneck(3, 4, 23, 3)
resnet152 = _bottleneck(3, 8, 36, 3)
resnet200 = _bottleneck(3, 24, 36, 3)
resnext50_32x4d = _bottleneck(3, 4, 6, 3, groups=32, width=4)
resnext101_32x8d = _bottleneck(3, 4, 23, 3, groups=32, width=8)
resnext101_64x4d = _bottleneck(3, 4, 23, 3, groups=64, width=4)
wide_resnet50_2 = _bottleneck(3, 4, 6, 3, width=128)
wide_resnet101_2 = _bottleneck(3, 4, 23, 3, width=128)
resnet20 = _cifar()
resnet20_frn = _cifar(norm="frn")
resnet20_frn_swish = _cifar(norm="frn", activation="swish")

SIZES = {name: size for name, size in dict(globals()).items() if isinstance(size, Size)}
