"""A recipe's earlier defaults, by which a run that began under them goes on."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from haiku_models.config import values
from haiku_models.errors import require

KEY = "defaults_version"
BUDGET = "defaults_budget"
"""The key, of some recipes, for the run's length that their defaults were chosen for."""
NEWEST = 2
"""Raise it in the first change to any default after a release."""

_ATTACHED = "earlier_defaults"
_PREFIX = "experiment_kwargs.config."


@dataclasses.dataclass(frozen=True)
class _Earlier:
    """By version, how it differs from the next; and the recipe's own values of those keys."""

    differences: Mapping[int, Mapping[str, Any]]
    own: Mapping[str, Any]


def attach(config: ConfigDict, differences: Mapping[int, Mapping[str, Any]]) -> None:
    """Gives a recipe its earlier defaults. Call it last, once its own values are set.

    Args:
      config: the recipe.
      differences: by version, the settings that it had, by dotted key, where the next has others.
        A key that it lacked is None. With "model.name", the `model` keys are that model's.
    """
    keys = {key for settings in differences.values() for key in settings}
    config[_ATTACHED] = _Earlier(differences, {key: _value(config, key) for key in keys})


def chosen(config: ConfigDict, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Sets the config's version, and returns the settings that make its defaults that version's.

    What a flag or a config file has changed stays so.
    """
    earlier = config.get(_ATTACHED) or _Earlier({}, {})
    if _ATTACHED in config:
        del config[_ATTACHED]
    if KEY not in config:
        return {}
    newest = max([NEWEST, *(version + 1 for version in earlier.differences)])
    asked = values.convert(KEY, flags.get(KEY, config[KEY]), int, None, optional=True)
    version = newest if asked is None else asked
    require(1 <= version <= newest, KEY, f"1 to {newest}, which is this release's", version)
    config[KEY] = version
    settings: dict[str, Any] = {}
    for number in range(newest - 1, version - 1, -1):
        settings |= earlier.differences.get(number, {})
    model = flags.get("model.name", _value(config, "model.name"))
    is_own_model = model == earlier.own.get("model.name", _value(config, "model.name"))
    return {
        key: value
        for key, value in settings.items()
        if key not in flags
        and _value(config, key) == earlier.own[key]
        and (is_own_model or not key.startswith("model."))
    }


def _value(config: ConfigDict, key: str) -> Any:
    return config.get(_PREFIX + key, config.get(key))
