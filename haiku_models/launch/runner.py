"""Running a config to its end, and reporting on it: as one job, or as a job for each fold."""

import collections
import contextlib
import copy
import csv
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from haiku_models import console, findings, stores
from haiku_models.hardware import hosts
from haiku_models.launch import job, modes
from haiku_models.launch.stopping import StopRequest
from haiku_models.runs import files, identity, intervals, mirror, trust
from haiku_models.runs.folder import RunFolder
from haiku_models.runs.store import Series
from haiku_models.training import selection
from haiku_models.training.experiment import Experiment

logger = logging.getLogger(__name__)

Prepare = Callable[[ConfigDict], job.Job]


class Finished(NamedTuple):
    """Where a run is, and its result.json, if its experiment has one."""

    folder: Path | str
    result: dict[str, Any] | None


def run(
    config: ConfigDict,
    prepare: Prepare = job.prepare,
    mode: str = "train",
    *,
    restart: bool = False,
    stop: StopRequest | None = None,
) -> Finished:
    """Runs the job that `prepare` makes of a config, or of each of its folds."""
    if mode.startswith("eval"):  # An evaluator follows the trainer's files and lock.
        stores.require_local(f"checkpoint_dir with --jaxline_mode={mode}", config.checkpoint_dir)
    with mirror.training_in(config.checkpoint_dir):
        return _run(config, prepare, mode, restart, stop)


def _run(
    config: ConfigDict, prepare: Prepare, mode: str, restart: bool, stop: StopRequest | None
) -> Finished:
    def run_job(job_config: ConfigDict, restart: bool) -> Finished:
        with contextlib.ExitStack() as at_end:
            with findings.collected():
                prepared = prepare(job_config)
                prepared = prepared if restart else job.resumed(prepared)
                if prepared.experiment is not None:  # The report still uses its programs.
                    at_end.callback(prepared.experiment.devices.release)
                result = modes.run(prepared, mode, restart=restart, stop=stop)
            if hosts.is_chief() and not mode.startswith("eval"):
                _report(prepared.folder, prepared.experiment)
        return Finished(prepared.folder.location, result)

    count = _folds(config)
    if not count:
        return run_job(config, restart)
    config = copy.deepcopy(config)
    run_identity, config.experiment = _identity_and_experiment(config, prepare)
    if config.checkpoint_dir:
        parent = RunFolder(config.checkpoint_dir)
    else:
        parent = RunFolder.by_default(config.recipe, run_identity)
    is_training = not mode.startswith("eval")
    if is_training:
        hosts.from_chief(lambda: _claim(parent, config, run_identity, restart))
    folds = []
    for index in range(count):
        logger.info("Fold %d of %d, counted from 0.", index, count)
        folds.append(run_job(_of_fold(config, index, parent.fold(index).location), False))
    result = _pooled([fold.result or {} for fold in folds])
    if is_training and hosts.is_chief():
        _join_predictions(parent, count)
        files.write_json(parent.result, result)
        _report(parent)
    return Finished(parent.location, result)


def identify(config: ConfigDict, prepare: Prepare = job.prepare) -> identity.Identity:
    """Loads the data, and returns the run's identity."""
    return _identity_and_experiment(config, prepare)[0]


def _identity_and_experiment(config: ConfigDict, prepare: Prepare) -> tuple[identity.Identity, str]:
    if not _folds(config):
        with contextlib.closing(prepare(config)) as prepared:
            return prepared.identity, prepared.config.experiment
    with console.quietly():  # The first fold will log the same messages again.
        first, experiment = _identity_and_experiment(_of_fold(config, 0, None), prepare)
    return {key: value for key, value in first.items() if key != "data.fold"}, experiment


def _folds(config: ConfigDict) -> int:
    """How many folds to run: 0 if the config has no folds, or asks for a single fold."""
    data: Any = (config.experiment_kwargs.get("config") or {}).get("data")
    is_ours = isinstance(data, ConfigDict) and {"folds", "fold", "split_seed"} <= {*data}
    return (data.folds or 0) if is_ours and data.fold is None else 0


def _of_fold(config: ConfigDict, index: int, folder: Path | str | None) -> ConfigDict:
    fold_config = copy.deepcopy(config)
    fold_config.experiment_kwargs.config.data.fold = index
    fold_config.checkpoint_dir = folder and str(folder)
    return fold_config


def _claim(
    parent: RunFolder, config: ConfigDict, run_identity: identity.Identity, restart: bool
) -> None:
    with parent.locked():
        parent.claim(config, run_identity, restart=restart)
        trust.record_training(parent)
        parent.result.unlink(missing_ok=True)


def _pooled(results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    def means(by_fold: Sequence[dict[str, Any]]) -> dict[str, float]:
        pooled = {}
        for name in by_fold[0]:
            if all(name in fold for fold in by_fold):
                values = np.array([fold[name] for fold in by_fold])
                pooled[name] = (values.sum() if "/count" in name else values.mean()).item()
        return pooled

    metrics = [result["metrics"] for result in results]
    pooled = {
        "step": max(result["step"] for result in results),
        "metrics": means(metrics),
        "last_step": max(result["last_step"] for result in results),
        "stopped_early": all(result["stopped_early"] for result in results),
        "baselines": {
            name: means([result["baselines"][name] for result in results])
            for name in results[0]["baselines"]
            if all(name in result["baselines"] for result in results)
        },
        "warnings": _of_folds([result["warnings"] for result in results]),
        "intervals": intervals.of_metrics(metrics, are_folds=True),
        "folds": [
            {"fold": index, "step": result["step"], "metrics": result["metrics"]}
            for index, result in enumerate(results)
        ],
    }
    importances: collections.Counter[str] = collections.Counter()
    for result in results:
        importances.update(result.get("importances", {}))
    if importances:
        pooled["importances"] = {
            name: total / len(results) for name, total in importances.most_common()
        }
    return pooled


def _of_folds(warnings: Sequence[Sequence[str]]) -> list[str]:
    """Lists each fold's findings. A finding that differs only in its figures is listed once."""
    listed: dict[str, str] = {}
    for index, found in enumerate(warnings):
        for text in found:
            is_shared = all(text in other for other in warnings)
            form = text if is_shared else re.sub(r"[0-9][0-9,.]*", "", text)
            listed.setdefault(form, text if is_shared else f"Fold {index}: {text}")
    return list(listed.values())


def _join_predictions(parent: RunFolder, count: int) -> None:
    """Joins the folds' test predictions, so that each row has a model that never saw it."""
    sources = [parent.fold(index).test_predictions for index in range(count)]
    if not all(source.exists() for source in sources):
        return
    rows: list[dict[str, Any]] = []
    for index, source in enumerate(sources):
        with source.open(encoding="utf-8", newline="") as file:
            rows += [row | {"fold": index} for row in csv.DictReader(file)]
    with files.replacing(parent.test_predictions) as file:
        names = list(dict.fromkeys(name for row in rows for name in row))
        writer = csv.DictWriter(file, names, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def _report(folder: RunFolder, experiment: Experiment | None = None) -> None:
    from haiku_models.reports import single  # Imports Matplotlib.

    try:
        if experiment is not None:
            best_checkpoints = selection.from_nested(Series(folder.checkpoints / "best").load()[1])
            shown = experiment.illustrations(best_checkpoints)
            if shown is not None:
                files.write_json(folder.illustrations, shown)
        single.write(folder)
    except Exception as error:  # The run itself is complete.
        logger.warning("%s could not be written: %r.", folder.report, error)
