"""The environment that a run's `env` keys name: making it, and playing episodes in it."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import monotonic
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from haiku_models.config import kwargs
from haiku_models.errors import UsageError, check_choice, counted, listing, require, require_secret
from haiku_models.rl.agent import Agent
from haiku_models.rl.envs import env_spec, spaces, world
from haiku_models.rl.envs.compiled import CompiledEnvironment
from haiku_models.rl.envs.compiled_world import CompiledWorld
from haiku_models.rl.envs.env_spec import EnvSpec
from haiku_models.rl.envs.episodes import Player
from haiku_models.rl.envs.hosted_world import HostedWorld
from haiku_models.rl.envs.sources import Source
from haiku_models.rl.model import Model
from haiku_models.training.precision import Precision
from haiku_models.training.state import Weights

logger = logging.getLogger(__name__)

LONGEST_EPISODE = 10_000
MAX_INFO_KEYS = 10
_MOST_SHARE = 0.15
_LEAST_SECONDS = 120.0


def check_config(config: ConfigDict, agent: type[Agent]) -> None:
    """Refuses impossible `env` keys."""
    check_choice("env.channels", config.env.get("channels") or "last", ("first", "last"))
    workers = config.env.get("workers")
    require(workers is None or workers > 0, "env.workers", "1 or more, or None", workers)
    if config.env.get("overlap") and not agent.IS_OFF_POLICY:
        raise UsageError(
            f"env.overlap: {agent.__name__} has to learn from what its newest weights did. "
            "Set it to False, or use an agent with replay."
        )
    keys = _info_keys(config)
    require(len(keys) <= MAX_INFO_KEYS, "env.log_info", f"up to {MAX_INFO_KEYS} keys", keys)


class Environment:
    """A run's environment. Nothing is made until it is needed, and predicting never needs it.

    Args:
      config: the experiment's.
      model: the agent's networks.
      agent: the algorithm.
      convolves: `ControlExperiment.CONVOLVES`.
      stored: the run's preprocessing.json, if the run has begun.
      earlier: the preprocessing.json of the run that `init_from` names, if any.
      is_finished: whether the run is opened to be used, and not to be trained.

    Attributes:
      find_code: if set, any file or module in the environment's name goes through this first.
    """

    def __init__(
        self,
        config: ConfigDict,
        model: Model,
        agent: type[Agent],
        convolves: bool,
        stored: Mapping[str, Any] | None,
        earlier: Mapping[str, Any] | None,
        is_finished: bool,
    ) -> None:
        self._config = config
        self.find_code: Callable[[str], str] | None = None
        self._model = model
        self._agent = agent
        self._convolves = convolves
        self._stored = stored
        self._earlier = earlier
        self._is_finished = is_finished
        self._scope = Precision.from_config(config).scope
        self._info_keys = _info_keys(config)
        self._clock = ValidationClock()

    @functools.cached_property
    def source(self) -> Source:
        """What the environment is made from. A finished run uses the path in preprocessing.json."""
        env = self._config.env
        stored = self._stored if self._is_finished and self._stored else {}
        arguments = kwargs.exact(env)
        for name, value in arguments.items():
            require_secret(f"env.kwargs.{name}", value)
        name = stored.get("environment", env.name)
        source = Source(name, arguments, env.max_steps, bool(env.get("atari")))
        return source.found_by(self.find_code) if self.find_code else source

    @functools.cached_property
    def world(self) -> world.World:
        """The copies of the environment, in the compiled program or on the host."""
        name = self.source.name
        with self._scope():
            opened = _open_world(self.source, self._config, self._info_keys)
            if self._stored:
                _require_same_spaces(self.spec, opened, name)
                is_masked = self.spec.is_masked
            else:
                setting = self._config.env.get("masks")
                is_masked = env_spec.find_masks(opened, self._agent, setting, name)
            if is_masked:
                opened.mask_actions()
        return opened

    @functools.cached_property
    def spec(self) -> EnvSpec:
        """The spaces and their layout. A stored run has these without making the environment."""
        if self._stored:
            return EnvSpec.from_json(self._stored)
        space = self.world.observation_space
        with self._scope():
            stacks = env_spec.find_stacks(self.world)
        channels = self._config.env.get("channels")
        axes, convolved = self._model.pictures(space, stacks, channels, self._convolves)
        spec = EnvSpec(
            space, self.world.action_space, self.world.is_masked, axes, stacks, convolved
        )
        return spec.for_weights_of(EnvSpec.from_json(self._earlier)) if self._earlier else spec

    def score(
        self, player: Player, weights: Weights | None, stream: int, *, is_timed: bool = False
    ) -> dict[str, float]:
        """Plays the validation or the test episodes, and returns their metrics."""
        config = self._config
        is_test = stream == world.TEST
        count = config.test_episodes if is_test else config.validation_episodes
        limit = config.env.max_steps or LONGEST_EPISODE
        timing = self._clock.timing() if is_timed else contextlib.nullcontext()
        with self._scope(), timing:
            episodes = self.world.play(player, weights, stream, count, limit)
        if self.spec.wrapped_rewards and not is_test:
            episodes = episodes._replace(returns=episodes.wrapped_returns)
        metrics = episodes.metrics(self._info_keys)
        if self.world.changes_rewards:
            metrics["wrapped_return"] = float(np.mean(episodes.wrapped_returns))
        if not is_test or weights is None:
            return metrics
        if not episodes.ended.all():
            logger.warning(
                "%s had not ended after %d steps, and were cut there. env.max_steps sets a limit.",
                counted(int((~episodes.ended).sum()), "test episode"),
                limit,
            )
        lacking = [repr(key) for key in self._info_keys if f"info/{key}" not in metrics]
        if lacking:
            logger.warning("env.log_info: no test episode's info had %s.", listing(lacking))
        return metrics

    def close(self) -> None:
        """Ends any processes."""
        if "world" in vars(self):
            self.world.close()


def _info_keys(config: ConfigDict) -> list[str]:
    keys = (key.strip() for key in (config.env.get("log_info") or "").split(","))
    return list(dict.fromkeys(filter(None, keys)))


def _open_world(source: Source, config: ConfigDict, info_keys: Sequence[str]) -> world.World:
    """Makes the environment, and finds out which kind it is."""
    made = source.make()
    if isinstance(made, tuple):
        environment, params = made
        compiled = CompiledEnvironment(environment, params, source.max_steps, info_keys)
        return CompiledWorld(compiled, config.batch_size)
    with contextlib.closing(made):
        return HostedWorld(source, made, config, info_keys)


def _require_same_spaces(stored: EnvSpec, opened: world.World, name: str) -> None:
    """A stored policy may be evaluated in another environment, whose bounds may differ."""
    has_same_actions = spaces.to_json(stored.action_space) == spaces.to_json(opened.action_space)
    is_alike = env_spec.is_alike(stored.observation_space, opened.observation_space)
    if not (has_same_actions and is_alike):
        raise UsageError(
            f"env.name: the policy maps {stored.observation_space} to {stored.action_space}, but "
            f"{name} has {opened.observation_space} and {opened.action_space}. Choose an "
            "environment with the same spaces."
        )
    if not stored.wrapped_rewards and isinstance(opened, HostedWorld):
        opened.require_no_statistics()


class ValidationClock:
    """Warns, once, if validation takes much of a run. The first, which compiles, is not counted."""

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
        logger.warning(
            "Validation is taking %.0f%% of this run's time. To spend less, stop the run and go on "
            "with a larger --config.validation_interval.",
            100 * self._spent / elapsed,
        )
