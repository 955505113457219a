"""Attention by content and by relative position (Dai et al. 2019), over a memory and a segment.

Axes: B rows, T queries, K keys (the memory, then the segment), E extra inputs, D features,
H heads, W features of a head.
"""

import functools
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from haiku_models.nets import products
from haiku_models.nets.dropout import hashed_dropout

_HIDDEN_BIAS = -30_000.0  # It fits float16, and cuDNN is inexact with much larger biases.
_BY_XLA = functools.partial(jax.nn.dot_product_attention, scale=1.0, implementation="xla")
_BY_CUDNN = functools.partial(_BY_XLA, implementation="cudnn")


class Shared(NamedTuple):
    """The attention inputs that all blocks of one call share."""

    allowed: jax.Array  # [B, T, K + E]
    positions: jax.Array  # [K, D], the codes of the distances K - 1 down to 0
    content_bias: jax.Array  # [1, 1, H, W]
    position_bias: jax.Array  # [1, 1, H, W]
    extra: jax.Array | None  # [B, E, any width]


def position_codes(keys: int, dim: int, clamp: int | None) -> np.ndarray:
    """Returns `Shared.positions`: all the sines, then all the cosines."""
    distances = np.arange(keys)[::-1].clip(max=clamp or keys)
    angles = np.outer(distances, 10_000.0 ** (-np.arange(0, dim, 2) / dim))
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1)


class RelativeAttention(hk.Module):
    """Five matrices with no biases, and two more for extra inputs, all under a single softmax."""

    def __init__(self, init_scale: float, name: str | None = None, *, fused: bool = False) -> None:
        super().__init__(name=name)
        self._init = hk.initializers.RandomNormal(init_scale)
        self._fused = fused

    def __call__(self, x: jax.Array, memory: jax.Array, shared: Shared, rate: float) -> jax.Array:
        """Maps x [B, T, D] to [B, T, D], given the memory [B, K - T, D] and the dropout's rate."""
        rows, steps, dim = x.shape
        heads, width = shared.content_bias.shape[2:]
        sources = [("", memory), ("", x)]
        if shared.extra is not None:
            sources.append(("extra_", shared.extra))

        def weights(name: str, inputs: jax.Array) -> jax.Array:
            return hk.get_parameter(name, (inputs.shape[-1], dim), x.dtype, self._init)

        def by_head(name: str, inputs: jax.Array) -> jax.Array:
            projected = products.matmul(inputs, weights(name, inputs))
            return projected.reshape(*inputs.shape[:-1], heads, width).swapaxes(-2, -3)

        # A single query, as in sampling, is cheaper to project than the whole memory.
        def scores(queries: jax.Array, name: str, inputs: jax.Array) -> jax.Array:
            if steps > 1:
                return products.matmul(queries, by_head(name, inputs).mT)
            matrix = weights(name, inputs).reshape(-1, heads, width)
            return (jnp.einsum("bhw,dhw->bhd", queries[:, :, 0], matrix) @ inputs.mT)[:, :, None]

        def mixed(probs: jax.Array, name: str, inputs: jax.Array) -> jax.Array:
            if steps > 1:
                return products.matmul(probs, by_head(name, inputs))
            matrix = weights(name, inputs).reshape(-1, heads, width)
            return jnp.einsum("bhd,dhw->bhw", probs[:, :, 0] @ inputs, matrix)[:, :, None]

        queries = by_head("query", x) * width**-0.5  # [B, H, T, W]
        u, v = (b.swapaxes(1, 2) * width**-0.5 for b in (shared.content_bias, shared.position_bias))
        codes = shared.positions
        if rate:  # All rows get the same mask.
            codes = hk.dropout(hk.next_rng_key(), rate, codes)
        flat = (queries + v).swapaxes(0, 1).reshape(heads, rows * steps, width)
        by_distance = products.matmul(flat, by_head("position", codes).mT)
        by_key = _by_key(by_distance.reshape(heads, rows, steps, -1)).swapaxes(0, 1)
        if self._fused and steps > 1 and not rate and shared.extra is None:
            both = jnp.concatenate([memory, x], axis=1)
            given = queries + u, by_head("key", both), by_head("value", both)
            q, k, w = (array.swapaxes(1, 2) for array in given)
            bias = jnp.where(shared.allowed[:, None], by_key, _HIDDEN_BIAS)
            values = _fused(q, k, w, bias)
            return products.matmul(values.reshape(x.shape), weights("output", x))
        parts = [scores(queries if kind else queries + u, f"{kind}key", y) for kind, y in sources]
        logits = jnp.concatenate([jnp.concatenate(parts[:2], -1) + by_key, *parts[2:]], -1)
        logits = jnp.where(shared.allowed[:, None], logits, jnp.finfo(logits.dtype).min / 2)
        probs = hashed_dropout(rate, jax.nn.softmax(logits))

        cuts = np.cumsum([y.shape[1] for _, y in sources[:-1]])
        each = zip(jnp.split(probs, cuts, -1), sources, strict=True)
        first, *rest = (mixed(part, f"{kind}value", y) for part, (kind, y) in each)
        values = sum(rest, first).swapaxes(1, 2).reshape(x.shape)
        return hashed_dropout(rate, products.matmul(values, weights("output", x)))


def cudnn_refusal(steps: int, keys: int, heads: int, width: int, dtype: DTypeLike) -> str | None:
    """Says why cuDNN has no kernel here for T, K, H and W of these sizes, if it has none."""
    if steps % 2 or keys % 2:  # JAX would tell only when it takes the gradient.
        return f"The lengths must be even, but there are {steps} queries and {keys} keys."
    of_keys = (1, keys, heads, width)
    shapes = (1, steps, heads, width), of_keys, of_keys, (1, heads, steps, keys)
    try:
        jax.eval_shape(_BY_CUDNN, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
    except (RuntimeError, NotImplementedError) as error:
        return str(error).partition("\n")[0]
    return None


def _fused(queries: jax.Array, keys: jax.Array, values: jax.Array, bias: jax.Array) -> jax.Array:
    """Attends with [B, T or K, H, W] and a `bias` [B, H, T, K], in cuDNN's kernel where it can.

    That kernel stores neither the logits nor the weights, and gives the bias its gradient.
    """
    given = queries, keys, values, bias
    _, steps, heads, width = queries.shape
    if cudnn_refusal(steps, keys.shape[1], heads, width, queries.dtype):
        return _BY_XLA(*given)
    return jax.lax.platform_dependent(*given, cuda=_BY_CUDNN, default=_BY_XLA)


def _by_key(by_distance: jax.Array) -> jax.Array:
    """Moves row t of [..., T, K] left by T - 1 - t. The junk at its end falls on masked keys."""
    *lead, queries, keys = by_distance.shape
    padded = jnp.pad(by_distance, [(0, 0)] * (len(lead) + 1) + [(1, 0)])
    return padded.reshape(*lead, -1)[..., queries:].reshape(*lead, queries, keys)
