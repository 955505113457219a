"""Settings that a recipe picks by the value of one key, as an algorithm does by its environment."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from haiku_models.config import values

KEY = "presets"
OTHERWISE = "*"


@dataclasses.dataclass(frozen=True)
class Presets:
    """What a recipe keeps under `config.presets`, until the resolver takes it out.

    Attributes:
      key: the dotted key that chooses. "gymnasium:" before its value makes no difference.
      table: for each of its values, settings by dotted key. Those under OTHERWISE serve the rest.
      defaults: the recipe's own values of those keys.
    """

    key: str
    table: Mapping[str, Mapping[str, Any]]
    defaults: Mapping[str, Any]

    def chosen(self, settings: ConfigDict, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the settings to apply. What a flag or a config file has changed stays so."""
        choice, kind = flags.get(self.key, settings[self.key]), type(settings[self.key])
        if kind is bool:  # A flag may spell it in several ways.
            choice = values.convert(self.key, choice, bool, None, optional=False)
        name = str(choice).removeprefix("gymnasium:")
        model = flags.get("model.name", _model_name(settings))
        return {
            key: value
            for key, value in self.table.get(name, self.table.get(OTHERWISE, {})).items()
            if key not in flags
            and (model == self.defaults["model.name"] or not key.startswith("model."))
            and settings[key] == self.defaults[key]
        }


def attach(config: ConfigDict, key: str, table: Mapping[str, Mapping[str, Any]]) -> None:
    """Gives a recipe presets. Call it last, once the recipe's own values are set."""
    settings = config.experiment_kwargs.config
    defaults = {name: settings[name] for preset in table.values() for name in preset}
    config[KEY] = Presets(key, table, defaults | {"model.name": _model_name(settings)})


def _model_name(settings: ConfigDict) -> str | None:
    return settings.model.name if "model" in settings else None
