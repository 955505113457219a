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
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_rate: expected 0 to below 1, got {rate}.")
    rows = _ROWS.get()
    if rows is None:
        rows = jnp.arange(len(x))
    elif len(rows) != len(x):
        raise ValueError(
            f"row_dropout: expected the batch's {len(rows)} rows as the first axis, got shape "
            f"{list(x.shape)}. Move the batch axis to the front."
        )

    def mask(row: jax.Array) -> jax.Array:
        uniform = jax.random.uniform(jax.random.fold_in(key, row), x.shape[1:], jnp.float32)
        return uniform >= rate

    return jnp.where(jax.vmap(mask)(rows), x / (1 - rate), 0)
