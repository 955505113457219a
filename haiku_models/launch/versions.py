"""Resolving a config under the defaults with which its run began."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from haiku_models.config import defaults, resolve
from haiku_models.launch import runner
from haiku_models.runs import files, identity
from haiku_models.runs.folder import RunFolder

logger = logging.getLogger(__name__)


def continued(
    config: ConfigDict,
    recipe: str | ConfigDict,
    overrides: Mapping[str, Any],
    prepare: runner.Prepare,
) -> ConfigDict:
    """Returns `config`, which `recipe` and `overrides` resolve to, or that with earlier defaults.

    Those are of another version, or were chosen for another length. They are taken if the run is
    there with them: in the folder given, or under their hash. Of several, the last used is.
    """
    if config.checkpoint_dir:
        folders = [RunFolder(config.checkpoint_dir)]
    else:
        folders = [RunFolder(path) for path in sorted(Path("runs").glob("*"))]
    runs = [folder for folder in folders if folder.is_run()]
    runs.sort(key=lambda folder: folder.path.stat().st_mtime, reverse=True)
    stored = [folder.read_config() for folder in runs]
    keys = [key for key in (defaults.KEY, defaults.BUDGET) if key in config]
    keys = [key for key in keys if key not in overrides]
    asked = _origin(config, keys)
    origins = dict.fromkeys(_origin(own, keys) for own in stored)
    if origins.keys() <= {asked}:
        return config
    for origin in sorted(origins, key=lambda own: (own != asked, -own.version)):
        if origin.version > asked.version:
            continue
        own = dict(zip((defaults.KEY, defaults.BUDGET), origin, strict=True))
        older = resolve.resolve(recipe, {**overrides, **{key: own[key] or None for key in keys}})
        if config.checkpoint_dir or _is_begun(older, stored, prepare):
            _tell(origin, asked)
            return older
    return config


class _Origin(NamedTuple):
    version: int
    budget: int  # or 0


def _origin(config: Any, keys: Sequence[str]) -> _Origin:
    """As far as `keys` show it."""
    found = {key: config.get(key) for key in keys}
    return _Origin(found.get(defaults.KEY) or 1, found.get(defaults.BUDGET) or 0)


def _tell(origin: _Origin, asked: _Origin) -> None:
    if origin.version < asked.version:
        logger.info(
            "This run began with defaults_version=%d, and goes on with those defaults. "
            "--restart takes the newest, %d.",
            *(origin.version, asked.version),
        )
    elif origin.budget and asked.budget and origin.budget != asked.budget:
        logger.info(
            "This run began with the defaults for %s environment steps, and goes on with them. "
            "--restart chooses anew.",
            f"{origin.budget:,}",
        )


def _is_begun(config: ConfigDict, stored: list[dict[str, Any]], prepare: runner.Prepare) -> bool:
    """The settings are compared first, as the hash needs the data loaded."""
    settings = resolve.short_keys(files.plain(config))
    if not any(identity.has_settings(own["identity"], settings) for own in stored):
        return False
    return RunFolder.by_default(config.recipe, runner.identify(config, prepare)).is_run()
