"""A recipe's defaults, told apart from what the user gave, and the rules that work some out."""

import dataclasses
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict
from ml_collections.config_dict import FieldReference

from haiku_models.config import sources

BUDGET_KEY = "defaults_budget"  # the budget that an agent's rules choose its defaults for
_RULES_KEY = "rules"


class Default(FieldReference):
    """A recipe's default. It notes when a config file sets it, even to the same value."""

    def __init__(self, value: Any, kind: type, *, is_optional: bool) -> None:
        super().__init__(value, kind)
        self.is_optional = is_optional
        self.is_set = False

    def set(self, value: Any, type_safe: bool = True) -> None:
        super().set(value, type_safe)
        self.is_set = True

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.__dict__.update(state)  # The base class would copy only its own attributes.


class Leaf(NamedTuple):
    """A key of a config that is not a section."""

    key: str  # dotted
    section: ConfigDict
    name: str  # within the section
    held: Any  # the value, or the `FieldReference` that holds the value

    @property
    def is_optional(self) -> bool:
        """Whether the key may be set to None."""
        if isinstance(self.held, Default):
            return self.held.is_optional
        return self.held is None or isinstance(self.held, FieldReference)

    @property
    def is_default(self) -> bool:
        """Whether the key still has the recipe's default."""
        return isinstance(self.held, Default) and not self.held.is_set

    @property
    def is_set_in_file(self) -> bool:
        """Whether a config file has set the key, as opposed to a recipe."""
        if isinstance(self.held, Default):
            return self.held.is_set
        return self.section[self.name] is not None


class Draft:
    """A config with its flags applied, which a rule reads by dotted key and completes.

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
        """Suggests all the values, unless the user set any differently. Returns whether it did."""
        fits = all(key in self._free or self[key] == value for key, value in values.items())
        if fits:
            self.suggest(values)
        return fits


Rule = Callable[[Draft], None]
"""Works out some defaults from what the user gave, such as an environment."""


@dataclasses.dataclass(frozen=True)
class Rules:
    """A recipe's rules.

    Attributes:
      functions: the rules, in order.
      model: the `model.name` that their `model` keys are meant for.
      is_users: whether the user wrote the recipe, or copied it, and so chose all of its values.
    """

    functions: Sequence[Rule] = ()
    model: str | None = None
    is_users: bool = False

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
    for _, section, name, held in leaves(config.experiment_kwargs.config):
        if name in config:  # The key shares a reference with jaxline's, which must stay shared.
            continue
        is_optional = held is None or isinstance(held, FieldReference)
        default = Default(section[name], section.get_type(name), is_optional=is_optional)
        del section[name]
        section[name] = default
    callers = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    is_users = not any(name.startswith(f"{sources.RECIPES}.") for name in callers)
    config[_RULES_KEY] = Rules(functions, _model_name(config), is_users)
    return config.lock()


def take(config: ConfigDict) -> Rules:
    """Removes a recipe's rules from it, and returns them."""
    found = config.get(_RULES_KEY)
    if not isinstance(found, Rules):
        return Rules()
    del config[_RULES_KEY]
    return found


def _model_name(config: ConfigDict) -> str | None:
    return config.experiment_kwargs.config.get("model", {}).get("name")


def leaves(section: ConfigDict, prefix: str = "") -> list[Leaf]:
    """Returns the keys of a section, and of the sections inside it."""
    found = []
    for name, held in section.items(preserve_field_references=True):
        if isinstance(section[name], ConfigDict):
            found += leaves(section[name], f"{prefix}{name}.")
        else:
            found.append(Leaf(f"{prefix}{name}", section, name, held))
    return found
