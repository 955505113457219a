"""Converts a ResNet's tensors from torchvision's and timm's names to Haiku parameters and state."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from haiku_models.errors import listing

# Large enough that the first new batch moves the running statistics only by 1 - decay_rate.
_BATCHES_SEEN = 1_000_000
_FIRST_KERNEL = "layer1.0.conv1.weight"
_IN_BLOCK = re.compile(r"layer([1-9])\.([0-9]+)\.(?:(conv|bn)([1-3])|downsample\.([01]))")
_OUTSIDE_BLOCKS = {"conv1": "initial_conv", "bn1": "initial_batchnorm", "fc": "logits"}
_NORM_NAMES = {
    "weight": "scale",
    "bias": "offset",
    "running_mean": "mean",
    "running_var": "variance",
}

Modules = dict[str, dict[str, np.ndarray]]


class Converted(NamedTuple):
    """The `arguments` for the registry's "resnet" that fit the tensors, and its variables."""

    arguments: dict[str, Any]
    params: Modules
    state: Modules


def convert(tensors: Mapping[str, np.ndarray]) -> Converted:
    """Renames and transposes. Raises `ValueError` if the tensors are not a plain ResNet's."""
    first = next((name for name in sorted(tensors) if name.endswith(_FIRST_KERNEL)), None)
    if first is None:
        raise ValueError(f"there is no {_FIRST_KERNEL} among {listing(sorted(tensors), 4)}")
    prefix = first.removesuffix(_FIRST_KERNEL)  # as "module.", from a wrapper around the model
    params: Modules = {}
    state: Modules = {}
    unknown = []
    for name, tensor in tensors.items():
        layer, _, kind = name.removeprefix(prefix).rpartition(".")
        module, array = _module(layer), tensor.astype(np.float32)
        if kind == "num_batches_tracked":
            continue
        if not np.isfinite(array).all():
            raise ValueError(f"{name} is not finite")
        if module and "batchnorm" in module and kind in _NORM_NAMES and array.ndim == 1:
            count = {"count": np.array(_BATCHES_SEEN, np.int32)}
            variables = (
                state.setdefault(module, count)
                if "running" in kind
                else params.setdefault(module, {})
            )
            variables[_NORM_NAMES[kind]] = array.reshape(1, 1, 1, -1)
        elif module and "conv" in module and kind == "weight" and array.ndim == 4:
            params[module] = {"w": array.transpose(2, 3, 1, 0)}
        elif module and layer == "fc" and (kind, array.ndim) in (("weight", 2), ("bias", 1)):
            params.setdefault(module, {})["w" if kind == "weight" else "b"] = array.T
        else:
            unknown.append(name)
    if unknown:
        raise ValueError(f"a plain ResNet has no place for {listing(sorted(unknown), 4)}")
    try:
        return Converted(_arguments(params), params, state)
    except KeyError as error:
        raise ValueError(f"there is no kernel for {error}") from error


def _module(layer: str) -> str | None:
    if layer in _OUTSIDE_BLOCKS:
        return f"resnet/{_OUTSIDE_BLOCKS[layer]}"
    if not (match := _IN_BLOCK.fullmatch(layer)):
        return None
    group, block, kind, number, shortcut = match.groups()
    if shortcut:
        name = "shortcut_conv" if shortcut == "0" else "shortcut_batchnorm"
    else:
        name = f"{'conv' if kind == 'conv' else 'batchnorm'}_{int(number) - 1}"
    return f"resnet/block_group_{int(group) - 1}/block_{block}/{name}"


def _arguments(params: Modules) -> dict[str, Any]:
    def kernel(group: int, index: int) -> tuple[int, ...]:
        return params[f"resnet/block_group_{group}/block_0/conv_{index}"]["w"].shape

    blocks = {tuple(name.split("/")[1:3]) for name in params if "block_group" in name}
    groups = sorted({group for group, _ in blocks})
    bottleneck = "resnet/block_group_0/block_0/conv_2" in params
    channels = tuple(kernel(index, 1 + bottleneck)[3] for index in range(len(groups)))
    *_, width, inner = kernel(0, 1)
    # A network for small images often has a 3x3 stem. Its tensors do not show if it still pools.
    if (stem := params["resnet/initial_conv"]["w"].shape[0]) != 7:
        raise ValueError(f"its first kernel is {stem} by {stem}, not 7 by 7")
    return {
        "blocks_per_group": tuple(sum(g == group for g, _ in blocks) for group in groups),
        "channels_per_group": channels,
        "bottleneck": bottleneck,
        "groups": inner // width,
        "width_per_group": width * 256 // channels[0] if bottleneck else 64,
        "stem": "imagenet",
    }
