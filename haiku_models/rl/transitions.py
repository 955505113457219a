"""A rollout, which is what an environment gives an algorithm, and the returns of its episodes.

Axes: T steps of a rollout, B environments on one device.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from haiku_models.training.state import IfAny, Metrics, device_mean

Total = tuple[jax.Array, jax.Array]
"""A sum, and the count of its terms."""


class Transitions(NamedTuple):
    """A rollout, with every array [B, T, ...].

    Attributes:
      observation: before the action.
      action: the algorithm's, before `Actions.for_environment`.
      reward: what is learned from.
      next_observation: after the action, and before any reset.
      terminated: the episode reached an end, after which there is no more reward.
      truncated: the episode was cut short, so `next_observation` still has a value.
      first: `observation` is the first of its episode.
      raw_reward: the reward beneath all wrappers, or None for a compiled environment. It is NaN in
        a step that repeats another row's, and so belongs to no episode.
      info: by key, the numbers that `env.log_info` asks for, and NaN at a step that has none.
      carry: [B, ...], the torso's recurrent state before the first step, if there is a memory.
      state: [B, T, S], the whole state before the action, if the environment shows it to a critic.
      next_state: the same after the action.
      logged: `Logged`, if a replay agent has `data.path`.
    """

    observation: list[Any]
    action: Any
    reward: Any
    next_observation: list[Any]
    terminated: Any
    truncated: Any
    first: Any
    raw_reward: Any = None
    info: Any = None
    carry: Any = None
    state: Any = None
    next_state: Any = None
    logged: Any = None


class Logged(NamedTuple):
    """A step's draw from a log, for U updates in which each environment has a share of M."""

    transitions: Any  # a `buffers.Batch`, [B, U, M, ...]
    returns: Any  # [B, U, M], each transition's discounted return so far
    size: Any  # [B], how many transitions the whole log has


class Scores(NamedTuple):
    """Each environment's returns, [B]."""

    running: jax.Array
    discounted: jax.Array
    last: jax.Array  # of the last whole episode
    has_last: jax.Array


def rollout_size(settings: Any) -> int:
    """The environment steps in one training step, given an agent's config or a rule's draft."""
    return settings["batch_size"] * settings["rollout_length"]


def empty_scores(count: int) -> Scores:
    """Returns the scores of `count` environments that have taken no step."""
    zeros = jnp.zeros(count)
    return Scores(zeros, zeros, zeros, zeros.astype(bool))


def update_scores(
    scores: Scores, rollout: Transitions, discount: jax.Array, past_truncation: bool
) -> tuple[Scores, jax.Array]:
    """Returns the scores after a rollout, and each step's discounted return so far, [T, B].

    With `past_truncation`, only a termination ends a discounted return, as for a critic's values.
    """

    def add(old: Scores, step: Any) -> tuple[Scores, jax.Array]:
        reward, raw_reward, first, terminated, last = step
        running = jnp.where(first, 0, old.running) + jnp.nan_to_num(raw_reward)
        discounted = jnp.where(first & (not past_truncation), 0, old.discounted) * discount + reward
        kept = jnp.where(terminated & past_truncation, 0, discounted)
        last &= ~jnp.isnan(raw_reward)
        new = Scores(running, kept, jnp.where(last, running, old.last), old.has_last | last)
        return new, discounted

    raw_reward = rollout.reward if rollout.raw_reward is None else rollout.raw_reward
    is_last = rollout.terminated | rollout.truncated
    steps = rollout.reward, raw_reward, rollout.first, rollout.terminated, is_last
    return jax.lax.scan(add, scores, [array.T for array in steps])


def score_totals(scores: Scores, rollout: Transitions) -> dict[str, Total]:
    """This device's part of the returns of finished episodes, and of the numbers in `info`."""
    sums = {"return": _total(scores.last, scores.has_last)}
    for key, values in (rollout.info or {}).items():
        sums[f"info/{key}"] = _total(values, jnp.isfinite(values))
    return sums


def mean_over_devices(metrics: Metrics, totals: dict[str, Total]) -> Metrics:
    """Averages an algorithm's metrics and the `totals`, in one exchange."""
    values = {name: x.value if isinstance(x, IfAny) else x for name, x in metrics.items()}
    means, totals = device_mean((values, totals))
    means |= {k: x._replace(value=means[k]) for k, x in metrics.items() if isinstance(x, IfAny)}
    for name, (total, count) in totals.items():
        means[name] = IfAny(total / jnp.where(count > 0, count, 1), count > 0)
    return means


def _total(values: jax.Array, is_counted: jax.Array) -> Total:
    return jnp.where(is_counted, values, 0).sum(), is_counted.sum(dtype=values.dtype)
