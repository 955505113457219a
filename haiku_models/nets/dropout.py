"""Dropout that gives each example the same mask however the batch is split over devices."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

_ROWS: contextvars.ContextVar[jax.Array | None] = contextvars.ContextVar("rows", default=None)


@contextlib.contextmanager
def global_rows(rows: jax.Array) -> Iterator[None]:
    """Sets which `rows` [B] of the global batch the dropout calls inside are given."""
    token = _ROWS.set(rows)
    try:
        yield
    finally:
        _ROWS.reset(token)


def row_dropout(key: jax.Array, rate: float, x: jax.Array) -> jax.Array:
    """As `hk.dropout` on x [B, ...], but a row's mask depends only on `key` and its global index.

    The harness sets the indices with `global_rows`. By default they are 0 to B - 1.
    """
    return _dropped(_row_keys(key, x), rate, x)


def hashed_dropout(rate: float, x: jax.Array) -> jax.Array:
    """As `row_dropout` with Haiku's next key, for large arrays. With a rate of 0 it takes no key.

    Each entry's index is hashed with its row's key. On a CPU, drawing from JAX's generator would
    take longer than a transformer's layers do.
    """
    check_rate(rate)
    if not rate:
        return x
    seeds = jax.vmap(lambda key: jax.random.bits(key, (2,), jnp.uint32))(
        _row_keys(hk.next_rng_key(), x)
    )
    first, second = (seed.reshape(-1, *[1] * (x.ndim - 1)) for seed in seeds.T)
    positions = jnp.arange(x[0].size, dtype=jnp.uint32).reshape(1, *x.shape[1:])
    bits = scrambled(scrambled(positions + first) ^ second)
    return jnp.where(bits >= np.uint32(rate * 2**32), x / (1 - rate), 0)


def scrambled(x: Any) -> Any:
    """Hashes a JAX or NumPy array of uint32, one to one, with MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def rows_of(x: jax.Array) -> jax.Array:
    """The indices [B] in the global batch of the rows of x [B, ...]."""
    if (rows := _ROWS.get()) is None:
        return jnp.arange(len(x))
    if len(rows) != len(x):
        raise ValueError(
            f"row_dropout: expected the batch's {len(rows)} rows as the first axis, got shape "
            f"{list(x.shape)}. Move the batch axis to the front."
        )
    return rows


def _row_keys(key: jax.Array, x: jax.Array) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(key, rows_of(x))


def member_dropout(
    key: jax.Array, rate: float, x: jax.Array, examples: jax.Array, positions: jax.Array
) -> jax.Array:
    """As `row_dropout` for members x [N, ...], such as nodes, of the batch's `examples` [N].

    A member's mask depends on its example's global row, and on its position [N] in that example.
    """
    rows = examples if (known := _ROWS.get()) is None else jnp.take(known, examples, mode="clip")
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, rows)
    return _dropped(jax.vmap(jax.random.fold_in)(keys, positions), rate, x)


def check_rate(rate: float) -> None:
    """Refuses a dropout rate outside [0, 1)."""
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_rate: expected 0 to below 1, got {rate}.")


def _dropped(keys: jax.Array, rate: float, x: jax.Array) -> jax.Array:
    check_rate(rate)
    uniform = jax.vmap(lambda key: jax.random.uniform(key, x.shape[1:], jnp.float32))(keys)
    return jnp.where(uniform >= rate, x / (1 - rate), 0)
