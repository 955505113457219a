"""Where an agent's experience comes from, in training and in evaluation: one class for each place.

Axes: S seeds, B environments, T steps of a rollout.
"""

import abc
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from haiku_models.rl import drawing
from haiku_models.rl.actions import Actions
from haiku_models.rl.agent import ENVIRONMENT, Agent, row_keys
from haiku_models.rl.compiled import CompiledEnvironment
from haiku_models.rl.hosted import HostedEnvironments
from haiku_models.rl.sources import Source
from haiku_models.rl.transitions import Transitions
from haiku_models.training.state import Context, PyTree, Weights

Episodes = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Each episode's return, its length, and whether it came to an end."""

# Streams of seeds. Those of evaluation are the same for every run, and never those of training.
VALIDATION, TEST, _TRAINING = range(3)
_EVALUATION_SEED = 2**31  # beyond every random_seed


class World(abc.ABC):
    """An environment, as an experiment needs it."""

    observation_space: Any
    actions: Actions

    def init(self, key: jax.Array) -> PyTree:
        """Returns what the training state holds of each environment."""
        return None

    @abc.abstractmethod
    def experience(
        self, agent: Agent, weights: Weights, held: PyTree, batch: PyTree, ctx: Context
    ) -> tuple[PyTree, Transitions]:
        """Inside `update`, returns what is now `held` and this step's rollout."""

    @abc.abstractmethod
    def play(self, agent: Agent, weights: Weights, stream: int, count: int, limit: int) -> Episodes:
        """Plays `count` greedy episodes of up to `limit` steps, on environments of their own."""

    @abc.abstractmethod
    def episode(self, policy: drawing.Policy, seed: int) -> drawing.Frames:
        """Plays and draws one episode."""

    def close(self) -> None:  # noqa: B027 - most have nothing to close
        """Ends any processes."""


def open_world(source: Source, config: ConfigDict) -> World:
    """Makes the environment, and finds out which kind it is."""
    made = source.make()
    if isinstance(made, tuple):
        environment, params = made
        return CompiledWorld(
            CompiledEnvironment(environment, params, source.max_steps), config.batch_size
        )
    with made:
        return HostedWorld(source, made.observation_space, made.action_space, config)


class CompiledWorld(World):
    """Environments that are part of the training state, and are stepped in its program."""

    def __init__(self, environment: CompiledEnvironment, count: int) -> None:
        self._environment = environment
        self._count = count
        self.observation_space = environment.observation_space
        self.actions = environment.actions
        self._play = jax.jit(self._episodes, static_argnums=(0, 3, 4))

    def init(self, key: jax.Array) -> PyTree:
        return jax.vmap(self._environment.reset)(jax.random.split(key, self._count))

    def experience(
        self, agent: Agent, weights: Weights, held: PyTree, batch: None, ctx: Context
    ) -> tuple[PyTree, Transitions]:
        act = functools.partial(agent.act, weights)
        keys = row_keys(ctx, ENVIRONMENT)
        return self._environment.rollout(act, held, agent.rollout_noise(ctx), keys)

    def play(self, agent: Agent, weights: Weights, stream: int, count: int, limit: int) -> Episodes:
        return jax.device_get(self._play(agent, weights, stream, count, limit))

    def episode(self, policy: drawing.Policy, seed: int) -> drawing.Frames:
        return drawing.compiled_episode(self._environment, policy, seed)

    def _episodes(self, agent: Agent, weights: Weights, stream: int, count: int, limit: int) -> Any:
        key = jax.random.fold_in(jax.random.key(np.uint32(_EVALUATION_SEED)), stream)
        return self._environment.play(functools.partial(agent.greedy, weights), key, count, limit)


class HostedWorld(World):
    """Gymnasium environments, whose rollouts reach the program as its batches."""

    def __init__(
        self, source: Source, observation_space: Any, action_space: Any, config: ConfigDict
    ) -> None:
        self._source = source
        self._config = config
        self.observation_space = observation_space
        self.actions = Actions(action_space)
        self._environments: dict[str, HostedEnvironments] = {}
        self._next_step: int | None = None
        self._evaluating = threading.Lock()  # An evaluator's thread shares them with the trainer.
        self._noise = jax.jit(self._seeds_noise, static_argnums=0)
        self._act = jax.jit(self._seeds_actions, static_argnums=0)
        self._greedy = jax.jit(
            lambda agent, *given: self.actions.for_environment(agent.greedy(*given)),
            static_argnums=0,
        )

    def collect(
        self,
        agent: Agent,
        weights: Sequence[Weights],
        seeds: Sequence[int],
        step: int,
        hyper: Mapping[str, float],
    ) -> Transitions:
        """Returns a step's rollouts [S, B, T, ...]. After a break, every episode starts anew."""
        shape = len(seeds), self._config.batch_size
        environments = self._get("training", shape[0] * shape[1])
        if step != self._next_step:
            environments.reset(
                [n for seed in seeds for n in _seeds(shape[1], _TRAINING, seed, step)]
            )
        self._next_step = step + 1
        stacked = jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *weights))
        numbers = {name: value for name, value in hyper.items() if not callable(value)}
        noise = self._noise(agent, np.array(seeds, np.uint32), step, numbers)

        def act(observation: PyTree, index: int) -> Any:
            return jax.device_get(self._act(agent, stacked, observation, noise, index))

        seen = environments.rollout(act, self._config.rollout_length)
        return jax.tree.map(lambda array: array.reshape(*shape, *array.shape[1:]), seen)

    def experience(
        self, agent: Agent, weights: Weights, held: None, batch: Transitions, ctx: Context
    ) -> tuple[None, Transitions]:
        return None, batch

    def play(self, agent: Agent, weights: Weights, stream: int, count: int, limit: int) -> Episodes:
        policy: Callable[[PyTree], Any] = functools.partial(
            self._greedy, agent, jax.device_put(weights)
        )
        with self._evaluating:
            environments = self._get("evaluation", self._config.batch_size)
            return environments.play(policy, _seeds(count, stream, _EVALUATION_SEED), limit)

    def episode(self, policy: drawing.Policy, seed: int) -> drawing.Frames:
        return drawing.hosted_episode(self._source, policy, seed)

    def close(self) -> None:
        while self._environments:
            self._environments.popitem()[1].close()
        self._next_step = None

    def _get(self, purpose: str, count: int) -> HostedEnvironments:
        if purpose not in self._environments:
            apart = self._config.env.subprocesses
            self._environments[purpose] = HostedEnvironments(self._source, count, apart)
        return self._environments[purpose]

    def _seeds_noise(
        self, agent: Agent, seeds: jax.Array, step: jax.Array, hyper: PyTree
    ) -> PyTree:
        rows = jnp.arange(self._config.batch_size)

        def one(seed: jax.Array) -> PyTree:
            key = jax.random.fold_in(
                jax.random.fold_in(jax.random.key(seed), _EVALUATION_SEED - 1), step
            )
            return agent.rollout_noise(Context(step, key, rows, hyper))

        return jax.vmap(one)(seeds)

    def _seeds_actions(
        self, agent: Agent, weights: Weights, observation: PyTree, noise: PyTree, index: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Maps observations [S * B, ...] to the agent's actions and the environments'."""
        size = self._config.batch_size
        by_seed = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), observation)
        now = jax.tree.map(lambda array: array[:, :, index], noise)
        actions = jax.vmap(agent.act)(weights, by_seed, now)
        actions = actions.reshape(-1, *actions.shape[2:])
        return actions, self.actions.for_environment(actions)


def _seeds(count: int, *entropy: int) -> list[int]:
    return (np.random.SeedSequence(entropy).generate_state(count) >> 1).tolist()
