"""Matrix products whose gradients are fast on a CPU.

XLA's fast kernel there cannot take a transposed left operand, and its fallback has half the speed.
The gradient of a right operand is such a product, so here the transpose is made first.
"""

import functools
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models.nets import platforms


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiplies [..., M, K] by [K, N], or by [..., K, N] with the same leading axes."""
    return platforms.choose(matmul_on_cpu, jnp.matmul, a, b)


def matmul_on_cpu(a: jax.Array, b: jax.Array) -> jax.Array:
    """The CPU implementation of `matmul`."""
    dtype = jnp.result_type(a, b)
    a = a.astype(dtype)
    b = b.astype(dtype)
    if b.ndim == 2:
        return _matmul(a.reshape(-1, a.shape[-1]), b).reshape(*a.shape[:-1], b.shape[1])
    return _matmul(a, b)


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
        return self.affine(x.shape[-1], x.dtype, functools.partial(matmul, x))

    @hk.name_like("__call__")
    def affine(
        self, width: int, dtype: Any, product: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        """Returns `product(w) + b`, for weights w [width, size]."""
        init = self._init or hk.initializers.TruncatedNormal(width**-0.5)
        y = product(hk.get_parameter("w", (width, self._size), dtype, init))
        bias = hk.get_parameter("b", [self._size], dtype, jnp.zeros)
        return y + jnp.broadcast_to(bias, y.shape)


_matmul = jax.custom_jvp(lambda a, b: a @ b)


@functools.partial(_matmul.defjvp, symbolic_zeros=True)
def _derivative(operands: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """A JVP, so that forward mode works too. Its term in b is the transpose of the gradient."""
    (a, b) = operands
    (da, db) = tangents

    def gradient(cotangents: jax.Array) -> jax.Array:
        product = jax.lax.optimization_barrier(a.mT) @ cotangents
        # Without this barrier, XLA would swap the operands and bring the transpose back.
        return jax.lax.optimization_barrier(product)

    y = _matmul(a, b)
    terms = []
    if not isinstance(da, jax.custom_derivatives.SymbolicZero):
        terms.append(da @ b)
    if not isinstance(db, jax.custom_derivatives.SymbolicZero):
        terms += jax.linear_transpose(gradient, y)(db)
    return y, functools.reduce(jnp.add, terms)
