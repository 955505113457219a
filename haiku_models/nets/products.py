"""Matrix products whose gradients are quick on a CPU.

XLA's fast kernel there cannot take a transposed left operand, and its other one has half the speed.
The gradient of a right operand is such a product, so here the transpose is made first.
"""

import functools
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiplies [..., M, K] by [K, N], or by [..., K, N] with the same leading axes."""
    if jax.default_backend() != "cpu":
        return a @ b
    a, b = (x.astype(jnp.result_type(a, b)) for x in (a, b))
    if b.ndim == 2:
        return _matmul(a.reshape(-1, a.shape[-1]), b).reshape(*a.shape[:-1], -1)
    return _matmul(a, b)


def transposed_matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiplies the transpose of [..., K, M] by [..., K, N]."""
    return (jax.lax.optimization_barrier(a.mT) if jax.default_backend() == "cpu" else a.mT) @ b


class Linear(hk.Module):
    """As `hk.Linear`, with the same parameters."""

    def __init__(
        self, size: int, w_init: Callable[..., Any] | None = None, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self._size = size
        self._init = w_init

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps [..., any width] to [..., size]."""
        init = self._init or hk.initializers.TruncatedNormal(x.shape[-1] ** -0.5)
        y = matmul(x, hk.get_parameter("w", (x.shape[-1], self._size), x.dtype, init))
        return y + jnp.broadcast_to(
            hk.get_parameter("b", [self._size], x.dtype, jnp.zeros), y.shape
        )


_matmul = jax.custom_jvp(lambda a, b: a @ b)


@functools.partial(_matmul.defjvp, symbolic_zeros=True)
def _derivative(operands: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """A JVP, so that forward mode works too. Its term in b is the transpose of the gradient."""
    (a, b) = operands
    (da, db) = tangents

    def gradient(cotangents: jax.Array) -> jax.Array:
        # Without this barrier, XLA would swap the operands and bring the transpose back.
        return jax.lax.optimization_barrier(transposed_matmul(a, cotangents))

    y = _matmul(a, b)
    terms = []
    if not isinstance(da, jax.custom_derivatives.SymbolicZero):
        terms.append(da @ b)
    if not isinstance(db, jax.custom_derivatives.SymbolicZero):
        terms += jax.linear_transpose(gradient, y)(db)
    return y, functools.reduce(jnp.add, terms)
