"""The ResNets with a distribution over their weights."""

import functools
from typing import Any

from haiku_models.nets.case import Case
from haiku_models.nets.cases import CLASSES, Build, images
from haiku_models.nets.entries.entry import CLASSIFICATION, DataInfo, Entry
from haiku_models.nets.entries.images import RESNET_ARGUMENTS
from haiku_models.nets.resnet import sizes, stochastic
from haiku_models.nets.resnet.stochastic import StochasticResNet

_SHARED = {
    "stochastic_parameters": True,
    "linear_model": True,
    "dropout": False,
    "dropout_rate": 0.0,
    "activation_fn": "relu",
    "mean_init": "uniform",
}
_ONE_BLOCK = {
    "blocks_per_group": (1,),
    "channels_per_group": (4,),
    "log_variance_init": (-5.0, -4.0),
    "zero_init_residual": False,
    "stem": "small",
    "bn_config": {"cross_replica_axis": "i"},
}


def _large(info: DataInfo, **arguments: Any) -> StochasticResNet:
    return StochasticResNet(info["num_classes"], **arguments)


def _small(info: DataInfo, channels_per_group: tuple[int, ...], **options: Any) -> StochasticResNet:
    if not channels_per_group:
        raise ValueError("channels_per_group: expected a number for each group, got none.")
    size = sizes.plain(channels_per_group, stem="small")
    return StochasticResNet(info["num_classes"], size=size, **options)


def _cases(build: Build, **options: Any) -> dict[str, Case]:
    def forward(x: Any, is_training: bool) -> Any:
        model = build(CLASSES, **_ONE_BLOCK, **options)
        logits = model(x, is_training)
        return logits, stochastic.weight_space_kl(model.distributions(), 1.0) / 1000

    return {"training": Case(forward, (images(3, 5), True), axis_name="i")}


ENTRIES = {
    "resnet50_fsvi": Entry(
        "ResNet-50 with a Gaussian over its last layer's weights, or over all",
        "stochastic",
        CLASSIFICATION,
        _large,
        _SHARED | {"stem": "imagenet", "log_variance_init": (-20.0, -18.0)},
        functools.partial(_cases, width_per_group=256, initial_conv_config={"output_channels": 4}),
        RESNET_ARGUMENTS,
    ),
    "resnet_fsvi": Entry(
        "the same for a CPU: a small ResNet of any depths and widths",
        "stochastic",
        CLASSIFICATION,
        _small,
        _SHARED
        | {"blocks_per_group": (1, 1, 1), "channels_per_group": (16, 32, 64)}
        | {"log_variance_init": (-7.0, -5.0)},
        functools.partial(_cases, linear_model=False),
        RESNET_ARGUMENTS,
    ),
}
