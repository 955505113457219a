"""A trained agent in use: a step at a time, or on many observations.

Axes: N rows.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from haiku_models import findings
from haiku_models.errors import UsageError, require
from haiku_models.rl import observations
from haiku_models.rl.agent import Agent, Style
from haiku_models.rl.envs import stepper
from haiku_models.rl.envs.masks import as_mask, has_choice
from haiku_models.rl.envs.spaces import Observation
from haiku_models.runs.predictions import Predictions, with_notes
from haiku_models.tasks.observations import Rows, of_single
from haiku_models.training.state import PyTree

logger = findings.logger(__name__)


class TrainedPolicy:
    """Maps one observation to an action, both as the environment has them.

    A policy with a memory remembers its observations, so call `reset` between episodes.

    Args:
      agent: the algorithm.
      style: its weights, and how they play.
      scope: makes the run's precision scope.
      play: `agent.play` under jit, so that a run's policies share one compilation.

    Attributes:
      is_sampled: whether actions are drawn at random, and are not the greedy ones.
    """

    def __init__(
        self, agent: Agent, style: Style, scope: Callable[[], Any], play: Callable[..., Any]
    ) -> None:
        self._agent = agent
        self._scope = scope
        self._style = style
        self.is_sampled = bool(style.is_sampled)
        self._play = play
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
        mask = as_mask(given, heads, "policy")
        if not has_choice(mask, heads):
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
