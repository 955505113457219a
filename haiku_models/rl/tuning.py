"""What the agents' recipes share in choosing their defaults: the budget, and validation's part."""

import functools
import logging
import math
import re
from collections.abc import Callable

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from haiku_models.config import loading, resolve, rules
from haiku_models.config.rules import Draft
from haiku_models.errors import UsageError
from haiku_models.rl.envs import traits
from haiku_models.rl.envs.traits import Traits
from haiku_models.training.stored_run import StoredRun

logger = logging.getLogger(__name__)

Choose = Callable[[Draft, Traits], object]

_BUDGET = "defaults_budget"
_ATARI_NAME = re.compile(r"(gymnasium:)?(ALE/.*|ale_py:.*|.*NoFrameskip-v.)")
_ATARI = {
    "env.atari": True,
    "env.max_steps": 27_000,  # half an hour of play
    "normalize_rewards": False,  # They are clipped.
    "test_episodes": 16,
}
_KEYS_OF_THE_WEIGHTS = (
    *("model.hidden_sizes", "model.activation", "model.norm"),
    *("normalize_observations", "normalize_rewards"),
)

_LEAST_CAPACITY = 100_000  # also for a short run, which may be made longer
_MOST_CAPACITY = 1_000_000
_MOST_NUMBERS_IN_REPLAY = 2**30
_LEAST_START = 1000
_MOST_START = 50_000

_VALIDATION_SHARE = 0.07
_ROWS_WORTH_A_STEP = 32  # Replaying so many transitions takes as long as a step of MuJoCo, or more.
_COMPILED_STEPS_WORTH_ONE = 10
_USUAL_VALIDATIONS = 10
_MOST_VALIDATIONS = 50
_LEAST_EPISODES = 3
_MOST_EPISODES = 32


def finish(config: ConfigDict, choose: Choose) -> ConfigDict:
    """Ends an agent's recipe, which is to `choose` its defaults by its environment."""
    config[_BUDGET] = placeholder(int)
    return rules.finish(config, _for_atari, functools.partial(_complete, choose))


def budget(draft: Draft, usual: int) -> int:
    """Makes the run's length the `usual` one unless it is given, and returns what to choose by.

    That is the length in environment steps with which the run began. One that is given as
    `training_steps` depends on the choices itself, so they are those of the usual length.
    """
    if draft["env.steps"] is not None:
        draft.suggest({"env.steps": usual})
    steps = draft.config[_BUDGET] or draft["env.steps"] or usual
    draft.config[_BUDGET] = max(steps, 1)
    return max(steps, 1)


def has_memory(draft: Draft) -> bool:
    """Whether the agent is to have one."""
    return draft["model"].get("memory") in ("gru", "transformer_xl")


def power_of_two(value: float, least: int, most: int) -> int:
    """The largest that is not above `value`, but within bounds."""
    return 2 ** int(math.log2(min(max(value, least), most)))


def slower(rate: float, tuned_for: int, steps: int, least: float, most: float) -> float:
    """Moves a rate from one budget to another, by the square root, and keeps two digits of it."""
    return float(f"{min(max(rate * math.sqrt(tuned_for / steps), least), most):.2g}")


def for_replay(draft: Draft, task: Traits, steps: int) -> None:
    """Suggests how much is remembered, when learning starts, and that acting overlaps it."""
    room = min(_MOST_NUMBERS_IN_REPLAY // max(task.numbers, 1), _MOST_CAPACITY)
    capacity = max(min(steps, room), _LEAST_CAPACITY)
    start = min(max(steps // 100, _LEAST_START), _MOST_START)
    draft.suggest({"replay.capacity": capacity, "replay.start": start})
    if not task.is_compiled:
        draft.suggest({"env.overlap": True})


def for_soft_actor(draft: Draft, task: Traits) -> int:
    """Suggests what SAC and CrossQ have in common, and returns the budget."""
    steps = budget(draft, 20_000 if task.is_toy else 100_000)
    for_replay(draft, task, steps)
    rate = slower(1e-3, 100_000, steps, 3e-4, 2e-3)
    draft.suggest({"optimizer.learning_rate": 3e-4 if task.has_pixels else rate})
    is_long = steps >= 300_000
    width = 64 if task.is_toy else 256 if is_long else 128
    draft.suggest({"model.hidden_sizes": (width, width)})
    if is_long:
        draft.suggest_together({"batch_size": 4, "minibatch_size": 256})
    return steps


def _for_atari(draft: Draft) -> None:
    """Gives a game its usual preprocessing and length, unless it shows its RAM or skips frames."""
    arguments = draft["env.kwargs"]
    is_raw = arguments.get("obs_type") == "ram" or arguments.get("frameskip", 1) != 1
    if _ATARI_NAME.fullmatch(draft["env.name"]) and not is_raw:
        draft.suggest(_ATARI)
        if draft["env.steps"] is not None:
            draft.suggest({"env.steps": 10_000_000})


def _complete(choose: Choose, draft: Draft) -> None:
    task = _traits(draft)
    if task is None:
        return
    choose(draft, task)
    if draft["init_from"]:
        _fit_earlier_run(draft)
    if min(draft[key] for key in ("batch_size", "rollout_length", "validation_episodes")) > 0:
        _fit_validation(draft, task)  # Other values are refused later, with the rest.


def _traits(draft: Draft) -> Traits | None:
    """A user's experiment may register the environment, or make it possible only later."""
    experiment = draft.config.experiment
    if not experiment or experiment.startswith("haiku_models."):
        return traits.of(draft["env"])
    loading.load_class(experiment)
    try:
        return traits.of(draft["env"])
    except UsageError:
        logger.warning("env.name cannot be made yet, so no defaults are chosen by it.")
        return None


def _fit_earlier_run(draft: Draft) -> None:
    """Its weights fit only its own networks and normalisers, whatever this budget would have."""
    try:
        earlier = resolve.short_keys(StoredRun(draft["init_from"]).config)
    except UsageError as error:
        raise UsageError(f"init_from: {error}") from error
    if earlier.get("model.name") == draft["model.name"] and "env.name" in earlier:
        draft.suggest({key: earlier.get(key) for key in _KEYS_OF_THE_WEIGHTS})


def _fit_validation(draft: Draft, task: Traits) -> None:
    """Keeps it within a tenth of the run's time, even if every episode lasts to its limit.

    It goes by counts and not by the clock, so that the same weights are chosen on any machine.
    """
    rollout = draft["batch_size"] * draft["rollout_length"]
    replay = draft.settings.get("replay")
    rows = replay.updates * draft["minibatch_size"] / rollout if replay else 0
    worth = (1 + rows / _ROWS_WORTH_A_STEP) * (_COMPILED_STEPS_WORTH_ONE if task.is_compiled else 1)
    episodes_a_step = _VALIDATION_SHARE * worth / task.time_limit
    if not task.is_compiled:  # Compiled episodes are played at once, so fewer would save little.
        each = int(episodes_a_step * draft.config[_BUDGET] / _USUAL_VALIDATIONS)
        draft.suggest({"validation_episodes": min(max(each, _LEAST_EPISODES), _MOST_EPISODES)})
    steps = draft["training_steps"] or math.ceil((draft["env.steps"] or 0) / rollout)
    steps = max(steps, draft["optimizer.decay_steps"] or 0)  # A part validates as the whole would.
    count = int(episodes_a_step * steps * rollout / draft["validation_episodes"])
    interval = math.ceil(steps / min(max(count, 1), _MOST_VALIDATIONS))
    draft.suggest({"validation_interval": max(interval, 1)})
