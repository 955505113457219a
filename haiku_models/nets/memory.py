"""An agent's memory of its episode.

A module maps inputs [B, T, D] and a carry to outputs and the next carry. The outputs do not depend
on how the steps are split into calls. A carry of zeros is an empty memory, and a row is reset to
that wherever `first` is set.

Axes: B environments, T steps, M steps that are remembered, L layers, D input features, H features.
"""

from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models.nets import products
from haiku_models.nets.control import HIDDEN_GAIN, linear
from haiku_models.nets.text import attention

Carry = dict[str, jax.Array]

_KEEP_BIAS = 2.0  # Gates start mostly closed, so that the previous value passes through.


class GRU(hk.Module):
    """A ReLU layer and a gated recurrent unit (Cho et al. 2014), with their outputs concatenated.

    Args:
      size: H.
      name: the module's name.
    """

    def __init__(self, size: int, name: str = "gru") -> None:
        super().__init__(name=name)
        if size < 1:
            raise ValueError(f"memory_size: expected 1 or more, got {size}.")
        self._size = size

    def initial_carry(self, rows: int, dtype: Any = float) -> Carry:
        """An empty memory."""
        return {"hidden": jnp.zeros((rows, self._size), dtype)}

    def __call__(self, x: jax.Array, first: jax.Array, carry: Carry) -> tuple[jax.Array, Carry]:
        """Returns [B, T, 2H]."""
        size = self._size
        x = jax.nn.relu(linear(size, HIDDEN_GAIN, "input")(x))
        from_inputs = linear(3 * size, 1.0, "gates")(x)
        init = hk.initializers.TruncatedNormal(size**-0.5)
        recurrent = hk.get_parameter("recurrent", (size, 3 * size), x.dtype, init)
        # The units start out keeping their values for 1 to 50 steps (Tallec and Ollivier 2018).
        keep_bias = jnp.linspace(0, 2 * _KEEP_BIAS, size, dtype=x.dtype)[None]

        def one_step(hidden: jax.Array, given: Any) -> tuple[jax.Array, jax.Array]:
            from_input, is_first = given
            hidden = jnp.where(is_first[:, None], 0, hidden)
            reset, keep, new = jnp.split(from_input, 3, axis=1)
            hidden_reset, hidden_keep, hidden_new = jnp.split(hidden @ recurrent, 3, axis=1)
            new = jnp.tanh(new + jax.nn.sigmoid(reset + hidden_reset) * hidden_new)
            hidden = new + jax.nn.sigmoid(keep + hidden_keep + keep_bias) * (hidden - new)
            return hidden, hidden

        steps = from_inputs.swapaxes(0, 1), first.T
        last, outputs = jax.lax.scan(one_step, carry["hidden"].astype(x.dtype), steps)
        return jnp.concatenate([outputs.swapaxes(0, 1), x], axis=2), {"hidden": last}


class GatedTransformerXL(hk.Module):
    """GTrXL (Parisotto et al. 2020): a pre-norm Transformer-XL with gated residual connections.

    At each layer a step attends to itself and to the M steps before it, within its episode. The
    norms have no scale or offset, as a matrix follows each, so the carry holds normalised inputs.

    Args:
      size: H, an even multiple of `num_heads`.
      steps: M.
      num_layers: L.
      num_heads: attention heads.
      name: the module's name.
    """

    def __init__(
        self, size: int, steps: int, num_layers: int, num_heads: int, name: str = "transformer_xl"
    ) -> None:
        super().__init__(name=name)
        if min(size, steps, num_layers, num_heads) < 1 or size % 2 or size % num_heads:
            raise ValueError(
                "Expected memory_size, memory_steps, memory_layers and memory_heads of 1 or more, "
                "and the first an even multiple of the last; got "
                f"{size}, {steps}, {num_layers} and {num_heads}."
            )
        self._size = size
        self._steps = steps
        self._num_layers = num_layers
        self._num_heads = num_heads

    def initial_carry(self, rows: int, dtype: Any = float) -> Carry:
        """An empty memory: each layer's inputs [B, M, H], and how many [B] are in this episode."""
        shape = rows, self._steps, self._size
        layers = {f"layer_{index}": jnp.zeros(shape, dtype) for index in range(self._num_layers)}
        return layers | {"filled": jnp.zeros(rows, dtype)}

    def __call__(self, x: jax.Array, first: jax.Array, carry: Carry) -> tuple[jax.Array, Carry]:
        """Returns [B, T, H]."""
        size = self._size
        length = x.shape[1]
        h = linear(size, HIDDEN_GAIN, "input")(x)
        allowed = _allowed_keys(first, carry["filled"], self._steps)
        codes = attention.position_codes(self._steps + length, size, None)
        shape = 1, 1, self._num_heads, size // self._num_heads
        content_bias = hk.get_parameter("r_w_bias", shape, h.dtype, jnp.zeros)
        position_bias = hk.get_parameter("r_r_bias", shape, h.dtype, jnp.zeros)
        shared = attention.Shared(
            allowed, jnp.asarray(codes, h.dtype), content_bias, position_bias, None
        )
        after = {"filled": allowed[:, -1, length:].sum(axis=1).astype(h.dtype)}
        for index in range(self._num_layers):
            name = f"layer_{index}"
            h, after[name] = _GatedBlock(name)(h, carry[name].astype(h.dtype), shared)
        return h, after


class _GatedBlock(hk.Module):
    def __call__(
        self, h: jax.Array, memory: jax.Array, shared: attention.Shared
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the new h [B, T, H] and the new memory [B, M, H]."""
        size = h.shape[2]
        normed = _normalised(h)
        attend = attention.RelativeAttention(size**-0.5, "attention")
        h = _gated(h, attend(normed, memory, shared, 0.0), "attention")
        hidden = jax.nn.gelu(products.Linear(size, name="expand")(_normalised(h)))
        h = _gated(h, products.Linear(size, name="contract")(hidden), "dense")
        return h, jnp.concatenate([memory, normed], axis=1)[:, h.shape[1] :]


def _gated(h: jax.Array, change: jax.Array, name: str) -> jax.Array:
    """A GRU's step in place of `h + change`."""
    size = h.shape[2]
    change = jax.nn.relu(change)
    gates = products.Linear(2 * size, name=f"{name}_gates")(jnp.concatenate([h, change], axis=2))
    reset, update = jnp.split(gates, 2, axis=2)
    both = jnp.concatenate([jax.nn.sigmoid(reset) * h, change], axis=2)
    new = jnp.tanh(products.Linear(size, name=f"{name}_candidate")(both))
    return h + jax.nn.sigmoid(update - _KEEP_BIAS) * (new - h)


def _normalised(h: jax.Array) -> jax.Array:
    centred = h - h.mean(axis=2, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.mean(centred**2, axis=2, keepdims=True) + 1e-5)


def _allowed_keys(first: jax.Array, filled: jax.Array, memory: int) -> jax.Array:
    """Returns [B, T, M + T], given how many steps [B] of the memory belong to the episode."""
    steps = jnp.arange(first.shape[1])[None]
    before = -filled.astype(steps.dtype)[:, None]
    began = jax.lax.cummax(jnp.where(first, steps, before), axis=1)  # [B, T]
    earliest = jnp.maximum(began, steps - memory)
    keys = jnp.arange(-memory, first.shape[1])[None, None]
    return (keys >= earliest[..., None]) & (keys <= steps[..., None])
