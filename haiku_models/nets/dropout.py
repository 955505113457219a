"""Dropout that gives each example the same mask however the batch is split over devices."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax
import jax.numpy as jnp

_ROWS: contextvars.ContextVar[jax.Array | None] = contextvars.ContextVar("rows", default=None)


@contextlib.contextmanager
def global_rows(rows: jax.Array) -> Iterator[None]:
    """Tells the `row_dropout` calls inside which `rows` [B] of the global batch they are given."""
    token = _ROWS.set(rows)
    try:
        yield
    finally:
        _ROWS.reset(token)


def row_dropout(key: jax.Array, rate: float, x: jax.Array) -> jax.Array:
    """As `hk.dropout` on x [B, ...], but a row's mask depends on `key` and its global row alone.

    The harness supplies the rows. Without it they are 0 to B - 1.
    """
    rows = _ROWS.get()
    if rows is None:
        rows = jnp.arange(len(x))
    elif len(rows) != len(x):
        raise ValueError(
            f"row_dropout: expected the batch's {len(rows)} rows as the first axis, got shape "
            f"{list(x.shape)}. Move the batch axis to the front."
        )
    return _dropped(jax.vmap(jax.random.fold_in, (None, 0))(key, rows), rate, x)


def member_dropout(
    key: jax.Array, rate: float, x: jax.Array, examples: jax.Array, places: jax.Array
) -> jax.Array:
    """As `row_dropout` for members x [N, ...], such as nodes, of the batch's `examples` [N].

    A member's mask depends on its example's global row, and on its place [N] in that example.
    """
    rows = examples if (known := _ROWS.get()) is None else jnp.take(known, examples, mode="clip")
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, rows)
    return _dropped(jax.vmap(jax.random.fold_in)(keys, places), rate, x)


def _dropped(keys: jax.Array, rate: float, x: jax.Array) -> jax.Array:
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_rate: expected 0 to below 1, got {rate}.")
    uniform = jax.vmap(lambda key: jax.random.uniform(key, x.shape[1:], jnp.float32))(keys)
    return jnp.where(uniform >= rate, x / (1 - rate), 0)
