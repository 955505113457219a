"""The rules that the agents' recipes share: defaults by the environment and by the budget."""

import functools
import math
import re
from collections.abc import Callable
from pathlib import Path

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from haiku_models import findings
from haiku_models.config import base, loading, resolve, rules
from haiku_models.config.rules import BUDGET_KEY, Draft
from haiku_models.errors import UsageError
from haiku_models.hardware import backends
from haiku_models.rl import episode_counts
from haiku_models.rl.traits import Traits, traits_of
from haiku_models.training.stored_run import StoredRun

logger = findings.logger(__name__)

_ATARI_NAME = re.compile(r"(gymnasium:)?(ALE/.*|ale_py:.*|.*NoFrameskip-v.)")
_ATARI = {
    "env.atari": True,
    "env.max_steps": 27_000,  # half an hour of play
    "normalize_rewards": False,  # The rewards are clipped.
    "test_episodes": 16,
}
_KEYS_OF_THE_WEIGHTS = (
    "model.hidden_sizes",
    "model.activation",
    "model.norm",
    "model.unit_weights",
    "sac.atoms",
    "normalize_observations",
    "normalize_rewards",
)

_TURNS = {
    "env.earlier_opponents": 0.3,
    "env.random_replies": 0.15,
    "discount": 1.0,
    "normalize_rewards": False,
}
_LEAST_WIDE_BUDGET = 10_000_000

LONG_REPLAY_BUDGET = 300_000
_LEAST_CAPACITY = 100_000  # also for a short run, which may be made longer
_MOST_CAPACITY = 1_000_000
_MOST_NUMBERS_IN_REPLAY = 2**30
_LEAST_START = 1000
_MOST_START = 50_000


Choose = Callable[[Draft, Traits], object]


def finish(config: ConfigDict, choose: Choose) -> ConfigDict:
    """Ends an agent's recipe, which is to `choose` its defaults by its environment."""
    config[BUDGET_KEY] = placeholder(int)
    return rules.finish(config, _for_atari, functools.partial(_complete, choose))


def budget(draft: Draft, usual: int) -> int:
    """Suggests the `usual` length, and returns the budget that the other defaults are chosen for.

    The budget is the length, in environment steps, with which the run began. A length in
    `training_steps` depends on those defaults itself, so the budget is then the usual length.
    """
    if draft["env.steps"] is not None and "env.steps" not in draft.suggested:
        draft.suggest({"env.steps": usual})
    steps = max(draft.config[BUDGET_KEY] or draft["env.steps"] or usual, 1)
    draft.config[BUDGET_KEY] = steps
    return steps


def lengthen_for_accelerator(draft: Draft, task: Traits) -> None:
    """Suggests the budget of thousands of environments, where they would be stepped at once."""
    if _is_stepped_on_accelerator(draft, task):
        budget(draft, 20_000_000 if task.is_toy else 50_000_000)


def widen_for_accelerator(draft: Draft, task: Traits) -> bool:
    """Suggests thousands of environments, if `suits_thousands`. Returns whether they were taken."""
    steps = draft.config[BUDGET_KEY]
    count = power_of_two(steps / (200 * 32), 1024, 4096)
    sizes = {"batch_size": count, "rollout_length": 32, "minibatch_size": 2 * count}
    return suits_thousands(draft, task) and draft.suggest_together(sizes)


def suits_thousands(draft: Draft, task: Traits) -> bool:
    """Whether an accelerator steps the environments, and the budget is enough for thousands."""
    return draft.config[BUDGET_KEY] >= _LEAST_WIDE_BUDGET and _is_stepped_on_accelerator(
        draft, task
    )


def has_memory(draft: Draft) -> bool:
    """Whether the agent's torso is recurrent."""
    return draft["model"].get("memory") in ("gru", "transformer_xl")


def power_of_two(value: float, least: int, most: int) -> int:
    """Returns the largest power of two that is not above `value`, within bounds."""
    return 2 ** int(math.log2(min(max(value, least), most)))


def scaled_rate(rate: float, tuned_for: int, steps: int, least: float, most: float) -> float:
    """Scales a learning rate to another budget by the square root, and rounds it to two digits."""
    return float(f"{min(max(rate * math.sqrt(tuned_for / steps), least), most):.2g}")


def for_replay(draft: Draft, task: Traits, steps: int) -> None:
    """Suggests the buffer's capacity, when learning starts, and that acting overlaps learning."""
    room = min(_MOST_NUMBERS_IN_REPLAY // max(task.numbers, 1), _MOST_CAPACITY)
    capacity = max(min(steps, room), _LEAST_CAPACITY)
    start = min(max(steps // 100, _LEAST_START), _MOST_START)
    draft.suggest({"replay.capacity": capacity, "replay.start": start})
    if not task.is_compiled:
        draft.suggest({"env.overlap": True})


def soft_actor_config(experiment_name: str) -> ConfigDict:
    """Returns the start of a recipe, with the values that SAC and CrossQ have in common."""
    config = base.control_config(experiment_name, "Pendulum-v1")
    config.log_train_data_interval = 20.0
    settings = config.experiment_kwargs.config
    settings.env.steps = 100_000
    settings.model.activation = "relu"
    settings.model.hidden_sizes = (128, 128)
    settings.batch_size = 4
    settings.rollout_length = 8
    settings.minibatch_size = 128
    settings.optimizer.learning_rate = 1e-3
    settings.optimizer.final_fraction = 0.1
    settings.replay = ConfigDict({"capacity": 100_000, "start": 1000, "updates": 32})
    return config


def for_soft_actor(draft: Draft, task: Traits) -> int:
    """Suggests what SAC and CrossQ have in common, and returns the budget."""
    steps = budget(draft, 20_000 if task.is_toy else 100_000)
    for_replay(draft, task, steps)
    rate = scaled_rate(1e-3, 100_000, steps, 3e-4, 2e-3)
    draft.suggest({"optimizer.learning_rate": 3e-4 if task.has_pixels else rate})
    is_long = steps >= LONG_REPLAY_BUDGET
    width = 64 if task.is_toy else 256 if is_long else 128
    draft.suggest({"model.hidden_sizes": (width, width)})
    if is_long:
        draft.suggest_together({"batch_size": 4, "minibatch_size": 256})
    return steps


def _is_stepped_on_accelerator(draft: Draft, task: Traits) -> bool:
    """Large pictures and a memory's sequences keep an accelerator busy with few environments."""
    is_light = not task.has_pixels and not has_memory(draft)
    return task.is_compiled and is_light and backends.is_accelerated()


def _for_atari(draft: Draft) -> None:
    """Gives a game its usual preprocessing and length, unless it shows its RAM or skips frames."""
    arguments = draft["env.kwargs"]
    is_raw = arguments.get("obs_type") == "ram" or arguments.get("frameskip", 1) != 1
    if _ATARI_NAME.fullmatch(draft["env.name"]) and not is_raw:
        draft.suggest(_ATARI)
        if draft["env.steps"] is not None:
            draft.suggest({"env.steps": 10_000_000})


def _complete(choose: Choose, draft: Draft) -> None:
    task = _traits_if_known(draft)
    if task is None:
        return
    choose(draft, task)
    if task.takes_turns:
        draft.suggest(_TURNS)
    if task.players > 1:
        _fit_players(draft, task.players)
        # Values that look far past a short time limit rest on states that are never seen.
        draft.suggest({"discount": min(draft["discount"], max(1 - 2.5 / task.time_limit, 0.8))})
    if task.has_goals:  # Without a goal, values fall to the floor within an episode's length.
        draft.suggest({"discount": min(draft["discount"], max(1 - 1 / task.time_limit, 0.9))})
    if task.is_off_scale:  # The recipes leave pictures as they are.
        draft.suggest({"normalize_observations": True})
    if draft["init_from"]:
        fit_earlier_run(draft)
    # `check_config` refuses other values.
    if min(draft[key] for key in ("batch_size", "rollout_length", "validation_episodes")) > 0:
        episode_counts.suggest(draft, task, draft.config[BUDGET_KEY])


def _traits_if_known(draft: Draft) -> Traits | None:
    """Returns None if the environment cannot be made yet: a user's experiment may register it."""
    experiment = draft.config.experiment
    if not experiment or experiment.startswith("haiku_models."):
        return traits_of(draft["env"])
    loading.load_class(experiment)
    try:
        return traits_of(draft["env"])
    except UsageError:
        logger.warning("env.name cannot be made yet, so no defaults are chosen by it.")
        return None


def _fit_players(draft: Draft, players: int) -> None:
    """Rounds the rows up to two or more whole games. A row keeps its share of a minibatch."""
    rows = max(draft["batch_size"], 1)
    share = power_of_two(draft["minibatch_size"] / rows, 1, 2**20)
    draft.suggest({"batch_size": players * max(math.ceil(rows / players), min(rows, 2))})
    draft.suggest({"minibatch_size": share * draft["batch_size"]})


def fit_earlier_run(draft: Draft) -> None:
    """Suggests the networks and normalisers of the `init_from` run, which its weights need.

    After a run on a log alone, an agent with replay keeps that log, and explores little.
    """
    try:
        earlier = resolve.short_keys(StoredRun(draft["init_from"]).config)
    except UsageError as error:
        raise UsageError(f"init_from: {error}") from error
    if earlier.get("model.name") == draft["model.name"] and "env.name" in earlier:
        draft.suggest({key: earlier.get(key) for key in _KEYS_OF_THE_WEIGHTS})
    if "offline.caution" in earlier and "replay" in draft.settings:
        draft.suggest({"dqn.exploration_fraction": 0.0})
        if draft.is_free("data.path") and Path(earlier["data.path"]).expanduser().exists():
            draft.suggest({key: earlier[key] for key in earlier if key.startswith("data.")})
