"""The optimisers and schedules that a config can name: optax's, and `muon_adam`."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax

from haiku_models.nets import parameters as roles

MOMENTUM = 0.9
BETA2 = 0.999
"""The defaults of `optimizer.momentum` and `optimizer.beta2`."""
OWN_OPTIMIZERS = (
    *("sgd", "nesterov", "adam", "adamw", "adabelief"),
    *("adagrad", "lamb", "lars", "lion", "rmsprop", "muon_adam"),
)
"""The optimisers to which `MOMENTUM` and `BETA2` apply. Others get optax's defaults."""
OWN_SCHEDULES = ("cosine", "constant")
"""The schedules that this package builds itself."""
AXES_ARGUMENTS = {"muon": "muon_weight_dimension_numbers", "galore": "weight_dimension_numbers"}
"""By optimiser, the argument for its matrices' axes. Without it, only arrays of rank 2 count."""

# These need more than gradients and a loss, or evaluate other parameters than they train.
_UNFIT_OPTIMIZERS = ("dpsgd", "noisy_sgd", "sophia", "schedule_free")
_UNFIT_SCHEDULES = ("inject_", "join_")

_LAST_LAYERS = ("output", "logits")
_RMS_OF_ADAM = 0.2  # At this size, Muon can use Adam's rate and decay (Liu et al. 2025).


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
    """The keys of the `optimizer` section that are set, and that `function` takes."""
    return {name: section[name] for name in parameters(function) if section.get(name) is not None}


def _functions(module: Any, unfit: tuple[str, ...]) -> dict[str, Callable[..., Any]]:
    return {
        name: value
        for name, value in vars(module).items()
        if inspect.isfunction(value) or isinstance(value, functools.partial)
        if not name.startswith(("_", *unfit))
    }


def muon_adam(
    learning_rate: Any,
    b1: float = 0.9,
    b2: float = 0.95,
    eps: float = 1e-8,
    ns_steps: int = 3,
    weight_decay: float = 0.0,
    mask: Any = None,
) -> optax.GradientTransformation:
    """Orthogonalises the momentum of each matrix called `w`, except the last layer's.

    This is Muon (Jordan et al. 2024), with AdamW for all other parameters. It takes an ensemble's
    stack of matrices one by one. `optax.contrib.muon` cannot stand in: its Adam has Nesterov
    momentum, and takes no mask for weight decay.

    Args:
      learning_rate: for both Muon and Adam.
      b1: the decay of both first moments.
      b2: the decay of Adam's second moment.
      eps: Adam's epsilon.
      ns_steps: Newton-Schulz iterations. Each costs three products of such matrices.
      weight_decay: decoupled.
      mask: which parameters decay.
    """

    def make(matrices: Mapping[Any, roles.Matrix]) -> optax.GradientTransformation:
        def method(path: Any, _: jax.Array) -> str:
            module, name = roles.names(path)
            is_hidden = path in matrices and name == "w" and module not in _LAST_LAYERS
            return "muon" if is_hidden else "adam"

        def scaled_to_adam(path: Any, update: jax.Array) -> jax.Array:
            inputs = math.prod(update.shape[axis] for axis in matrices[path].inputs)
            return update * _RMS_OF_ADAM * max(inputs, update.shape[-1]) ** 0.5

        axes = axes_for("muon", matrices)
        muon = optax.chain(
            optax.contrib.scale_by_muon(ns_steps=ns_steps, beta=b1, weight_dimension_numbers=axes),
            optax.stateless(lambda updates, _: jax.tree.map_with_path(scaled_to_adam, updates)),
        )
        methods = {"muon": muon, "adam": optax.scale_by_adam(b1, b2, eps)}
        return optax.partition(methods, functools.partial(jax.tree.map_with_path, method))

    return optax.chain(
        roles.by_matrices(make),
        optax.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )


def axes_for(name: str, matrices: Mapping[Any, roles.Matrix]) -> Callable[[Any], Any]:
    """Returns the value of an optimiser's argument in `AXES_ARGUMENTS`."""

    def axes(path: Any, _: jax.Array) -> Any:
        if (matrix := matrices.get(path)) is None:
            return None
        if name == "galore":  # It takes no stack, so an ensemble's members share a projection.
            return optax.contrib.GaLoreDimensionNumbers(range(matrix.output), matrix.output)
        return optax.contrib.MuonDimensionNumbers(*matrix)

    return functools.partial(jax.tree.map_with_path, axes)
