"""Bare 3x3 convolutions at batch 128, in milliseconds: forward, and with both gradients.

.venv/bin/python benchmarks/convolutions.py ours|xla
peers/bin/python benchmarks/convolutions.py torch
"""

import sys
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

SIDES_AND_CHANNELS = (32, 16), (16, 32), (8, 64), (2, 256)
Passes = tuple[Callable[[], Any], Callable[[], Any]]


def in_jax(x: Any, w: Any, is_ours: bool) -> Passes:
    """Returns both passes of `nets.Conv2D`'s convolution, or of XLA's."""
    import jax

    from haiku_models.nets import convolution
    from haiku_models.training import devices

    devices.request(1)

    def convolve(x: Any, w: Any) -> Any:
        if is_ours:
            return convolution.convolve(x, w, convolution.Window(1, ((1, 1), (1, 1))))
        axes = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=axes)

    def with_grads(x: Any, w: Any) -> Any:
        y, backward = jax.vjp(convolve, x, w)
        return backward(y)

    given = jax.device_put((x, w))
    forward, both = jax.jit(convolve), jax.jit(with_grads)
    return lambda: forward(*given).block_until_ready(), lambda: jax.block_until_ready(both(*given))


def in_torch(x: Any, w: Any) -> Passes:
    """Returns both passes in PyTorch, with channels last."""
    import torch

    given = [
        torch.from_numpy(array).to(memory_format=torch.channels_last).requires_grad_()
        for array in (x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1))
    ]

    def forward() -> Any:
        return torch.nn.functional.conv2d(*given, padding=1)

    def both() -> Any:
        y = forward()
        return torch.autograd.grad(y, given, y.detach())

    return forward, both


def main(library: str) -> None:
    """Prints the best of twenty calls."""
    rng = np.random.default_rng(0)
    for side, channels in SIDES_AND_CHANNELS:
        x = rng.standard_normal((128, side, side, channels), np.float32)
        w = rng.standard_normal((3, 3, channels, channels), np.float32)
        passes = in_torch(x, w) if library == "torch" else in_jax(x, w, library == "ours")
        forward, both = (1000 * min(timeit.repeat(run, number=1, repeat=20)) for run in passes)
        print(f"{side}x{side}x{channels}: {forward:.1f}, {both:.1f}")


if __name__ == "__main__":
    main(sys.argv[1])
