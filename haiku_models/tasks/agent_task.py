"""The task of an agent: its environment and any log, and how its policy is judged and used.

A step is one rollout of every environment, and the learning from that. `batch_size` is the number
of environments, which are the rows that the devices share.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from haiku_models import findings
from haiku_models.errors import UsageError, check_choice, counted, require, require_positive
from haiku_models.nets import registry
from haiku_models.rl import buffers
from haiku_models.rl.actions import Actions
from haiku_models.rl.agent import Agent, Style
from haiku_models.rl.approximators import Approximator
from haiku_models.rl.envs import drawing
from haiku_models.rl.envs.env_spec import EnvSpec
from haiku_models.rl.envs.episodes import RandomPlayer
from haiku_models.rl.envs.spaces import Observation
from haiku_models.rl.model import Model
from haiku_models.rl.replay import ReplayAgent, has_log
from haiku_models.rl.transitions import rollout_size
from haiku_models.runs import files
from haiku_models.runs.metrics import mean_metrics
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks import environment, exported_policy, observations
from haiku_models.tasks.environment import Environment
from haiku_models.tasks.judge import CHOICES, Judge
from haiku_models.tasks.logs import reading, recording
from haiku_models.tasks.logs.draws import Draws
from haiku_models.tasks.logs.log import Log, Spaces
from haiku_models.tasks.policy import TrainedPolicy
from haiku_models.training import optimizers
from haiku_models.training.batches import Interaction, TrainingSet
from haiku_models.training.selection import Checkpoint, Checkpoints, Selection
from haiku_models.training.servable import Servable, Serving
from haiku_models.training.state import PyTree, Weights
from haiku_models.training.task import Exportable, Runner, SampleRequest, Task

logger = findings.logger(__name__)

_LEAST_ENVIRONMENTS_PER_DEVICE = 256


class Algorithm(NamedTuple):
    """What a `ControlExperiment` chooses. That class documents each field."""

    agent: type[Agent]
    actions: str | None
    convolves: bool
    approximators: Callable[[Any, Any], Mapping[str, Approximator]]
    make_optimizer: optimizers.Factory
    hyperparameters: Callable[[], Mapping[str, Any]]


class AgentTask(Task):
    """The environment that `config.env` names, with an algorithm's agent in it."""

    REQUIRED_HOOKS = ()
    RESUMES_AS_FITTED = True
    kind = "environments"

    def __init__(self, runner: Runner, algorithm: Algorithm) -> None:
        super().__init__(runner)
        self._algorithm = algorithm
        self.model = Model(self.config.model, algorithm.convolves)

    # Settings.

    def check_config(self) -> None:
        config = self.config
        require(
            config.epochs is None, "epochs", "None: give env.steps, or ppo.epochs", config.epochs
        )
        require(config.ema_decay is None, "ema_decay", "None for an agent", config.ema_decay)
        registry.check_fits(config.model.name, "rl", "control")
        self.model.check(self._algorithm.agent)
        optimizers.check(config.optimizer)
        environment.check_config(config, self._algorithm.agent)
        check_choice("evaluation_actions", config.get("evaluation_actions") or "greedy", CHOICES)
        self.precision.require_full("an agent")
        require(0 <= config.discount <= 1, "discount", "0 to 1", config.discount)
        require_positive(config, "rollout_length", "validation_episodes", "test_episodes")
        require_positive(config, "minibatch_size", "env.steps", "env.max_steps")
        if config.minibatch_size % config.batch_size:
            raise UsageError(
                f"minibatch_size: expected a multiple of batch_size, {config.batch_size}, as each "
                f"environment gives an equal share; got {config.minibatch_size}."
            )
        if has_log(config) and not issubclass(self._algorithm.agent, ReplayAgent):
            raise UsageError(
                f"data.path: {self._algorithm.agent.__name__} cannot learn from a log. Use "
                "rl_offline, or an agent with replay."
            )
        step_size = rollout_size(config)
        if self._algorithm.agent.TAKES_MEMORY and step_size % config.minibatch_size:
            raise UsageError(
                "minibatch_size: expected a divisor of the rollout, batch_size times "
                f"rollout_length, which is {step_size:,}; got {config.minibatch_size:,}."
            )

    def step_unit(self) -> tuple[str, int] | None:
        return "env_steps", rollout_size(self.config)

    def least_rows_per_device(self) -> int:
        return _LEAST_ENVIRONMENTS_PER_DEVICE

    def default_steps(self) -> int:
        if self.config.env.steps is None:
            return super().default_steps()
        return math.ceil(self.config.env.steps / rollout_size(self.config))

    # The environment and the agent.

    @functools.cached_property
    def environment(self) -> Environment:
        """The config's `env`."""
        agent = self._algorithm.agent
        earlier = self.start and self.start.preprocessing
        return Environment(self.config, self.model, agent, self.stored, earlier, self.is_finished)

    @functools.cached_property
    def spec(self) -> EnvSpec:
        """The spaces and their layout."""
        return self.environment.spec

    @functools.cached_property
    def log(self) -> Log:
        """The episodes at `data.path`."""
        spaces = Spaces(self.spec.observation_space, self.spec.action_space)
        with self.precision.scope():
            return reading.open_log(self.config.data).read(spaces)

    @functools.cached_property
    def agent(self) -> Agent:
        """The algorithm, with its networks."""
        algorithm = self._algorithm
        spec = self.spec
        actions = spec.actions(algorithm.agent)
        self._check_actions(actions)
        with self.precision.scope():
            observed = spec.observations()
            try:
                torso = self.model.torso(observed)
                functions = algorithm.approximators(torso.output_space, actions.agent_space)
            except (TypeError, ValueError) as error:
                raise UsageError(f"{self.config.env.name}: {error}") from error
            agent = algorithm.agent(
                self.config, observed, actions, functions, algorithm.make_optimizer, torso
            )
        agent.goals = self.environment.goals(spec)
        return agent

    @functools.cached_property
    def judge(self) -> Judge:
        """Scores weights, and chooses between greedy and sampled actions."""
        return Judge(self.agent, self.environment, self._algorithm.hyperparameters)

    def load_training_set(self) -> TrainingSet:
        agent = self.agent
        world = self.environment.world  # Made here, outside any trace.
        # Traced once, so that a faulty environment is refused before anything is written.
        with self.precision.scope():
            jax.eval_shape(lambda: world.init(jax.random.key(0), agent))
            buffer = jax.eval_shape(agent.memory)
        if not self.runner.mapper.devices.is_planned:
            buffers.require_room(buffer, self.config.seeds)
        source = world.batch_source(agent)
        logger.info(
            "%s: %s, stepped %s, for %s in each training step. Actions: %s%s.%s%s",
            self.config.env.name,
            counted(self.config.batch_size, "player" if world.players > 1 else "environment"),
            "on the host" if source else "in the compiled program",
            counted(rollout_size(self.config), "environment step"),
            agent.actions.space,
            ", masked" if self.spec.is_masked else "",
            agent.observations.describe_pictures(),
            " Goals are relabelled in hindsight." if agent.goals else "",
        )
        if has_log(self.config):
            logger.info("%s, which are replayed too.", self.describe_log())
            return TrainingSet(source=self.draws(source))
        return TrainingSet(source=source)

    def draws(self, rollouts: Interaction | None, held_out: int = 0) -> Draws:
        """The log's batches. `Draws` explains the arguments."""
        assert isinstance(self.agent, ReplayAgent)
        with self.precision.scope():
            return Draws(self.log, self.agent, rollouts, held_out)

    def describe_log(self) -> str:
        """Says how large the log is."""
        transitions = counted(len(self.log.rewards), "transition")
        episodes = counted(len(self.log.lengths), "episode")
        return f"{self.config.data.path}: {transitions} in {episodes}"

    def check_new_run(self) -> None:
        with self.precision.scope():
            self.environment.world.check()

    def fingerprints(self) -> dict[str, str]:
        return self.environment.fingerprints() | self.log_fingerprint()

    def log_fingerprint(self) -> dict[str, str]:
        """Hashes any log."""
        return {"data.path": self.log.digest()} if has_log(self.config) else {}

    def preprocessing(self) -> Any:
        file = self.environment.source.file
        name = self.environment.source.name
        return {
            "kind": self.kind,
            "environment": name if file is None else f"{file}:{name.rpartition(':')[2]}",
            **self.spec.to_json(),
            "columns": observations.column_names(self.agent.observation_space, limit=1000),
        }

    def close(self) -> None:
        if "environment" in vars(self):
            self.environment.close()

    # Judging and using a policy.

    def validate(self, weights: Weights) -> Mapping[str, float]:
        is_timed = self.runner.mode == "train"
        with self.judge.clock.timing() if is_timed else contextlib.nullcontext():
            metrics = self.judge.validate(weights, self.config.validation_episodes)
            return metrics | self.judge.against_earlier(weights)

    def calibration(self, weights: Weights, refits: Any = ()) -> Mapping[str, Any] | None:
        return self.judge.final_choice(weights)

    def test(self, best: Checkpoint) -> Mapping[str, float]:
        return self.judge.test(best)

    def test_on(self, best_checkpoints: Checkpoints, path: str) -> Sequence[Mapping[str, float]]:
        raise UsageError(
            f"{path}: an agent is evaluated in an environment, and on no file. Leave INPUT out, or "
            "name another environment with --config.env.name."
        )

    def final_metrics(self, test_last: Callable[[], Mapping[str, float]]) -> Mapping[str, float]:
        return {"final_return": test_last()["return"]}

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        player = RandomPlayer(self.agent.actions, self.spec.is_masked)
        tested = self.environment.test(player, None)
        return self.log_baseline() | {"random": mean_metrics("test", [tested])}

    def log_baseline(self) -> dict[str, Mapping[str, float]]:
        """The baseline "data": the returns of any log's whole episodes."""
        if not has_log(self.config):
            return {}
        returns = self.log.returns
        metrics = {"return": returns.mean(), "return_std": returns.std(), "count": len(returns)}
        return {"data": mean_metrics("test", [metrics])}

    def policy(self, best_checkpoints: Checkpoints) -> TrainedPolicy:
        """Returns the best seed's policy, from one observation as the environment gives it."""
        style = self._best_style(best_checkpoints)
        return TrainedPolicy(self.agent, style, self.precision.scope, self._play)

    def predict(self, best_checkpoints: Checkpoints, path: str, keep: Sequence[str]) -> Predictions:
        policy = self.policy(best_checkpoints)
        with self.precision.scope():
            return policy.predict(observations.read(path, self.agent, keep), self.map_rows)

    def predict_arrays(self, best_checkpoints: Checkpoints, inputs: PyTree) -> PyTree:
        policy = self.policy(best_checkpoints)
        with self.precision.scope():
            rows = observations.in_memory(inputs, self.agent)
            return rows and pd.DataFrame(policy.predict(rows, self.map_rows))

    def input_columns(self) -> Sequence[Sequence[str]]:
        return [observations.column_names(self.agent.observation_space)]

    def exportable(self, best_checkpoints: Checkpoints) -> Exportable:
        return exported_policy.exportable(self.agent, self._best_style(best_checkpoints))

    def servable(self, best_checkpoints: Checkpoints, serving: Serving) -> Servable:
        return exported_policy.servable(
            self.agent, self._best_style(best_checkpoints), self.map_rows
        )

    def find_code_with(self, find: Callable[[str], str]) -> None:
        self.environment.find_code = find

    def sample(self, best_checkpoints: Checkpoints, request: SampleRequest) -> str:
        for flag, value in request.text.items():
            raise UsageError(f"--{flag}={value}: is for language models. This run is an agent's.")
        path = files.output_path("--output", request.output or "episode.gif", ".gif")
        drawing.use_no_screen()
        seeds = itertools.count(request.seed)

        def new_policy() -> drawing.Policy:
            policy = self.policy(best_checkpoints)
            policy.reset(next(seeds))
            return policy.act

        with self.precision.scope(), files.replacing_bytes(path) as file:
            frames = self.environment.world.episode(new_policy, request.seed)
            rewards = drawing.write_gif(file, frames)
        return (
            f"Wrote {path}: {counted(len(rewards), 'step')}, with a return of {sum(rewards):.6g}."
        )

    def record(self, best_checkpoints: Checkpoints, output: str, steps: int, seed: int) -> str:
        style = self._best_style(best_checkpoints)
        with self.precision.scope():
            return recording.record(self.environment, self.agent, style, output, steps, seed)

    def best_weights(self, best_checkpoints: Checkpoints) -> Weights:
        return self._best_seed(best_checkpoints).weights

    def map_rows(self, style: Any, observation: Observation) -> PyTree:
        """Maps observations [N, ...] to the environment's actions, on the devices."""
        rows = np.arange(len(observation[0]), dtype=np.int32)
        row_actions: Any = self._row_actions
        return self.runner.mapper.map(row_actions, style, (rows, observation))

    @functools.cached_property
    def _play(self) -> Callable[..., Any]:
        return jax.jit(self.agent.play)

    def _best_style(self, best_checkpoints: Checkpoints) -> Style:
        self.require_stored()
        return self.judge.style(self._best_seed(best_checkpoints))

    def _best_seed(self, best_checkpoints: Checkpoints) -> Checkpoint:
        """Validation chooses one seed, as the mean of two good policies need not be good."""
        if self.config.best_model_eval_metric:
            return Selection.from_config(self.config).best_seed(best_checkpoints)
        has_returns = "return" in best_checkpoints[0].metrics  # A log alone gives none.
        return Selection("return" if has_returns else "", True, None).best_seed(best_checkpoints)

    def _check_actions(self, actions: Actions) -> None:
        expected = self._algorithm.actions
        if expected and actions.discrete != (expected == "discrete"):
            others = "rl_dqn, rl_pqn" if actions.discrete else "rl_sac, rl_crossq"
            raise UsageError(
                f"{self._algorithm.agent.__name__} needs {expected} actions, and "
                f"{self.config.env.name} has {actions.space}. Use {others} or rl_ppo."
            )

    def _row_actions(self, style: Style, numbered: tuple[jax.Array, Observation]) -> jax.Array:
        """Maps rows' numbers [B] and observations [B, ...] to actions, with no memory."""
        rows, observation = numbered
        return self.agent.play(style._replace(rows=rows), None, observation, None)[0]
