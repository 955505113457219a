"""Learning from a log alone. An environment, if there is one, only scores the policy.

A step is `replay.updates` gradient steps. `batch_size` is the number of rows that the devices
share, each of which gets an equal part of a minibatch.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from haiku_models import findings
from haiku_models.errors import UsageError, counted, require
from haiku_models.rl.agent import Style
from haiku_models.rl.envs import containers
from haiku_models.rl.envs.env_spec import EnvSpec
from haiku_models.rl.envs.masks import mask_parts
from haiku_models.rl.offline import LogLearner
from haiku_models.runs.metrics import mean_metrics
from haiku_models.tasks.agent_task import AgentTask
from haiku_models.tasks.logs import reading
from haiku_models.tasks.logs.draws import Draws
from haiku_models.tasks.logs.log import Log
from haiku_models.training.batches import TrainingSet
from haiku_models.training.program import Program
from haiku_models.training.selection import Checkpoint, Checkpoints
from haiku_models.training.state import Weights
from haiku_models.training.task import SampleRequest

logger = findings.logger(__name__)

_MOST_HELD_OUT = 10_000
_CLONING_SHARE = 0.25  # of the run's steps
_LEAST_CLONING_RATE = 1e-3


class Offline(AgentTask):
    """An `OfflineAgent` learns from the log at `data.path`, and is scored in `env.name`."""

    _HELD_OUT_SHARE = 0.0

    def check_config(self) -> None:
        config = self.config
        expected = "a Minari folder, or a table of transitions"
        require(bool(config.data.path), "data.path", expected, config.data.path)
        expected = "None, as no environment is stepped: give training_steps"
        require(config.env.steps is None, "env.steps", expected, config.env.steps)
        super().check_config()

    def step_unit(self) -> None:
        return None

    def load_training_set(self) -> TrainingSet:
        logger.info("%s. Actions: %s.", self.describe_log(), self.spec.action_space)
        return TrainingSet(source=self._draws)

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        tested = self.environment.test(self.agent, Style(self._cloned()))
        return {"cloning": mean_metrics("test", [tested]), **super().baselines()}

    @functools.cached_property
    def _draws(self) -> Draws:
        count = len(self.log.rewards)
        if count < 2:
            raise UsageError(f"data.path: has {counted(count, 'transition')}; expected many.")
        return self.draws(None, min(math.ceil(self._HELD_OUT_SHARE * count), _MOST_HELD_OUT))

    def _cloned(self) -> Weights:
        """Behaviour cloning: the first seed's networks, trained only to imitate."""
        logger.info("Cloning the log's behaviour, as a baseline.")
        hyper = self._algorithm.hyperparameters()
        steps = math.ceil(_CLONING_SHARE * hyper["decay_steps"])
        rate = max(self.config.optimizer.learning_rate, _LEAST_CLONING_RATE)
        hyper = {**hyper, "learning_rate": rate, "decay_steps": steps}
        learner = LogLearner(self.agent, lambda: hyper, clones=True)
        seeds = range(self.config.random_seed, self.config.random_seed + 1)
        rows, devices = self.config.batch_size, self.runner.mapper.devices
        with self.precision.scope():
            program = Program(learner.init, learner.update, None, seeds, rows, devices)
            program.initialize()
            program.set_hyperparameters(hyper)
            for step in range(steps):
                program.run(step, step + 1, 1, (None, self._draws.logged(step, seeds)))
                jax.block_until_ready(program.carry)  # Or every batch would wait in memory.
            return program.shared(learner.weights)[0]


class OfflineWithoutEnvironment(Offline):
    """With no `env.name`, the log gives the spaces, and its last transitions validate."""

    _HELD_OUT_SHARE = 0.05

    @functools.cached_property
    def spec(self) -> EnvSpec:
        if self.stored:
            return self.environment.spec
        observed, actions = self.log.spaces
        is_masked = self.log.masks is not None or bool(mask_parts(observed))
        is_masked &= self._algorithm.agent.TAKES_HEADS and self.config.env.masks is not False
        stacks = [None for _ in containers.parts(observed)]
        return self.environment.new_spec(observed, actions, is_masked, stacks)

    @functools.cached_property
    def log(self) -> Log:
        if self.stored:
            return super().log
        opened = reading.open_log(self.config.data)
        with self.precision.scope():
            return opened.read(opened.spaces)

    def load_training_set(self) -> TrainingSet:
        logger.warning(
            "There is no environment to test the policy in, so its return is unknown, and the "
            "last weights are kept. Give env.name if you have one."
        )
        return super().load_training_set()

    def check_new_run(self) -> None:
        pass

    def fingerprints(self) -> dict[str, str]:
        return self.log_fingerprint()

    def validate(self, weights: Weights) -> Mapping[str, float]:
        held_out = self._draws.transitions(np.arange(self._draws.size, len(self.log.rewards)))
        with self.precision.scope():
            chosen = self.map_rows(Style(weights), held_out.observation)
        gaps = self.agent.actions.from_environment(chosen) - held_out.action
        errors = gaps != 0 if self.agent.actions.discrete else gaps**2
        return {"action_error": float(errors.mean()), "count": len(errors)}

    def calibration(self, weights: Weights, refits: Any = ()) -> None:
        return None

    def test(self, best: Checkpoint) -> Mapping[str, float]:
        if self.is_finished:
            raise _no_environment("evaluate")
        return {}

    def final_metrics(self, test_last: Callable[[], Mapping[str, float]]) -> Mapping[str, float]:
        return {}

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        validated = self.validate(self._cloned())
        return {"cloning": mean_metrics("validation", [validated])} | self.log_baseline()

    def sample(self, best_checkpoints: Checkpoints, request: SampleRequest) -> str:
        raise _no_environment("sample")

    def record(self, best_checkpoints: Checkpoints, output: str, steps: int, seed: int) -> str:
        raise _no_environment("record")


def _no_environment(command: str) -> UsageError:
    return UsageError(f"{command}: the run has no environment. Give --config.env.name.")
