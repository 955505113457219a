"""Scoring an agent's weights in the way that they play best: with greedy or with sampled actions.

A greedy policy can walk into a wall for ever, where the same weights solve the task by sampling.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from time import monotonic
from typing import Any

import numpy as np

from haiku_models import findings
from haiku_models.rl import opponents
from haiku_models.rl.agent import Agent, Style
from haiku_models.rl.envs.episodes import Episodes
from haiku_models.rl.envs.world import TEST, VALIDATION
from haiku_models.runs import directions
from haiku_models.tasks.environment import Environment
from haiku_models.training.selection import Checkpoint
from haiku_models.training.state import Weights

logger = findings.logger(__name__)

CHOICES = ("best", "greedy", "sampled")
IS_SAMPLED = "is_sampled"
_MOST_SHARE = 0.25
_LEAST_SECONDS = 120.0


class Judge:
    """Validates and tests an agent's weights, and chooses how they play.

    Args:
      agent: the algorithm. Its config has `evaluation_actions`.
      environment: to play in.
      hyperparameters: returns `ctx.hyper`.
    """

    def __init__(
        self,
        agent: Agent,
        environment: Environment,
        hyperparameters: Callable[[], Mapping[str, Any]],
    ) -> None:
        self._agent = agent
        self._config = agent.config
        self._environment = environment
        self._hyperparameters = hyperparameters
        self._actions = agent.config.get("evaluation_actions") or "greedy"
        self.clock = ValidationClock()

    def validate(self, weights: Weights, count: int) -> dict[str, float]:
        """Plays `count` validation episodes in each allowed style, and gives the best metrics."""

        def play(is_sampled: bool) -> Episodes:
            style = self._style(weights, is_sampled, VALIDATION)
            return self._environment.play(self._agent, style, VALIDATION, count)

        if self._actions != "best":
            return self._environment.metrics(play(self._actions == "sampled"))
        greedy, sampled = play(False), play(True)
        is_sampled = self._is_clearly_better(sampled, greedy)
        return self._environment.metrics(sampled if is_sampled else greedy) | {
            IS_SAMPLED: float(is_sampled),
            "greedy_return": self._environment.metrics(greedy)["return"],
            "sampled_return": self._environment.metrics(sampled)["return"],
        }

    def against_earlier(self, weights: Weights) -> dict[str, float]:
        """Where players take turns: the mean return against each earlier policy. All sample."""
        if not self._environment.world.takes_turns:
            return {}
        count = max(self._config.validation_episodes // opponents.POOL_SIZE, 1)
        style = self._sampling(weights, VALIDATION)
        returns = []
        for index in range(int(opponents.pool_size(weights))):
            rival = self._sampling(opponents.earlier(weights, index), VALIDATION)
            returns.append(
                self._environment.play(self._agent, style, VALIDATION, count, rival).returns
            )
        return {"return_against_earlier": float(np.mean(returns))}

    def final_choice(self, weights: Weights) -> dict[str, float] | None:
        """Chooses again for the best weights, on as many validation episodes as a test has in all.

        A run validates on as few as three episodes, all of which a greedy policy may pass by luck.
        """
        count = self._config.test_episodes // 2
        if self._actions != "best" or count <= self._config.validation_episodes:
            return None
        return {IS_SAMPLED: self.validate(weights, count)[IS_SAMPLED]}

    def test(self, best: Checkpoint) -> dict[str, float]:
        """Plays the test episodes in the style that validation chose."""
        is_sampled = self._is_sampled(best)
        metrics = self._environment.test(self._agent, self._style(best.weights, is_sampled, TEST))
        return metrics | {IS_SAMPLED: float(is_sampled)}

    def style(self, best: Checkpoint) -> Style:
        """Returns how a checkpoint plays for its user."""
        return self._style(best.weights, True, 0) if self._is_sampled(best) else Style(best.weights)

    def _is_sampled(self, best: Checkpoint) -> bool:
        if self._actions != "best":
            return self._actions == "sampled"
        return bool((best.calibration or best.metrics).get(IS_SAMPLED))

    def _style(self, weights: Weights, is_sampled: bool, seed: int) -> Style:
        if self._actions == "greedy":
            return Style(weights)
        return self._sampling(weights, seed)._replace(is_sampled=np.bool_(is_sampled))

    def _sampling(self, weights: Weights, seed: int) -> Style:
        numbers = {k: float(v) for k, v in self._hyperparameters().items() if not callable(v)}
        return Style(weights, np.True_, np.uint32(seed), numbers)

    def _is_clearly_better(self, sampled: Episodes, greedy: Episodes) -> bool:
        """Whether sampling gains over a standard error, in the metric that picks the best weights.

        Where the two are level, a user is better off with a policy that repeats itself.
        """
        name = (self._config.best_model_eval_metric or "").removeprefix("validation/")
        is_higher_better = self._config.best_model_eval_metric_higher_is_better
        if is_higher_better is None:
            is_higher_better = directions.is_higher_better(name)
        if name not in self._environment.metrics(greedy):
            name, is_higher_better = "return", True
        scores = [
            [self._environment.metrics(episode).get(name, math.nan) for episode in episodes.each()]
            for episodes in (sampled, greedy)
        ]
        gains = np.subtract(scores[0], scores[1]) * (1 if is_higher_better else -1)
        gains = gains[np.isfinite(gains)]
        if len(gains) < 2:
            return bool(gains.sum() > 0)
        return bool(gains.mean() > gains.std() / math.sqrt(len(gains)))


class ValidationClock:
    """Says, once, if validation takes much of a run. The first, which compiles, is not counted."""

    def __init__(self) -> None:
        self._began: float | None = None
        self._spent = 0.0
        self._has_warned = False

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """Times the validation inside."""
        start = monotonic()
        yield
        end = monotonic()
        if self._began is None:
            self._began = end
            return
        self._spent += end - start
        elapsed = end - self._began
        if self._has_warned or elapsed < _LEAST_SECONDS or self._spent < _MOST_SHARE * elapsed:
            return
        self._has_warned = True
        logger.info(
            "Validation is taking %.0f%% of this run's time. To spend less, stop the run and go on "
            "with a larger --config.validation_interval.",
            100 * self._spent / elapsed,
        )
