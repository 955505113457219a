"""Muon (Jordan et al. 2024) for Haiku's layers, with AdamW for all other parameters."""

from typing import Any

import jax
import optax

_LAST_LAYERS = ("output", "logits")
_RMS_OF_ADAM = 0.2  # Updates of this size let both share a rate and a decay (Liu et al. 2025).
_LAST_TWO_AXES = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)


def muon_adam(
    learning_rate: Any,
    b1: float = 0.9,
    b2: float = 0.95,
    eps: float = 1e-8,
    ns_steps: int = 3,
    weight_decay: float = 0.0,
    mask: Any = None,
) -> optax.GradientTransformation:
    """Orthogonalises the momentum of each matrix called `w`, but for the last layer's.

    Unlike `optax.contrib.muon`, it takes an ensemble's stack of matrices one by one.

    Args:
      learning_rate: of both.
      b1: the decay of both first moments.
      b2: that of Adam's second moment.
      eps: Adam's.
      ns_steps: Newton-Schulz iterations. Each costs three products of such matrices.
      weight_decay: decoupled.
      mask: which parameters decay.
    """
    muon = optax.chain(
        optax.contrib.scale_by_muon(ns_steps=ns_steps, beta=b1, weight_dimension_numbers=_axes),
        optax.stateless_with_tree_map(_as_large_as_adams),
    )
    return optax.chain(
        optax.partition({"muon": muon, "adam": optax.scale_by_adam(b1, b2, eps)}, _methods),
        optax.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )


def _methods(params: Any) -> Any:
    def method(path: Any, value: jax.Array) -> str:
        *_, module, name = ["", *jax.tree_util.keystr(path, simple=True, separator="/").split("/")]
        is_hidden = name == "w" and value.ndim > 1 and module not in _LAST_LAYERS
        return "muon" if is_hidden else "adam"

    return jax.tree.map_with_path(method, params)


def _axes(matrices: Any) -> Any:
    return jax.tree.map(lambda _: _LAST_TWO_AXES, matrices)


def _as_large_as_adams(update: jax.Array, _: Any) -> jax.Array:
    return update * _RMS_OF_ADAM * max(update.shape[-2:]) ** 0.5
