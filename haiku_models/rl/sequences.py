"""Learning from the latest rollout: the networks' inputs as they were in acting, and minibatches.

An agent with a memory learns from sequences of consecutive steps, each from the carry that the
sequence began with. Without a memory, a sequence is one step.

Axes: B environments on one device, T steps of a rollout, R sequences in a rollout, U updates,
N transitions.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from haiku_models.rl.agent import SAMPLING, Agent, AgentState, flatten
from haiku_models.rl.transitions import Transitions
from haiku_models.training import shuffling
from haiku_models.training.state import Context, Metrics, PyTree, Weights


class Replayed(NamedTuple):
    """What the torso made of a rollout."""

    inputs: jax.Array  # [BT, ...]
    next_inputs: jax.Array  # [BT, ...], of no use where an episode terminated
    carries: PyTree  # [BR, ...], before each sequence


def sequence_length(agent: Agent) -> int:
    """Returns 1, or with a memory, an environment's whole share of a minibatch."""
    config = agent.config
    return config.minibatch_size // config.batch_size if agent.torso.has_memory else 1


def replayed(agent: Agent, weights: Weights, rollout: Transitions) -> Replayed:
    """Takes a rollout through the torso a step at a time, as acting did."""
    if agent.torso.is_empty:
        current, following = flatten((rollout.observation, rollout.next_observation))
        return Replayed(agent.features(weights, current), agent.features(weights, following), None)

    def encode(carry: PyTree, observation: PyTree, first: jax.Array) -> tuple[jax.Array, PyTree]:
        return agent.torso.apply(weights.params, agent.features(weights, observation), carry, first)

    def one_step(carry: PyTree, step: Any) -> tuple[PyTree, Any]:
        observation, first, following, is_cut = step
        inputs, carry = encode(carry, observation, first)
        after_cut = jax.lax.cond(
            is_cut.any(),
            lambda: encode(carry, following, jnp.zeros_like(first))[0],
            lambda: jnp.zeros_like(inputs),
        )
        return carry, (inputs, after_cut)

    def one_sequence(carry: PyTree, steps: Any) -> tuple[PyTree, Any]:
        after, outputs = jax.lax.scan(one_step, carry, steps)
        return after, (outputs, carry)

    def by_sequence(array: jax.Array) -> jax.Array:
        return array.swapaxes(0, 1).reshape(
            -1, sequence_length(agent), len(array), *array.shape[2:]
        )

    # Elsewhere, what follows a step is the next one's input.
    is_cut = jnp.asarray(rollout.truncated).at[:, -1].set(True)
    steps = jax.tree.map(
        by_sequence, (rollout.observation, rollout.first, rollout.next_observation, is_cut)
    )
    _, (outputs, carries) = jax.lax.scan(one_sequence, rollout.carry, steps)
    inputs, after_cut, carries = jax.tree.map(
        lambda x: x.swapaxes(0, 1), (*flatten(outputs), carries)
    )
    next_inputs = jnp.where(is_cut[..., None], after_cut, jnp.roll(inputs, -1, axis=1))
    return Replayed(*flatten((inputs, next_inputs, carries)))


def minibatches(agent: Agent, ctx: Context, epochs: int) -> jax.Array:
    """Returns the indices [U, sequences of a minibatch] of the sequences in each update.

    Each environment shuffles its sequences, and gives each minibatch an equal share. So no
    transition crosses to another device, and a minibatch is the same on any device count.
    """
    config = agent.config
    count = config.rollout_length // sequence_length(agent)
    keys = shuffling.round_keys(jax.random.fold_in(ctx.key, SAMPLING))
    positions = ctx.rows[:, None] * epochs * count + jnp.arange(epochs * count)[None, :]
    shuffled = shuffling.example_indices(keys, positions.astype(jnp.uint32), count)
    places = shuffled + count * jnp.arange(len(ctx.rows), dtype=jnp.int32)[:, None]
    share = config.minibatch_size // config.batch_size // sequence_length(agent)
    return places.reshape(len(places), -1, share).swapaxes(0, 1).reshape(-1, len(places) * share)


def over_epochs(
    agent: Agent,
    update: Callable[[AgentState, PyTree, PyTree], tuple[AgentState, Metrics]],
    shared: AgentState,
    examples: PyTree,
    carries: PyTree,
    ctx: Context,
) -> tuple[AgentState, Metrics]:
    """Calls `update` on each minibatch of `examples` [BT, ...] and its carry, for `epochs`."""

    def step(shared: AgentState, chosen: jax.Array) -> tuple[AgentState, Metrics]:
        return update(
            shared, take(examples, chosen, sequence_length(agent)), take(carries, chosen, 1)
        )

    return agent.repeat(step, shared, minibatches(agent, ctx, agent.settings.epochs))


def take(steps: PyTree, chosen: jax.Array, length: int) -> PyTree:
    """Picks sequences of some `length` from arrays [BT, ...], and returns their steps [N, ...]."""

    def pick(array: jax.Array) -> jax.Array:
        by_sequence = array.reshape(-1, length, *array.shape[1:])
        return flatten(by_sequence.at[chosen].get(mode="promise_in_bounds"))

    return jax.tree.map(pick, steps)
