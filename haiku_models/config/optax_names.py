"""optax's optimisers and schedules by name, and the keys that stand for their arguments."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import optax

from haiku_models.muon import muon_adam

MOMENTUM = 0.9
BETA2 = 0.999
"""The defaults of `optimizer.momentum` and `optimizer.beta2`."""
OWN_OPTIMIZERS = (
    *("sgd", "nesterov", "adam", "adamw", "adabelief"),
    *("adagrad", "lamb", "lars", "lion", "rmsprop", "muon_adam"),
)
"""Those for which recipes set these two."""
OWN_SCHEDULES = ("cosine", "constant")

# These need more than gradients and a loss, or evaluate other parameters than they train.
_UNFIT_OPTIMIZERS = ("dpsgd", "noisy_sgd", "sophia", "schedule_free")
_UNFIT_SCHEDULES = ("inject_", "join_")


@functools.cache
def optimizers() -> Mapping[str, Callable[..., Any]]:
    """The functions of optax and optax.contrib that make an optimiser from a learning rate."""
    found = _functions(optax.contrib, _UNFIT_OPTIMIZERS) | _functions(optax, _UNFIT_OPTIMIZERS)
    named = {name: f for name, f in found.items() if rate_argument(f) and "_by_" not in name}
    return named | {"nesterov": functools.partial(optax.sgd, nesterov=True), "muon_adam": muon_adam}


@functools.cache
def schedules() -> Mapping[str, Callable[..., Any]]:
    """The functions of optax.schedules that make a schedule from plain values."""
    return _functions(optax.schedules, _UNFIT_SCHEDULES)


def parameters(function: Callable[..., Any] | None) -> Mapping[str, inspect.Parameter]:
    """A function's parameters, by name."""
    return inspect.signature(function).parameters if function else {}


def rate_argument(function: Callable[..., Any]) -> str | None:
    """What an optimiser calls its learning rate."""
    first = next(iter(parameters(function)), "")
    return first if first.endswith("learning_rate") else None


def given(function: Callable[..., Any] | None, section: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of the `optimizer` section that are set, and that a function takes."""
    return {name: section[name] for name in parameters(function) if section.get(name) is not None}


def _functions(module: Any, unfit: tuple[str, ...]) -> dict[str, Callable[..., Any]]:
    return {
        name: value
        for name, value in vars(module).items()
        if inspect.isfunction(value) or isinstance(value, functools.partial)
        if not name.startswith(("_", *unfit))
    }
