"""A config, run to its end and reported on: as one job, or as one for each fold."""

import collections
import copy
import csv
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from haiku_models import console, stores
from haiku_models.hardware import hosts
from haiku_models.launch import job, modes
from haiku_models.launch.stopping import StopRequest
from haiku_models.runs import files, identity, intervals, mirror, trust
from haiku_models.runs.folder import RunFolder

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
    if mode.startswith("eval"):  # It follows a trainer through the folder's files and lock.
        stores.require_local(f"checkpoint_dir with --jaxline_mode={mode}", config.checkpoint_dir)
    with mirror.training_in(config.checkpoint_dir):
        return _run(config, prepare, mode, restart, stop)


def _run(
    config: ConfigDict, prepare: Prepare, mode: str, restart: bool, stop: StopRequest | None
) -> Finished:
    def run_job(prepared: job.Job, afresh: bool) -> Finished:
        prepared = prepared if afresh else job.resumed(prepared)
        result = modes.run(prepared, mode, restart=afresh, stop=stop)
        if hosts.is_chief() and not mode.startswith("eval"):
            _report(prepared.folder, prepared)
        return Finished(prepared.folder.location, result)

    count = _folds(config)
    if not count:
        return run_job(prepare(config), restart)
    whole, run_identity = _whole(config, prepare)
    is_training = not mode.startswith("eval")
    if is_training:
        hosts.from_chief(lambda: _claim(whole, config, run_identity, restart))
    folds = []
    for index in range(count):
        logger.info("Fold %d of %d, counted from 0.", index, count)
        folds.append(run_job(prepare(_of_fold(config, index, whole.fold(index).location)), False))
    result = _pooled([fold.result or {} for fold in folds])
    if is_training and hosts.is_chief():
        _join_predictions(whole, count)
        files.write_json(whole.result, result)
        _report(whole)
    return Finished(whole.location, result)


def identify(config: ConfigDict, prepare: Prepare = job.prepare) -> identity.Identity:
    """Loads the data, and returns what makes this run the one that it is."""
    return _whole(config, prepare)[1] if _folds(config) else _closed(prepare(config)).identity


def _folds(config: ConfigDict) -> int:
    """How many folds to run: none, if the config asks for a single one of them."""
    data: Any = (config.experiment_kwargs.get("config") or {}).get("data")
    is_ours = isinstance(data, ConfigDict) and {"folds", "fold", "split_seed"} <= {*data}
    return (data.folds or 0) if is_ours and data.fold is None else 0


def _of_fold(config: ConfigDict, index: int, folder: Path | str | None) -> ConfigDict:
    own = copy.deepcopy(config)
    own.experiment_kwargs.config.data.fold = index
    own.checkpoint_dir = folder and str(folder)
    return own


def _whole(config: ConfigDict, prepare: Prepare) -> tuple[RunFolder, identity.Identity]:
    with console.quietly():  # The first fold will say it all again.
        first = _closed(prepare(_of_fold(config, 0, None)))
    found = {key: value for key, value in first.identity.items() if key != "data.fold"}
    if config.checkpoint_dir:
        return RunFolder(config.checkpoint_dir), found
    return RunFolder.by_default(config.recipe, found), found


def _closed(prepared: job.Job) -> job.Job:
    prepared.driver.close()
    return prepared


def _claim(whole: RunFolder, config: ConfigDict, found: identity.Identity, restart: bool) -> None:
    with whole.locked():
        whole.claim(config, found, restart=restart)
        trust.record_training(whole)
        whole.result.unlink(missing_ok=True)


def _pooled(results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    def means(each: Sequence[dict[str, Any]]) -> dict[str, float]:
        names = [name for name in each[0] if all(name in own for own in each)]
        pool: Any = {name: np.sum if "/count" in name else np.mean for name in names}
        return {name: pool[name]([own[name] for own in each]).item() for name in names}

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


def _join_predictions(whole: RunFolder, count: int) -> None:
    """Each row is then predicted by a model that never saw it."""
    sources = [whole.fold(index).test_predictions for index in range(count)]
    if not all(source.exists() for source in sources):
        return
    rows: list[dict[str, Any]] = []
    for index, source in enumerate(sources):
        with source.open(encoding="utf-8", newline="") as file:
            rows += [row | {"fold": index} for row in csv.DictReader(file)]
    with files.replacing(whole.test_predictions) as file:
        names = list(dict.fromkeys(name for row in rows for name in row))
        writer = csv.DictWriter(file, names, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def _report(folder: RunFolder, prepared: job.Job | None = None) -> None:
    from haiku_models.reports import single  # It brings Matplotlib.

    try:
        if prepared:
            prepared.driver.illustrate(folder)
        single.write(folder)
    except Exception as error:  # The run itself is complete.
        logger.warning("%s could not be written: %r.", folder.report, error)
