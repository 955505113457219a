"""A recipe's defaults, told apart from what the user gave, and the rules that work some out."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import FieldReference

_ATTACHED = "rules"


class Default(FieldReference):
    """A recipe's default, which notes when a config file sets it, even to what it was."""

    def __init__(self, value: Any, kind: type, *, is_optional: bool) -> None:
        super().__init__(value, kind)
        self.is_optional = is_optional
        self.is_set = False

    def set(self, value: Any, type_safe: bool = True) -> None:
        super().set(value, type_safe)
        self.is_set = True

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.__dict__.update(state)  # The base class would copy only its own attributes.


class Draft:
    """A config whose flags have been applied, for a rule to read by dotted key and to complete.

    Args:
      config: the whole config.
      free: the keys that nobody has set.
    """

    def __init__(self, config: ConfigDict, free: Collection[str]) -> None:
        self.config = config
        self.settings = config.experiment_kwargs.config
        self.suggested: set[str] = set()
        self._free = free

    def __getitem__(self, key: str) -> Any:
        return self.settings[key]

    def is_free(self, key: str) -> bool:
        """Whether nobody has set a key."""
        return key in self._free

    def suggest(self, values: Mapping[str, Any]) -> None:
        """Sets the keys that are free."""
        free = {key: value for key, value in values.items() if key in self._free}
        self.settings.update_from_flattened_dict(free)
        self.suggested.update(free)

    def suggest_together(self, values: Mapping[str, Any]) -> bool:
        """Sets values that go together, unless one is set otherwise. Returns whether it did."""
        fits = all(key in self._free or self[key] == value for key, value in values.items())
        if fits:
            self.suggest(values)
        return fits


Rule = Callable[[Draft], None]
"""Works out some defaults from what the user gave, such as an environment."""


@dataclasses.dataclass(frozen=True)
class Rules:
    """A recipe's rules, and the `model.name` that their `model` keys are meant for."""

    functions: Sequence[Rule] = ()
    model: str | None = None

    def apply(self, config: ConfigDict, free: Collection[str]) -> None:
        """Completes a config. What an earlier rule suggests, a later rule leaves alone."""
        for rule in self.functions:
            if _model_name(config) != self.model:
                free = [key for key in free if not key.startswith("model.")]
            draft = Draft(config, free)
            rule(draft)
            free = [key for key in free if key not in draft.suggested]


def finish(config: ConfigDict, *functions: Rule) -> ConfigDict:
    """Ends a recipe: marks its values as defaults, attaches its rules, and returns it locked."""
    for _, section, name, held in list(leaves(config.experiment_kwargs.config)):
        if name in config:  # It is jaxline's key too, and has to stay one with that.
            continue
        is_optional = held is None or isinstance(held, FieldReference)
        default = Default(section[name], section.get_type(name), is_optional=is_optional)
        del section[name]
        section[name] = default
    config[_ATTACHED] = Rules(functions, _model_name(config))
    return config.lock()


def take(config: ConfigDict) -> Rules:
    """Removes a recipe's rules from it, and returns them."""
    found = config.get(_ATTACHED)
    if not isinstance(found, Rules):
        return Rules()
    del config[_ATTACHED]
    return found


def is_default(held: Any) -> bool:
    """Whether what `leaves` yields for a key is still the recipe's default."""
    return isinstance(held, Default) and not held.is_set


def _model_name(config: ConfigDict) -> str | None:
    return config.experiment_kwargs.config.get("model", {}).get("name")


def leaves(section: ConfigDict, prefix: str = "") -> Iterator[tuple[str, ConfigDict, str, Any]]:
    """Yields each dotted key, its section, its name there, and its value or reference."""
    for name, held in section.items(preserve_field_references=True):
        if isinstance(section[name], ConfigDict):
            yield from leaves(section[name], f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", section, name, held
