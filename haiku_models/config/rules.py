"""Defaults that a recipe works out from what the user has given, such as an environment."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from ml_collections import ConfigDict
from ml_collections.config_dict import FieldReference

from haiku_models.config import defaults

_ATTACHED = "rule"


class Default(FieldReference):
    """A recipe's own value, which notes when a config file sets it, even to what it was."""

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
        self._free = free

    def __getitem__(self, key: str) -> Any:
        return self.settings[key]

    def is_free(self, key: str) -> bool:
        """Whether nobody has set it."""
        return key in self._free

    def without(self, prefix: str) -> "Draft":
        """Returns one in which no key that starts so is free."""
        return Draft(self.config, [key for key in self._free if not key.startswith(prefix)])

    def suggest(self, values: Mapping[str, Any]) -> None:
        """Sets those that are free."""
        own = {key: value for key, value in values.items() if key in self._free}
        self.settings.update_from_flattened_dict(own)

    def suggest_together(self, values: Mapping[str, Any]) -> bool:
        """Sets values that go together, unless one is set otherwise. Says if it did."""
        fits = all(key in self._free or self[key] == value for key, value in values.items())
        if fits:
            self.suggest(values)
        return fits


class Rule(NamedTuple):
    """A function that completes a draft, from the `defaults_version` of `since` on."""

    complete: Callable[[Draft], None]
    since: int


def attach(config: ConfigDict, complete: Callable[[Draft], None], since: int) -> None:
    """Gives a recipe a rule. Call it last, once the recipe's own values are set."""
    for _, section, name, held in list(leaves(config.experiment_kwargs.config)):
        if name in config:  # It is jaxline's key too, and has to stay one with that.
            continue
        is_optional = held is None or isinstance(held, FieldReference)
        default = Default(section[name], section.get_type(name), is_optional=is_optional)
        del section[name]
        section[name] = default
    config[_ATTACHED] = Rule(complete, since)


def take(config: ConfigDict) -> tuple[Rule | None, set[str]]:
    """Removes a recipe's rule. Returns it, if the config's version has it, and the free keys."""
    rule = config.get(_ATTACHED)
    if not isinstance(rule, Rule):
        return None, set()
    del config[_ATTACHED]
    found = leaves(config.experiment_kwargs.config)
    free = {key for key, _, _, held in found if isinstance(held, Default) and not held.is_set}
    return rule if config[defaults.KEY] >= rule.since else None, free


def leaves(section: ConfigDict, prefix: str = "") -> Iterator[tuple[str, ConfigDict, str, Any]]:
    """Yields each dotted key, its section, its name there, and its value or reference."""
    for name, held in section.items(preserve_field_references=True):
        if isinstance(section[name], ConfigDict):
            yield from leaves(section[name], f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", section, name, held
