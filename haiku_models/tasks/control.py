"""What every experiment on an environment shares: its state, evaluation, `predict` and `sample`.

A step is one rollout of every environment, and the learning from it. `batch_size` is the number of
environments: they are the rows that the devices share.
"""

import abc
import functools
import hashlib
import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
import optax
import pandas as pd

from haiku_models.config import sources
from haiku_models.errors import UsageError, counted, require
from haiku_models.nets import registry
from haiku_models.rl import replay
from haiku_models.rl.actions import Actions
from haiku_models.rl.agent import Agent
from haiku_models.rl.approximators import Approximator
from haiku_models.rl.envs import drawing
from haiku_models.rl.envs.env_spec import EnvSpec
from haiku_models.rl.envs.episodes import RandomPlayer
from haiku_models.rl.envs.hosted_world import HostedWorld
from haiku_models.rl.envs.spaces import Observation
from haiku_models.rl.envs.world import TEST, VALIDATION, World
from haiku_models.rl.learner import AgentLearner
from haiku_models.rl.model import Model
from haiku_models.runs import files, trees
from haiku_models.runs.metrics import mean_metrics
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks import observations
from haiku_models.tasks.environment import Environment
from haiku_models.tasks.policy import TrainedPolicy
from haiku_models.training import optimizers, transfer
from haiku_models.training.experiment import Experiment
from haiku_models.training.learner import Learner
from haiku_models.training.selection import Checkpoint, Selection
from haiku_models.training.state import PyTree, Weights
from haiku_models.training.task import Exportable, SampleRequest, Task

logger = logging.getLogger(__name__)

_LEAST_ENVIRONMENTS_PER_DEVICE = 256

_KIND = "environments"


class ControlExperiment(Experiment):
    """An agent in the environment that `config.env` names. A subclass says which, on what nets."""

    AGENT: ClassVar[type[Agent]]
    TIES_GO_TO_LATER = True  # The first policy to reach a perfect score is the least sure of it.
    CONVOLVES: ClassVar[bool] = False
    """Whether the torso may convolve pictures unasked. It holds for one `approximators` only, since
    another may want the pictures themselves."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "approximators" in vars(cls) and "CONVOLVES" not in vars(cls):
            cls.CONVOLVES = False

    def make_task(self) -> Task:
        return Control(self)

    def make_learner(self) -> Learner:
        return AgentLearner(self)

    def make_optax_optimizer(
        self, learning_rate: Any, hyper: optimizers.Hyper
    ) -> optax.GradientTransformation:
        """As `GradientExperiment.make_optax_optimizer`."""
        return optimizers.from_config(self.config.optimizer, learning_rate, hyper)

    @abc.abstractmethod
    def approximators(self, features: Any, actions: Any) -> Mapping[str, Approximator]:
        """Returns the agent's approximators by role, over these two Gymnasium spaces."""

    def check_actions(self, actions: Actions) -> None:
        """Refuses an action space that the algorithm cannot handle."""

    def network(self, name: str, num_outputs: int, output_gain: float = 1.0) -> Any:
        """Builds the config's model under a name of its own. Call it inside a Haiku function."""
        return self.agent_model.network(name, num_outputs, output_gain, self.reading.convolved)


class Control(Task):
    """The environment that `config.env` names, with the experiment's agent in it."""

    RESUMES_AS_FITTED = True

    # Settings.

    def check_config(self) -> None:
        config = self.config
        require(
            config.epochs is None, "epochs", "None: give env.steps, or ppo.epochs", config.epochs
        )
        require(config.ema_decay is None, "ema_decay", "None for an agent", config.ema_decay)
        registry.check_fits(config.model.name, "rl", "control")
        self.agent_model.check(self.experiment.AGENT)
        self.environment.check_config()
        self.experiment.precision.require_full("an agent")
        require(0 <= config.discount <= 1, "discount", "0 to 1", config.discount)
        self.experiment.require_positive("rollout_length", "validation_episodes", "test_episodes")
        self.experiment.require_positive("minibatch_size", "env.steps", "env.max_steps")
        if config.minibatch_size % config.batch_size:
            raise UsageError(
                f"minibatch_size: expected a multiple of batch_size, {config.batch_size}, as each "
                f"environment gives an equal share; got {config.minibatch_size}."
            )
        rollout = self.step_unit()[1]
        if self.experiment.AGENT.TAKES_MEMORY and rollout % config.minibatch_size:
            raise UsageError(
                "minibatch_size: expected a divisor of the rollout, batch_size times "
                f"rollout_length, which is {rollout:,}; got {config.minibatch_size:,}."
            )

    def step_unit(self) -> tuple[str, int]:
        return "env_steps", self.config.batch_size * self.config.rollout_length

    def least_rows_per_device(self) -> int:
        return _LEAST_ENVIRONMENTS_PER_DEVICE

    def default_steps(self) -> int:
        steps = self.config.env.steps
        return super().default_steps() if steps is None else math.ceil(steps / self.step_unit()[1])

    # The environment and the agent.

    @functools.cached_property
    def environment(self) -> Environment:
        """The config's `env`."""
        return Environment(self.experiment, self.agent_model)

    @property
    def world(self) -> World:
        """The environment, made."""
        return self.environment.world

    @property
    def reading(self) -> EnvSpec:
        """How the run reads it."""
        return self.environment.reading

    @functools.cached_property
    def agent_model(self) -> Model:
        """The config's `model`."""
        return Model(self.config.model)

    @functools.cached_property
    def agent(self) -> Agent:
        """The algorithm."""
        experiment = self.experiment
        actions = self.reading.actions(experiment.AGENT)
        experiment.check_actions(actions)
        with experiment.precision.scope():
            observed = self.reading.observations()
            try:
                torso = self.agent_model.torso(observed)
                functions = experiment.approximators(torso.output_space, actions.own_space)
            except (TypeError, ValueError) as error:
                raise UsageError(f"{self.config.env.name}: {error}") from error
            make_optimizer = experiment.make_optax_optimizer
            return experiment.AGENT(
                self.config, observed, actions, functions, make_optimizer, torso
            )

    def training_data(self) -> None:
        agent = self.agent
        world = self.world  # A stored run's agent has not needed it, and a trace cannot make it.
        # Traced once, so that it is refused before anything is written.
        with self.experiment.precision.scope():
            jax.eval_shape(lambda: world.init(jax.random.key(0), agent))
            memory = jax.eval_shape(agent.memory)
        if not self.experiment.devices.is_planned:
            replay.require_room(memory, self.config.seeds)
        logger.info(
            "%s: %s, stepped %s, for %s a step. Actions: %s%s.%s",
            self.config.env.name,
            counted(self.config.batch_size, "environment"),
            "on the host" if isinstance(self.world, HostedWorld) else "in the compiled program",
            counted(self.step_unit()[1], "environment step"),
            agent.actions.space,
            ", masked" if self.reading.is_masked else "",
            agent.observations.describe_pictures(),
        )

    def check_new_run(self) -> None:
        with self.experiment.precision.scope():
            self.world.check()

    def data_fingerprint(self) -> dict[str, str]:
        start = self.start.fingerprint if self.start else {}
        file = self.environment.source.file
        if file is None:
            return start
        content = [
            self.environment.source.name.rpartition(":")[2],
            sorted(sources.hashes_from([file]).items()),
        ]
        return {"env.name": hashlib.sha256(json.dumps(content).encode()).hexdigest()} | start

    def preprocessing(self) -> Any:
        file = self.environment.source.file
        name = self.environment.source.name
        return {
            "kind": _KIND,
            "environment": name if file is None else f"{file}:{name.rpartition(':')[2]}",
            **self.reading.to_json(),
            "columns": observations.column_names(self.agent.observation_space, limit=1000),
        }

    def close(self) -> None:
        self.environment.close()

    # Learning.

    @functools.cached_property
    def start(self) -> transfer.Start | None:
        """The run that this one starts from."""
        return transfer.of_experiment(self.experiment, _KIND)

    def initial_weights(self) -> Weights | None:
        return self.start and self.start.weights

    def check_model(self) -> None:
        if self.start:
            self.start.require_fit(self.experiment.weight_shapes())

    def batch_source(self) -> Callable[[int], PyTree] | None:
        hosted = self.world
        if not isinstance(hosted, HostedWorld):
            return None
        experiment = self.experiment
        return lambda step: hosted.collect(
            self.agent, self._newest_weights, experiment.seeds, step, experiment.hyperparameters()
        )

    def snapshot_source(self) -> trees.Nested:
        return self.environment.snapshot()

    def restore_source(self, snapshot: Mapping[str, Any]) -> None:
        if isinstance(self.world, HostedWorld):
            with self.experiment.precision.scope():
                self.world.restore(snapshot, self._newest_weights)

    # Judging and using a policy.

    def validate(self, weights: Weights) -> Mapping[str, float]:
        return self.environment.score(self.agent, weights, VALIDATION)

    def test(self, best: Checkpoint) -> Mapping[str, float]:
        return self.environment.score(self.agent, best.weights, TEST)

    def test_on(
        self, best_checkpoints: Sequence[Checkpoint], path: str
    ) -> Sequence[Mapping[str, float]]:
        raise UsageError(
            f"{path}: an agent is evaluated in an environment, and on no file. Leave INPUT out, or "
            "name another environment with --config.env.name."
        )

    def test_final(self, weights: Callable[[], Weights]) -> Mapping[str, float]:
        return {"final_return": self.test(Checkpoint(0, weights(), {}))["return"]}

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        player = RandomPlayer(self.agent.actions, self.reading.is_masked)
        return {"random": mean_metrics("test", [self.environment.score(player, None, TEST)])}

    def actions(self, weights: Weights, observation: Observation) -> jax.Array:
        """Maps an observation [B, ...] to the environment's actions, with no memory."""
        return self.agent.play(weights, None, observation, None)[0]

    def policy(self, best_checkpoints: Sequence[Checkpoint]) -> TrainedPolicy:
        """Returns the best seed's policy, from one observation as the environment gives it."""
        self.experiment.require_stored_preprocessing()
        return TrainedPolicy(
            self.agent, self._best_seed(best_checkpoints), self.experiment.precision.scope
        )

    def predict(
        self, best_checkpoints: Sequence[Checkpoint], path: str, keep: Sequence[str]
    ) -> Predictions:
        policy = self.policy(best_checkpoints)
        with self.experiment.precision.scope():
            return policy.predict(observations.read(path, self.agent, keep), self._map_rows)

    def predict_arrays(self, best_checkpoints: Sequence[Checkpoint], inputs: PyTree) -> PyTree:
        policy = self.policy(best_checkpoints)
        with self.experiment.precision.scope():
            rows = observations.in_memory(inputs, self.agent)
            return rows and pd.DataFrame(policy.predict(rows, self._map_rows))

    def input_columns(self) -> Sequence[Sequence[str]]:
        return [observations.column_names(self.agent.observation_space)]

    def exportable(self, best_checkpoints: Sequence[Checkpoint]) -> Exportable:
        return self.policy(best_checkpoints).exportable()

    def locate_code(self, find_file: Callable[[str], str]) -> None:
        self.environment.source = self.environment.source.found_by(find_file)

    def sample(self, best_checkpoints: Sequence[Checkpoint], request: SampleRequest) -> str:
        for flag, value in request.text.items():
            raise UsageError(f"--{flag}={value}: is for language models. This run is an agent's.")
        path = files.output_path("--output", request.output or "episode.gif", ".gif")
        self.locate_code(request.find_file)
        with self.experiment.precision.scope(), files.replacing_bytes(path) as file:
            frames = self.world.episode(self.policy(best_checkpoints).act, request.seed)
            rewards = drawing.write_gif(file, frames)
        return (
            f"Wrote {path}: {counted(len(rewards), 'step')}, with a return of {sum(rewards):.6g}."
        )

    def _newest_weights(self) -> Weights:
        each = self.experiment.program.shared(self.experiment.weights)
        return jax.tree.map(lambda *leaves: np.stack(leaves), *each)

    def _map_rows(self, weights: Weights, observation: Observation) -> PyTree:
        return self.experiment.map_examples(self.actions, weights, observation)

    def _best_seed(self, best_checkpoints: Sequence[Checkpoint]) -> Weights:
        """The mean of two good policies need not be a good one, so one is chosen, by validation."""
        has_metric = self.config.best_model_eval_metric
        selection = self.experiment.selection if has_metric else Selection("return", True, None)
        return selection.best_seed(best_checkpoints).weights
