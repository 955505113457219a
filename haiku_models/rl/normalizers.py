"""The running statistics of observations and of returns, which live in the weights' state.

Axes: N transitions, C channels.
"""

from collections.abc import Mapping

import jax

from haiku_models.rl import moments
from haiku_models.rl.observations import PLAIN
from haiku_models.training.state import PyTree

RETURNS = "returns"
Blocks = Mapping[str, jax.Array]


def init(shapes: Mapping[str, tuple[int, ...]]) -> PyTree:
    """For blocks of features: each plain number has its own statistics, as has each channel."""
    return {
        name: moments.init(shape if name == PLAIN else shape[-1:]) for name, shape in shapes.items()
    }


def update(state: PyTree, blocks: Blocks) -> PyTree:
    """Takes in blocks [N, ...], of those that are normalised."""
    known = {name: block for name, block in blocks.items() if name in state}
    return state | {
        name: moments.update(state[name], _rows(state[name], block))
        for name, block in known.items()
    }


def standardize(state: PyTree, blocks: Blocks) -> Blocks:
    """Centres and scales the blocks [N, ...] that are normalised."""

    def standardized(name: str, block: jax.Array) -> jax.Array:
        return moments.standardize(state[name], _rows(state[name], block)).reshape(block.shape)

    return {name: standardized(name, x) if name in state else x for name, x in blocks.items()}


def _rows(known: moments.Moments, block: jax.Array) -> jax.Array:
    return block.reshape(-1, *known["mean"].shape)
