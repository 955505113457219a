"""Transformer-XL (Dai et al. 2019), in the form of WikiGraphs (Wang et al. 2021).

Axes: B rows, T steps of a segment, M steps of the memory, E extra inputs, D features, V words.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models.nets import products
from haiku_models.nets.dropout import hashed_dropout
from haiku_models.nets.text import attention
from haiku_models.nets.text.adaptive import AdaptiveEmbedding

PADDING, BEGIN = 0, 1
_USUAL_CUTOFFS = (20001, 40001, 200001)
Array = jax.Array


class TransformerXL(hk.Module):
    """A language model whose memory is Haiku state: row b continues row b of the previous call.

    Token 0 is padding, token 1 begins a document, and the others go by falling frequency. An empty
    state, `{}`, is an empty memory of any size.

    It departs from the reference in keeping only the M steps that the next call can see, so T may
    vary, and in remembering the mask, so padding stays hidden in later calls.

    Args:
      vocab_size: V.
      emb_dim: D, which must be even and a multiple of `num_heads`.
      num_layers: how many post-norm blocks.
      num_heads: attention heads.
      dropout_prob: after attention, and inside and after the feed-forward layers.
      dropout_attn_prob: on the position codes, and on attention's weights and output.
      self_att_init_scale: the standard deviation of attention's initial weights.
      dense_init_scale: the same for the feed-forward layers.
      dense_dim: the feed-forward layers' hidden width.
      cutoffs: the first word of each tail cluster of the adaptive embedding and softmax. By default
        WikiText-103's, as far as the vocabulary reaches.
      tail_shrink_factor: how many times narrower each cluster's vectors are than the previous.
      relative_pos_clamp_len: the distance beyond which all positions look alike.
      name: the module's name.
      remat: whether to compute each block again in the backward pass, to save memory.
      fused_attention: whether attention is one cuDNN kernel. That needs an NVIDIA GPU, half
        precision, heads whose width is a multiple of 8, an even T and M, no `dropout_attn_prob` and
        no extra inputs. `attention.cudnn_refusal` tells. Otherwise XLA computes the same.
    """

    def __init__(
        self,
        vocab_size: int = 256,
        emb_dim: int = 256,
        num_layers: int = 10,
        num_heads: int = 8,
        dropout_prob: float = 0.1,
        dropout_attn_prob: float = 0.0,
        self_att_init_scale: float = 0.02,
        dense_init_scale: float = 0.02,
        dense_dim: int = 2100,
        cutoffs: Sequence[int] | None = None,
        tail_shrink_factor: int = 1,
        relative_pos_clamp_len: int | None = None,
        name: str | None = None,
        *,
        remat: bool = False,
        fused_attention: bool = False,
    ) -> None:
        super().__init__(name=name)
        sizes = {"emb_dim": emb_dim, "num_heads": num_heads, "dense_dim": dense_dim}
        for key, size in (sizes | {"num_layers": num_layers}).items():
            if size < 1:
                raise ValueError(f"{key}: expected 1 or more, got {size}.")
        if emb_dim % 2 or emb_dim % num_heads:
            raise ValueError(
                f"emb_dim: expected an even multiple of num_heads, {num_heads}, got {emb_dim}."
            )
        for key, rate in {
            "dropout_prob": dropout_prob,
            "dropout_attn_prob": dropout_attn_prob,
        }.items():
            if not 0 <= rate < 1:
                raise ValueError(f"{key}: expected 0 to below 1, got {rate}.")
        if relative_pos_clamp_len is not None and relative_pos_clamp_len < 1:
            raise ValueError(
                f"relative_pos_clamp_len: expected 1 or more, got {relative_pos_clamp_len}."
            )
        if cutoffs is None:
            cutoffs = [cutoff for cutoff in _USUAL_CUTOFFS if cutoff < vocab_size]
        self._embedding = AdaptiveEmbedding(
            vocab_size, emb_dim, cutoffs, tail_shrink_factor, name="embedding"
        )
        attend = functools.partial(
            attention.RelativeAttention, self_att_init_scale, "attention", fused=fused_attention
        )
        self._blocks = [
            _Block(emb_dim, dense_dim, attend, dense_init_scale, f"block_{index}")
            for index in range(num_layers)
        ]
        self._bias_shape = 1, 1, num_heads, emb_dim // num_heads
        self._bias_init = hk.initializers.RandomNormal(self_att_init_scale)
        self._rates = dropout_prob, dropout_attn_prob
        self._clamp, self._remat = relative_pos_clamp_len, remat

    def __call__(
        self,
        x: Array,
        mask: Array | None = None,
        is_training: bool = True,
        should_reset: Array | None = None,
        cache_steps: int = 0,
        extra: Array | None = None,
        extra_mask: Array | None = None,
    ) -> Array:
        """Returns the next token's log-probabilities [B, T, V].

        Args:
          x: tokens [B, T].
          mask: [B, T], zero at padding.
          is_training: whether dropout is on.
          should_reset: [B, T], true where a document starts; by default, where x is 1.
          cache_steps: M. With 0, M is T.
          extra: [B, E, any width], which every step may attend to.
          extra_mask: [B, E], zero at padding.
        """
        h = self._hidden(x, mask, is_training, should_reset, cache_steps, extra, extra_mask)
        return self._embedding.log_probs(h).reshape(*jnp.shape(x), -1)

    def label_log_probs(self, inputs: Array, labels: Array, *args: Any, **kwargs: Any) -> Array:
        """Returns the log-probabilities [B, T] of `labels` alone. The rest is as in `__call__`."""
        return self._of_labels(self._hidden(inputs, *args, **kwargs), inputs, labels)

    def loss(
        self,
        inputs: Array,
        labels: Array,
        mask: Array | None = None,
        is_training: bool = True,
        should_reset: Array | None = None,
        cache_steps: int = 0,
        extra: Array | None = None,
        extra_mask: Array | None = None,
    ) -> tuple[Array, dict[str, Array]]:
        """Returns the mean loss of `labels` [B, T], which the caller has shifted, and metrics.

        Logits are made a block of tokens at a time: 256 on a CPU, and up to 2**28 logits on an
        accelerator. A corpus's perplexity is exp(Σ total_loss / Σ total_count).
        """
        h = self._hidden(inputs, mask, is_training, should_reset, cache_steps, extra, extra_mask)
        labels = labels if mask is None else jnp.where(mask, labels, PADDING)
        log_probs = self._of_labels(h, inputs, labels)
        weights = jnp.ones_like(log_probs) if mask is None else jnp.asarray(mask, log_probs.dtype)
        correct = self._embedding.likeliest(h).reshape(log_probs.shape) == labels
        rows, count = (log_probs * weights).sum(axis=1), weights.sum()
        divisor = jnp.where(count > 0, count, 1)
        loss = -rows.sum() / divisor
        return loss, {
            "loss": loss,
            "total_loss": -rows.sum(),
            "total_count": count,
            "token_accuracy": (correct * weights).sum() / divisor,
            "seq_accuracy": (correct | (weights == 0)).all(axis=1).mean(dtype=loss.dtype),
            "log_probs": rows.mean(),
        }

    @hk.transparent
    def _of_labels(self, h: Array, inputs: Array, labels: Array) -> Array:
        _check_shape("labels", labels, jnp.shape(inputs))
        flat = jnp.ravel(labels).astype(jnp.int32)
        return self._embedding.label_log_probs(h, flat).reshape(jnp.shape(inputs))

    def _hidden(
        self,
        x: Array,
        mask: Array | None = None,
        is_training: bool = True,
        should_reset: Array | None = None,
        cache_steps: int = 0,
        extra: Array | None = None,
        extra_mask: Array | None = None,
    ) -> Array:
        """Returns the last block's output [B * T, D], and updates the memory."""
        x = jnp.asarray(x)
        if x.ndim != 2 or not jnp.issubdtype(x.dtype, jnp.integer):
            raise ValueError(f"x: expected whole numbers [B, T], got {x.dtype}{list(x.shape)}.")
        if cache_steps < 0:
            raise ValueError(f"cache_steps: expected 0 or more, got {cache_steps}.")
        _check_shape("mask", mask, x.shape)
        _check_shape("should_reset", should_reset, x.shape)
        is_real = jnp.ones(x.shape, bool) if mask is None else jnp.asarray(mask, bool)
        resets = x == BEGIN if should_reset is None else jnp.asarray(should_reset, bool)
        memory = cache_steps or x.shape[1]
        allowed = _allowed_keys(is_real, resets, memory)

        def masked(h: Array) -> Array:
            return h if mask is None else jnp.where(is_real[..., None], h, 0)

        h = masked(self._embedding(x.astype(jnp.int32)))
        if extra is not None:
            extra, allowed = _with_extra(jnp.asarray(extra, h.dtype), extra_mask, allowed)
        codes = attention.position_codes(memory + x.shape[1], h.shape[-1], self._clamp)
        u, v = (
            hk.get_parameter(name, self._bias_shape, h.dtype, self._bias_init)
            for name in ("r_w_bias", "r_r_bias")
        )
        shared = attention.Shared(allowed, jnp.asarray(codes, h.dtype), u, v, extra)
        rates = self._rates if is_training else (0.0, 0.0)
        for block in self._blocks:

            def run(h: Array, shared: attention.Shared, block: _Block = block) -> Array:
                return block(h, shared, *rates)

            h = masked((hk.remat(run) if self._remat else run)(h, shared))
        return h.reshape(x.size, -1)


class _Block(hk.Module):
    """Attention and a feed-forward layer, each followed by its norm. It remembers its inputs."""

    def __init__(
        self,
        dim: int,
        hidden: int,
        make_attention: Callable[[], Any],
        dense_scale: float,
        name: str,
    ) -> None:
        super().__init__(name=name)
        self._sizes = hidden, dim
        self._make_attention = make_attention
        self._dense_scale = dense_scale

    def __call__(
        self, h: Array, shared: attention.Shared, rate: float, attention_rate: float
    ) -> Array:
        shape = len(h), len(shared.positions) - h.shape[1], h.shape[2]
        stored = hk.get_state("mem", shape, h.dtype, jnp.zeros)
        memory = jax.lax.stop_gradient(stored).astype(h.dtype)
        history = jnp.concatenate([memory, jax.lax.stop_gradient(h)], axis=1)
        hk.set_state("mem", history[:, h.shape[1] :].astype(stored.dtype))

        def add_and_norm(h: Array, change: Array, name: str) -> Array:
            return hk.LayerNorm(-1, True, True, name=name)(h + hashed_dropout(rate, change))

        attend = self._make_attention()
        h = add_and_norm(h, attend(h, memory, shared, attention_rate), "attention_norm")
        init = hk.initializers.RandomNormal(self._dense_scale)
        hidden = jax.nn.relu(products.Linear(self._sizes[0], w_init=init, name="expand")(h))
        change = products.Linear(self._sizes[1], w_init=init, name="contract")(
            hashed_dropout(rate, hidden)
        )
        return add_and_norm(h, change, "dense_norm")


def _allowed_keys(is_real: Array, resets: Array, memory: int) -> Array:
    """Returns [B, T, M + T], and stores which steps of the new memory the next call may see."""
    rows, steps = is_real.shape
    visible = hk.get_state("visible", (rows, memory), bool, jnp.zeros)
    if visible.shape != (rows, memory):
        raise ValueError(
            f"state: expected a memory of {rows} rows and {memory} steps, got one of "
            f"{len(visible)} and {visible.shape[1]}. Keep the batch size and cache_steps (0 means "
            "the input's length), or start an empty memory by passing {} as the state."
        )
    documents = jnp.cumsum(resets, axis=1)  # The memory belongs to document 0.
    same = documents[:, :, None] == jnp.pad(documents, [(0, 0), (memory, 0)])[:, None]
    is_past = jnp.tri(steps, memory + steps, memory, bool)[None]
    allowed = same & is_past & jnp.concatenate([visible, is_real], axis=1)[:, None]
    hk.set_state("visible", allowed[:, -1, steps:])
    return allowed


def _with_extra(extra: Array, mask: Array | None, allowed: Array) -> tuple[Array, Array]:
    if extra.ndim != 3 or len(extra) != len(allowed):
        raise ValueError(f"extra: expected [{len(allowed)}, E, width], got {list(extra.shape)}.")
    _check_shape("extra_mask", mask, extra.shape[:2])
    is_real = jnp.ones(extra.shape[:2], bool) if mask is None else jnp.asarray(mask, bool)
    more = jnp.broadcast_to(is_real[:, None], (*allowed.shape[:2], extra.shape[1]))
    return jnp.where(is_real[..., None], extra, 0), jnp.concatenate([allowed, more], axis=-1)


def _check_shape(name: str, array: Array | None, shape: tuple[int, ...]) -> None:
    if array is not None and jnp.shape(array) != shape:
        raise ValueError(f"{name}: expected shape {list(shape)}, got {list(jnp.shape(array))}.")
