"""Gymnasium environments, whose rollouts reach the program as its batches."""

import contextlib
import functools
import itertools
import multiprocessing
import sys
import threading
import time
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from haiku_models import findings
from haiku_models.data import parallel
from haiku_models.errors import HaikuModelsError, UsageError, import_extra
from haiku_models.rl import observations
from haiku_models.rl.actions import Actions
from haiku_models.rl.agent import Agent
from haiku_models.rl.envs import drawing, goal_rules, hosted, user_files, watchdog, world
from haiku_models.rl.envs.acting import HostedRollouts
from haiku_models.rl.envs.episodes import Episodes, Player, RandomPlayer
from haiku_models.rl.envs.hosted import HostedEnvironments
from haiku_models.rl.envs.sources import Source
from haiku_models.rl.envs.stepper import HOW_TO_REPEAT, Record, StepOptions, Stepper
from haiku_models.rl.envs.workers import Layout
from haiku_models.rl.hindsight import Outcome
from haiku_models.rl.transitions import Transitions, rollout_size
from haiku_models.training.state import Context, PyTree, Weights

logger = findings.logger(__name__)

MOST_PROCESSES = 16
LEAST_SECONDS_OF_A_SHARE = 200e-6  # A message there and back takes half as long.
LEAST_SECONDS_OF_A_RUN = 10.0  # A process takes one or two to start.
_KEYS_FOR_WRAPPERS = {
    "NormalizeObservation": "normalize_observations",
    "NormalizeReward": "normalize_rewards",
}


class HostedWorld(world.World):
    """Copies of the environment that `source` makes. `example` shows its spaces and wrappers."""

    IS_QUICK_TO_PROBE = True  # There is nothing to compile.
    ENVIRONMENTS: type[HostedEnvironments] = HostedEnvironments

    def __init__(
        self, source: Source, example: Any, config: ConfigDict, info_keys: Sequence[str]
    ) -> None:
        self._source = source
        self._config = config
        self._options = StepOptions((), info_keys)
        self._wrappers = user_files.classes_of(example)[:-1]
        self.changes_rewards = _may_change_rewards(self._wrappers)
        self._stepped_space = example.observation_space
        self.observation_space, self.action_space = spaces_of(example)
        self._actions = Actions(self.action_space, heads=True)
        self._has_goal_rule = example.has_wrapper_attr(goal_rules.REWARD)
        self._goal_rules: goal_rules.Hosted | None = None
        self._rollouts: HostedRollouts | None = None
        self._for_evaluation: HostedEnvironments | None = None
        self._evaluating = threading.Lock()  # An evaluator's thread and the trainer both evaluate.
        # JAX would keep a player that is a static argument, and with it the whole experiment.
        self._play: Any = functools.cache(lambda player: jax.jit(player.play))

    def masks(self) -> world.Masks:
        heads = self._actions.heads
        with contextlib.closing(Stepper(self._source, StepOptions(heads))) as stepper:
            stepper.reset(0)
            if stepper.has_given_mask:
                return world.Masks(at_reset=True, at_step=True)
            stepper.step(getattr(self.action_space, "start", np.zeros(self.action_space.shape)))
            return world.Masks(at_reset=False, at_step=stepper.has_given_mask)

    def mask_actions(self) -> None:
        self.is_masked = True
        self._options = self._options._replace(heads=self._actions.heads)

    def probe_rollout(self, steps: int = world.PROBE_STEPS) -> Transitions:
        with contextlib.closing(self._make(1)) as environments:
            return self._probe_in(environments, steps)

    def rollouts(
        self, player: Player, style: Any, seed: int, count: int, length: int
    ) -> Generator[Transitions, None, None]:
        play = self._acting(player, jax.device_put(style), count)
        times = itertools.count()

        def act(observation: PyTree, first: np.ndarray, _: int) -> tuple[np.ndarray, np.ndarray]:
            actions = play(observation, first, next(times))
            return actions, actions

        with contextlib.closing(self._spread(count)) as environments:
            environments.reset(dict(enumerate(world.seeds(count, world.RECORDING, seed))))
            while True:
                yield environments.rollout(act, length)

    def goal_outcome(self) -> Outcome | None:
        if self._has_goal_rule and not self._goal_rules:
            self._goal_rules = goal_rules.Hosted(self._source)
        return self._goal_rules

    def require_no_statistics(self) -> None:
        """Refuses wrappers with running statistics, which no checkpoint or policy would have."""
        known = import_extra("gymnasium.wrappers", "rl")
        used = [
            name
            for name in _KEYS_FOR_WRAPPERS
            if any(issubclass(wrapper, getattr(known, name)) for wrapper in self._wrappers)
        ]
        if used:
            flags = " ".join(f"--config.{_KEYS_FOR_WRAPPERS[name]}=True" for name in used)
            raise UsageError(
                f"env.name: {self._source.name} is wrapped in {' and '.join(used)}, whose "
                "statistics would be neither saved nor frozen for evaluation. Take that off, and "
                f"use {flags}, which is."
            )

    def check(self) -> None:
        self.require_no_statistics()
        with contextlib.closing(self._make(1)) as environments:
            probes = [
                self._probe_in(environments)._replace(info=None, raw_reward=None) for _ in range(2)
            ]
        if not all(map(np.array_equal, *map(jax.tree.leaves, probes))):
            logger.warning(
                "%s does not repeat itself, given the same seed and actions, so this run will not "
                "either, and cannot resume exactly. %s",
                self._source.name,
                HOW_TO_REPEAT,
            )

    def batch_source(self, agent: Agent) -> HostedRollouts:
        self._rollouts = HostedRollouts(agent, self._spread, self.players)
        return self._rollouts

    def experience(
        self, agent: Agent, weights: Weights, row_state: Any, batch: Transitions, ctx: Context
    ) -> tuple[dict[str, PyTree], Transitions]:
        return {}, batch

    def play(
        self, player: Player, style: Any, stream: int, count: int, limit: int, rival: Any = None
    ) -> Episodes:
        size = self._config.batch_size // self.players
        seeds = world.seeds(count, stream, world.EVALUATION_SEED)

        def play_all() -> Episodes:
            self._for_evaluation = self._for_evaluation or self._spread(size)
            self._for_evaluation.against(self._replies(player, rival, stream))
            act = self._acting(player, jax.device_put(style), size)
            return self._for_evaluation.play(act, seeds, limit)

        with self._evaluating:
            return watchdog.retried(play_all, self._close_for_evaluation)

    def episode(self, new_policy: Callable[[], drawing.Policy], seed: int) -> drawing.Frames:
        return drawing.hosted_episode(self._source, self._options, new_policy(), seed)

    def close(self) -> None:
        self._close_for_evaluation()
        if self._rollouts:
            self._rollouts.close()
        if self._goal_rules:
            self._goal_rules.close()
        self._goal_rules = None

    def _close_for_evaluation(self) -> None:
        if self._for_evaluation:
            self._for_evaluation.close()
        self._for_evaluation = None

    def _make(self, count: int, processes: int = 1, apart: bool = False) -> HostedEnvironments:
        parts = observations.layout(self._stepped_space, sum(self._options.heads))
        layout = Layout(processes, apart)
        return self.ENVIRONMENTS(self._source, self._options, parts, count, layout)

    def _spread(self, count: int) -> HostedEnvironments:
        """Makes `count` environments, in the processes that the config asks for or that pay off.

        Another process does not know what the user's script has registered or changed. So unless
        asked for, workers are used only if their environments match this process's in description,
        and repeat a probe rollout. A script may change a user's environment at any time, so only
        the command line spreads that.
        """
        env = self._config.env
        if env.subprocesses:
            return self._make(count, count, apart=True)
        if env.get("workers"):
            return self._make(count, env.workers)
        most = min(count, parallel.cores(), MOST_PROCESSES)
        if most == 1 or multiprocessing.current_process().daemon:  # A daemon may have no children.
            return self._make(count)
        # Timing is safe here, because no result depends on the number of processes.
        with contextlib.closing(self._make(1)) as trial:
            self._probe_in(trial)
            (record,) = trial.records()
            (description,) = trial.descriptions()
            seconds = min(_seconds_of_a_step(trial, record) for _ in range(2))
        processes = min(most, int(count * seconds / LEAST_SECONDS_OF_A_SHARE))
        if processes < 2 or self._total_env_steps() * seconds < LEAST_SECONDS_OF_A_RUN:
            return self._make(count)
        if self._source.names_code and not _is_the_command():
            logger.info("env.workers=%d would step the environments side by side.", processes)
            return self._make(count)
        with contextlib.suppress(HaikuModelsError), contextlib.ExitStack() as unless_alike:
            spread = self._make(count, processes)
            unless_alike.callback(spread.close)
            if set(spread.descriptions()) == {description} and not spread.replay([record] * count):
                unless_alike.pop_all()
                return spread
        logger.info("The environments stay in this process, as in another they were not the same.")
        return self._make(count)

    def _total_env_steps(self) -> int:
        config = self._config
        steps = (config.training_steps or 0) * rollout_size(config)
        return (config.env.steps or steps) * config.seeds

    def _acting(self, player: Player, style: Any, count: int) -> hosted.Act:
        carry = player.initial_carry(count * self.players)

        def act(observation: PyTree, first: np.ndarray, time: int) -> np.ndarray:
            nonlocal carry
            actions, carry = self._play(player)(style, carry, observation, first, time)
            return np.asarray(actions)

        return act

    def _replies(self, player: Player | None, rival: Any, seed: int) -> Any:
        """Returns the `hosted.Reply` of `player` in the style `rival`, if there are opponents."""

    def _probe_in(
        self, environments: HostedEnvironments, steps: int = world.PROBE_STEPS
    ) -> Transitions:
        act = self._acting(RandomPlayer(self._actions, self.is_masked), None, 1)
        environments.against(self._replies(None, None, world.PROBE))
        environments.reset(dict(enumerate(world.seeds(1, world.PROBE))))
        return environments.rollout(lambda *args: (None, act(*args)), steps)


def spaces_of(environment: Any) -> tuple[Any, Any]:
    """The spaces of an environment's observations and actions: in a game, of one player's."""
    if hasattr(environment, "player_actions"):
        return environment.player_observations, environment.player_actions
    return environment.observation_space, environment.action_space


def _may_change_rewards(wrappers: Sequence[Any]) -> bool:
    """Whether any wrapper class has a `step` that is not known to pass rewards on unchanged."""
    gymnasium = import_extra("gymnasium", "rl")
    names = "TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "FrameStackObservation"
    harmless = [getattr(gymnasium.wrappers, name).step for name in names]
    harmless += [gymnasium.ObservationWrapper.step, gymnasium.ActionWrapper.step]
    return any(wrapper.step not in harmless for wrapper in wrappers)


def _is_the_command() -> bool:
    program = Path(sys.argv[0])
    return program.name == "haiku-models" or program.parent.name == "haiku_models"


def _seconds_of_a_step(environment: HostedEnvironments, record: Record) -> float:
    began = time.perf_counter()
    environment.replay([record])
    return (time.perf_counter() - began) / len(record.checksums)
