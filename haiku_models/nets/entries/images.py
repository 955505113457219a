"""The models for images and video clips."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import haiku as hk
import numpy as np

from haiku_models.nets.byol import BYOL
from haiku_models.nets.case import Case
from haiku_models.nets.cases import CLASSES, Build, Cases, images
from haiku_models.nets.entries.entry import CLASSIFICATION, REGRESSION, DataInfo, Entry, num_outputs
from haiku_models.nets.lenet import LeNet
from haiku_models.nets.resnet import sizes, stochastic
from haiku_models.nets.resnet.network import ResNet
from haiku_models.nets.resnet.stochastic import StochasticResNet
from haiku_models.nets.video import s3d

_RESNET_ARGUMENTS = tuple(
    set(inspect.signature(ResNet.__init__).parameters) - {"self", "num_classes"}
)
_OPTIONS = {"resnet_v2": False, "zero_init_residual": False}
_IMAGENET_OPTIONS = _OPTIONS | {"stem": "imagenet", "replace_stride_with_dilation": (False,) * 3}
_WIDTH = 4

_FSVI = {
    "stochastic_parameters": True,
    "linear_model": True,
    "dropout": False,
    "dropout_rate": 0.0,
    "activation_fn": "relu",
    "mean_init": "uniform",
}
_FSVI_ONE_BLOCK = {
    "blocks_per_group": (1,),
    "channels_per_group": (_WIDTH,),
    "log_variance_init": (-5.0, -4.0),
    "zero_init_residual": False,
    "stem": "small",
    "bn_config": {"cross_replica_axis": "i"},
}

_S3D_STARTS = "temporal_conv_startat", "gating_startat"


def _one_block(size: sizes.Size, **more: Any) -> Cases:
    """The model cut down to one narrow block. Models that differ only in size get equal cases."""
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
    size = sizes.plain(channels_per_group)
    if bottleneck:
        stem = {"output_channels": max(channels_per_group[0] // 4, 1)}
        size = sizes.Size({"channels_per_group": channels_per_group, "initial_conv_config": stem})
    return size(num_outputs(info), **arguments)


def _entry(
    summary: str, build: Callable[..., ResNet], defaults: Mapping[str, Any], cases: Cases
) -> Entry:
    return Entry(
        summary, "image", REGRESSION + CLASSIFICATION, build, defaults, cases, _RESNET_ARGUMENTS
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
    """`info` may have the keys "encoder" and "is_target"."""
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


def _fsvi_resnet(
    info: DataInfo, channels_per_group: tuple[int, ...], **options: Any
) -> StochasticResNet:
    size = sizes.plain(channels_per_group, stem="small")
    return StochasticResNet(info["num_classes"], size=size, **options)


def _fsvi_cases(build: Build, **options: Any) -> dict[str, Case]:
    def forward(x: Any, is_training: bool) -> Any:
        model = build(CLASSES, **_FSVI_ONE_BLOCK, **options)
        logits = model(x, is_training)
        return logits, stochastic.weight_space_kl(model.distributions(), 1.0) / 1000

    return {"training": Case(forward, (images(3, 5), True), axis_name="i")}


def _s3d(info: DataInfo, norm: str, **arguments: Any) -> s3d.S3DClassifier:
    # A config key of text cannot be None, so "none" stands for None.
    arguments |= {key: None for key in _S3D_STARTS if str(arguments[key]).lower() == "none"}
    if norm != "none":
        arguments.setdefault("normalize_fn", s3d.get_normalize_fn(norm))
    return s3d.S3DClassifier(num_outputs(info), **arguments)


def _s3d_cases(build: Build) -> dict[str, Case]:
    def up_to(endpoint: str) -> Case:
        def forward(x: Any, is_training: bool) -> Any:
            model = build(
                CLASSES, norm="cross_replica_batch_norm", final_endpoint=endpoint, **small
            )
            return model(x, is_training)

        return Case(forward, (clips, True), axis_name="i")

    small = {"width_multiplier": 1 / 32, "first_temporal_kernel_size": 3, "dropout_rate": 0.0}
    clips = np.random.default_rng(0).normal(size=(4, 4, 10, 18, 3)).astype(np.float32)
    # The first case has every kind of layer, and the second adds parallel branches.
    return {"training": up_to("Conv2d_2c_3x3"), "with a mixed block": up_to("Mixed_3b")}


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
        # This case has the options that the other ResNets' cases lack.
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
    "resnet50_fsvi": Entry(
        "ResNet-50 with a Gaussian over its last layer's weights, or over all",
        "stochastic",
        CLASSIFICATION,
        lambda info, **arguments: StochasticResNet(info["num_classes"], **arguments),
        _FSVI | {"stem": "imagenet", "log_variance_init": (-20.0, -18.0)},
        functools.partial(
            _fsvi_cases, width_per_group=256, initial_conv_config={"output_channels": _WIDTH}
        ),
        _RESNET_ARGUMENTS,
    ),
    "resnet_fsvi": Entry(
        "the same for a CPU: a small ResNet of any depths and widths",
        "stochastic",
        CLASSIFICATION,
        _fsvi_resnet,
        _FSVI
        | {"blocks_per_group": (1, 1, 1), "channels_per_group": (16, 32, 64)}
        | {"log_variance_init": (-7.0, -5.0)},
        functools.partial(_fsvi_cases, linear_model=False),
        _RESNET_ARGUMENTS,
    ),
    "s3d": Entry(
        "S3D-G: separable 3-D convolutions with gates, for clips",
        "video",
        REGRESSION + CLASSIFICATION,
        _s3d,
        {
            "width_multiplier": 1.0,
            "final_endpoint": "Embeddings",
            "norm": "batch_norm",
            "first_temporal_kernel_size": 7,
            **dict.fromkeys(_S3D_STARTS, "Conv2d_2c_3x3"),
            "dropout_rate": 0.2,
        },
        _s3d_cases,
        ("normalize_fn",),
    ),
}
