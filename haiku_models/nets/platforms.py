"""Chooses between a CPU implementation and an accelerator implementation of a function.

The choice is made when a program is lowered. So an export, or a program compiled for devices that
this machine lacks, gets the implementation for the device on which it will run.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax


# The jit saves tracing both functions and their derivatives again for each equal layer. It is
# inlined, as XLA's FAST_COMPILE preset gives wrong gradients for a choice that layers share.
@functools.partial(jax.jit, static_argnums=(0, 1), static_argnames="options", inline=True)
def choose(
    on_cpu: Callable[..., Any],
    elsewhere: Callable[..., Any],
    *arrays: Any,
    options: tuple[Hashable, ...] = (),
) -> Any:
    """Calls one of two equivalent module-level functions with `arrays`, and then `options`."""
    return jax.lax.platform_dependent(
        *arrays,
        cpu=lambda *given: on_cpu(*given, *options),
        default=lambda *given: elsewhere(*given, *options),
    )
