"""The JAX settings under which a check runs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

_UNOPTIMISED = "jax_disable_most_optimizations"


@contextlib.contextmanager
def checking(matmul_precision: str | None = "highest") -> Iterator[None]:
    """Turns off the caller's strict modes, so that a fault fails only the property for it.

    Matrix products are exact unless told otherwise: an accelerator's default keeps three digits,
    which would hide faults. Programs get all of XLA's rewrites but unoptimised machine code, which
    compiles in a third of the time.
    """
    with (
        jax.default_matmul_precision(matmul_precision),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.check_tracer_leaks(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.disable_jit(False),
        _optimising(False),
    ):
        yield


def optimised(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a jitted function compile as it would in training, even while `checking`."""

    def call(*arguments: Any) -> Any:
        with _optimising(True):
            return function(*arguments)

    return call


@contextlib.contextmanager
def _optimising(on: bool) -> Iterator[None]:
    before = jax.config.values[_UNOPTIMISED]
    jax.config.update(_UNOPTIMISED, not on)
    try:
        yield
    finally:
        jax.config.update(_UNOPTIMISED, before)
