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

from haiku_models.config import kwargs, sources
from haiku_models.errors import UsageError, counted, require
from haiku_models.nets import registry
from haiku_models.rl import drawing, replay, spaces, tidy, world
from haiku_models.rl.actions import Actions
from haiku_models.rl.agent import Agent
from haiku_models.rl.approximators import Approximator
from haiku_models.rl.learner import AgentLearner
from haiku_models.rl.sources import Source
from haiku_models.runs import files
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks import answers, observations
from haiku_models.training import optimizers, transfer
from haiku_models.training.experiment import Experiment
from haiku_models.training.learner import Learner
from haiku_models.training.selection import Best
from haiku_models.training.state import PyTree, Weights
from haiku_models.training.task import Exportable, SampleRequest, Task

logger = logging.getLogger(__name__)

_LEAST_ENVIRONMENTS_PER_DEVICE = 256

LONGEST_EPISODE = 10_000
_KIND = "environments"


class ControlExperiment(Experiment):
    """An agent in the environment that `config.env` names. A subclass says which, on what nets."""

    AGENT: ClassVar[type[Agent]]
    TIES_GO_TO_LATER = True  # The first policy to reach a perfect score is the least sure of it.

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
        info = {"name": name, "num_outputs": num_outputs, "output_gain": output_gain}
        return registry.build(data_info=info, **self.config.model)


class Control(Task):
    """The environment that `config.env` names, with the experiment's agent in it."""

    # Settings.

    def check_config(self) -> None:
        config = self.config
        require(
            config.epochs is None, "epochs", "None: give env.steps, or ppo.epochs", config.epochs
        )
        require(config.ema_decay is None, "ema_decay", "None for an agent", config.ema_decay)
        registry.check_fits(config.model.name, "rl", "control")
        self.experiment.precision.require_full("an agent")
        require(0 <= config.discount <= 1, "discount", "0 to 1", config.discount)
        self.experiment.require_positive("rollout_length", "validation_episodes", "test_episodes")
        self.experiment.require_positive("minibatch_size", "env.steps", "env.max_steps")
        if config.minibatch_size % config.batch_size:
            raise UsageError(
                f"minibatch_size: expected a multiple of batch_size, {config.batch_size}, as each "
                f"environment gives an equal share; got {config.minibatch_size}."
            )

    def step_unit(self) -> tuple[str, int]:
        return "env_steps", self.config.batch_size * self.config.rollout_length

    def least_rows_per_device(self) -> int:
        return _LEAST_ENVIRONMENTS_PER_DEVICE

    def default_steps(self) -> int:
        steps = self.config.env.steps
        return super().default_steps() if steps is None else math.ceil(steps / self.step_unit()[1])

    # The environment.

    @functools.cached_property
    def source(self) -> Source:
        """The config's environment."""
        env = self.config.env
        name = (self.experiment.stored_preprocessing or {}).get("environment", env.name)
        return Source(name, kwargs.exact(env), env.max_steps)

    @functools.cached_property
    def world(self) -> world.World:
        """The environment, made."""
        with self.experiment.precision.scope():
            return world.open_world(self.source, self.config)

    @functools.cached_property
    def agent(self) -> Agent:
        """The algorithm. With a stored run's spaces, it needs no environment."""
        stored = self.experiment.stored_preprocessing
        if stored:
            observed = spaces.from_json(stored["observation_space"])
            actions = Actions(spaces.from_json(stored["action_space"]))
        else:
            observed = self.world.observation_space
            actions = self.world.actions
        self.experiment.check_actions(actions)
        with self.experiment.precision.scope():
            try:
                functions = self.experiment.approximators(
                    spaces.feature_space(observed), actions.own_space
                )
            except (TypeError, ValueError) as error:
                raise UsageError(f"{self.config.env.name}: {error}") from error
            return self.experiment.AGENT(
                self.config, observed, actions, functions, self.experiment.make_optax_optimizer
            )

    def training_data(self) -> None:
        agent = self.agent
        hosted = isinstance(self.world, world.HostedWorld)
        # Traced once, so that it is refused before anything is written.
        with self.experiment.precision.scope():
            jax.eval_shape(lambda: self.world.init(jax.random.key(0)))
            memory = jax.eval_shape(agent.memory)
        if not self.experiment.devices.is_planned:
            replay.require_room(memory, self.config.seeds)
        logger.info(
            "%s: %s, stepped %s, for %s a step. Actions: %s.",
            self.config.env.name,
            counted(self.config.batch_size, "environment"),
            "on the host" if hosted else "in the compiled program",
            counted(self.step_unit()[1], "environment step"),
            agent.actions.space,
        )

    def data_fingerprint(self) -> dict[str, str]:
        start = self.start.fingerprint if self.start else {}
        file = self.source.file
        if file is None:
            return start
        content = [self.source.name.rpartition(":")[2], sorted(sources.hashes_from([file]).items())]
        return {"env.name": hashlib.sha256(json.dumps(content).encode()).hexdigest()} | start

    def preprocessing(self) -> Any:
        file = self.source.file
        name = self.source.name
        return {
            "kind": _KIND,
            "environment": name if file is None else f"{file}:{name.rpartition(':')[2]}",
            "observation_space": spaces.to_json(self.agent.observation_space),
            "action_space": spaces.to_json(self.agent.actions.space),
            "columns": observations.column_names(self.agent.observation_space)[:1000],
        }

    def close(self) -> None:
        if "world" in vars(self):
            self.world.close()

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
        if not isinstance(hosted, world.HostedWorld):
            return None
        return lambda step: hosted.collect(
            self.agent,
            self.experiment.program.shared(self.experiment.weights),
            self.experiment.seeds,
            step,
            self.experiment.hyperparameters(),
        )

    # Judging and using a policy.

    def validate(self, weights: Weights) -> Mapping[str, float]:
        return self._score(weights, world.VALIDATION, self.config.validation_episodes)

    def test(self, best: Best) -> Mapping[str, float]:
        return self._score(best.weights, world.TEST, self.config.test_episodes)

    def test_on(self, bests: Sequence[Best], path: str) -> Sequence[Mapping[str, float]]:
        raise UsageError(
            f"{path}: an agent is evaluated in an environment, and on no file. Leave INPUT out, or "
            "name another environment with --config.env.name."
        )

    def test_final(self, weights: Callable[[], Weights]) -> Mapping[str, float]:
        return {"final_return": self.test(Best(0, weights(), {}))["return"]}

    def actions(self, weights: Weights, observation: spaces.Observation) -> jax.Array:
        """Maps an observation [B, ...], as from `spaces.split`, to the environment's actions."""
        return self.agent.actions.for_environment(self.agent.greedy(weights, observation))

    def policy(self, bests: Sequence[Best]) -> Callable[[Any], Any]:
        """Returns the best seed's policy, from one observation as the environment gives it."""
        act = self._batch_policy(bests)
        space = self.agent.observation_space

        def policy(observation: Any) -> Any:
            with self.experiment.precision.scope():
                try:
                    parts = spaces.split(space, observation)
                except (KeyError, TypeError, ValueError) as error:
                    raise UsageError(
                        f"policy: expected one observation of {space}, got {observation!r:.200}."
                    ) from error
                action = act([part[None] for part in parts])[0]
            return tidy.within_bounds(self.agent.actions.space, action)

        return policy

    def predict(self, bests: Sequence[Best], path: str, keep: Sequence[str]) -> Predictions:
        self.experiment.require_stored_preprocessing()
        with self.experiment.precision.scope():
            rows, observation = observations.read(path, self.agent.observation_space, keep)
        chosen = self.experiment.map_examples(self.actions, _best_seed(bests), observation)
        return answers.of_numbers(rows, observations.action_columns(chosen))

    def input_columns(self) -> Sequence[Sequence[str]]:
        return [observations.column_names(self.agent.observation_space)]

    def exportable(self, bests: Sequence[Best]) -> Exportable:
        self.experiment.require_stored_preprocessing()
        weights = _best_seed(bests)
        space = self.agent.observation_space
        names = ["/".join(map(str, ("observation", *path))) for path, _ in spaces.parts(space)]
        return Exportable(
            lambda *parts: {"prediction": self.actions(weights, list(parts))},
            tuple(spaces.blank(space, 1)),
            {"arguments": names},
        )

    def locate_code(self, find_file: Callable[[str], str]) -> None:
        self.source = self.source.found_by(find_file)

    def sample(self, bests: Sequence[Best], request: SampleRequest) -> str:
        self.experiment.require_stored_preprocessing()
        for flag, value in request.text.items():
            raise UsageError(f"--{flag}={value}: is for language models. This run is an agent's.")
        path = files.output_path("--output", request.output or "episode.gif", ".gif")
        self.locate_code(request.find_file)
        with self.experiment.precision.scope(), files.replacing_bytes(path) as file:
            frames = self.world.episode(self._batch_policy(bests), request.seed)
            rewards = drawing.write_gif(file, frames)
        return (
            f"Wrote {path}: {counted(len(rewards), 'step')}, with a return of {sum(rewards):.6g}."
        )

    def _batch_policy(self, bests: Sequence[Best]) -> drawing.Policy:
        with self.experiment.precision.scope():
            weights = jax.device_put(_best_seed(bests))
            act = jax.jit(self.actions)
        return lambda observation: np.array(act(weights, observation))

    def _require_same_spaces(self) -> None:
        """A stored policy may be evaluated in another environment, whose bounds may differ."""
        if not self.experiment.stored_preprocessing:
            return
        own = self.agent.observation_space, self.agent.actions.space
        given = self.world.observation_space, self.world.actions.space
        columns = [observations.column_names(space) for space in (own[0], given[0])]
        if columns[0] != columns[1] or spaces.to_json(own[1]) != spaces.to_json(given[1]):
            raise UsageError(
                f"env.name: the policy maps {own[0]} to {own[1]}, but {self.source.name} has "
                f"{given[0]} and {given[1]}. Choose an environment with the same spaces."
            )

    def _score(self, weights: Weights, stream: int, count: int) -> dict[str, float]:
        limit = self.config.env.max_steps or LONGEST_EPISODE
        self._require_same_spaces()
        with self.experiment.precision.scope():
            returns, lengths, ended = self.world.play(self.agent, weights, stream, count, limit)
        if stream == world.TEST and not ended.all():
            logger.warning(
                "%s had not ended after %d steps, and were cut there. env.max_steps sets a limit.",
                *(counted(int((~ended).sum()), "test episode"), limit),
            )
        return {
            "return": float(np.mean(returns, dtype=np.float64)),
            "return_std": float(np.std(returns, dtype=np.float64)),
            "episode_length": float(np.mean(lengths)),
            "count": count,
        }


def _best_seed(bests: Sequence[Best]) -> Weights:
    """The mean of two good policies need not be a good one, so one is chosen, by validation."""
    return max(bests, key=lambda best: np.nan_to_num(best.metrics["return"], nan=-np.inf)).weights
