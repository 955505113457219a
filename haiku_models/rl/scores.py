"""What training's own episodes score.

Axes: B environments on one device, T steps of a rollout.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from haiku_models.rl.transitions import Transitions
from haiku_models.training.state import IfAny, Metrics, device_mean

Total = tuple[jax.Array, jax.Array]
"""A sum, and how many values are in it."""


class Scores(NamedTuple):
    """Each environment's returns, [B]."""

    running: jax.Array
    discounted: jax.Array
    last: jax.Array  # of its last whole episode
    has_last: jax.Array


def init(count: int) -> Scores:
    """Of environments that have taken no step."""
    zeros = jnp.zeros(count)
    return Scores(zeros, zeros, zeros, zeros.astype(bool))


def update(scores: Scores, seen: Transitions, discount: jax.Array) -> tuple[Scores, jax.Array]:
    """Also returns the discounted sum of each episode's rewards so far, [T, B]."""

    def add(old: Scores, step: Any) -> tuple[Scores, jax.Array]:
        reward, own_reward, first, last = step
        running = jnp.where(first, 0, old.running) + own_reward
        discounted = jnp.where(first, 0, old.discounted) * discount + reward
        new = Scores(running, discounted, jnp.where(last, running, old.last), old.has_last | last)
        return new, discounted

    own_reward = seen.reward if seen.own_reward is None else seen.own_reward
    steps = seen.reward, own_reward, seen.first, seen.terminated | seen.truncated
    return jax.lax.scan(add, scores, [array.T for array in steps])


def totals(scores: Scores, seen: Transitions) -> dict[str, Total]:
    """This device's part of the returns of finished episodes, and of the numbers in `info`."""
    found = {"return": _total(scores.last, scores.has_last)}
    for key, values in (seen.info or {}).items():
        found[f"info/{key}"] = _total(values, jnp.isfinite(values))
    return found


def over_devices(metrics: Metrics, totals: dict[str, Total]) -> Metrics:
    """Averages an algorithm's metrics and the `totals`, in one exchange."""
    means, totals = device_mean((dict(metrics), totals))
    for name, (total, count) in totals.items():
        means[name] = IfAny(total / jnp.where(count > 0, count, 1), count > 0)
    return means


def _total(values: jax.Array, counts: jax.Array) -> Total:
    return jnp.where(counts, values, 0).sum(), counts.sum(dtype=values.dtype)
