"""A softmax over many words for a few tokens at a time, and only for the tokens that need it.

The wanted tokens are moved to the front, and a loop runs over as many blocks as they fill. Its
length is known only when it runs, so the derivative is a custom VJP that recomputes each block.

Axes: N tokens, C tokens of a block, S words, D features.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from haiku_models.nets import products

_BLOCK = 256  # A CPU's block stays in its cache.
_SPARSE_BLOCK = 64
_MAX_LOGITS = 2**28  # An accelerator's block is as large as memory allows.
_SPARSE_SHARE = 8


def label_log_probs(
    h: jax.Array, table: jax.Array, bias: jax.Array, labels: jax.Array, wanted: jax.Array | None
) -> jax.Array:
    """Returns log softmax(h @ table.T + bias) at `labels` [N], and 0 where it is not `wanted` [N].

    Takes h [N, D], table [S, D] and bias [S]. The result has at least float32's precision.
    """
    return _label_log_probs(h, table, bias, labels, wanted)


def in_one_block(h: jax.Array, table: jax.Array, bias: jax.Array, labels: jax.Array) -> jax.Array:
    """As `label_log_probs` of every token, but the logits [N, S] are kept for the derivative."""
    logits = products.matmul(h, table.T).astype(_wide(h)) + bias[None]
    picked = jnp.where(labels[:, None] == jnp.arange(len(table))[None], logits, 0).sum(axis=1)
    return picked - jax.nn.logsumexp(logits, axis=1)


@jax.jit
def likeliest(
    h: jax.Array, table: jax.Array, bias: jax.Array, wanted: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns each token's largest logit, its word, and the log of the sum, each [N]."""
    h, table, bias = jax.lax.stop_gradient((h, table, bias))

    def block(rows: jax.Array, found: Any) -> Any:
        logits = _logits(_take(h, rows), table, bias)
        results = logits.max(axis=1), logits.argmax(axis=1), jax.nn.logsumexp(logits, axis=1)
        return tuple(_put(whole, rows, part) for whole, part in zip(found, results, strict=True))

    zeros = jnp.zeros(len(h), _wide(h))
    return _over_blocks(block, h, table, wanted, (zeros, zeros.astype(jnp.int32), zeros))


def _over_blocks(
    block: Callable[..., Any], h: jax.Array, table: jax.Array, wanted: jax.Array | None, start: Any
) -> Any:
    """Folds `block` over the wanted tokens, C at a time. The row index N marks padding."""
    count = len(h)

    def loop(blocks: int, start: Any) -> Any:
        size = -(-count // blocks)
        rows = jnp.arange(blocks * size)
        used = jnp.int32(blocks)
        if wanted is not None:
            (rows,) = jnp.nonzero(wanted, size=blocks * size, fill_value=count)
            used = -(-wanted.sum(dtype=jnp.int32) // size)
        rows = rows.reshape(blocks, size)
        return jax.lax.fori_loop(jnp.int32(0), used, lambda i, carry: block(rows[i], carry), start)

    small = max(-(-count // (_BLOCK if wanted is None else _SPARSE_BLOCK)), min(count, 2))
    large = max(-(-count * len(table) // _MAX_LOGITS), 1 if wanted is None else _SPARSE_SHARE)
    return jax.lax.platform_dependent(
        start, cpu=functools.partial(loop, small), default=functools.partial(loop, large)
    )


@jax.jit
def _forward(*arguments: jax.Array) -> tuple[jax.Array, Any]:
    h, table, bias, labels, wanted = arguments

    def block(rows: jax.Array, found: Any) -> Any:
        logits = _logits(_take(h, rows), table, bias)
        log_sum = jax.nn.logsumexp(logits, axis=1)
        picked = jnp.take_along_axis(logits, _take(labels, rows)[:, None], axis=1)[:, 0]
        return _put(found[0], rows, picked - log_sum), _put(found[1], rows, log_sum)

    zeros = jnp.zeros(len(h), _wide(h))
    log_probs, log_sums = _over_blocks(block, h, table, wanted, (zeros, zeros))
    return log_probs, (arguments, log_sums)


@jax.jit
def _backward(saved: Any, cotangents: jax.Array) -> tuple[jax.Array | None, ...]:
    (h, table, bias, labels, wanted), log_sums = saved

    def block(rows: jax.Array, sums: Any) -> Any:
        x = _take(h, rows)
        log_probs = _logits(x, table, bias) - _take(log_sums, rows, jnp.inf)[:, None]
        is_label = _take(labels, rows)[:, None] == jnp.arange(len(table))[None]
        of_logits = (is_label - jnp.exp(log_probs)) * _take(cotangents, rows)[:, None]  # [C, S]
        narrow = of_logits.astype(h.dtype)
        of_table = x.T @ narrow
        return _put(sums[0], rows, narrow @ table), sums[1] + of_table, sums[2] + of_logits.sum(0)

    zeros = (
        jnp.zeros_like(h),
        jnp.zeros(table.shape[::-1], _wide(h)),
        jnp.zeros_like(bias, _wide(h)),
    )
    of_h, of_table, of_bias = _over_blocks(block, h, table, wanted, zeros)
    return of_h, of_table.T.astype(table.dtype), of_bias.astype(bias.dtype), None, None


_label_log_probs = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0])
_label_log_probs.defvjp(_forward, _backward)


def _logits(x: jax.Array, table: jax.Array, bias: jax.Array) -> jax.Array:
    return jnp.einsum("cd,sd->cs", x, table).astype(_wide(x)) + bias[None]


def _wide(x: jax.Array) -> Any:
    return jnp.promote_types(x.dtype, jnp.float32)


def _take(array: jax.Array, rows: jax.Array, fill: float = 0) -> jax.Array:
    return array.at[rows].get(mode="fill", fill_value=fill)


def _put(array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    return array.at[rows].set(values.astype(array.dtype), mode="drop")
