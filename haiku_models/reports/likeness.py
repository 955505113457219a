"""Which settings may be compared: those that were scored on the same task."""

from collections.abc import Sequence
from typing import Any

from haiku_models.reports import settings
from haiku_models.reports.settings import Setting
from haiku_models.runs import identity

_ABOUT_THE_TASK = ("data.", "env.", "training data", "bandit.rewards", "bandit.wheel_delta")
# These change how a model learns or reads its inputs, and not what it is scored on.
_ABOUT_THE_METHOD = """
    env.steps env.overlap env.masks env.channels env.log_info env.workers env.subprocesses
    env.timeout env.ignore env.earlier_opponents env.random_replies env.hindsight
    data.features data.ignore data.categorical data.numeric data.dates data.max_categories
    data.text data.increasing data.decreasing data.known_ahead
    data.target_encoding data.target_transform data.target_limits data.target_bounds
    data.train_size data.size data.crop_fraction data.interpolation data.background
    data.frames data.frame_rate data.stream data.workers data.processes
"""


def by_task(found: Sequence[Setting]) -> list[list[Setting]]:
    """Groups the settings, so that all in a group are scored on the same task."""
    groups: list[list[Setting]] = []
    for setting in found:
        alike = (g for g in groups if all(_have_same_task(setting, other) for other in g))
        if group := next(alike, None):
            group.append(setting)
        else:
            groups.append([setting])
    return groups


def differing_keys(tasks: Sequence[Setting]) -> list[str]:
    """The keys that set some tasks apart, given a setting of each."""
    keys = settings.differing_keys([Setting(_task_keys(task), []) for task in tasks])
    return [key for key in keys if key != "env.kwargs_as_python"]


def _task_keys(setting: Setting) -> dict[str, Any]:
    """Picks the keys that decide what a setting is scored on. An agent's log is no part of that."""
    in_environment = setting.keys.get("env.name")
    prefixes = (*(["env."] if in_environment else _ABOUT_THE_TASK), identity.inside("env."))
    names = {key for key in setting.keys if key.startswith(prefixes)} - {*_ABOUT_THE_METHOD.split()}
    if setting.values("validation/regret"):  # A bandit's regret is a sum over all its choices.
        names |= {"training_steps", "batch_size"}
    return {key: value for key, value in setting.keys.items() if key in names}


def _have_same_task(first: Setting, second: Setting) -> bool:
    """Goes by the test rows and their targets where both have saved those, or else by the keys."""
    rows = first.test_rows, second.test_rows
    if all(rows):
        return first.are_folds == second.are_folds and rows[0] == rows[1]
    return not identity.differences(_task_keys(first), _task_keys(second))
