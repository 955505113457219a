"""optax optimisers by name, with clipping, and weight decay that spares biases and norms."""

from collections.abc import Callable, Mapping
from typing import Any

import haiku as hk
import optax
from ml_collections import ConfigDict

from haiku_models.errors import check_choice, require
from haiku_models.training.state import PyTree

_SPARED_NAMES = frozenset(
    {"b", "bias", "offset", "scale", "threshold", "frequencies", "r_w_bias", "r_r_bias", "w_logvar"}
)

Hyper = Mapping[str, Any]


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
    check_choice("optimizer.name", optimizer.name, _OPTIMIZERS)
    decay = optimizer.weight_decay
    require(decay >= 0, "optimizer.weight_decay", "0 or more", decay)
    for key in ("momentum", "beta2"):
        require(0 <= optimizer[key] < 1, f"optimizer.{key}", "0 to below 1", optimizer[key])


def hyperparameters(optimizer: ConfigDict) -> dict[str, float]:
    """Returns the values that `build` reads, but for "clip_norm"."""
    return {key: optimizer[key] for key in ("weight_decay", "momentum", "beta2")}


def build(name: str, hyper: Hyper, learning_rate: Any) -> optax.GradientTransformation:
    """Returns the optimiser of one step. Its state does not depend on the values, traced or not."""
    clip = hyper.get("clip_norm")
    return optax.chain(
        optax.identity() if clip is None else optax.clip_by_global_norm(clip),
        *_OPTIMIZERS[name](hyper),
        optax.scale(-learning_rate),
    )


def decay_mask(params: PyTree) -> PyTree:
    """Marks the Haiku parameters that decay: matrices and kernels, but no bias or norm."""
    return hk.data_structures.map(
        lambda _, name, value: value.ndim > 1 and name not in _SPARED_NAMES, params
    )
