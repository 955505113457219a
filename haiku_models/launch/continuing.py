"""Going on with a stored run: by the command that began it, or by `--resume`.

A run records which keys its user gave. The same command gives the same keys, and every other key
keeps its stored value, whatever today's default is. That holds after an upgrade, and for an agent
that is made longer, whose defaults go by its length.
"""

import functools
import json
import logging
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from haiku_models import console, redaction
from haiku_models.config import loading, own_models, resolve
from haiku_models.config.rules import BUDGET_KEY
from haiku_models.data import in_memory
from haiku_models.errors import UsageError, listing, require_secret
from haiku_models.launch import predictor, runner
from haiku_models.rl.envs.sources import Source
from haiku_models.runs import files, identity, trust
from haiku_models.runs.folder import RunFolder
from haiku_models.training.stored_run import StoredRun

logger = logging.getLogger(__name__)

Settings = dict[str, Any]

_NO_SETTINGS = {"experiment", "format_version", "identity"}


def continued(
    config: ConfigDict,
    recipe: str | ConfigDict,
    overrides: Mapping[str, Any],
    prepare: runner.Prepare,
) -> ConfigDict:
    """Returns the config with which this command's run began, or `config` if there is no such run.

    Args:
      config: what `recipe` and `overrides` resolve to today.
      recipe: as for `resolve`.
      overrides: likewise.
      prepare: makes a job, by which a run's data and code are compared.
    """
    if not resolve.is_ours(config):
        return config

    @functools.cache
    def at_budget(budget: int | None) -> ConfigDict:
        """Today's config, had an agent's defaults been chosen for a stored run's first length."""
        if budget in (None, config.get(BUDGET_KEY)) or BUDGET_KEY in config.given_keys:
            return config
        return resolve.resolve(recipe, overrides, kept={BUDGET_KEY: budget})

    @functools.cache
    def identity_with(kept_json: str) -> identity.Identity | None:
        """Cached, as it loads the data. None if the values do not suit this command's model."""
        try:
            with console.quietly():  # Its messages are of settings that may never be used.
                earlier = resolve.resolve(recipe, overrides, kept=json.loads(kept_json))
                return runner.identify(earlier, prepare)
        except UsageError:
            return None

    def has_identity(kept: Settings, stored_identity: identity.Identity) -> bool:
        found = identity_with(json.dumps(kept, sort_keys=True))
        return found is not None and not identity.differences(stored_identity, found)

    is_named = bool(config.checkpoint_dir)
    if is_named:
        folders = [folder for folder in [RunFolder(config.checkpoint_dir)] if folder.is_run()]
    else:
        folders = RunFolder.with_default_names(config.recipe)
    candidates = []
    for folder in folders:
        stored = folder.read_config()
        kept = kept_values(at_budget(stored.get(BUDGET_KEY)), stored, is_named=is_named)
        if kept is not None:
            candidates.append((other_than_today(config, kept), kept, stored["identity"]))
    if not any(changed for changed, _, _ in candidates):
        return config
    for _, kept, stored_identity in sorted(candidates, key=lambda found: len(found[0])):
        if is_named or has_identity(kept, stored_identity):
            announce(config, kept)
            return resolve.resolve(recipe, overrides, kept=kept)
    return config


def kept_values(
    config: ConfigDict, stored: Mapping[str, Any], *, is_named: bool
) -> Settings | None:
    """Returns a stored run's values for the keys that no command gave, by dotted key.

    Args:
      config: today's, of the present command.
      stored: a run's config.json.
      is_named: whether the command names the run's folder. If it does not, and the run was begun
        by another command, the result is None.
    """
    if stored["recipe"] != config.recipe:
        return None
    today = _settings(config)
    then = resolve.short_keys({**stored, "identity": None})
    given = {*config.given_keys, *stored.get("given_keys", ())}
    lengths = given & {*resolve.LENGTH_KEYS}
    is_resized = any(today.get(key) != then.get(key) for key in lengths)
    has_other_model = today.get("model.name") != then.get("model.name")
    if not is_named:
        given |= {*stored.get("maybe_given_keys", ())} - {BUDGET_KEY}
        hashed = {key for key, value in stored["identity"].items() if identity.is_content(value)}
        compared = filter(identity.is_part, given - hashed - _NO_SETTINGS)
        if "model.name" not in given and has_other_model:  # The identities will be compared.
            compared = filter(lambda key: not key.startswith("model."), compared)
        if any(today.get(key) != then.get(key) for key in compared):
            return None
    keys = {key for key in {*today, *then} if identity.is_part(key)}
    if then.get(BUDGET_KEY):
        keys.add(BUDGET_KEY)
    if not lengths:  # `job.resumed` keeps `training_steps`, which the config may not have yet.
        keys |= {"epochs", "env.steps"}
    if not is_resized or then.get("validation_interval") is None:  # None suits any length.
        keys.add("validation_interval")
    if not is_resized and "regression_patience" in today:  # It is part of the default length.
        keys.add("regression_patience")
    if "model.name" in given and has_other_model:
        keys = {key for key in keys if not key.startswith("model.")}
    keys -= given | _NO_SETTINGS
    # No default names code, and a stored name must not be loaded unasked.
    keys -= {key for key in ("model.name", "env.name") if trust.code_named(key, then.get(key))}
    return {key: then.get(key) for key in keys if not key.startswith("env.kwargs")}


def other_than_today(config: ConfigDict, kept: Settings) -> Settings:
    """Picks the `kept` values that are not today's defaults."""
    today = _settings(config)
    return {key: value for key, value in sorted(kept.items()) if value != today.get(key)}


def announce(config: ConfigDict, kept: Settings) -> None:
    """Says which of the `kept` values differ from today's defaults."""
    today = _settings(config)
    changed = other_than_today(config, kept)
    if changed:
        logger.info(
            "Going on with the settings that this run began with: %s. --restart takes today's "
            "defaults.",
            listing([f"{k}={value} (today {today.get(k)})" for k, value in changed.items()], 30),
        )


def from_run(
    stored: StoredRun, overrides: Mapping[str, Any], experiment_class: type | None = None
) -> tuple[ConfigDict, type]:
    """Returns the config and the experiment class with which a run folder trains further."""
    stored_class = predictor.load_code(stored)
    stored.code.check_checkpoints()
    config = resolve.from_stored(stored.config, overrides)
    config.checkpoint_dir = str(stored.folder.location)
    if "experiment" in overrides:
        stored_class = loading.load_class(config.experiment)
    settings = config.experiment_kwargs.config
    if own_models.is_own(settings.get("model.name")):  # Its file may have moved.
        settings.model.name = own_models.register(stored.code.find(settings.model.name))
    has_other_environment = any(key.endswith("env.name") for key in overrides)
    if trust.code_named("env.name", settings.get("env.name")) and not has_other_environment:
        name = (stored.preprocessing or {}).get("environment", settings.env.name)
        settings.env.name = Source(name, {}).found_by(stored.code.find).name
    values = resolve.short_keys(config.to_dict())
    for key, value in values.items():
        require_secret(key, value)
    if in_memory.was_in_memory(values.get("data.path")):
        raise UsageError(
            f"{stored.folder.location}: was trained on data in memory, of which it keeps no "
            "copy. Call haiku_models.train with that data again."
        )
    return config, experiment_class or stored_class


def _settings(config: ConfigDict) -> Settings:
    """As config.json would hold them."""
    return resolve.short_keys(redaction.settings(files.plain(config)))
