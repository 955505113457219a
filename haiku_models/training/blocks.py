"""Taking short steps in blocks of a fixed length, so that a GPU need not wait for its host.

In a loop of unknown length, a GPU hands the loop's condition to the host at every iteration. The
loop over steps is such a loop, and so is the shuffle that draws a batch. A block draws all its
batches first, and then takes its steps in a loop of known length.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from haiku_models.training.state import PyTree

STEPS = 20
STEPS_WITHOUT_DATA = 5  # An agent's steps are longer, and are logged more often.
SCOPE = "blocks_of_steps"
_SMALL_STATE = 2**22  # numbers
_SMALL_BATCH = 2**16

Draw = Callable[[jax.Array], PyTree]
"""Maps a step to its batch. A batch may pass on arrays of the data set, whole."""


def pay_off(shared: PyTree, draw: Draw, data: PyTree) -> bool:
    """Whether a step is likely to be so short that the wait for the host matters."""
    state_size = sum(leaf.size for leaf in jax.tree.leaves(shared))
    drawn = [leaf for leaf in jax.tree.leaves(draw(jnp.int32(0))) if not _is_in(data, leaf)]
    return state_size <= _SMALL_STATE and sum(map(jnp.size, drawn)) <= _SMALL_BATCH


def loop(
    start: jax.Array,
    stop: jax.Array,
    take_step: Callable[[PyTree, jax.Array, PyTree], PyTree],
    carry: PyTree,
    draw: Draw,
    data: PyTree,
) -> PyTree:
    """Applies `take_step(batch, step, carry)` for the steps `start` to `stop` - 1.

    The steps that fill no block run a second copy of `take_step`, which XLA may round differently.
    """
    length = STEPS_WITHOUT_DATA if data is None else STEPS
    traced_once = jax.jit(take_step)

    def block(index: jax.Array, carry: PyTree) -> PyTree:
        steps = start + index * length + jnp.arange(length, dtype=jnp.int32)
        batch_at = _drawn_together(draw, steps, data)
        return jax.lax.fori_loop(
            0, length, lambda i, carry: traced_once(batch_at(i), steps[i], carry), carry
        )

    def single(step: jax.Array, carry: PyTree) -> PyTree:
        return traced_once(draw(step), step, carry)

    count = (stop - start) // length
    with jax.named_scope(SCOPE):
        carry = jax.lax.fori_loop(jnp.int32(0), count, block, carry)
    return jax.lax.fori_loop(start + count * length, stop, single, carry)


def _drawn_together(draw: Draw, steps: jax.Array, data: PyTree) -> Callable[[jax.Array], PyTree]:
    """Draws the batches of all `steps`, and returns a function from an index to its batch."""
    example, structure = jax.tree.flatten(draw(steps[0]))
    axes = [None if _is_in(data, leaf) else 0 for leaf in example]
    leaves = jax.vmap(lambda step: jax.tree.leaves(draw(step)), out_axes=axes)(steps)

    def batch_at(index: jax.Array) -> PyTree:
        pairs = zip(leaves, axes, strict=True)
        picked = [leaf if axis is None else leaf[index] for leaf, axis in pairs]
        return jax.tree.unflatten(structure, picked)

    return batch_at


def _is_in(data: PyTree, leaf: jax.Array) -> bool:
    return any(leaf is array for array in jax.tree.leaves(data))
