"""Which examples a step trains on: a function of the seed and the step, with no iterator."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.nets.dropout import scrambled

MAX_EXAMPLES_SEEN = 2**32
_ROUNDS = 6


def round_keys(key: jax.Array) -> jax.Array:
    """Returns what `example_indices` needs of a seed. Draw it once, outside the loop."""
    return jax.random.bits(key, (_ROUNDS,), jnp.uint32)


def example_indices(keys: Any, positions: Any, count: int) -> Any:
    """Maps uint32 `positions` [B] in the endless stream of examples to indices below `count`.

    Each run of `count` positions is an epoch, and holds every example once, in a new order.
    The order is a Feistel permutation of the next power of two, applied again to any result that
    is out of range, so its cost does not grow with the data.
    Given NumPy arrays, it runs on the host.
    """
    size = np.uint32(count)
    epoch = scrambled(positions // size)
    bits = max((count - 1).bit_length(), 4)

    def permute(x: Any) -> Any:
        low_bits = bits // 2
        for index in range(_ROUNDS):
            high_bits = bits - low_bits
            high = x >> low_bits
            low = x & (2**low_bits - 1)
            noise = scrambled(low + (keys[index] ^ epoch)) & (2**high_bits - 1)
            x = (low << high_bits) | (high ^ noise)
            low_bits = high_bits
        return x

    indices = permute(positions % size)
    if isinstance(indices, np.ndarray):
        while (indices >= size).any():
            indices = np.where(indices >= size, permute(indices), indices)
    elif count < 2**bits:  # A GPU waits for its host in such a loop.
        indices = jax.lax.while_loop(
            lambda x: jnp.any(x >= size), lambda x: jnp.where(x >= size, permute(x), x), indices
        )
    return indices.astype(jnp.int32)
