"""Drawing text from a language model, in one compiled loop that carries the model's memory.

Axes: B rows, L columns, V words.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.nets.text import graph_encoder


def top_k_and_p(logits: jax.Array, top_k: int | None, top_p: float | None) -> jax.Array:
    """Masks logits [B, V] to the `top_k` largest, then to the fewest with probability `top_p`."""
    if top_k is None and top_p is None:
        return logits
    largest, words = jax.lax.top_k(logits, min(top_k or logits.shape[1], logits.shape[1]))
    if top_p is not None and top_p < 1:
        probs = jax.nn.softmax(largest)
        largest = jnp.where(jnp.cumsum(probs, axis=1) - probs < top_p, largest, -jnp.inf)
    rows = jnp.arange(len(logits))[:, None]
    return jnp.full_like(logits, -jnp.inf).at[rows, words].set(largest)


class Sampler:
    """Feeds one column at a time, so a token's cost depends on the memory's size alone.

    Args:
      model_fn: an untransformed Haiku function of the condition, if any, and of tokens [B, 1], that
        returns log-probabilities [B, 1, V]. It must set `is_training=False` and a large
        `cache_steps`: the default would remember one token.
      temperature: divides the log-probabilities. With 0, the likeliest token is taken.
      device: where to run.
      rng: the first key. Each call of `sample` splits off a new key.
      top_k: draw among this many likeliest tokens.
      top_p: draw among the fewest likeliest tokens that hold this much probability.
      banned: tokens that are never drawn.
    """

    def __init__(
        self,
        model_fn: Callable[..., jax.Array],
        temperature: float = 1.0,
        device: Any = None,
        rng: jax.Array | None = None,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        banned: Sequence[int] = (),
    ) -> None:
        if not 0 <= temperature < np.inf:
            raise ValueError(f"temperature: expected 0 or more, got {temperature}.")
        if top_k is not None and top_k < 1:
            raise ValueError(f"top_k: expected 1 or more, got {top_k}.")
        if top_p is not None and not 0 < top_p <= 1:
            raise ValueError(f"top_p: expected above 0 and at most 1, got {top_p}.")
        self._model_fn, self._device = model_fn, device
        self._temperature, self._top, self._banned = temperature, (top_k, top_p), banned
        self._key = jax.random.key(0) if rng is None else rng
        self._compiled = jax.jit(self._loop, static_argnames="static")

    def fill(self, params: Any, x: Any, *condition: Any, static: tuple[Any, ...] = ()) -> Any:
        """Draws the negative entries of x [B, L]. `static` arguments follow the condition."""
        x = np.asarray(x)
        if x.ndim != 2 or x.dtype.kind not in "iu" or not x.size or (x[:, 0] < 0).any():
            raise ValueError(
                "x: expected tokens [B, length], negative where one is to be drawn but not in "
                f"column 0; got {x.dtype}{list(x.shape)}, starting {x.ravel()[:3].tolist()}."
            )
        self._key, key = jax.random.split(self._key)
        arguments = jax.device_put((params, x.astype(np.int32), condition, key), self._device)
        return self._compiled(*arguments, static=static)

    def _loop(self, params: Any, x: jax.Array, condition: Any, key: jax.Array, static: Any) -> Any:
        model = hk.transform_with_state(functools.partial(self._model_fn, *condition, *static))
        fresh, state = model.init(key, x[:, :1])  # XLA drops whatever is unused.
        params = fresh if params is None else params

        def step(carry: Any, inputs: Any) -> Any:
            (token, state), (given, column) = carry, inputs
            model_key, draw_key = jax.random.split(jax.random.fold_in(key, column))
            log_probs, state = model.apply(params, state, model_key, token[:, None])
            token = jnp.where(given < 0, self._draw(log_probs[:, 0], draw_key), given)
            return (token, state), token

        columns = x[:, 1:].T, jnp.arange(1, x.shape[1])
        return x.at[:, 1:].set(jax.lax.scan(step, (x[:, 0], state), columns)[1].T)

    def _draw(self, log_probs: jax.Array, key: jax.Array) -> jax.Array:
        logits = log_probs.astype(jnp.float32).at[:, np.array(self._banned, int)].set(-jnp.inf)
        if self._temperature < np.finfo(np.float32).tiny:
            return logits.argmax(axis=1).astype(jnp.int32)
        logits = (logits - logits.max(axis=1, keepdims=True)) / self._temperature
        return jax.random.categorical(key, top_k_and_p(logits, *self._top)).astype(jnp.int32)


class TransformerXLSampler(Sampler):
    """Samples from `model_fn(x)`. `Sampler` describes the arguments."""

    def sample(self, params: Any, x: Any) -> jax.Array:
        """Fills the negative entries of x [B, L]. With no `params`, they are initialised."""
        return self.fill(params, x)


class Bow2TextTransformerSampler(Sampler):
    """Samples from `model_fn(bow, x)`."""

    def sample(self, params: Any, x: Any, bow: Any) -> jax.Array:
        """Fills the negative entries of x [B, L], given each row's counts of words."""
        return self.fill(params, x, bow)


class Graph2TextTransformerSampler(Sampler):
    """Samples from `model_fn(graphs, pad_n_nodes, batch_padded, x)`."""

    def sample(self, params: Any, x: Any, graphs: Any, pad: bool = True) -> jax.Array:
        """Fills the negative entries of x [B, L], given each row's graph.

        With `pad`, sizes are rounded up to powers of two, so similar batches compile once.
        """
        graphs = graph_encoder.as_tuple(graphs)
        max_nodes = max(int(np.max(graphs.n_node)), 1)
        if pad:
            graphs, max_nodes = graph_encoder.pad_graphs(graphs), 2 ** (max_nodes - 1).bit_length()
        return self.fill(params, x, graphs, static=(max_nodes, pad))
