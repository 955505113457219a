"""A trained agent in use: a step at a time, on many observations, or exported.

Axes: N rows, B batch, M the numbers of a memory.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from haiku_models import findings
from haiku_models.errors import UsageError, require
from haiku_models.rl import observations
from haiku_models.rl.agent import Agent, Style
from haiku_models.rl.envs import containers, stepper
from haiku_models.rl.envs.spaces import Observation
from haiku_models.runs.predictions import Predictions, with_notes
from haiku_models.tasks.observations import Rows, of_single
from haiku_models.training.state import PyTree
from haiku_models.training.task import Exportable

logger = findings.logger(__name__)


class TrainedPolicy:
    """Maps one observation to an action, both as the environment has them.

    A policy with a memory remembers its observations, so call `reset` between episodes.

    Args:
      agent: the algorithm.
      style: its weights, and how they play.
      scope: makes the run's precision scope.

    Attributes:
      is_sampled: whether actions are drawn at random, and are not the greedy ones.
    """

    def __init__(self, agent: Agent, style: Style, scope: Callable[[], Any]) -> None:
        self._agent = agent
        self._scope = scope
        self._style = style
        self.is_sampled = bool(style.is_sampled)
        self._play = jax.jit(agent.play)
        self._carry: PyTree = None
        self._seed = np.uint32(0)
        self._time = 0
        self._has_warned = False

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        """`action_mask` is as the environment gives it, unless the observation holds the mask."""
        with self._scope():
            rows = of_single(observation, self._agent)
        parts = [array[0] for array in rows.observation]
        if action_mask is not None:
            parts[-1] = self._checked_mask(action_mask)
        elif self._agent.observations.mask_size and not rows.has_masks:
            self._warn_of_no_mask("policy(observation, action_mask=MASK)")
        return stepper.within_bounds(self._agent.actions.space, self.act(parts))

    def reset(self, seed: int | None = None) -> None:
        """Forgets the episode so far. With a `seed`, any sampling begins again from that."""
        self._carry = None
        if seed is not None:
            require(0 <= seed < 2**32, "policy.reset", "a seed from 0 to 2**32 - 1", seed)
            self._seed = np.uint32(seed)
            self._time = 0

    def act(self, observation: Observation) -> np.ndarray:
        """As a call, for an observation that is already a list of arrays."""
        with self._scope():
            dtypes = (dtype for dtype, _ in observations.layout(self._agent.observation_space, 1))
            batch = [np.asarray(*pair)[None] for pair in zip(observation, dtypes, strict=False)]
            carry = self._agent.initial_carry(1) if self._carry is None else self._carry
            style = self._on_device._replace(seed=self._seed)
            actions, self._carry = self._play(style, carry, batch, np.zeros(1, bool), self._time)
        self._time = (self._time + 1) % 2**31
        return np.array(actions)[0]

    def predict(self, rows: Rows, map_rows: Callable[[Style, Observation], Any]) -> Predictions:
        """Returns each row's action. `map_rows` gives the actions of independent rows.

        With a memory, the rows are consecutive steps, and an unreadable row is skipped.
        """
        if self._agent.observations.mask_size and not rows.has_masks:
            self._warn_of_no_mask("the columns action_mask_0, action_mask_1, ...")
        has_memory = self._agent.torso.has_memory
        actions = self._in_order(rows) if has_memory else map_rows(self._style, rows.observation)
        columns = _action_columns(actions)
        return with_notes(rows.ids, columns, rows.unreadable, kept=rows.kept)

    def exportable(self) -> Exportable:
        """Takes each part of an observation, then any mask, then any memory [B, M]."""
        agent = self._agent
        paths = [path for path, _ in containers.parts(agent.observation_space)]
        names = ["/".join(map(str, ("observation", *path))) for path in paths]
        blank = tuple(agent.observations.blank(1))
        if agent.observations.mask_parts:
            blank = blank[:-1]
        elif agent.observations.mask_size:
            names.append(stepper.MASK_KEY)

        def play(parts: Observation, carry: PyTree) -> tuple[jax.Array, PyTree]:
            if agent.observations.mask_parts:
                parts = [*parts, agent.observations.mask_among(parts) > 0]
            style = (
                self._style._replace(seed=_fresh_seed(parts[0])) if self.is_sampled else self._style
            )
            return agent.play(style, carry, parts, jnp.zeros(len(parts[0]), bool))

        def act(*parts: jax.Array) -> PyTree:
            return {"prediction": play(list(parts), None)[0]}

        how = {"actions": "sampled anew at each call" if self.is_sampled else "greedy"}
        if not agent.torso.has_memory:
            return Exportable(act, blank, {"arguments": names} | how)
        empty, unravel = ravel_pytree(agent.initial_carry(1))

        def remember_and_act(*args: jax.Array) -> PyTree:
            *parts, memory = args
            carry = jax.tree.map(lambda array: array[:, 0], jax.vmap(unravel)(memory))
            actions, carry = play(parts, carry)
            flat = [array.reshape(len(memory), -1) for array in jax.tree.leaves(carry)]
            return {"prediction": actions, "memory": jnp.concatenate(flat, axis=1)}

        about = {
            "arguments": [*names, "memory"],
            "memory": "zeros at an episode's first step, and then the last call's",
        }
        return Exportable(remember_and_act, (*blank, empty[None]), about | how)

    @functools.cached_property
    def _on_device(self) -> Style:
        return jax.device_put(self._style)

    def _in_order(self, rows: Rows) -> np.ndarray:
        actions = []
        for index, is_first in enumerate(rows.first):
            if is_first:
                self.reset()
            before = self._carry
            actions.append(self.act([part[index] for part in rows.observation]))
            if index in rows.unreadable:
                self._carry = before
        return np.stack(actions)

    def _checked_mask(self, given: Any) -> np.ndarray:
        heads = self._agent.actions.heads
        if not self._agent.observations.mask_size:
            raise UsageError("policy: this run was trained with no action masks, so it takes none.")
        mask = stepper.as_mask(given, heads, "policy")
        if not stepper.has_choice(mask, heads):
            raise UsageError(f"policy: the mask leaves no legal action: {given!r:.120}.")
        return mask

    def _warn_of_no_mask(self, how: str) -> None:
        if not self._has_warned:
            logger.warning(
                "This policy was trained with action masks and is given none, so it may choose "
                "illegal actions. Give them as %s",
                how,
            )
        self._has_warned = True


@jax.custom_batching.custom_vmap
def _fresh_seed(row: jax.Array) -> jax.Array:
    """A seed that is new at each call, and under `vmap` for each `row`, whose values are not used.

    It comes from XLA's generator, which has a state. So an exported policy takes the same arguments
    whether validation chose to sample or not.
    """
    return jax.lax.rng_uniform(jnp.uint32(0), jnp.uint32(2**32 - 1), ())


@_fresh_seed.def_vmap
def _fresh_seeds(size: Any, is_batched: Any, rows: jax.Array) -> tuple[jax.Array, bool]:
    return jax.random.bits(jax.random.key(_fresh_seed(rows)), (size,), jnp.uint32), True


def _action_columns(actions: np.ndarray) -> dict[str, list[Any]]:
    """Maps actions [N, ...] to "prediction", or to a numbered column for each number."""
    flat = actions.reshape(len(actions), -1)
    if flat.dtype == np.float32:  # By way of text, so that 0.1 does not become 0.10000000149.
        flat = flat.astype(str).astype(np.float64)
    if flat.shape[1] == 1:
        return {"prediction": flat[:, 0].tolist()}
    return {f"prediction_{index}": column.tolist() for index, column in enumerate(flat.T)}
