"""Resolving a config under the defaults with which its run began."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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
    """Returns `config`, which `recipe` and `overrides` resolve to, or that of an earlier version.

    That is so if the run is there under the earlier one: in the folder given, or under its hash.
    """
    newest = config.get(defaults.KEY) or 1
    if newest == 1 or defaults.KEY in overrides:
        return config
    if config.checkpoint_dir:
        folders = [RunFolder(config.checkpoint_dir)]
    else:
        folders = [RunFolder(path) for path in sorted(Path("runs").glob("*"))]
    stored = [folder.read_config() for folder in folders if folder.is_run()]
    versions = sorted({own.get(defaults.KEY) or 1 for own in stored}, reverse=True)
    if not versions or versions[-1] >= newest:
        return config
    for version in (number for number in versions if number <= newest):
        older = resolve.resolve(recipe, {**overrides, defaults.KEY: version})
        if config.checkpoint_dir or _is_begun(older, stored, prepare):
            if version < newest:
                logger.info(
                    "This run began with defaults_version=%d, and goes on with those defaults. "
                    "--restart takes the newest, %d.",
                    *(version, newest),
                )
            return older
    return config


def _is_begun(config: ConfigDict, stored: list[dict[str, Any]], prepare: runner.Prepare) -> bool:
    """The settings are compared first, as the hash needs the data loaded."""
    settings = resolve.short_keys(files.plain(config))
    if not any(identity.has_settings(own["identity"], settings) for own in stored):
        return False
    return RunFolder.by_default(config.recipe, runner.identify(config, prepare)).is_run()
