"""Settings that a recipe picks by the value of one key, such as a data set's name."""

import dataclasses
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from ml_collections import ConfigDict

from haiku_models.config import values

KEY = "presets"
OTHERWISE = "*"
_NOTHING: Mapping[str, Any] = {}


@dataclasses.dataclass(frozen=True)
class Presets:
    """What a recipe keeps under `config.presets`, until the resolver takes it out.

    Attributes:
      key: the dotted key that chooses. "gymnasium:" before its value makes no difference.
      table: for each of its values, settings by dotted key. A * in one stands for any text, and the
        first that matches is taken, so OTHERWISE serves the rest.
      defaults: the recipe's own values of those keys.
      since: the first `defaults_version` that has it.
      until: the last that has it, if the newest does not.
      unless: is given the settings, and says whether none of these is to apply.
      beneath: presets that were attached before, which yield to these.
    """

    key: str
    table: Mapping[str, Mapping[str, Any]]
    defaults: Mapping[str, Any]
    since: int = 1
    until: int | None = None
    unless: Callable[[ConfigDict], bool] | None = None
    beneath: "Presets | None" = None

    def chosen(
        self, settings: ConfigDict, flags: Mapping[str, Any], version: int | None = None
    ) -> dict[str, Any]:
        """Returns the settings to apply. What a flag or a config file has changed stays so."""
        earlier = self.beneath.chosen(settings, flags, version) if self.beneath else {}
        is_current = version is None or self.since <= version <= (self.until or version)
        if not is_current or (self.unless and self.unless(settings)):
            return earlier
        own = settings.get(self.key)
        choice = flags.get(self.key, own)
        if isinstance(own, bool):  # A flag may spell it in several ways.
            choice = values.convert(self.key, choice, bool, None, optional=False)
        name = str(choice).removeprefix("gymnasium:")
        matches = (preset for text, preset in self.table.items() if fnmatchcase(name, text))
        model = flags.get("model.name", _model_name(settings))
        return earlier | {
            key: value
            for key, value in next(matches, _NOTHING).items()
            if key not in flags
            and (model == self.defaults["model.name"] or not key.startswith("model."))
            and settings[key] == self.defaults[key]
        }


def attach(
    config: ConfigDict,
    key: str,
    table: Mapping[str, Mapping[str, Any]],
    since: int = 1,
    unless: Callable[[ConfigDict], bool] | None = None,
    until: int | None = None,
) -> None:
    """Gives a recipe presets. Call it last, once the recipe's own values are set."""
    settings = config.experiment_kwargs.config
    defaults = {name: settings[name] for preset in table.values() for name in preset}
    defaults["model.name"] = _model_name(settings)
    config[KEY] = Presets(key, table, defaults, since, until, unless, config.get(KEY))


def _model_name(settings: ConfigDict) -> str | None:
    return settings.model.name if "model" in settings else None
