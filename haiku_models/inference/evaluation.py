"""`haiku-models evaluate`: a finished run's metrics on new data, or in another environment."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from haiku_models import findings
from haiku_models.config import resolve
from haiku_models.data import in_memory
from haiku_models.errors import UsageError
from haiku_models.launch import job
from haiku_models.runs import files, identity, intervals
from haiku_models.runs.metrics import mean_metrics
from haiku_models.training.experiment import Experiment
from haiku_models.training.selection import Checkpoints
from haiku_models.training.stored_run import StoredRun
from haiku_models.training.task import Task

logger = logging.getLogger(__name__)

_FIXED_SECTIONS = ("model", "optimizer", "heads", "graph")
# These keys decided what was fitted, which the run's preprocessing.json now holds.
_FIXED_KEYS = """
    experiment seeds init_from pretrained regression_loss quantile tweedie_power cross_fit
    fit_temperature normalize_observations
    env.masks env.channels env.hindsight
    data.target data.task data.target_transform data.target_bounds data.classes
    data.target_encoding data.target_limits data.weight data.exposure
    data.text data.increasing data.decreasing
    data.features data.ignore data.categorical data.numeric data.dates data.max_categories
    data.horizon data.series data.season data.window data.known_ahead
    data.size data.crop_fraction data.interpolation data.background data.frames data.frame_rate
    data.tokenizer data.lowercase data.min_count data.max_vocabulary
"""


def evaluate(
    stored: StoredRun,
    opened: Experiment,
    best_checkpoints: Checkpoints,
    path: str | None,
    overrides: Mapping[str, Any],
) -> dict[str, Any]:
    """Tests a run's best weights, and writes nothing.

    Args:
      stored: the run.
      opened: the run's experiment, in predict mode.
      best_checkpoints: the run's weights.
      path: labelled data. Without it, the run is tested as its config says.
      overrides: changes to the run's config, by short dotted key.

    Returns:
      "metrics", and for several seeds "seeds" and "intervals", as in result.json.
    """
    if path is not None and not overrides:
        by_seed = opened.test_on(best_checkpoints, path)
    else:
        with contextlib.closing(with_overrides(stored, type(opened), overrides)) as experiment:
            if path is None:
                by_seed = _on_stored_data(experiment, best_checkpoints, stored, overrides)
            else:
                by_seed = experiment.test_on(best_checkpoints, path)
        experiment.devices.release()
    result: dict[str, Any] = {"metrics": mean_metrics("test", by_seed)}
    if len(by_seed) > 1:
        seeds = [mean_metrics("test", [metrics]) for metrics in by_seed]
        pairs = zip(opened.seeds, seeds, strict=True)
        result["seeds"] = [{"seed": seed, "metrics": metrics} for seed, metrics in pairs]
        result["intervals"] = intervals.of_metrics(seeds)
    return result


def with_overrides(
    stored: StoredRun, cls: type[Experiment], overrides: Mapping[str, Any]
) -> Experiment:
    """Builds the run's experiment with `overrides`. Refuses keys that the weights depend on."""
    config = resolve.from_stored(stored.config, overrides)
    _require_same_model(stored.config, files.plain(config))
    fitted = stored.preprocessing
    changes_environment = "env.name" in overrides and isinstance(fitted, dict)
    if changes_environment:
        fitted = fitted | {"environment": overrides["env.name"]}
    experiment = job.build(cls, "evaluate", config, stored_preprocessing=fitted)
    if not changes_environment:  # A name that the user has typed needs no consent.
        experiment.task.find_code_with(stored.code.find)
    return experiment


def task_with_data(stored: StoredRun, cls: type[Experiment]) -> Task | None:
    """Returns the run's task with its data loaded, if that data is still as it was in training."""
    try:
        with findings.muted():
            experiment = with_overrides(stored, cls, {})
            changed = identity.changed_data(stored.identity, experiment.data_fingerprint())
    except UsageError:
        return None
    return None if changed else experiment.task


def _require_same_model(stored: Mapping[str, Any], changed: Mapping[str, Any]) -> None:
    before = resolve.short_keys(stored)
    for key, value in resolve.short_keys(changed).items():
        is_fixed = key.partition(".")[0] in _FIXED_SECTIONS
        is_fixed |= key in _FIXED_KEYS.split()
        if is_fixed and str(value) != str(before.get(key)):
            raise UsageError(
                f"--config.{key}: the weights were trained with {before.get(key)!r}, so it cannot "
                "change now. Make the data as the run expects it, or train another."
            )


def _on_stored_data(
    experiment: Experiment,
    best_checkpoints: Checkpoints,
    stored: StoredRun,
    overrides: Mapping[str, Any],
) -> Sequence[Mapping[str, float]]:
    if "env" in experiment.config:  # An agent is tested there, whatever its log.
        return [experiment.test(best) for best in best_checkpoints]
    if in_memory.was_in_memory(experiment.config.get("data.path")):
        raise UsageError(f"{stored.folder.location}: was trained on data in memory. Give an INPUT.")
    by_seed = [experiment.test(best) for best in best_checkpoints]
    if not by_seed[0]:
        raise UsageError(f"{stored.folder.location}: has no test data of its own. Give an INPUT.")
    changed = identity.changed_data(stored.identity, experiment.data_fingerprint())
    changes_split = any(key.startswith("data.") and key != "data.path" for key in overrides)
    if ("data.path" in changed or changes_split) and "data.test_path" not in overrides:
        logger.warning(
            "The data is not as it was in training, so its test part may hold examples that the "
            "model has learnt from. To test on all of a new file, give that as INPUT."
        )
    return by_seed
