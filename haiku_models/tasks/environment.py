"""The environment that a run's `env` keys name: making it, and playing episodes in it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from haiku_models import findings
from haiku_models.config import sources
from haiku_models.errors import UsageError, check_choice, counted, listing, require, require_secret
from haiku_models.rl import hindsight
from haiku_models.rl.agent import Agent, Style
from haiku_models.rl.envs import env_spec, simulators, spaces, user_files
from haiku_models.rl.envs.compiled_world import CompiledWorld, compile_environment
from haiku_models.rl.envs.env_spec import EnvSpec
from haiku_models.rl.envs.episodes import Episodes, Player
from haiku_models.rl.envs.hosted_world import HostedWorld
from haiku_models.rl.envs.sources import Source, listed
from haiku_models.rl.envs.world import TEST, World
from haiku_models.rl.model import Model
from haiku_models.runs import identity
from haiku_models.training.precision import Precision

logger = findings.logger(__name__)

LONGEST_EPISODE = 10_000
MAX_INFO_KEYS = 10
_STEPS_TO_FIND_OUTPUTS = 256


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
    for key in ("earlier_opponents", "random_replies", "hindsight"):
        share = config.env.get(key)
        require(share is None or 0 <= share <= 1, f"env.{key}", "0 to 1", share)
    keys = _info_keys(config)
    require(len(keys) <= MAX_INFO_KEYS, "env.log_info", f"up to {MAX_INFO_KEYS} keys", keys)


class Environment:
    """A run's environment, which is made on first use. Predicting never makes it.

    Args:
      config: the experiment's.
      model: the agent's networks.
      agent: the algorithm.
      stored: the run's preprocessing.json, if the run has begun.
      earlier: the preprocessing.json of the run that `init_from` names, if any.
      is_finished: whether the run is opened to be used, and not to be trained.

    Attributes:
      find_code: if set, any file or module in the environment's name goes through this first.
      longest_episode: the steps after which evaluation cuts an episode.
    """

    def __init__(
        self,
        config: ConfigDict,
        model: Model,
        agent: type[Agent],
        stored: Mapping[str, Any] | None,
        earlier: Mapping[str, Any] | None,
        is_finished: bool,
    ) -> None:
        self._config = config
        self.find_code: Callable[[str], str] | None = None
        self._model = model
        self._agent = agent
        self._stored = stored
        self._earlier = earlier
        self._is_finished = is_finished
        self._scope = Precision.from_config(config).scope
        self._info_keys = _info_keys(config)
        self._code_hash: str | None = None
        self.longest_episode = config.env.max_steps or LONGEST_EPISODE

    @functools.cached_property
    def source(self) -> Source:
        """What the environment is made from. A finished run uses the path in preprocessing.json."""
        stored = self._stored if self._is_finished and self._stored else {}
        source = Source.from_config(self._config.env)
        for name, value in source.kwargs.items():
            require_secret(f"env.kwargs.{name}", value)
        source = dataclasses.replace(source, name=stored.get("environment", source.name))
        return source.found_by(self.find_code) if self.find_code else source

    @functools.cached_property
    def world(self) -> World:
        """The copies of the environment, in the compiled program or on the host."""
        name = self.source.name
        with self._scope():
            opened = self._open_world()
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
        world = self.world
        with self._scope():
            stacks = env_spec.find_stacks(world)
            setting = self._config.env.get("hindsight")
            share = env_spec.find_hindsight(world, self._agent, setting, self.source.name)
        spec = self.new_spec(world.observation_space, world.action_space, world.is_masked, stacks)
        return dataclasses.replace(spec, state_size=world.state_size, hindsight=share)

    def new_spec(self, space: Any, action_space: Any, is_masked: bool, stacks: Any) -> EnvSpec:
        """Returns a new run's spec, for these spaces and stacked frames."""
        channels = self._config.env.get("channels")
        axes, convolved = self._model.pictures(space, stacks, channels)
        spec = EnvSpec(space, action_space, is_masked, axes, stacks, convolved)
        return spec.for_weights_of(EnvSpec.from_json(self._earlier)) if self._earlier else spec

    def goals(self, spec: EnvSpec) -> hindsight.Goals | None:
        """What replay relabels, if anything. Only training asks the environment for its rule."""
        parts = hindsight.goal_parts(spec.observation_space)
        if not (parts and spec.hindsight):
            return None
        shape = spec.observation_space["desired_goal"].shape

        def outcome(*goals: Any) -> Any:
            rule = self.world.goal_outcome()
            if rule is None:
                raise UsageError(f"env.name: the run needs {self.source.name}'s compute_reward.")
            # Replay gives a large goal as a flat frame, [N, 1, F].
            return rule(*(goal.reshape(len(goal), *shape) for goal in goals))

        return hindsight.Goals(*parts, outcome, spec.hindsight)

    def play(
        self,
        player: Player,
        style: Style | None,
        stream: int,
        count: int,
        rival: Style | None = None,
    ) -> Episodes:
        """Plays `count` of the validation or the test episodes. `World.play` explains `rival`."""
        with self._scope():
            episodes = self.world.play(player, style, stream, count, self.longest_episode, rival)
        if self.spec.wrapped_rewards and stream != TEST:
            return episodes._replace(returns=episodes.wrapped_returns)
        return episodes

    def metrics(self, episodes: Episodes) -> dict[str, float]:
        """Returns the means over some episodes."""
        metrics = episodes.metrics(self._info_keys)
        if self.world.changes_rewards:
            metrics["wrapped_return"] = float(np.mean(episodes.wrapped_returns))
        if self.world.takes_turns:
            metrics["won"] = float(np.mean(episodes.returns > 0))
            metrics["lost"] = float(np.mean(episodes.returns < 0))
        return metrics

    def test(self, player: Player, style: Style | None) -> dict[str, float]:
        """Plays the test episodes, and returns their metrics."""
        episodes = self.play(player, style, TEST, self._config.test_episodes)
        metrics = self.metrics(episodes)
        if style is None:
            return metrics
        if not episodes.ended.all():
            logger.warning(
                "%s had not ended after %d steps, and were cut there. env.max_steps sets a limit.",
                counted(int((~episodes.ended).sum()), "test episode"),
                self.longest_episode,
            )
        lacking = [repr(key) for key in self._info_keys if f"info/{key}" not in metrics]
        if lacking:
            logger.warning("env.log_info: no test episode's info had %s.", listing(lacking))
        return metrics

    def fingerprints(self) -> dict[str, str]:
        """Hashes the user's code and data behind the environment, by their keys in an identity."""

        def exercise() -> None:
            with self._scope():
                opened.probe_rollout(_STEPS_TO_FIND_OUTPUTS)

        opened = self.world
        source = self.source
        data = user_files.data_hashes(source.kwargs, exercise)
        hashes = {identity.inside(f"env.kwargs.{name}"): digest for name, digest in data.items()}
        if source.file is not None:
            hashes["env.name"] = sources.hash_of(source.file, source.name.rpartition(":")[2])
        elif self._code_hash:
            hashes[identity.inside("env.name")] = self._code_hash
        return hashes

    def close(self) -> None:
        """Ends any processes."""
        if "world" in vars(self):
            self.world.close()

    def _open_world(self) -> World:
        """Makes one copy of the environment, whose kind decides the world's."""
        source = self.source
        made = source.make()
        is_compiled = isinstance(made, tuple)
        example = made[0] if is_compiled else made
        self._code_hash = user_files.code_hash(
            source.name, source.module, simulators.inside(example)
        )
        if is_compiled:
            compiled = compile_environment(source, made, self._info_keys)
            return CompiledWorld(compiled, self._config.batch_size)
        try:
            if hasattr(made, "player_actions"):
                from haiku_models.rl.envs import game_world  # needs the pettingzoo extra

                return game_world.open_world(source, made, self._config, self._info_keys)
            return HostedWorld(source, made, self._config, self._info_keys)
        finally:
            source.close(made)


def _info_keys(config: ConfigDict) -> list[str]:
    return listed(config.env.get("log_info"))


def _require_same_spaces(stored: EnvSpec, opened: World, name: str) -> None:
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
