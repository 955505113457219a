"""Which settings may be compared: those that were scored on the same task."""

from collections.abc import Sequence
from typing import Any

from haiku_models.reports.settings import Setting
from haiku_models.runs import identity

_ABOUT_THE_TASK = ("data.", "env.", "training data", "bandit.rewards", "bandit.wheel_delta")
# These change how a model learns or reads its inputs, and not what it is scored on.
_ABOUT_THE_METHOD = """
    env.steps env.overlap env.masks env.channels env.log_info env.workers env.subprocesses
    env.timeout
    data.features data.ignore data.categorical data.numeric data.dates data.max_categories
    data.target_encoding data.target_transform data.target_limits data.target_bounds
    data.train_size data.size data.crop_fraction data.interpolation data.background
    data.frames data.frame_rate data.stream data.workers data.processes
"""


def by_task(settings: Sequence[Setting]) -> list[list[Setting]]:
    """Groups the settings, so that all in a group are scored on the same task."""
    groups: list[list[Setting]] = []
    for setting in settings:
        alike = (g for g in groups if all(_have_same_task(setting, other) for other in g))
        if group := next(alike, None):
            group.append(setting)
        else:
            groups.append([setting])
    return groups


def task_keys(setting: Setting) -> dict[str, Any]:
    """Picks the keys that decide what a setting is scored on."""
    prefixes = (*_ABOUT_THE_TASK, identity.inside("env."))
    names = {key for key in setting.keys if key.startswith(prefixes)} - {*_ABOUT_THE_METHOD.split()}
    if setting.values("validation/regret"):  # A bandit's regret is a sum over all its choices.
        names |= {"training_steps", "batch_size"}
    return {key: value for key, value in setting.keys.items() if key in names}


def _have_same_task(first: Setting, second: Setting) -> bool:
    """Goes by the test rows and their targets where both have saved those, or else by the keys."""
    rows = first.test_rows, second.test_rows
    if all(rows):
        return first.are_folds == second.are_folds and rows[0] == rows[1]
    return not identity.differences(task_keys(first), task_keys(second))
