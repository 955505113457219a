"""A 2-D convolution with PyTorch's padding, whose gradients are fast on a CPU too.

XLA's CPU backend is quick at plain forward convolutions and at matrix products, but up to twenty
times slower at the dilated and transposed convolutions that differentiation makes. So on a CPU the
derivative is written with operations whose transposes are fast. It is a JVP, so that forward
mode works too. Accelerators get JAX's built-in derivative.

Axes: B batch, H and W the input's height and width, Y and X the output's, K and L the kernel's,
G groups, C input channels of a group, O output channels of a group.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
from jax import lax

from haiku_models.nets import platforms, products

Pair = tuple[int, int]
_NARROW = 16  # XLA uses its fastest convolution only for more channels than this.
_FEW_PIXELS = 9  # Each pixel is a separate product, which takes time to compile.


class Window(NamedTuple):
    """How a kernel moves over an image."""

    stride: int
    padding: tuple[Pair, Pair]
    dilation: int = 1
    groups: int = 1


class Conv2D(hk.Module):
    """Maps [B, H, W, GC] to [B, Y, X, GO], with `hk.Conv2D`'s parameters.

    Args:
      output_channels: GO.
      kernel_shape: K and L, or one number for both.
      stride: on both axes.
      rate: the kernel's dilation.
      groups: G.
      padding: by default half the kernel on every side, as PyTorch's ResNets have. "SAME" pads
        less before than after when the stride is 2, and so gives other values. Also "VALID".
      with_bias: whether to add a bias.
      w_init: by default Haiku's, a truncated normal of variance 1 / fan-in.
      name: the module's name.
    """

    def __init__(
        self,
        output_channels: int,
        kernel_shape: int | Pair,
        stride: int = 1,
        *,
        rate: int = 1,
        groups: int = 1,
        padding: str | None = None,
        with_bias: bool = True,
        w_init: hk.initializers.Initializer | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self._channels, self._stride, self._rate = output_channels, stride, rate
        self._kernel = (kernel_shape,) * 2 if isinstance(kernel_shape, int) else tuple(kernel_shape)
        self._groups, self._padding = groups, padding
        self._with_bias, self._w_init = with_bias, w_init

    def __call__(self, x: jax.Array) -> jax.Array:
        if x.ndim != 4 or x.shape[3] % self._groups or self._channels % self._groups:
            raise ValueError(
                f"{self.module_name}: expected images [batch, height, width, channels], with input "
                f"and output channels that {self._groups} groups divide; got {list(x.shape)} and "
                f"{self._channels} output channels."
            )
        shape = (*self._kernel, x.shape[3] // self._groups, self._channels)
        default_init = hk.initializers.TruncatedNormal((shape[0] * shape[1] * shape[2]) ** -0.5)
        w = self.kernel(shape, x.dtype, self._w_init or default_init)
        spans = [(size - 1) * self._rate + 1 for size in self._kernel]
        vertical, horizontal = (
            [(span // 2, span // 2) for span in spans]
            if self._padding is None
            else lax.padtype_to_pads(x.shape[1:3], spans, [self._stride] * 2, self._padding)
        )
        y = convolve(x, w, Window(self._stride, (vertical, horizontal), self._rate, self._groups))
        if self._with_bias:
            y += hk.get_parameter("b", (self._channels,), x.dtype, jnp.zeros)[None, None, None]
        return y

    @hk.transparent
    def kernel(self, shape: Sequence[int], dtype: Any, init: Any) -> jax.Array:
        """Returns the kernel, which a subclass may make in another way."""
        return hk.get_parameter("w", shape, dtype, init)


def convolve(x: jax.Array, w: jax.Array, window: Window) -> jax.Array:
    """Convolves x [B, H, W, GC] with w [K, L, C, GO]."""
    return platforms.choose(convolve_on_cpu, _plain, x, w, options=(window,))


def convolve_on_cpu(x: jax.Array, w: jax.Array, window: Window) -> jax.Array:
    """The CPU implementation of `convolve`."""
    if any(map(jax.export.is_symbolic_dim, x.shape[1:3])):
        return _with_fast_derivative(x, w, window)
    down = _overlaps(x.shape[1], w.shape[0], window.padding[0], window)
    across = _overlaps(x.shape[2], w.shape[1], window.padding[1], window)
    if 0 < len(down) * len(across) < min(w.shape[0] * w.shape[1], _FEW_PIXELS):
        return _pixel_by_pixel(x, w, down, across, window.groups)
    return _with_fast_derivative(x, w, window)


class _Overlap(NamedTuple):
    """Along one axis, the inputs that one output reads, and the kernel taps applied to them."""

    inputs: slice
    taps: slice


def _overlaps(length: int, taps: int, padding: Pair, window: Window) -> list[_Overlap]:
    rate = window.dilation
    found = []
    for start in range(-padding[0], length + padding[1] - (taps - 1) * rate, window.stride):
        first = sum(start + tap * rate < 0 for tap in range(taps))
        stop = sum(start + tap * rate < length for tap in range(taps))
        inputs = slice(max(start + first * rate, 0), max(start + stop * rate, 0), rate)
        found.append(_Overlap(inputs, slice(first, stop)))
    return found


def _pixel_by_pixel(
    x: jax.Array, w: jax.Array, down: Sequence[_Overlap], across: Sequence[_Overlap], groups: int
) -> jax.Array:
    """XLA's convolution takes up to a hundred times as long for a map smaller than its kernel."""
    x = jnp.moveaxis(x.reshape(*x.shape[:3], groups, w.shape[2]), 3, 0)  # [G, B, H, W, C]
    kernels = jnp.moveaxis(w.reshape(*w.shape[:3], groups, -1), 3, 0)  # [G, K, L, C, O]
    pixels = []
    for rows, columns in itertools.product(down, across):
        patch = lax.collapse(x[:, :, rows.inputs, columns.inputs], 2, 5)
        taps = lax.collapse(kernels[:, rows.taps, columns.taps], 1, 4)
        pixels.append(products.matmul_on_cpu(patch, taps))
    y = jnp.moveaxis(jnp.stack(pixels, 2), 0, 2)  # [B, YX, G, O]
    return y.reshape(y.shape[0], len(down), len(across), w.shape[3])


def _plain(x: jax.Array, w: jax.Array, window: Window, kernel_axes: str = "HWIO") -> jax.Array:
    return lax.conv_general_dilated(
        x,
        w,
        (window.stride,) * 2,
        window.padding,
        rhs_dilation=(window.dilation,) * 2,
        dimension_numbers=("NHWC", kernel_axes, "NHWC"),
        feature_group_count=window.groups,
    )


def _narrow(x: jax.Array, w: jax.Array, window: Window) -> jax.Array:
    """A narrow layer computes a few neighbouring pixels at once, as the channels of one pixel."""
    if (count := _pixels_at_once(x.shape[2], w.shape, window)) == 1:
        return _plain(x, w, window)
    shifted = jnp.concatenate([_pad(w, {1: (i, count - 1 - i)}) for i in range(count)], -1)
    axes = "NHWC", "HWIO", "NHWC"
    y = lax.conv_general_dilated(x, shifted, (1, count), window.padding, dimension_numbers=axes)
    return y.reshape(*y.shape[:2], -1, w.shape[-1])


def _pixels_at_once(width: int, kernel: tuple[int, ...], window: Window) -> int:
    _, taps, inputs, outputs = kernel
    count = 2 if inputs > _NARROW // 2 else 4
    is_plain = window.stride == window.dilation == window.groups == 1
    fits = taps > 1 and (width + sum(window.padding[1]) - taps + 1) % count == 0
    return count if is_plain and fits and max(inputs, outputs) <= _NARROW < count * outputs else 1


_with_fast_derivative = jax.custom_jvp(_narrow, nondiff_argnums=(2,))


@functools.partial(_with_fast_derivative.defjvp, symbolic_zeros=True)
def _derivative(
    window: Window, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x, w), (dx, dw) = primals, tangents
    y, terms = _with_fast_derivative(x, w, window), []
    size = y.shape[1], y.shape[2]
    if not isinstance(dx, jax.custom_derivatives.SymbolicZero):
        terms.append(_linear_in_input(dx, w, window, y))
    if not isinstance(dw, jax.custom_derivatives.SymbolicZero):
        # Without the checkpoint, shifted copies of the input would be kept for the backward pass.
        linear = jax.checkpoint(_linear_in_kernel, static_argnums=(2, 3), prevent_cse=False)
        terms.append(linear(x, dw, window, size))
    return y, functools.reduce(jnp.add, terms)


def _linear_in_input(x: jax.Array, w: jax.Array, window: Window, y: jax.Array) -> jax.Array:
    """Transposing a convolution swaps the kernel's channel axes. Here they start out swapped.

    XLA's fast path takes only the default layout, and the barrier keeps it from undoing the swap.
    A narrow layer is written as the transpose of its transpose, which is then a narrow layer too.
    """
    vertical, horizontal = (
        (taps - 1 - low, taps - 1 - high)
        for taps, (low, high) in zip(w.shape, window.padding, strict=False)
    )
    back, mirrored = window._replace(padding=(vertical, horizontal)), w.swapaxes(2, 3)
    if _pixels_at_once(y.shape[2], mirrored.shape, back) > 1:
        transposed = functools.partial(_narrow, w=mirrored[::-1, ::-1], window=back)
        return jax.linear_transpose(transposed, y)(x)[0]
    x, w, window = _without_stride(x, w, window, (y.shape[1], y.shape[2]))
    return _plain(x, lax.optimization_barrier(w.swapaxes(2, 3)), window, "HWOI")


def _linear_in_kernel(x: jax.Array, w: jax.Array, window: Window, size: Pair) -> jax.Array:
    """One product of K shifted rows with all taps, whose L columns are then shifted and added.

    That copies the input K times, where gathering whole patches would copy it KL times.
    """
    x, w, (_, (vertical, horizontal), rate, groups) = _without_stride(x, w, window, size)
    (height, width), (taps_down, taps_across, channels, _) = size, w.shape
    x = _pad(x.reshape(*x.shape[:3], groups, channels), {1: vertical})
    rows = jnp.concatenate([x[:, k * rate : k * rate + height] for k in range(taps_down)], -1)
    taps = w.reshape(*w.shape[:3], groups, -1).transpose(3, 0, 2, 1, 4)  # [G, K, C, L, O]
    taps = taps.reshape(groups, taps_down * channels, -1)
    if groups == 1:  # Without a group axis, the transposed product needs no transposed copy.
        products = (rows.reshape(-1, rows.shape[-1]) @ taps[0]).reshape(*rows.shape[:-1], -1)
    else:
        products = jnp.einsum("bywgi,gio->bywgo", rows, taps)  # [B, Y, W, G, LO]
    columns = [
        _pad(column, {2: horizontal})[:, :, index * rate : index * rate + width]
        for index, column in enumerate(jnp.split(products, taps_across, -1))
    ]
    return functools.reduce(jnp.add, columns).reshape(len(x), height, width, -1)


def _without_stride(
    x: jax.Array, w: jax.Array, window: Window, size: Pair
) -> tuple[jax.Array, jax.Array, Window]:
    """The same convolution at stride 1, with each square of stride by stride pixels as channels."""
    stride, padding, rate, groups = window
    if stride == 1:
        return x, w, window
    if w.shape[:2] == (1, 1) and padding == ((0, 0), (0, 0)):
        return x[:, ::stride, ::stride], w, window._replace(stride=1)
    spans = [(taps - 1) * rate + 1 for taps in w.shape[:2]]
    holes = [(0, -span % stride, rate - 1) for span in spans]
    w = lax.pad(w, jnp.zeros((), w.dtype), [*holes, (0, 0, 0), (0, 0, 0)])
    needed = [(length - 1) * stride + taps for length, taps in zip(size, w.shape, strict=False)]
    edges = [(low, n - low - had) for (low, _), n, had in zip(padding, needed, x.shape[1:3])]  # noqa: B905
    x = _pad(x, dict(enumerate(edges, 1)))
    x = x.reshape(len(x), needed[0] // stride, stride, needed[1] // stride, stride, groups, -1)
    x = x.transpose(0, 1, 3, 5, 2, 4, 6)
    w = w.reshape(len(w) // stride, stride, -1, stride, *w.shape[2:]).transpose(0, 2, 1, 3, 4, 5)
    flat = x.reshape(*x.shape[:3], -1), w.reshape(*w.shape[:2], -1, w.shape[-1])
    return *flat, Window(1, ((0, 0), (0, 0)), 1, groups)


def _pad(x: jax.Array, edges: dict[int, Pair]) -> jax.Array:
    """Pads the given axes with zeros. A negative amount crops."""
    amounts = [(*edges.get(axis, (0, 0)), 0) for axis in range(x.ndim)]
    return lax.pad(x, jnp.zeros((), x.dtype), amounts)
