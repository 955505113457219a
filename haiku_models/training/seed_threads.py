"""Training several seeds on one CPU device, with a thread for each core.

XLA gives a batch of small matrix products little more than one core, so `vmap` over the seeds would
leave the other cores idle. Here each seed runs the program of a lone seed.

Axes: S seeds, which follow a leaf's device axis.
"""

import contextvars
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp

from haiku_models.data import parallel
from haiku_models.training.state import PyTree

_LEAST_BYTES_OF_A_SEED = 2**17  # A smaller model gains more from `vmap`, which shares its overhead.
_MOST_BYTES = 2**28  # The state is copied at each dispatch, to divide it and to join it.


class SeedThreads:
    """Each thread enters `scope`, as JAX keeps settings such as the precision by thread."""

    def __init__(self, scope: Callable[[], AbstractContextManager[None]]) -> None:
        self._scope = scope
        self._workers = 1  # At first, since every thread would trace and compile.

    @staticmethod
    def suit(carry: PyTree, seeds: int) -> bool:
        """Whether threads pay off for a state with this many `seeds`."""
        if seeds == 1:
            return False
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(carry))
        return seeds * _LEAST_BYTES_OF_A_SEED <= size <= _MOST_BYTES

    def run(
        self, take_steps: Callable[[PyTree, jax.Array], PyTree], carry: PyTree, seeds: jax.Array
    ) -> PyTree:
        """Applies `take_steps` to each seed's part of `carry` [1, S, ...], and waits for all."""

        def of_seed(index: int) -> PyTree:
            with self._scope():
                return jax.block_until_ready(take_steps(*_part(carry, seeds, index)))

        context = contextvars.copy_context()

        def in_context(index: int) -> PyTree:
            return context.copy().run(of_seed, index)

        parts = list(parallel.in_threads(in_context, range(len(seeds)), self._workers, chunk=1))
        self._workers = parallel.cores()
        return _joined(parts)


@jax.jit
def _part(carry: PyTree, seeds: jax.Array, index: int) -> tuple[PyTree, jax.Array]:
    take = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=index, slice_size=1)
    return jax.tree.map(functools.partial(take, axis=1), carry), take(seeds)


@jax.jit
def _joined(parts: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis=1), *parts)
