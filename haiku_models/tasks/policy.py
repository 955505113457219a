"""A trained agent in use: a step at a time, on many observations, or exported.

Axes: N rows, B batch, M the numbers of a memory.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from haiku_models.errors import UsageError
from haiku_models.rl import observations
from haiku_models.rl.agent import Agent
from haiku_models.rl.envs import containers, stepper
from haiku_models.rl.envs.spaces import Observation
from haiku_models.runs.predictions import Predictions, with_notes
from haiku_models.tasks.observations import Rows, of_single
from haiku_models.training.state import PyTree, Weights
from haiku_models.training.task import Exportable

logger = logging.getLogger(__name__)


class TrainedPolicy:
    """Maps one observation to the best action, both as the environment has them.

    A policy with a memory remembers its observations, so call `reset` between episodes.

    Args:
      agent: the algorithm.
      weights: its weights.
      scope: makes the run's precision scope.
    """

    def __init__(self, agent: Agent, weights: Weights, scope: Callable[[], Any]) -> None:
        self._agent = agent
        self._scope = scope
        self._weights = weights
        self._play = jax.jit(agent.play)
        self._carry: PyTree = None
        self._has_warned = False

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        """`action_mask` is as the environment gives it. Without a mask, every action is legal."""
        with self._scope():
            parts = of_single(observation, self._agent)
        mask_size = self._agent.observations.mask_size
        if action_mask is not None:
            parts.append(self._checked_mask(action_mask))
        elif mask_size:
            self._warn_of_no_mask("policy(observation, action_mask=MASK)")
            parts.append(np.ones(mask_size, bool))
        return stepper.within_bounds(self._agent.actions.space, self.act(parts))

    def reset(self) -> None:
        """Forgets the episode so far."""
        self._carry = None

    def act(self, observation: Observation) -> np.ndarray:
        """As a call, for an observation that is already a list of arrays."""
        with self._scope():
            dtypes = (dtype for dtype, _ in observations.layout(self._agent.observation_space, 1))
            batch = [np.asarray(*pair)[None] for pair in zip(observation, dtypes, strict=False)]
            carry = self._agent.initial_carry(1) if self._carry is None else self._carry
            actions, self._carry = self._play(self._on_device, carry, batch, np.zeros(1, bool))
        return np.array(actions)[0]

    def predict(self, rows: Rows, map_rows: Callable[[Weights, Observation], Any]) -> Predictions:
        """Returns each row's action. `map_rows` gives the actions of independent rows.

        With a memory, the rows are consecutive steps, and an unreadable row is skipped.
        """
        if self._agent.observations.mask_size and not rows.has_masks:
            self._warn_of_no_mask("the columns action_mask_0, action_mask_1, ...")
        has_memory = self._agent.torso.has_memory
        actions = self._in_order(rows) if has_memory else map_rows(self._weights, rows.observation)
        columns = _action_columns(actions)
        return with_notes(rows.ids, columns, rows.unreadable, kept=rows.kept)

    def exportable(self) -> Exportable:
        """Takes each part of an observation, then any mask, then any memory [B, M]."""
        agent = self._agent
        paths = [path for path, _ in containers.parts(agent.observation_space)]
        names = ["/".join(map(str, ("observation", *path))) for path in paths]
        if agent.observations.mask_size:
            names.append(stepper.MASK_KEY)
        blank = tuple(agent.observations.blank(1))
        if not agent.torso.has_memory:

            def act(*parts: jax.Array) -> PyTree:
                return {"prediction": agent.play(self._weights, None, list(parts), None)[0]}

            return Exportable(act, blank, {"arguments": names})
        empty, unravel = ravel_pytree(agent.initial_carry(1))

        def remember_and_act(*args: jax.Array) -> PyTree:
            *parts, memory = args
            carry = jax.tree.map(lambda array: array[:, 0], jax.vmap(unravel)(memory))
            actions, carry = agent.play(self._weights, carry, parts, jnp.zeros(len(memory), bool))
            flat = [array.reshape(len(memory), -1) for array in jax.tree.leaves(carry)]
            return {"prediction": actions, "memory": jnp.concatenate(flat, axis=1)}

        about = {
            "arguments": [*names, "memory"],
            "memory": "zeros at an episode's first step, and then the last call's",
        }
        return Exportable(remember_and_act, (*blank, empty[None]), about)

    @functools.cached_property
    def _on_device(self) -> Weights:
        return jax.device_put(self._weights)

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


def _action_columns(actions: np.ndarray) -> dict[str, list[Any]]:
    """Maps actions [N, ...] to "prediction", or to a numbered column for each number."""
    flat = actions.reshape(len(actions), -1)
    if flat.dtype == np.float32:  # By way of text, so that 0.1 does not become 0.10000000149.
        flat = flat.astype(str).astype(np.float64)
    if flat.shape[1] == 1:
        return {"prediction": flat[:, 0].tolist()}
    return {f"prediction_{index}": column.tolist() for index, column in enumerate(flat.T)}
