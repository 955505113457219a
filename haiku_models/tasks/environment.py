"""The environment that a run's `env` keys name: opened, read as the run reads it, and played in."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from time import monotonic
from typing import Any

import numpy as np

from haiku_models.config import kwargs
from haiku_models.errors import UsageError, check_choice, counted, listing, require
from haiku_models.rl.envs import env_spec, spaces, world
from haiku_models.rl.envs.acting import Scope
from haiku_models.rl.envs.compiled import CompiledEnvironment
from haiku_models.rl.envs.compiled_world import CompiledWorld
from haiku_models.rl.envs.env_spec import EnvSpec
from haiku_models.rl.envs.episodes import Player
from haiku_models.rl.envs.hosted_world import HostedWorld
from haiku_models.rl.envs.sources import Source
from haiku_models.rl.model import Model
from haiku_models.runs import trees
from haiku_models.training.state import Weights

logger = logging.getLogger(__name__)

LONGEST_EPISODE = 10_000
MAX_INFO_KEYS = 10


_MOST_SHARE = 0.15
_LEAST_SECONDS = 120.0


class Environment:
    """That of a `ControlExperiment`, whose networks are `model`. Nothing is made until needed."""

    def __init__(self, experiment: Any, model: Model) -> None:
        self._experiment = experiment
        self._config = experiment.config
        self._model = model
        self._clock = ValidationClock()

    def check_config(self) -> None:
        """Refuses impossible settings."""
        check_choice("env.channels", self._config.env.get("channels") or "last", ("first", "last"))
        workers = self._config.env.get("workers")
        require(workers is None or workers > 0, "env.workers", "1 or more, or None", workers)
        agent = self._experiment.AGENT
        if self._config.env.get("overlap") and not agent.IS_OFF_POLICY:
            raise UsageError(
                f"env.overlap: {agent.__name__} has to learn from what its newest weights did. "
                "Set it to False, or use an agent with replay."
            )
        keys = self.info_keys
        require(len(keys) <= MAX_INFO_KEYS, "env.log_info", f"up to {MAX_INFO_KEYS} keys", keys)

    @functools.cached_property
    def source(self) -> Source:
        """The config's environment. A finished run knows better where its file is."""
        env = self._config.env
        stored = self._experiment.stored_preprocessing if self._experiment.is_finished else None
        name = (stored or {}).get("environment", env.name)
        return Source(name, kwargs.exact(env), env.max_steps, bool(env.get("atari")))

    @property
    def info_keys(self) -> list[str]:
        """Those of `env.log_info`."""
        keys = (key.strip() for key in (self._config.env.get("log_info") or "").split(","))
        return list(dict.fromkeys(filter(None, keys)))

    @functools.cached_property
    def world(self) -> world.World:
        """The environment, made."""
        stored = self._experiment.stored_preprocessing
        with self._experiment.precision.scope():
            opened = _open_world(
                self.source, self._config, self.info_keys, self._experiment.precision.scope
            )
            if stored:
                _require_same_spaces(self.reading, opened, self.source.name)
            if self.reading.is_masked if stored else self._finds_masks(opened):
                opened.mask_actions()
        return opened

    @functools.cached_property
    def reading(self) -> EnvSpec:
        """How the run reads it. With a stored run's, the agent needs no environment."""
        if self._experiment.stored_preprocessing:
            return EnvSpec.from_json(self._experiment.stored_preprocessing)
        space = self.world.observation_space
        with self._experiment.precision.scope():
            stacks = env_spec.find_stacks(self.world)
        channels = self._config.env.get("channels")
        axes, convolved = self._model.pictures(space, stacks, channels, self._experiment.CONVOLVES)
        found = EnvSpec(
            space, self.world.action_space, self.world.is_masked, axes, stacks, convolved
        )
        start = self._experiment.start
        return found.as_begun_by(EnvSpec.from_json(start.preprocessing)) if start else found

    def score(self, player: Player, weights: Weights | None, stream: int) -> dict[str, float]:
        """Plays the validation or the test episodes, and returns their metrics."""
        config = self._config
        is_test = stream == world.TEST
        count = config.test_episodes if is_test else config.validation_episodes
        limit = config.env.max_steps or LONGEST_EPISODE
        is_timed = not is_test and self._experiment.mode == "train"
        timing = self._clock.timing() if is_timed else contextlib.nullcontext()
        with self._experiment.precision.scope(), timing:
            episodes = self.world.play(player, weights, stream, count, limit)
        if self.reading.revision == 1 and not is_test:  # Its best so far was chosen by these.
            episodes = episodes._replace(returns=episodes.wrapped_returns)
        metrics = episodes.metrics(self.info_keys)
        if self.world.changes_rewards:
            metrics["wrapped_return"] = float(np.mean(episodes.wrapped_returns))
        if not is_test or weights is None:
            return metrics
        if not episodes.ended.all():
            logger.warning(
                "%s had not ended after %d steps, and were cut there. env.max_steps sets a limit.",
                *(counted(int((~episodes.ended).sum()), "test episode"), limit),
            )
        lacking = [repr(key) for key in self.info_keys if f"info/{key}" not in metrics]
        if lacking:
            logger.warning("env.log_info: no test episode's info had %s.", listing(lacking))
        return metrics

    def close(self) -> None:
        """Ends any processes."""
        if "world" in vars(self):
            self.world.close()

    def snapshot(self) -> trees.Nested:
        """Where the training environments stand, if they are on the host."""
        opened = vars(self).get("world")
        return opened.snapshot() if isinstance(opened, HostedWorld) else {}

    def _finds_masks(self, opened: Any) -> bool:
        wanted = self._config.env.get("masks")
        return env_spec.find_masks(opened, self._experiment.AGENT, wanted, self.source.name)


def _open_world(source: Source, config: Any, info_keys: Sequence[str], scope: Scope) -> world.World:
    """Makes the environment, and finds out which kind it is."""
    made = source.make()
    if isinstance(made, tuple):
        environment, params = made
        compiled = CompiledEnvironment(environment, params, source.max_steps, info_keys)
        return CompiledWorld(compiled, config.batch_size)
    with contextlib.closing(made):
        return HostedWorld(source, made, config, info_keys, scope)


def _require_same_spaces(stored: EnvSpec, opened: world.World, name: str) -> None:
    """A stored policy may be evaluated in another environment, whose bounds may differ."""
    has_same_actions = spaces.to_json(stored.action_space) == spaces.to_json(opened.action_space)
    if not (
        has_same_actions and env_spec.is_alike(stored.observation_space, opened.observation_space)
    ):
        raise UsageError(
            f"env.name: the policy maps {stored.observation_space} to {stored.action_space}, but "
            f"{name} has {opened.observation_space} and {opened.action_space}. Choose an "
            "environment with the same spaces."
        )
    if stored.revision >= 2 and isinstance(opened, HostedWorld):
        opened.require_no_statistics()


class ValidationClock:
    """Times validations from the end of the first, which compiles. It warns once at the most."""

    def __init__(self) -> None:
        self._began: float | None = None
        self._spent = 0.0
        self._has_warned = False

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """One validation goes inside."""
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
