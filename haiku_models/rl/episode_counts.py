"""How many episodes an agent's evaluation plays by default, and how often."""

import math

from haiku_models import findings
from haiku_models.config.rules import Draft
from haiku_models.hardware import backends
from haiku_models.rl import traits
from haiku_models.rl.traits import Traits
from haiku_models.rl.transitions import rollout_size

logger = findings.logger(__name__)

_VALIDATION_SHARE = 0.07
_ROWS_WORTH_A_STEP = 32  # Replaying so many transitions takes as long as a step of MuJoCo, or more.
_COMPILED_STEPS_WORTH_ONE = 10
_USUAL_VALIDATIONS = 10
_MOST_VALIDATIONS = 50
_LEAST_EPISODES = 3
_MOST_EPISODES = 32
_SLOW_SHARE = 0.1
_EPISODES_FOR_BOTH_STYLES = 40
_KEYS = ("test_episodes", "validation_episodes", "validation_interval")


def suggest(draft: Draft, task: Traits, budget: int) -> None:
    """Sizes evaluation for a `budget` of environment steps."""
    if is_slow(draft, task):
        fit_to_steps(draft, task, training_steps(draft) * rollout_size(draft))
    else:
        _fit_to_time(draft, task, budget)


def is_slow(draft: Draft, task: Traits) -> bool:
    """Whether the simulator is slow, and some of evaluation's size is left to choose."""
    may_be_slow = not (task.is_compiled or task.takes_turns or task.players > 1)
    return may_be_slow and any(map(draft.is_free, _KEYS)) and traits.is_slow(draft["env"])


def fit_to_steps(draft: Draft, task: Traits, env_steps: int, baselines: int = 1) -> None:
    """Gives all evaluation a tenth of training's `env_steps`, even if episodes reach their limit.

    Validation and the tests get equal shares of that, but one episode at least. The best policy,
    the last one and each of the `baselines` have a test.
    """
    tests = 2 + baselines
    episodes = int(_SLOW_SHARE * env_steps / task.time_limit)
    if episodes < _EPISODES_FOR_BOTH_STYLES:
        draft.suggest({"evaluation_actions": "greedy"})
    styles = 2 if draft["evaluation_actions"] == "best" else 1  # greedy, and sampled too
    share = episodes // (tests + styles)  # The final choice of a style costs as much as a test.
    draft.suggest({"test_episodes": min(max(share, 1), draft["test_episodes"])})
    validated = (episodes - (tests + styles - 1) * share) // styles
    at_once = min(max(validated // _USUAL_VALIDATIONS, 1), _MOST_EPISODES)
    draft.suggest({"validation_episodes": at_once})
    count = min(max(validated // draft["validation_episodes"], 1), _MOST_VALIDATIONS)
    draft.suggest({"validation_interval": max(math.ceil(training_steps(draft) / count), 1)})
    logger.info(
        "The environment is slow, so evaluation is kept short: %d test episodes, and %d in each of "
        "%d validations. test_episodes, validation_episodes and validation_interval ask for more.",
        *(draft["test_episodes"], draft["validation_episodes"], count),
    )


def _fit_to_time(draft: Draft, task: Traits, budget: int) -> None:
    """Gives greedy and sampled play each under a tenth of the time, even in the longest episodes.

    This goes by counts and not by the clock, so that any machine chooses the same best weights.
    """
    replay = draft.settings.get("replay")
    rows = replay.updates * draft["minibatch_size"] / rollout_size(draft) if replay else 0
    is_cheap = task.is_compiled and (not task.is_simulated or backends.is_accelerated())
    step_cost = (1 + rows / _ROWS_WORTH_A_STEP) * (_COMPILED_STEPS_WORTH_ONE if is_cheap else 1)
    episodes_a_step = _VALIDATION_SHARE * step_cost / task.time_limit / task.players
    if task.takes_turns:
        if task.is_compiled:
            draft.suggest({"validation_episodes": 256, "test_episodes": 1000})
    elif not is_cheap:  # Cheap episodes are played at once, so fewer would save little.
        episodes = int(episodes_a_step * budget / _USUAL_VALIDATIONS)
        most = _MOST_EPISODES * min(task.players, 2)
        draft.suggest({"validation_episodes": min(max(episodes, _LEAST_EPISODES), most)})
        if task.is_simulated and not task.is_discrete:  # 100 would cost a quarter of training.
            draft.suggest({"test_episodes": _MOST_EPISODES})
    steps = training_steps(draft)
    count = int(episodes_a_step * steps * rollout_size(draft) / draft["validation_episodes"])
    count = _USUAL_VALIDATIONS if task.takes_turns else count  # A game's length is unknown.
    interval = math.ceil(steps / min(max(count, 1), _MOST_VALIDATIONS))
    draft.suggest({"validation_interval": max(interval, 1)})


def training_steps(draft: Draft) -> int:
    """The length to spread validations over. A part of a run validates as the whole would."""
    steps = draft["training_steps"] or math.ceil((draft["env.steps"] or 0) / rollout_size(draft))
    return max(steps, draft["optimizer.decay_steps"] or 0)
