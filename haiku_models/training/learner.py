"""A learner: one rule of learning, as pure functions over one pytree."""

from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models.training.state import Context, Metrics, PyTree, State, Weights


class Learner:
    """The interface of a rule. A learner is built from values, and holds no experiment."""

    def check_config(self) -> None:
        """Refuses impossible settings."""

    def hyperparameters(self) -> dict[str, Any]:
        """Returns what `update` finds in `ctx.hyper`, beside the learning rate's settings."""
        return {}

    def init(self, key: jax.Array) -> State:
        """Returns one seed's first state. It must be pure."""
        raise NotImplementedError

    def update(self, state: State, batch: PyTree, ctx: Context) -> tuple[State, Metrics]:
        """Takes one step, on this device's rows of the batch. It must be pure.

        The shared state and the scalar metrics must come out the same on every device.
        """
        raise NotImplementedError

    def weights(self, shared: PyTree) -> Weights:
        """Picks, from the shared state, the weights to evaluate."""
        raise NotImplementedError

    def start_from(self, shared: PyTree, given: Weights) -> PyTree:
        """Puts an experiment's `initial_weights` into a fresh shared state, on the host."""
        return shared

    def gradients(self, state: State, batch: PyTree, ctx: Context) -> PyTree:
        """Returns the gradients that `update` would descend, if it has any, for `check --run`."""
        return None


def merged(fresh: Weights, given: Weights) -> Weights:
    """Returns `fresh` with the `given` arrays merged in, and cast to the dtypes of `fresh`."""
    return cast_like(Weights(*map(hk.data_structures.merge, fresh, given)), fresh)


def cast_like(given: Weights, fresh: Weights) -> Weights:
    """Returns the `given` weights in the dtypes of `fresh`."""
    return jax.tree.map(lambda new, old: new.astype(old.dtype), given, fresh)


def moving_average(average: Weights | None, new: Weights, ctx: Context) -> Weights | None:
    """Moves an exponential average, if there is one, towards `new`. Integers are copied.

    The decay rises to `ema_decay` over the first steps, so that the initial weights fade.
    """
    if average is None:
        return None
    decay = jnp.minimum(ctx.hyper["ema_decay"], (1 + ctx.step) / (10 + ctx.step))

    def move(old: jax.Array, value: jax.Array) -> jax.Array:
        if not jnp.issubdtype(old.dtype, jnp.floating):
            return value
        return (value + decay * (old - value)).astype(old.dtype)

    return jax.tree.map(move, average, new)
