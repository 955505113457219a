"""A deep ensemble (Lakshminarayanan et al. 2017) of any network.

Axes: B batch, E members, O outputs.
"""

from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

Network = Callable[[Any, bool], jax.Array]


def ensemble(build: Callable[[], Network], num_members: int) -> Network:
    """Returns a network with outputs [B, E, O], whose members' weights are under `member_K/`.

    The members are not vmapped, since Haiku cannot map a network that writes state.
    """

    def network(inputs: Any, is_training: bool) -> jax.Array:
        outputs = []
        for index in range(num_members):
            with hk.name_scope(f"member_{index}"):
                outputs.append(build()(inputs, is_training))
        return jnp.stack(outputs, axis=1)

    return network
