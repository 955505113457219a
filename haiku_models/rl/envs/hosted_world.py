"""Gymnasium environments, whose rollouts reach the program as its batches.

Axes: S seeds, B environments, T steps of a rollout.
"""

import contextlib
import logging
import multiprocessing
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from haiku_models.data import parallel
from haiku_models.errors import HaikuModelsError, counted
from haiku_models.rl import observations
from haiku_models.rl.actions import Actions
from haiku_models.rl.agent import Agent
from haiku_models.rl.envs import drawing, hosted, world, wrappers
from haiku_models.rl.envs.acting import Actor, Scope
from haiku_models.rl.envs.episodes import Episodes, Player, RandomPlayer
from haiku_models.rl.envs.hosted import HostedEnvironments
from haiku_models.rl.envs.sources import Source
from haiku_models.rl.envs.stepper import MAX_RECORDED_STEPS, Record, StepOptions, Stepper
from haiku_models.rl.envs.workers import Layout
from haiku_models.rl.transitions import Transitions
from haiku_models.runs import trees
from haiku_models.training.state import Context, PyTree, Weights

logger = logging.getLogger(__name__)

_TO_REPEAT = (
    "For that, it must draw from self.np_random after super().reset(seed=seed), and it and its "
    "wrappers must keep nothing from one episode to the next. For running statistics, use "
    "normalize_observations and normalize_rewards."
)


MOST_PROCESSES = 16
LEAST_SECONDS_OF_A_SHARE = 200e-6  # A message there and back takes half of that.
LEAST_SECONDS_OF_A_RUN = 10.0  # A process takes one or two to start.


class HostedWorld(world.World):
    """Copies of `made`, which is an environment from `source`. `scope` is the run's precision."""

    IS_QUICK_TO_PROBE = True  # It has nothing to compile.

    def __init__(
        self, source: Source, made: Any, config: ConfigDict, info_keys: Sequence[str], scope: Scope
    ) -> None:
        self._source = source
        self._config = config
        self._wanted = StepOptions((), info_keys)
        self._wrappers = wrappers.kinds_around(made)
        self.changes_rewards = wrappers.may_change_rewards(self._wrappers)
        self.observation_space = made.observation_space
        self.action_space = made.action_space
        self._actions = Actions(made.action_space, heads=True)
        self._environments: dict[str, HostedEnvironments] = {}
        self._next_step: int | None = None
        self._overlaps = bool(config.env.get("overlap"))
        self._behind: Weights | None = None  # [S, ...], which act next if that overlaps learning
        self._actor = Actor(config.batch_size, scope, self._overlaps)
        self._evaluating = threading.Lock()  # An evaluator's thread shares them with the trainer.
        self._play = jax.jit(lambda player, *given: player.play(*given), static_argnums=0)

    # What it is like.

    def masks(self) -> world.Masks:
        heads = self._actions.heads
        with contextlib.closing(Stepper(self._source, StepOptions(heads))) as stepper:
            stepper.reset(0)
            if stepper.has_given_mask:
                return world.Masks(True, True)
            stepper.step(getattr(self.action_space, "start", np.zeros(self.action_space.shape)))
            return world.Masks(False, stepper.has_given_mask)

    def mask_actions(self) -> None:
        self.is_masked = True
        self._wanted = self._wanted._replace(heads=self._actions.heads)

    def probe_rollout(self) -> Transitions:
        with contextlib.closing(self._make(1)) as environments:
            return self._probe_in(environments)

    def require_no_statistics(self) -> None:
        """Refuses wrappers that keep running statistics."""
        wrappers.require_no_statistics(self._wrappers, self._source.name)

    def check(self) -> None:
        self.require_no_statistics()
        with contextlib.closing(self._make(1)) as environments:
            first, second = (self._probe_in(environments) for _ in range(2))
        outcomes = [jax.tree.leaves(seen._replace(info=None)) for seen in (first, second)]
        if not all(map(np.array_equal, *outcomes)):
            logger.warning(
                "%s does not repeat itself, given the same seed and actions, so this run will not "
                "either, and cannot resume exactly. %s",
                *(self._source.name, _TO_REPEAT),
            )

    # Training.

    def collect(
        self,
        agent: Agent,
        newest: Callable[[], Weights],
        seeds: Sequence[int],
        step: int,
        hyper: Mapping[str, float],
    ) -> Transitions:
        """Returns a step's rollouts [S, B, T, ...]. Out of turn, every episode starts anew.

        `newest` waits for the last step's update, and returns the weights [S, ...]. With
        `env.overlap` the rollout does not wait, but takes those from before that update: always
        those, so that no result depends on which is quicker.
        """
        shape = len(seeds), self._config.batch_size
        environments = self._get("training", shape[0] * shape[1])
        if step != self._next_step:
            each = [n for seed in seeds for n in world.seeds(shape[1], world.TRAINING, seed, step)]
            environments.reset(dict(enumerate(each)))
            self._actor.forget(agent, shape[0])
            self._behind = None
        self._next_step = step + 1
        before = jax.device_get(self._actor.carry)
        act = self._actor.for_rollout(agent, self._behind or newest(), seeds, step, hyper)
        seen = environments.rollout(act, self._config.rollout_length)
        if self._overlaps:
            self._behind = newest()
        seen = jax.tree.map(lambda array: array.reshape(*shape, *array.shape[1:]), seen)
        return seen._replace(carry=before)

    def experience(
        self, agent: Agent, weights: Weights, held: Any, batch: Transitions, ctx: Context
    ) -> tuple[dict[str, PyTree], Transitions]:
        return {}, batch

    def snapshot(self) -> trees.Nested:
        """Returns where the training environments stand, and what the agent remembers of them."""
        if self._next_step is None:
            return {}
        held = {"carry": jax.device_get(self._actor.carry), "behind": self._behind}
        episodes = hosted.to_nested(self._environments["training"].records())
        return trees.to_nested(held) | {"step": self._next_step, "episodes": episodes}

    def restore(self, snapshot: Mapping[str, Any], newest: Callable[[], Weights]) -> None:
        """Brings them back to a `snapshot`, by playing their episodes again."""
        records = hosted.from_nested(snapshot["episodes"])
        failed = self._get("training", len(records)).replay(records)
        self._next_step = int(snapshot["step"])
        self._actor.carry = snapshot.get("carry")
        if "behind" in snapshot:
            self._behind = trees.from_nested(newest(), snapshot["behind"])
        if not failed:
            return
        cause = f"does not repeat itself, given the same seed and actions. {_TO_REPEAT}"
        if not any(records[index].checksums for index in failed):
            cause = f"had episodes of over {MAX_RECORDED_STEPS:,} steps, which are not recorded."
        logger.warning(
            "This run does not resume exactly: %s of %d began anew. %s %s",
            *(counted(len(failed), "episode"), len(records), self._source.name, cause),
        )

    # Judging.

    def play(self, player: Player, weights: Any, stream: int, count: int, limit: int) -> Episodes:
        size = self._config.batch_size
        act = self._acting(player, jax.device_put(weights), size)
        with self._evaluating:
            seeds = world.seeds(count, stream, world.EVALUATION_SEED)
            return self._get("evaluation", size).play(act, seeds, limit)

    def episode(self, policy: drawing.Policy, seed: int) -> drawing.Frames:
        return drawing.hosted_episode(self._source, self._wanted, policy, seed)

    def close(self) -> None:
        while self._environments:
            self._environments.popitem()[1].close()
        self._actor.close()
        self._next_step = None

    def _make(self, count: int, layout: Layout | None = None) -> HostedEnvironments:
        parts = observations.layout(self.observation_space, sum(self._wanted.heads))
        return HostedEnvironments(self._source, self._wanted, parts, count, layout or Layout())

    def _get(self, purpose: str, count: int) -> HostedEnvironments:
        if purpose not in self._environments:
            self._environments[purpose] = self._spread(count)
        return self._environments[purpose]

    def _spread(self, count: int) -> HostedEnvironments:
        env = self._config.env
        if env.subprocesses:
            return self._make(count, Layout(count, apart=True))
        if env.get("workers"):
            return self._make(count, Layout(env.workers))
        is_users = self._source.names_code
        return spread_if_worthwhile(self._make, self._probe_in, count, self._length(), is_users)

    def _length(self) -> int:
        """The run's, in environment steps."""
        config = self._config
        steps = (config.training_steps or 0) * config.batch_size * config.rollout_length
        return (config.env.steps or steps) * config.seeds

    def _acting(self, player: Player, weights: Any, count: int) -> hosted.Act:
        carry = player.initial_carry(count)

        def act(observation: PyTree, first: np.ndarray, time: int) -> np.ndarray:
            nonlocal carry
            actions, carry = self._play(player, weights, carry, observation, first, time)
            return np.asarray(actions)

        return act

    def _probe_in(self, environments: HostedEnvironments) -> Transitions:
        act = self._acting(RandomPlayer(self._actions, self.is_masked), None, 1)
        environments.reset(dict(enumerate(world.seeds(1, world.PROBE))))
        return environments.rollout(lambda *given: (None, act(*given)), world.PROBE_STEPS)


def spread_if_worthwhile(
    make: Callable[[int, Layout], HostedEnvironments],
    probe_rollout: Callable[[HostedEnvironments], Any],
    count: int,
    steps: int,
    is_users: bool,
) -> HostedEnvironments:
    """Returns `count` environments, in as many processes as pay for a run of so many `steps`.

    The choice goes by the clock, which is safe because no result depends on it.

    Another process does not know what the user's script has registered or changed. So others are
    used only if their environments are described as this one's, and repeat a `probe_rollout` of it.
    A script may change an environment that `is_users` at any time, so only the command spreads one.
    """
    most = min(count, parallel.cores(), MOST_PROCESSES)
    if most == 1 or multiprocessing.current_process().daemon:  # which may have no children
        return make(count, Layout())
    with contextlib.closing(make(1, Layout())) as trial:
        probe_rollout(trial)
        (record,) = trial.records()
        (description,) = trial.descriptions()
        seconds = min(_seconds_of_a_step(trial, record) for _ in range(2))
    processes = min(most, int(count * seconds / LEAST_SECONDS_OF_A_SHARE))
    if processes < 2 or steps * seconds < LEAST_SECONDS_OF_A_RUN:
        return make(count, Layout())
    if is_users and not _is_the_command():
        logger.info("env.workers=%d would step the environments side by side.", processes)
        return make(count, Layout())
    with contextlib.suppress(HaikuModelsError), contextlib.ExitStack() as unless_alike:
        spread = make(count, Layout(processes))
        unless_alike.callback(spread.close)
        if set(spread.descriptions()) == {description} and not spread.replay([record] * count):
            unless_alike.pop_all()
            return spread
    logger.info("The environments stay in this process, as in another they were not the same.")
    return make(count, Layout())


def _is_the_command() -> bool:
    program = Path(sys.argv[0])
    return program.name == "haiku-models" or program.parent.name == "haiku_models"


def _seconds_of_a_step(environment: HostedEnvironments, record: Record) -> float:
    began = time.perf_counter()
    environment.replay([record])
    return (time.perf_counter() - began) / len(record.checksums)
