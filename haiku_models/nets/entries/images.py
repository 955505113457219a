"""The models for images."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import haiku as hk

from haiku_models.nets.byol import BYOL
from haiku_models.nets.case import Case
from haiku_models.nets.cases import CLASSES, Build, Cases, images
from haiku_models.nets.entries.entry import CLASSIFICATION, REGRESSION, DataInfo, Entry, num_outputs
from haiku_models.nets.lenet import LeNet
from haiku_models.nets.resnet import sizes
from haiku_models.nets.resnet.network import ResNet

RESNET_ARGUMENTS = tuple(
    set(inspect.signature(ResNet.__init__).parameters) - {"self", "num_classes"}
)
_OPTIONS = {"resnet_v2": False, "zero_init_residual": False}
_IMAGENET_OPTIONS = _OPTIONS | {"stem": "imagenet", "replace_stride_with_dilation": (False,) * 3}
_WIDTH = 4


def _one_block(size: sizes.Size, **more: Any) -> Cases:
    """The model cut down to one narrow block. Models that differ only in size share this form."""
    arguments = size.arguments
    bottleneck = arguments.get("bottleneck", True)
    has_frn = arguments.get("norm") == "frn"
    options: dict[str, Any] = {
        "blocks_per_group": (1,),
        "channels_per_group": (_WIDTH,),
        "use_projection": (False,),
        "replace_stride_with_dilation": (),
        "initial_conv_config": {"output_channels": _WIDTH, "kernel_shape": 3},
        "logits_config": {"w_init": hk.initializers.RandomNormal()},
        "bn_config": {"cross_replica_axis": "i"},
    }
    if bottleneck:
        groups = min(arguments["groups"], 2)
        options |= {"groups": groups, "width_per_group": 256 // groups}

    # Either stem hands the block a map of 3 by 5.
    x = images(3, 5) if arguments.get("stem") == "small" else images(9, 20)

    def cases(build: Build) -> dict[str, Case]:
        case = Case(
            lambda x, is_training: build(CLASSES, **(options | more))(x, is_training),
            (x, True),
            batch_independence=has_frn,
            axis_name="i",
            updates_state=not has_frn,
            stochastic="dropout_rate" in more,
        )
        predicting = dataclasses.replace(
            case,
            inputs=(x, False),
            batch_independence=True,
            updates_state=False,
            stochastic=False,
        )
        return {"training": case} | ({"predicting": predicting} if "dropout_rate" in more else {})

    return cases


def _published(name: str, size: sizes.Size) -> Entry:
    def build(info: DataInfo, **arguments: Any) -> ResNet:
        return size(num_outputs(info), **arguments)

    depths = size.arguments["blocks_per_group"]
    summary = f"a ResNet of {'+'.join(map(str, depths))} blocks"
    groups = size.arguments.get("groups", 1)
    if groups > 1:
        summary += f", whose convolutions have {groups} groups"
    elif "wide" in name:
        summary += ", twice as wide inside"
    elif "frn" in name:
        summary += ", with filter response norm" + " and swish" * ("swish" in name)
    stem = size.arguments.get("stem", "imagenet")
    summary += " (for small images)" * (stem == "small")
    defaults = _IMAGENET_OPTIONS if len(depths) == 4 else _OPTIONS | {"stem": stem}
    return _entry(summary, build, defaults, _one_block(size))


def _any_resnet(
    info: DataInfo, *, bottleneck: bool, channels_per_group: tuple[int, ...], **arguments: Any
) -> ResNet:
    if not channels_per_group:
        raise ValueError("channels_per_group: expected a number for each group, got none.")
    stem = {"initial_conv_config": {"output_channels": max(channels_per_group[0] // 4, 1)}}
    wide = sizes.Size({"channels_per_group": channels_per_group, **stem})
    size = wide if bottleneck else sizes.plain(channels_per_group)
    return size(num_outputs(info), **arguments)


def _entry(
    summary: str, build: Callable[..., ResNet], defaults: Mapping[str, Any], cases: Cases
) -> Entry:
    return Entry(
        summary, "image", REGRESSION + CLASSIFICATION, build, defaults, cases, RESNET_ARGUMENTS
    )


def _lenet_cases(build: Build) -> dict[str, Case]:
    case = Case(
        lambda x, is_training: build(CLASSES, channels=(_WIDTH,), hidden_size=5)(x, is_training),
        (images(3, 5), True),
        batch_independence=True,
        data_parallel=True,
    )
    return {"training": case}


def _byol(info: DataInfo, **arguments: Any) -> BYOL:
    """`info` may give the "encoder", and say that this "is_target"."""
    target: Any = {"name": "target", "predicts": False} if info.get("is_target") else {}
    return BYOL(info.get("encoder", lambda: sizes.resnet50(None)), **arguments, **target)


def _byol_cases(build: Build) -> dict[str, Case]:
    def forward(x: Any, is_training: bool) -> Any:
        info = {"encoder": lambda: lambda x, is_training: x.reshape(len(x), -1)}
        options = {"hidden_size": 5, "projection_size": 5, "bn_config": {"cross_replica_axis": "i"}}
        return build(info, **options)(x, is_training)

    return {
        "training": Case(forward, (images(4, 1).reshape(16, 1, 1, _WIDTH), True), axis_name="i")
    }


ENTRIES = {
    **{name: _published(name, size) for name, size in sizes.SIZES.items()},
    "resnet": _entry(
        "a ResNet of any depths and widths",
        _any_resnet,
        _OPTIONS
        | {
            "blocks_per_group": (1, 1, 1),
            "channels_per_group": (16, 32, 64),
            "bottleneck": False,
            "groups": 1,
            "width_per_group": 64,
            "stem": "small",
        },
        # This form has what the others lack.
        _one_block(
            sizes.resnet20, resnet_v2=True, strides=(2,), use_projection=(True,), dropout_rate=0.2
        ),
    ),
    "lenet": Entry(
        "LeNet-5: three convolutions and two linear layers",
        "image",
        REGRESSION + CLASSIFICATION,
        lambda info, **arguments: LeNet(num_outputs(info), **arguments),
        {"channels": (6, 16, 120), "hidden_size": 84},
        _lenet_cases,
    ),
    "byol": Entry(
        "the projector and predictor that image_byol puts on its model",
        "byol",
        ("embedding",),
        _byol,
        {"hidden_size": 4096, "projection_size": 256},
        _byol_cases,
        ("bn_config",),
    ),
}
