"""The resolver. In order: the recipe, the model's arguments, flags, checks, the recipe's rules."""

import copy
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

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
from haiku_models.errors import UsageError, check_choice, require
from haiku_models.nets import registry

PREFIX = "experiment_kwargs.config."
LENGTH_KEYS = ("training_steps", "epochs", "env.steps")
_EVAL_WAIT_SECONDS = 30.0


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
      by_rule: whether to apply the recipe's rules. An agent's rules construct its environment.
      kept: a stored run's values, by dotted key, which take the place of the recipe's defaults.
    """
    config = _load(recipe)
    recipe_rules = rules.take(config)
    overrides = dict(overrides or {})
    kept = kept or {}
    flagged = _flagged_keys(overrides)
    leaves = {leaf.key.removeprefix(PREFIX): leaf for leaf in rules.leaves(config)}
    free = {key for key, leaf in leaves.items() if leaf.is_default} - flagged - kept.keys()
    set_in_file = {key for key, leaf in leaves.items() if leaf.is_set_in_file}
    if recipe_rules.is_users:
        set_in_file |= {key for key, leaf in leaves.items() if leaf.section[leaf.name] is not None}
    if "model.name" in kept:
        overrides["model.name"] = kept["model.name"]
    if is_ours(config):
        settings = config.experiment_kwargs.config
        _set_env_kwargs(settings, overrides)
        _choose_model(settings, overrides)
        _choose_optimizer(settings.get("optimizer"), as_flags(overrides))
        _assign_all(config, overrides)
        _choose_length(settings, flagged)
    else:
        _assign_all(config, overrides)
    _set_stored(config, kept)
    _check(config)
    if by_rule and is_ours(config):
        recipe_rules.apply(config, free)
        is_as_bundled = isinstance(recipe, str) and is_bundled(recipe)
        config.given_keys = tuple(sorted(flagged if is_as_bundled else flagged | set_in_file))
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
    for key, kind in base.SHARED_WITH_EXPERIMENT.items():  # JSON has lost their shared reference.
        shared = FieldReference(config[key], kind)
        for section in (config, settings):
            del section[key]
            section[key] = shared
    flagged = _flagged_keys(overrides)
    if _is_agent(settings):
        arguments = {} if kwargs.KEY in flagged else kwargs.exact(settings.env)
        settings.env.kwargs = ConfigDict()
        kwargs.apply(settings.env, {kwargs.KEY: arguments})
    if flagged & {*LENGTH_KEYS}:
        _set_stored(config, dict.fromkeys({*LENGTH_KEYS} - flagged))
    overrides = dict(overrides)
    _set_env_kwargs(settings, overrides)
    _assign_all(config, overrides)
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
    settings = config.experiment_kwargs.get("config")
    return isinstance(settings, ConfigDict) and {"seeds", "validation_interval"} <= {*settings}


def short_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens a config's plain form to dotted keys, as one would give them by flag.

    A key keeps its "experiment_kwargs.config." only if a top-level key clashes with it.
    """
    flat = dict(_flattened(config))
    shortened = {}
    for key, value in flat.items():
        short = key.removeprefix(PREFIX)
        shortened[key if flat.get(short, value) != value else short] = value
    return shortened


def key_types(config: ConfigDict) -> dict[str, type]:
    """The declared type of each key, set or not, by its short dotted name."""
    return {
        key.removeprefix(PREFIX): section.get_type(name)
        for key, section, name, _ in rules.leaves(config)
    }


def _flattened(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _load(recipe: str | ConfigDict) -> ConfigDict:
    """Returns an unlocked copy of a recipe's config, with the launcher's keys added."""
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
    return config


def _flagged_keys(overrides: Mapping[str, Any]) -> set[str]:
    return {key.removeprefix(PREFIX).partition("[")[0] for key in overrides}


def _assign_all(config: ConfigDict, overrides: Mapping[str, Any]) -> None:
    redaction.settings(overrides)  # Registers the flags' secrets, as an error may quote a flag.
    leaves = {leaf.key: leaf for leaf in rules.leaves(config)}
    for key, value in overrides.items():
        indexed = re.fullmatch(r"(.+)\[([0-9]+)\]", key)
        path = indexed[1] if indexed else key
        leaf = leaves.get(path) or leaves.get(PREFIX + path)
        if leaf is None:
            known = sorted({path.removeprefix(PREFIX) for path in leaves})
            raise values.unknown_key(path.removeprefix(PREFIX), known)
        values.assign(leaf, key, value, int(indexed[2]) if indexed else None)
    redaction.settings(config.to_dict())


def _set_stored(config: ConfigDict, stored: Mapping[str, Any]) -> None:
    """Sets values as a run has stored them, with no conversion but that of lists to tuples."""
    for key, section, name, _ in rules.leaves(config):
        if key.removeprefix(PREFIX) in stored:
            value = stored[key.removeprefix(PREFIX)]
            with section.ignore_type():
                section[name] = tuple(value) if isinstance(value, list) else value


def _set_env_kwargs(settings: ConfigDict, overrides: dict[str, Any]) -> None:
    """Moves an agent's `env.kwargs` flags out of the overrides, into the config."""
    if _is_agent(settings):
        keys = [key for key in overrides if kwargs.is_flag(key.removeprefix(PREFIX))]
        kwargs.apply(settings.env, {key.removeprefix(PREFIX): overrides.pop(key) for key in keys})


def _is_agent(settings: ConfigDict) -> bool:
    env = settings.get("env")
    return isinstance(env, ConfigDict) and "kwargs_as_python" in env


def _choose_model(settings: ConfigDict, overrides: dict[str, Any]) -> None:
    """Takes `model.name` out of the overrides, and gives `model` that network's arguments."""
    model = settings.get("model")
    if not isinstance(model, ConfigDict):
        return
    if model.get("name") not in registry.MODELS and not own_models.is_own(model.get("name")):
        return
    name = overrides.pop("model.name", overrides.pop(f"{PREFIX}model.name", model.name))
    is_unchanged = name == model.name
    name = own_models.register(name) if own_models.is_own(name) else name
    arguments = registry.entry(name).arguments
    torso = torso_keys.among(model, arguments) if _is_agent(settings) else {}
    if is_unchanged:  # Otherwise the recipe's values were meant for another model.
        for key, value in model.items():
            if key in arguments:
                default = arguments[key]
                arguments[key] = values.convert(
                    f"model.{key}", value, type(default), default, optional=False
                )
            elif key not in ("name", *torso):
                raise UsageError(
                    f"model.{key}: is no argument of {name}. To change the model in a config file, "
                    f"assign the whole section: model = base.model_section({name!r})."
                )
    del settings["model"]
    settings["model"] = ConfigDict({"name": name, **arguments})
    if _is_agent(settings):
        torso_keys.add(settings["model"], torso)


def _choose_optimizer(section: Any, overrides: Mapping[str, Any]) -> None:
    """Gives the `optimizer` section the arguments of the optax functions that it names."""
    if not isinstance(section, ConfigDict):
        return
    flags = {k.partition(".")[2]: v for k, v in overrides.items() if k.startswith("optimizer.")}
    name = str(flags.get("name", section.get("name")))
    optimizer = optax_names.optimizers().get(name)
    schedule = optax_names.schedules().get(str(flags.get("schedule", section.get("schedule"))))
    if any(key not in section for key in flags):
        for key in (*optax_names.parameters(optimizer), *optax_names.parameters(schedule)):
            if key not in section:
                section[key] = None
    if name in optax_names.AXES_ARGUMENTS and "by_layer" not in section:
        section["by_layer"] = FieldReference(True)
    if optimizer is None or name in optax_names.OWN_OPTIMIZERS:
        return
    # Values that were meant for another optimiser give way to optax's defaults. `is` tells an
    # untouched default from the same number set by a config file.
    for key, default in {"momentum": optax_names.MOMENTUM, "beta2": optax_names.BETA2}.items():
        if name != section.name or section[key] is default:
            section[key] = None


def _choose_length(settings: ConfigDict, given: set[str]) -> None:
    """Lets a length given by flag, in any unit, replace the recipe's in any other."""
    if "epochs" not in settings or "training_steps" not in settings:
        return
    other = "env.steps" if _is_agent(settings) else "epochs"
    lengths = {key for key in ("training_steps", other) if settings[key] is not None}
    if len(lengths) == 2:
        if other == "env.steps" and not lengths & given:  # Every agent's recipe sets env.steps.
            given = {"training_steps"}
        if len(lengths & given) != 1:
            raise UsageError(
                f"training_steps and {other} both set the run's length. Give only one."
            )
        settings.update_from_flattened_dict(dict.fromkeys(lengths - given))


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
