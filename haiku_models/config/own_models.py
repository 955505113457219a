"""A user's network as an entry of the registry: `model.name=FILE.py:NAME`."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import haiku as hk
import jax

from haiku_models.config import loading
from haiku_models.errors import UsageError, suggestion
from haiku_models.nets import registry
from haiku_models.nets.entries.entry import OWN, DataInfo, Entry

# The arguments that a network gets from the recipe, and not from `model` keys.
_SUPPLIED = ("num_outputs", "num_classes", "num_targets", "vocab_size", "data_info")
_SETTING_TYPES = (bool, int, float, str, tuple, list, type(None))


def is_own(name: Any) -> bool:
    """Whether a `model.name` is FILE.py:NAME."""
    return isinstance(name, str) and (name.endswith(".py") or ".py:" in name)


def file_of(name: Any) -> Path | None:
    """The file that a `model.name` refers to, if any."""
    return Path(name.rpartition(":")[0] or name).expanduser().resolve() if is_own(name) else None


def register(name: str, now_at: str | None = None) -> str:
    """Adds the network to the registry, and returns its name with an absolute path.

    A stored run's `name` is kept as it is, and its network is loaded from `now_at`.
    """
    reference = now_at or name
    where, _, attribute = (reference if ".py:" in reference else f"{reference}:").rpartition(":")
    names = vars(loading.load_module("model.name", f"{where}:{attribute}", "NAME"))
    defined = [key for key, x in names.items() if getattr(x, "__module__", 0) == names["__name__"]]
    if not callable(network := names.get(attribute)):
        raise UsageError(
            f"model.name: {where} has no module or function {attribute!r}. "
            + suggestion(attribute, defined)
        )
    full = name if now_at else f"{file_of(name)}:{attribute}"
    registry.add(full, _entry(network, attribute))
    return full


def _entry(network: Any, title: str) -> Entry:
    is_class = inspect.isclass(network)
    signature = inspect.signature(network.__init__ if is_class else network)
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    # The first is `self`, or a function's inputs.
    parameters = {
        p.name: p.default for p in [*signature.parameters.values()][1:] if p.kind in kinds
    }
    free = {k: v for k, v in parameters.items() if k not in (*_SUPPLIED, "name", "is_training")}
    if required := [key for key, default in free.items() if default is inspect.Parameter.empty]:
        raise UsageError(
            f"model.name: {title} needs {', '.join(required)}. Give each a default, which "
            f"--config.model.KEY can change. The recipe supplies {', '.join(_SUPPLIED)}."
        )

    def build(info: DataInfo, **arguments: Any) -> Callable[[Any, bool], Any]:
        supplied = {"num_outputs": _num_outputs(info), **info, "data_info": info}
        arguments |= {
            key: supplied[key] for key in _SUPPLIED if key in parameters and key in supplied
        }

        def call(inputs: Any, is_training: bool) -> Any:
            model, rest = (network(**arguments), {}) if is_class else (network, arguments)
            method = model.__call__ if is_class else model
            takes_mode = "is_training" in inspect.signature(method).parameters
            mode = {"is_training": is_training} if takes_mode else {}
            outputs = model(inputs, **rest, **mode)
            return _checked(outputs, supplied, title)

        # An agent has several networks, whose parameters need different names.
        return hk.to_module(call)(name=info.get("name", "model"))

    defaults = {key: value for key, value in free.items() if isinstance(value, _SETTING_TYPES)}
    return Entry(title, OWN, (), build, defaults)


def _num_outputs(info: DataInfo) -> int | None:
    """To predict numbers from a table, a network gives the means and then the raw scales."""
    return info.get("num_classes") or 2 * info.get("num_targets", 0) or None


def _checked(outputs: Any, supplied: Mapping[str, Any], title: str) -> Any:
    if (size := supplied["num_outputs"]) and getattr(outputs, "shape", ())[1:][-1:] != (size,):
        why = ""
        if "num_targets" in supplied:
            why = ": a mean for each target, and then a raw scale for each"
        raise UsageError(
            f"model.name: expected {title} to return [batch, {size}]{why}; got "
            f"{jax.tree.map(lambda x: list(x.shape), outputs)}. Take `num_outputs` as an argument."
        )
    return outputs
