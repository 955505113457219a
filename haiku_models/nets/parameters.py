"""What each of a model's parameters is for, which an array's rank does not tell.

An ensemble's biases [E, O] are no matrix, and its weights [E, D, O] are E matrices. A kernel
[H, W, C, O] is one matrix [HWC, O].

Axes: E members, D inputs, O outputs, H and W a kernel's sides, C channels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

_ELEMENTWISE = frozenset(
    {"b", "bias", "offset", "scale", "threshold", "frequencies", "r_w_bias", "r_r_bias", "w_logvar"}
)
_LINEAR_MAPS = ("w", "w_mu")

KeyPath = tuple[Any, ...]


class Matrix(NamedTuple):
    """The axes of a linear map's weights. Any axes before the inputs count separate matrices."""

    inputs: tuple[int, ...]
    output: int


def names(path: KeyPath) -> tuple[str, str]:
    """The last part of a parameter's module's name, and the parameter's name."""
    *_, module, name = ["", *jax.tree_util.keystr(path, simple=True, separator="/").split("/")]
    return module, name


def is_weight(path: KeyPath, value: jax.Array) -> bool:
    """Whether a parameter is a matrix, a kernel or an embedding, and so no bias or norm."""
    return value.ndim > 1 and names(path)[1] not in _ELEMENTWISE


def matrices(params: Any) -> dict[KeyPath, Matrix]:
    """Finds the weights that multiply a layer's inputs. A layer's bias shows its members' axes."""
    leaves = jax.tree.leaves_with_path(params)
    biases = {path[:-1]: value.shape for path, value in leaves if names(path)[1] == "b"}
    found = {}
    for path, value in leaves:
        if is_weight(path, value) and (value.ndim == 2 or names(path)[1] in _LINEAR_MAPS):
            members = biases.get(path[:-1], value.shape)[:-1]
            fits = len(members) <= value.ndim - 2 and members == value.shape[: len(members)]
            # With no bias to tell, three axes are more often a stack than a kernel.
            first = len(members) if fits else int(value.ndim == 3)
            found[path] = Matrix(tuple(range(first, value.ndim - 1)), value.ndim - 1)
    return found


def by_matrices(
    make: Callable[[dict[KeyPath, Matrix]], optax.GradientTransformation],
) -> optax.GradientTransformation:
    """Builds an optimiser from all the `matrices`, as `optax.partition` hides their biases."""

    def init(params: Any) -> optax.OptState:
        return make(matrices(params)).init(params)

    def update(updates: Any, state: optax.OptState, params: Any = None) -> Any:
        return make(matrices(updates)).update(updates, state, params)

    return optax.GradientTransformation(init, update)
