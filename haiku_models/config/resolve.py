"""The one resolver: recipe, the model's arguments, flags, checks, the recipe's rules, lock."""

import copy
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jaxline import base_config as jaxline_config
from ml_collections import ConfigDict
from ml_collections.config_dict import FieldReference, placeholder

from haiku_models import redaction
from haiku_models.config import (
    base,
    kwargs,
    loading,
    optax_names,
    own_models,
    rules,
    torso_keys,
    values,
)
from haiku_models.errors import UsageError, check_choice, listing, nearest, require
from haiku_models.nets import registry

PREFIX = "experiment_kwargs.config."
LENGTH_KEYS = ("training_steps", "epochs", "env.steps")
_EVAL_WAIT_SECONDS = 30.0


class _Field(NamedTuple):
    parent: ConfigDict
    name: str
    optional: bool


def resolve(
    recipe: str | ConfigDict,
    overrides: Mapping[str, Any] | None = None,
    *,
    by_rule: bool = True,
    kept: Mapping[str, Any] | None = None,
) -> ConfigDict:
    """Returns a checked and locked config.

    Args:
      recipe: a recipe's name, a config file, or a config, which is left unchanged.
      overrides: values by dotted key, with or without "experiment_kwargs.config.". Text is read
        as a flag's would be. Their order does not matter.
      by_rule: whether the recipe may work defaults out, for which an agent's makes its environment.
      kept: a stored run's values, by dotted key, which take the place of the recipe's defaults.
    """
    name, config = loading.load_recipe(recipe) if isinstance(recipe, str) else ("run", recipe)
    config = copy.deepcopy(config).unlock()
    try:
        jaxline_config.validate_keys(jaxline_config.get_base_config(), config)
    except ValueError as error:
        raise UsageError(
            f"{name}: {str(error).partition('.')[0]}. Start from a recipe, or from "
            "jaxline.base_config.get_base_config()."
        ) from error
    launcher_keys = {
        "recipe": name,
        "experiment": placeholder(str),
        "checkpoint_dir": placeholder(str),
        "eval_wait_seconds": _EVAL_WAIT_SECONDS,
        "profile_start": placeholder(int),
        "profile_steps": placeholder(int),
    }
    config.update({key: value for key, value in launcher_keys.items() if key not in config})

    recipe_rules = rules.take(config)
    overrides = dict(overrides or {})
    kept = kept or {}
    flagged = _flagged_keys(overrides)
    leaves = {key.removeprefix(PREFIX): (s[n], held) for key, s, n, held in rules.leaves(config)}
    free = {key for key, (_, held) in leaves.items() if rules.is_default(held)} - flagged
    in_file = {
        key
        for key, (value, held) in leaves.items()
        if not rules.is_default(held) and (value is not None or isinstance(held, rules.Default))
    }
    if "model.name" in kept:
        overrides["model.name"] = kept["model.name"]
    overrides = _set_kwargs(config, overrides)
    _choose_model(config, overrides)
    _choose_optimizer(config, overrides)
    _assign_all(config, overrides)
    _choose_length(config, overrides)
    _keep(config, kept)
    _check(config)
    if by_rule and is_ours(config):
        recipe_rules.apply(config, free - {*kept})
        is_as_bundled = isinstance(recipe, str) and is_bundled(recipe)
        config.given_keys = tuple(sorted(flagged if is_as_bundled else flagged | in_file))
    return config.lock()


def from_stored(
    stored: Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> ConfigDict:
    """Returns a run's stored config with some values changed. No recipe is read again.

    A whole dict of `env.kwargs` replaces the run's, which may be meant for another environment.
    """
    config = ConfigDict(stored)
    if not overrides or not is_ours(config):
        return config
    settings = config.experiment_kwargs.config
    for key, kind in base.SHARED_WITH_EXPERIMENT.items():  # JSON has made two keys of each.
        shared = FieldReference(config[key], kind)
        for section in (config, settings):
            del section[key]
            section[key] = shared
    flagged = _flagged_keys(overrides)
    env = _environment(config)
    if env is not None and kwargs.KEY in flagged:
        env.kwargs = ConfigDict()
    if flagged & {*LENGTH_KEYS}:
        _keep(config, dict.fromkeys({*LENGTH_KEYS} - flagged))
    _assign_all(config, _set_kwargs(config, overrides))
    config.given_keys = sorted(flagged.union(config.get("given_keys", ())))
    _check(config)
    return config


def as_flags(overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns overrides from Python by their short dotted keys, with paths as text."""
    return {
        key.removeprefix(PREFIX): os.fspath(value) if isinstance(value, os.PathLike) else value
        for key, value in (overrides or {}).items()
    }


def is_bundled(recipe: str) -> bool:
    """Whether a `--config` is the bare name of one of this package's recipes."""
    return recipe in loading.recipe_names()


def is_ours(config: ConfigDict) -> bool:
    """Whether a config is for this package's experiments, and not for a plain jaxline one."""
    return bool(_own_settings(config))


def short_keys(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens a config's plain form to dotted keys, as one would give them by flag."""
    flat = {}
    for name, value in config.items():
        if isinstance(value, Mapping):
            flat.update(short_keys(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    if prefix:
        return flat
    return {
        key
        if flat.get(key.removeprefix(PREFIX), value) != value
        else key.removeprefix(PREFIX): value
        for key, value in flat.items()
    }


def key_types(config: ConfigDict) -> dict[str, type]:
    """The declared type of each key, which an unset one has too, by its short dotted name."""
    return {k.removeprefix(PREFIX): f.parent.get_type(f.name) for k, f in _fields(config)}


def _fields(config: ConfigDict) -> Iterator[tuple[str, _Field]]:
    for key, section, name, held in rules.leaves(config):
        is_reference = isinstance(held, FieldReference)
        optional = getattr(held, "is_optional", held is None or is_reference)
        yield key, _Field(section, name, optional)


def _assign(fields: Mapping[str, _Field], key: str, value: Any) -> None:
    indexed = re.fullmatch(r"(.+)\[([0-9]+)\]", key)
    path = indexed[1] if indexed else key
    field = fields.get(path) or fields.get(PREFIX + path)
    if field is None:
        raise _unknown_key(path.removeprefix(PREFIX), fields)
    current = field.parent[field.name]
    if indexed:
        index = int(indexed[2])
        in_range = isinstance(current, tuple | list) and index < len(current)
        require(in_range, key, "an index into a list", current)
        item = values.convert(key, value, type(current[index]), current[index], optional=False)
        value = [*current[:index], item, *current[index + 1 :]]
    kind = field.parent.get_type(field.name)
    field.parent[field.name] = values.convert(key, value, kind, current, optional=field.optional)


def _unknown_key(key: str, fields: Mapping[str, _Field]) -> UsageError:
    known = sorted({path.removeprefix(PREFIX) for path in fields})
    section, _, leaf = key.rpartition(".")
    inside = [path for path in known if path.startswith(f"{key}.")]
    same_leaf = [path for path in known if path.rpartition(".")[2] == leaf]
    siblings = {path.rpartition(".")[2]: path for path in known if path.startswith(f"{section}.")}
    if inside:
        advice = f"It is a section: set one of {listing(inside, 30)}."
    elif same_leaf:
        advice = f"Did you mean {' or '.join(f'--config.{path}' for path in same_leaf)}?"
    elif close := (
        siblings.get(nearest(leaf, siblings) or "") if siblings else nearest(key, known)
    ):
        advice = f"Did you mean --config.{close}?"
    elif siblings:
        advice = f"{section} has {listing(list(siblings), 30)}."
    else:
        advice = "`haiku-models list RECIPE` shows a recipe's keys."
    return UsageError(f"--config.{key}: this recipe has no such key. {advice}")


def _flagged_keys(overrides: Mapping[str, Any]) -> set[str]:
    return {key.removeprefix(PREFIX).partition("[")[0] for key in overrides}


def _assign_all(config: ConfigDict, overrides: Mapping[str, Any]) -> None:
    redaction.settings(overrides)  # An error may quote a flag, and this makes its secret known.
    fields = dict(_fields(config))
    for key, value in overrides.items():
        _assign(fields, key, value)
    redaction.settings(config.to_dict())


def _keep(config: ConfigDict, stored: Mapping[str, Any]) -> None:
    """Sets values as a run has stored them, with no conversion but that of lists to tuples."""
    for key, section, name, _ in list(rules.leaves(config)):
        if key.removeprefix(PREFIX) in stored:
            value = stored[key.removeprefix(PREFIX)]
            with section.ignore_type():
                section[name] = tuple(value) if isinstance(value, list) else value


def _set_kwargs(config: ConfigDict, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Sets `env.kwargs`, if the config is an agent's. Returns the other overrides."""
    env = _environment(config)
    if env is None:
        return dict(overrides)
    own = {key for key in overrides if kwargs.is_flag(key.removeprefix(PREFIX))}
    kwargs.apply(env, {key.removeprefix(PREFIX): overrides[key] for key in own})
    return {key: value for key, value in overrides.items() if key not in own}


def _own_settings(config: ConfigDict) -> Any:
    """The experiment's keys, unless they are another project's and so mean something else."""
    settings = config.experiment_kwargs.get("config")
    is_own = isinstance(settings, ConfigDict) and {"seeds", "validation_interval"} <= {*settings}
    return settings if is_own else {}


def _environment(config: ConfigDict) -> ConfigDict | None:
    found = _own_settings(config).get("env")
    return found if isinstance(found, ConfigDict) and "kwargs_as_python" in found else None


def _choose_model(config: ConfigDict, overrides: dict[str, Any]) -> None:
    """Gives `model` the arguments of the registry entry that it finally names."""
    settings = _own_settings(config)
    model = settings.get("model")
    if not isinstance(model, ConfigDict):
        return
    if model.get("name") not in registry.MODELS and not own_models.is_own(model.get("name")):
        return
    name = overrides.pop("model.name", overrides.pop(f"{PREFIX}model.name", model.name))
    is_agents = _environment(config) is not None
    is_the_recipes = name == model.name
    name = own_models.register(name) if own_models.is_own(name) else name
    arguments = registry.entry(name).arguments
    of_torso = torso_keys.among(model, arguments) if is_agents else {}
    if is_the_recipes:  # Otherwise the recipe's values were meant for another model.
        for key, value in model.items():
            if key in arguments:
                default = arguments[key]
                arguments[key] = values.convert(
                    f"model.{key}", value, type(default), default, optional=False
                )
            elif key not in ("name", *of_torso):
                raise UsageError(
                    f"model.{key}: is no argument of {name}. To change the model in a config file, "
                    f"assign the whole section: model = base.model_section({name!r})."
                )
    del settings["model"]
    settings["model"] = ConfigDict({"name": name, **arguments})
    if is_agents:
        torso_keys.add(settings["model"], of_torso)


def _choose_optimizer(config: ConfigDict, overrides: Mapping[str, Any]) -> None:
    """Gives `optimizer` the arguments of the optax functions that it finally names."""
    section = _own_settings(config).get("optimizer")
    if not isinstance(section, ConfigDict):
        return
    keys = {key.removeprefix(PREFIX): value for key, value in overrides.items()}
    flags = {k.partition(".")[2]: v for k, v in keys.items() if k.startswith("optimizer.")}
    name = str(flags.get("name", section.get("name")))
    optimizer = optax_names.optimizers().get(name)
    schedule = optax_names.schedules().get(str(flags.get("schedule", section.get("schedule"))))
    if any(key not in section for key in flags):
        for key in (*optax_names.parameters(optimizer), *optax_names.parameters(schedule)):
            if key not in section:
                section[key] = None
    if optimizer is None or name in optax_names.OWN_OPTIMIZERS:
        return
    # What was set for another optimiser yields to this one's own defaults. A file that sets the
    # same number as the default sets another object.
    for key, default in {"momentum": optax_names.MOMENTUM, "beta2": optax_names.BETA2}.items():
        if name != section.name or section[key] is default:
            section[key] = None


def _choose_length(config: ConfigDict, overrides: Mapping[str, Any]) -> None:
    """Lets a length given by flag, in any unit, replace the recipe's in any other."""
    settings = _own_settings(config)
    if "epochs" not in settings or "training_steps" not in settings:
        return
    given = {key.removeprefix(PREFIX) for key in overrides}
    other = "epochs" if _environment(config) is None else "env.steps"
    lengths = {key for key in ("training_steps", other) if settings[key] is not None}
    if len(lengths) == 2:
        if other == "env.steps" and not lengths & given:  # Every such recipe sets env.steps.
            given = {"training_steps"}
        if len(lengths & given) != 1:
            raise UsageError(
                f"training_steps and {other} both set the run's length. Give only one."
            )
        section, _, name = (lengths - given).pop().rpartition(".")
        (settings[section] if section else settings)[name] = None


def _check(config: ConfigDict) -> None:
    seed = config.random_seed
    require(seed is not None and 0 <= seed < 2**31, "random_seed", "0 to 2**31 - 1", seed)
    keep = config.max_checkpoints_to_keep
    require(keep >= 1, "max_checkpoints_to_keep", "1 or more", keep)
    for key, least in (("profile_start", 0), ("profile_steps", 1)):
        require(config[key] is None or config[key] >= least, key, f"{least} or more", config[key])
    for type_key, key in (
        ("logging_interval_type", "log_train_data_interval"),
        ("logging_interval_type", "log_tensors_interval"),
        ("checkpoint_interval_type", "save_checkpoint_interval"),
    ):
        type_key = type_key if config[type_key] else "interval_type"
        check_choice(type_key, config[type_key], ("steps", "secs"))
        in_steps = config[type_key] == "steps"
        interval = config[key]
        if config.periodic_action_growth_ratios is not None:
            require(in_steps, type_key, "'steps', as growth ratios are set", config[type_key])
        if interval is not None and not (key == "save_checkpoint_interval" and interval == 0):
            usable = interval >= 1 and interval % 1 == 0 if in_steps else interval >= 0
            require(usable, key, "1 or more whole steps" if in_steps else "seconds", interval)
    try:
        jaxline_config.check_constraints(config)
    except ValueError as error:
        raise UsageError(str(error)) from error
