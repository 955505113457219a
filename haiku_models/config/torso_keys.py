"""The keys of an agent's `model` section that are there whichever network it names."""

from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

_KINDS = {
    "memory": str,
    "memory_size": int,
    "memory_steps": int,
    "memory_layers": int,
    "memory_heads": int,
    "convolutions": bool,
    "norm": str,
}


def add(model: ConfigDict, values: Mapping[str, Any]) -> None:
    """Gives a section those that it lacks, unset or with `values`."""
    for key, kind in _KINDS.items():
        if key not in model:
            model[key] = placeholder(kind)
            model[key] = values.get(key)


def among(model: ConfigDict, arguments: Collection[str]) -> dict[str, Any]:
    """Picks them from a section. One that is among its network's own `arguments` stays that."""
    return {key: model[key] for key in _KINDS if key in model and key not in arguments}
