"""Learning from the rollout in hand: its inputs as they were in acting, and its minibatches.

An agent with a memory learns from runs of consecutive steps, each from the carry that it began
with. For one without, a run is one step.

Axes: B environments on one device, T steps of a rollout, R runs in those, U updates, N transitions.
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
    carries: PyTree  # [BR, ...], before each run


def run_length(agent: Agent) -> int:
    """With a memory, an environment's whole share of a minibatch."""
    config = agent.config
    return config.minibatch_size // config.batch_size if agent.torso.has_memory else 1


def replayed(agent: Agent, weights: Weights, seen: Transitions) -> Replayed:
    """Takes a rollout through the torso a step at a time, as acting did."""
    if agent.torso.is_empty:
        own, following = flatten((seen.observation, seen.next_observation))
        return Replayed(agent.features(weights, own), agent.features(weights, following), None)

    def encode(carry: PyTree, observation: PyTree, first: jax.Array) -> tuple[jax.Array, PyTree]:
        return agent.torso.apply(weights.params, agent.features(weights, observation), carry, first)

    def one_step(carry: PyTree, given: Any) -> tuple[PyTree, Any]:
        observation, first, following, is_cut = given
        inputs, carry = encode(carry, observation, first)
        beyond = jax.lax.cond(
            is_cut.any(),
            lambda: encode(carry, following, jnp.zeros_like(first))[0],
            lambda: jnp.zeros_like(inputs),
        )
        return carry, (inputs, beyond)

    def one_run(carry: PyTree, steps: Any) -> tuple[PyTree, Any]:
        after, outputs = jax.lax.scan(one_step, carry, steps)
        return after, (outputs, carry)

    def by_run(array: jax.Array) -> jax.Array:
        return array.swapaxes(0, 1).reshape(-1, run_length(agent), len(array), *array.shape[2:])

    # Elsewhere, what follows a step is the next one's input.
    is_cut = jnp.asarray(seen.truncated).at[:, -1].set(True)
    steps = jax.tree.map(by_run, (seen.observation, seen.first, seen.next_observation, is_cut))
    _, (outputs, carries) = jax.lax.scan(one_run, seen.carry, steps)
    inputs, beyond, carries = jax.tree.map(lambda x: x.swapaxes(0, 1), (*flatten(outputs), carries))
    next_inputs = jnp.where(is_cut[..., None], beyond, jnp.roll(inputs, -1, axis=1))
    return Replayed(*flatten((inputs, next_inputs, carries)))


def minibatches(agent: Agent, ctx: Context, epochs: int) -> jax.Array:
    """Returns which runs [U, runs of a minibatch] to `take` in each update.

    Each environment shuffles its own, and gives each minibatch an equal share. So no transition has
    to cross to another device, and a minibatch is the same on any number.
    """
    config = agent.config
    runs = config.rollout_length // run_length(agent)
    keys = shuffling.round_keys(jax.random.fold_in(ctx.key, SAMPLING))
    positions = ctx.rows[:, None] * epochs * runs + jnp.arange(epochs * runs)[None, :]
    own = shuffling.example_indices(keys, positions.astype(jnp.uint32), runs)
    places = own + runs * jnp.arange(len(ctx.rows), dtype=jnp.int32)[:, None]
    share = config.minibatch_size // config.batch_size // run_length(agent)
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

    def one(shared: AgentState, chosen: jax.Array) -> tuple[AgentState, Metrics]:
        return update(shared, take(examples, chosen, run_length(agent)), take(carries, chosen, 1))

    return agent.repeat(one, shared, minibatches(agent, ctx, agent.settings.epochs))


def take(steps: PyTree, chosen: jax.Array, length: int) -> PyTree:
    """Picks runs of some `length` from arrays [BT, ...], and returns their steps [N, ...]."""

    def one(array: jax.Array) -> jax.Array:
        by_run = array.reshape(-1, length, *array.shape[1:])
        return flatten(by_run.at[chosen].get(mode="promise_in_bounds"))

    return jax.tree.map(one, steps)
