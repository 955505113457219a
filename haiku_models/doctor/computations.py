"""Small computations that use each of an accelerator's libraries, with their answers in NumPy.

Axes: B batch, T time, H height or hidden units, W width, I and O channels, D devices.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit


class Computation(NamedTuple):
    """The same results three ways, each a tuple of arrays."""

    eager: Callable[[], tuple[Any, ...]]
    compiled: Callable[[], tuple[Any, ...]]
    expected: tuple[np.ndarray, ...]


def convolution() -> Computation:
    """A convolution and its kernel's gradient: cuDNN, on a GPU."""
    x, kernel, weights = _normal((2, 8, 8, 4), (3, 3, 4, 8), (2, 6, 6, 8))

    def run(x: jax.Array, kernel: jax.Array) -> tuple[Any, ...]:
        layout = ("NHWC", "HWIO", "NHWC")
        y, pull = jax.vjp(
            lambda k: jax.lax.conv_general_dilated(x, k, (1, 1), "VALID", dimension_numbers=layout),
            kernel,
        )
        return y, *pull(weights)

    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), (3, 3), (1, 2))
    expected = (
        np.einsum("bhwiuv,uvio->bhwo", windows, kernel),
        np.einsum("bhwiuv,bhwo->uvio", windows, weights),
    )
    return Computation(
        lambda: run(*jax.device_put((x, kernel))), lambda: jax.jit(run)(x, kernel), expected
    )


def lstm() -> Computation:
    """Haiku's LSTM, step by step and as a compiled loop: cuBLAS, on a GPU."""
    size = 8
    x, w, b = _normal((5, 2, 4), (4 + size, 4 * size), (4 * size,))  # x is [T, B, I]

    def run(unroll: Callable[..., Any], x: jax.Array) -> tuple[Any, ...]:
        def forward() -> jax.Array:
            core = hk.LSTM(size)
            return unroll(core, x, core.initial_state(x.shape[1]))[0]

        return (hk.transform(forward).apply({"lstm/linear": {"w": w, "b": b}}, None),)

    hidden = np.zeros((2, size))
    cell = np.zeros((2, size))
    outputs = []
    for step in x:
        gates = np.concatenate([step, hidden], axis=1) @ w + b
        entry, candidate, forget, out = np.split(gates, 4, axis=1)
        cell = expit(forget + 1) * cell + expit(entry) * np.tanh(candidate)  # Haiku adds 1 too.
        hidden = expit(out) * np.tanh(cell)
        outputs.append(hidden)
    compiled = jax.jit(lambda x: run(hk.dynamic_unroll, x))
    return Computation(
        lambda: run(hk.static_unroll, jnp.asarray(x)), lambda: compiled(x), (np.stack(outputs),)
    )


def collectives() -> Computation:
    """A sum, a gathering and a rotation over all local devices: NCCL, on GPUs."""
    count = jax.local_device_count()
    (x,) = _normal((count, 16))
    ring = [(index, (index + 1) % count) for index in range(count)]

    def run(row: jax.Array) -> tuple[Any, ...]:
        return (
            jax.lax.psum(row, "d"),
            jax.lax.all_gather(row, "d"),
            jax.lax.ppermute(row, "d", ring),
        )

    expected = (
        np.broadcast_to(x.sum(axis=0, dtype=np.float64), x.shape),
        np.broadcast_to(x, (count, *x.shape)),
        np.roll(x, 1, axis=0),
    )
    return Computation(
        lambda: jax.vmap(run, axis_name="d")(jnp.asarray(x)),
        lambda: jax.pmap(run, "d")(x),
        expected,
    )


def _normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.normal(0, 0.5, shape).astype(np.float32) for shape in shapes]
