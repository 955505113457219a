"""optax optimisers by name, with clipping, and weight decay that spares biases and norms."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax
from ml_collections import ConfigDict

from haiku_models.config import optax_names
from haiku_models.errors import UsageError, check_choice, require
from haiku_models.nets import parameters
from haiku_models.training.state import PyTree

_SHARED_KEYS = ("learning_rate", "weight_decay", "momentum", "beta2")

Hyper = Mapping[str, Any]
Factory = Callable[[Any, Hyper], optax.GradientTransformation]
"""Makes one step's optimiser from its rate and `ctx.hyper`. Its state must depend on neither."""


def _decay(hyper: Hyper) -> optax.GradientTransformation:
    return optax.add_decayed_weights(hyper["weight_decay"], decay_mask)


def _adam(hyper: Hyper) -> list[optax.GradientTransformation]:
    return [optax.scale_by_adam(hyper["momentum"], hyper["beta2"]), _decay(hyper)]


def _lars(hyper: Hyper) -> list[optax.GradientTransformation]:
    """optax would apply the rate before the momentum, where BYOL's authors apply it after."""
    masks = {"weight_decay_mask": decay_mask, "trust_ratio_mask": decay_mask}
    return [optax.lars(-1.0, hyper["weight_decay"], momentum=hyper["momentum"], **masks)]


# What comes between clipping and the learning rate. SGD adds the decay to the gradient, as is
# usual for it; the adaptive methods keep it apart, as AdamW does.
_OPTIMIZERS: dict[str, Callable[[Hyper], list[optax.GradientTransformation]]] = {
    "sgd": lambda h: [_decay(h), optax.trace(h["momentum"])],
    "nesterov": lambda h: [_decay(h), optax.trace(h["momentum"], nesterov=True)],
    "adam": _adam,
    "adamw": _adam,
    "adabelief": lambda h: [optax.scale_by_belief(h["momentum"], h["beta2"]), _decay(h)],
    "adagrad": lambda h: [optax.scale_by_rss(), _decay(h)],
    "lamb": lambda h: [*_adam(h), optax.scale_by_trust_ratio()],
    "lars": _lars,
    "lion": lambda h: [optax.scale_by_lion(h["momentum"], h["beta2"]), _decay(h)],
    "rmsprop": lambda h: [optax.scale_by_rms(h["beta2"]), _decay(h)],
}


def check(optimizer: ConfigDict) -> None:
    """Refuses impossible values of the `optimizer` keys that gradient descent adds."""
    check_choice("optimizer.name", optimizer.name, optax_names.optimizers())
    decay = optimizer.weight_decay
    require(decay >= 0, "optimizer.weight_decay", "0 or more", decay)
    for key in ("momentum", "beta2"):
        value = optimizer[key]
        require(value is None or 0 <= value < 1, f"optimizer.{key}", "0 to below 1", value)


def hyperparameters(optimizer: ConfigDict) -> dict[str, float]:
    """Returns the values that `from_config` reads from `hyper`, except "clip_norm"."""
    return {key: optimizer[key] for key in _SHARED_KEYS[1:] if optimizer[key] is not None}


def from_config(
    optimizer: ConfigDict, learning_rate: Any, hyper: Hyper
) -> optax.GradientTransformation:
    """With the config's `optimizer` section bound, this is a `Factory`."""
    function = optax_names.optimizers()[optimizer.name]
    schedule_arguments = optax_names.parameters(optax_names.schedules().get(optimizer.schedule))
    arguments = {
        name: value
        for name, value in optax_names.given(function, optimizer).items()
        if name not in (*_SHARED_KEYS, *schedule_arguments)
    }
    if optimizer.name in _OPTIMIZERS and not arguments:
        return build(optimizer.name, hyper, learning_rate)
    try:
        parts = _by_signature(function, arguments, optimizer, learning_rate, hyper)
    except (TypeError, ValueError) as error:
        raise UsageError(f"optimizer: {optimizer.name} refuses {arguments}: {error}") from error
    return optax.chain(_clipping(hyper), *parts)


def build(name: str, hyper: Hyper, learning_rate: Any) -> optax.GradientTransformation:
    """Builds one of the recipes' optimisers. Checkpoints depend on the layout of its state."""
    return optax.chain(_clipping(hyper), *_OPTIMIZERS[name](hyper), optax.scale(-learning_rate))


def init(make_optimizer: Factory, hyper: Hyper, params: PyTree) -> optax.OptState:
    """Returns the first `opt_state`."""
    return make_optimizer(hyper["learning_rate"], hyper).init(params)


def step(
    optimizer: optax.GradientTransformation,
    params: PyTree,
    opt_state: optax.OptState,
    evaluated: tuple[jax.Array, PyTree],
    value_and_grad: Callable[[PyTree], tuple[jax.Array, PyTree]],
) -> tuple[PyTree, optax.OptState]:
    """Returns the next `params` and `opt_state`, given the loss and gradients at `params`.

    Only an optimiser with a line search calls `value_and_grad` again.
    """

    @jax.custom_jvp
    def value_fn(at: PyTree) -> jax.Array:
        return value_and_grad(at)[0]

    @value_fn.defjvp
    def _(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[jax.Array, jax.Array]:
        # Differentiating the sum over devices would give each only its own share.
        value, grads = value_and_grad(*primals)
        return value, optax.tree.vdot(grads, *tangents)

    value, grads = evaluated
    updates, opt_state = optax.with_extra_args_support(optimizer).update(
        grads, opt_state, params, value=value, grad=grads, value_fn=lambda at: value_fn(at)
    )
    return optax.apply_updates(params, updates), opt_state


def _clipping(hyper: Hyper) -> optax.GradientTransformation:
    norm = hyper.get("clip_norm")
    return optax.identity() if norm is None else optax.clip_by_global_norm(norm)


def _by_signature(
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    optimizer: ConfigDict,
    learning_rate: Any,
    hyper: Hyper,
) -> list[optax.GradientTransformation]:
    """Calls one of optax's functions, with the shared keys under the names that it takes."""
    names = optax_names.parameters(function)
    is_rmsprop = optimizer.name == "rmsprop"  # Ours has no momentum, and calls its decay beta2.
    axes_argument = optimizer.get("by_layer") and optax_names.AXES_ARGUMENTS.get(optimizer.name)
    # Without a mask, optax would decay biases too. Muon would decay only its matrices.
    can_decay = "weight_decay" in names and not {"mask", "weight_decay_mask"}.isdisjoint(names)
    decays_itself = can_decay and not axes_argument
    shared = {
        optax_names.rate_argument(function): learning_rate,
        "b1": optimizer.momentum,
        "momentum": None if is_rmsprop else optimizer.momentum,
        "decay" if is_rmsprop else "b2": optimizer.beta2,
        "weight_decay": optimizer.weight_decay if decays_itself else 0.0,
        "mask": decay_mask,
        "weight_decay_mask": decay_mask,
        "trust_ratio_mask": decay_mask,
    }
    usable = {
        str(key): value for key, value in shared.items() if key in names and value is not None
    }
    make = functools.partial(function, **usable | dict(arguments))
    made = make()
    if axes_argument:
        axes = functools.partial(optax_names.axes_for, optimizer.name)
        made = parameters.by_matrices(lambda matrices: make(**{axes_argument: axes(matrices)}))
    if decays_itself or not optimizer.weight_decay:
        return [made]
    if optimizer.name in ("sgd", "nesterov"):
        return [_decay(hyper), made]
    return [made, optax.add_decayed_weights(-learning_rate * hyper["weight_decay"], decay_mask)]


def decay_mask(params: PyTree) -> PyTree:
    """Marks the Haiku parameters that decay: matrices and kernels, but no bias or norm."""
    return jax.tree.map_with_path(parameters.is_weight, params)
