"""Normalisation layers that are accurate on several devices and in half precision.

Axes: C channels, which come last.
"""

import contextlib
import contextvars
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
from jax import lax

_AXIS: contextvars.ContextVar[str | None] = contextvars.ContextVar("axis", default=None)
_SAMPLED_ONE_IN = 32


@contextlib.contextmanager
def synchronised(axis_name: str | None) -> Iterator[None]:
    """Sets the device axis of every batch norm inside that has no `cross_replica_axis`."""
    token = _AXIS.set(axis_name)
    try:
        yield
    finally:
        _AXIS.reset(token)


class BatchNorm(hk.Module):
    """Normalises each channel of [..., C] over all other axes (Ioffe and Szegedy 2015).

    Statistics are at least float32, and the variance is taken about a guess at the mean, so it
    survives a mean far above the spread. The running `mean` and `variance` start at 0 and 1. They
    are plain averages of the first batches, and moving averages once `count` has grown.

    Args:
      create_scale: whether to learn a factor.
      create_offset: whether to learn a shift.
      decay_rate: of the running statistics; one minus PyTorch's momentum.
      eps: added to the variance.
      scale_init: by default ones.
      cross_replica_axis: the device axis to take statistics over. The harness sets a default.
      name: the module's name.
    """

    def __init__(
        self,
        create_scale: bool = True,
        create_offset: bool = True,
        decay_rate: float = 0.9,
        eps: float = 1e-5,
        *,
        scale_init: hk.initializers.Initializer | None = None,
        cross_replica_axis: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if not 0 <= decay_rate < 1:
            raise ValueError(f"decay_rate: expected 0 to below 1, got {decay_rate}.")
        self._create_scale, self._create_offset = create_scale, create_offset
        self._decay_rate, self._eps = decay_rate, eps
        self._scale_init, self._axis = scale_init or jnp.ones, cross_replica_axis

    def __call__(
        self,
        inputs: jax.Array,
        is_training: bool,
        test_local_stats: bool = False,
        *,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        """Normalises `inputs`. Each entry counts in the statistics by its weight `mask` [...]."""
        shape = (1,) * (inputs.ndim - 1) + inputs.shape[-1:]
        x = inputs.astype(jnp.promote_types(inputs.dtype, jnp.float32))
        running = _running(shape, x.dtype)
        mean, variance, _ = running
        if is_training or test_local_stats:
            axis = None if hk.running_init() else self._axis or _AXIS.get()
            centred, residue, mean, variance, has_entries = _moments(x, mask, axis)
        else:
            centred, residue = x - mean, jnp.zeros_like(mean)
        if is_training:
            _update_running(running, mean, variance, self._decay_rate, has_entries)

        factor = lax.rsqrt(variance + self._eps)
        if self._create_scale:
            factor *= hk.get_parameter("scale", shape, inputs.dtype, self._scale_init).astype(
                x.dtype
            )
        # With the residue in the shift, its gradient needs no extra pass over the inputs.
        shift = -residue * factor
        if self._create_offset:
            shift += hk.get_parameter("offset", shape, inputs.dtype, jnp.zeros).astype(x.dtype)
        return (centred * factor + shift).astype(inputs.dtype)


class BatchRenorm(hk.Module):
    """Batch norm of [..., C] that comes to agree with its running statistics (Ioffe 2017).

    In training, the normalised batch is scaled by r and shifted by d, which carry no gradient. They
    move it to where the running statistics would put it, but r stays within 1/3 to 3, and d within
    5. The state is as in `BatchNorm`, and is shared across devices in the same way.

    Args:
      decay_rate: of the running statistics.
      eps: added to the variances.
      warmup: the number of batches for which it is plain batch norm.
      name: the module's name.
    """

    def __init__(
        self,
        decay_rate: float = 0.99,
        eps: float = 1e-3,
        warmup: int = 100_000,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self._decay_rate = decay_rate
        self._eps = eps
        self._warmup = warmup

    def __call__(self, inputs: jax.Array, is_training: bool) -> jax.Array:
        shape = (1,) * (inputs.ndim - 1) + inputs.shape[-1:]
        x = inputs.astype(jnp.promote_types(inputs.dtype, jnp.float32))
        running = _running(shape, x.dtype)
        scale = hk.get_parameter("scale", shape, inputs.dtype, jnp.ones).astype(x.dtype)
        offset = hk.get_parameter("offset", shape, inputs.dtype, jnp.zeros).astype(x.dtype)
        running_factor = lax.rsqrt(running.variance + self._eps)
        if not is_training:
            return ((x - running.mean) * (running_factor * scale) + offset).astype(inputs.dtype)
        axis = None if hk.running_init() else _AXIS.get()
        centred, residue, mean, variance, _ = _moments(x, None, axis)
        _update_running(running, mean, variance, self._decay_rate)
        batch_factor = lax.rsqrt(variance + self._eps)
        is_warm = running.batches >= self._warmup
        r = jnp.where(is_warm, jnp.clip(running_factor / batch_factor, 1 / 3, 3), 1)
        d = jnp.where(is_warm, jnp.clip((mean - running.mean) * running_factor, -5, 5), 0)
        factor = batch_factor * lax.stop_gradient(r) * scale
        shift = lax.stop_gradient(d) * scale + offset - residue * factor
        return (centred * factor + shift).astype(inputs.dtype)


class _Running(NamedTuple):
    mean: jax.Array
    variance: jax.Array
    batches: jax.Array


def _running(shape: tuple[int, ...], dtype: Any) -> _Running:
    """The current module's running statistics."""
    mean = hk.get_state("mean", shape, dtype, jnp.zeros)
    variance = hk.get_state("variance", shape, dtype, jnp.ones)
    return _Running(mean, variance, hk.get_state("count", (), jnp.int32, jnp.zeros))


def _update_running(
    old: _Running, mean: jax.Array, variance: jax.Array, decay_rate: float, counts: Any = True
) -> None:
    """Moves the current module's running statistics towards a batch's, if the batch `counts`."""
    rate = jnp.maximum(1 - decay_rate, 1 / (old.batches.astype(mean.dtype) + 1)) * counts
    for key, value, new in (("mean", old.mean, mean), ("variance", old.variance, variance)):
        hk.set_state(key, (value + rate * (new - value)).astype(value.dtype))
    hk.set_state("count", old.batches + counts)


def _moments(
    x: jax.Array, mask: jax.Array | None, axis_name: str | None
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array | bool]:
    """Returns x - guess, mean - guess, the mean, the variance, and whether any entry counted.

    The guess is this device's estimate of the mean. Both sums are taken about the guess, in one
    pass over x. The statistics are [1, ..., C].
    """
    weights = None if mask is None else mask[..., None].astype(x.dtype)
    entries: Any = math.prod(x.shape[:-1]) if weights is None else weights.sum()
    local_guess = guess = _guessed_mean(x, weights)
    centred = weighted = x - guess
    if weights is not None:  # An entry of weight 0 may hold anything.
        centred = jnp.where(weights > 0, centred, 0)
        weighted = centred * weights
    axes = tuple(range(x.ndim - 1))
    first, second = weighted.sum(axes, keepdims=True), (weighted * centred).sum(axes, keepdims=True)
    if axis_name is not None and lax.axis_size(axis_name) > 1:
        # One exchange: each device's sums are then shifted from its local guess to a common guess.
        local = jnp.stack([jnp.full_like(guess, entries), guess, first, second])
        counts, guesses, firsts, seconds = lax.all_gather(local, axis_name, axis=1)
        entries = counts.sum(axis=0).max()
        guess = lax.stop_gradient(_mean((counts * guesses).sum(axis=0), entries))
        shifts = guesses - guess[None]
        first = (firsts + counts * shifts).sum(axis=0)
        second = (seconds + shifts * (2 * firsts + counts * shifts)).sum(axis=0)
    error = _mean(first, entries)
    variance = jnp.maximum(_mean(second, entries) - error**2, 0)
    return x - local_guess, guess - local_guess + error, guess + error, variance, entries > 0


def _guessed_mean(x: jax.Array, weights: jax.Array | None) -> jax.Array:
    """The mean [1, ..., C] of a sample of the entries. No result depends on it but for rounding.

    The mean of one part in k lies within √k standard deviations of the whole mean. So sums about
    the guess lose at most a factor of k in accuracy, however large the mean is.
    """
    rows = lax.stop_gradient(x).reshape(-1, x.shape[-1])
    count = (rows.shape[0] + _SAMPLED_ONE_IN - 1) // _SAMPLED_ONE_IN
    if weights is None:
        guess = rows[:count].mean(axis=0)
    else:
        weights = lax.stop_gradient(jnp.broadcast_to(weights, (*x.shape[:-1], 1))).reshape(-1, 1)
        start = weights.argmax()  # The sample must not be all padding.
        rows, weights = (lax.dynamic_slice_in_dim(each, start, count) for each in (rows, weights))
        guess = _mean((jnp.where(weights > 0, rows, 0) * weights).sum(axis=0), weights.sum())
    return guess.reshape(*[1] * (x.ndim - 1), -1)


def _mean(sums: jax.Array, entries: Any) -> jax.Array:
    return sums / jnp.where(entries > 0, entries, 1)


class FilterResponseNorm(hk.Module):
    """Scales each channel of each image [B, H, W, C] to a mean square of 1, with a learned floor.

    Singh and Krishnan (2020). It has no state, and does not mix the examples of a batch.
    """

    def __init__(
        self,
        eps: float = 1e-6,
        *,
        scale_init: hk.initializers.Initializer | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self._eps, self._scale_init = eps, scale_init or jnp.ones

    def __call__(self, inputs: jax.Array) -> jax.Array:
        shape = (1, 1, 1, inputs.shape[-1])
        scale = hk.get_parameter("scale", shape, inputs.dtype, self._scale_init)
        offset = hk.get_parameter("offset", shape, inputs.dtype, jnp.zeros)
        threshold = hk.get_parameter("threshold", shape, inputs.dtype, jnp.zeros)
        x = inputs.astype(jnp.promote_types(inputs.dtype, jnp.float32))
        x *= lax.rsqrt(jnp.mean(x**2, axis=(1, 2), keepdims=True) + self._eps)
        return jnp.maximum(scale * x.astype(inputs.dtype) + offset, threshold)
