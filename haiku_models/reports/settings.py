"""Runs that differ only in their seeds, pooled; and how sure a difference between two pools is."""

import dataclasses
import functools
import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from haiku_models.errors import UsageError
from haiku_models.reports.records import Copy, Record
from haiku_models.runs import identity, intervals
from haiku_models.runs.folder import RunFolder
from haiku_models.runs.intervals import Estimate

logger = logging.getLogger(__name__)

_POOLED_KEYS = ("random_seed", "seeds", "data.fold")


@dataclasses.dataclass
class Setting:
    """The runs of one config on one set of data."""

    keys: dict[str, Any]
    records: list[Record]

    @functools.cached_property
    def copies(self) -> list[Copy]:
        """Each seed or fold once. Unfinished runs count only if no run has finished."""
        finished = [record for record in self.records if not record.state]
        if not self.are_folds:
            return _each_once([copy for r in finished or self.records for copy in r.copies])
        folds: dict[int, list[Copy]] = {}
        for part in (part for record in finished or self.records for part in record.parts):
            folds.setdefault(part.config["data.fold"], []).extend(part.copies)
        return [_averaged(f"fold {fold}", _each_once(folds[fold])) for fold in sorted(folds)]

    @property
    def are_folds(self) -> bool:
        """Whether the copies are a cross-validation's folds, each with the mean of its seeds."""
        return bool(self.records[0].parts)

    @property
    def recipe(self) -> str:
        """The name of the config."""
        return self.records[0].config["recipe"]

    @property
    def is_agent(self) -> bool:
        """Whether the runs learnt in an environment."""
        return any(record.env_steps_per_step for record in self.records)

    @property
    def pool(self) -> Callable[[Any], Estimate]:
        """How to pool scores: the mean, or for agents' heavy tails the interquartile mean."""
        plain = functools.partial(intervals.mean, are_folds=self.are_folds)
        return intervals.interquartile_mean if self.is_agent else plain

    @functools.cached_property
    def test_rows(self) -> dict[str, list[str]]:
        """The ids and targets of the first run's test rows, by column, if it has saved targets."""
        columns = _first_run(self).predictions
        targets = {name: cells for name, cells in columns.items() if name.startswith("target")}
        return targets and targets | {"id": columns.get("id", [])}

    def shown(self, key: str) -> str:
        """A key's value as the user gave it. The identity has a file's hash, and not its path."""
        value = self.keys.get(key)
        given = self.records[0].config.get(key)
        if identity.is_content(value) and isinstance(given, str):
            return f"{Path(given).name} ({str(value).removeprefix('content ')[:6]})"
        if value is None:
            return "-"
        return json.dumps(value) if isinstance(value, list) else str(value)

    def values(self, metric: str) -> list[float]:
        """Returns each copy's value of a metric, where that is known and finite."""
        found = (copy.metrics.get(metric) for copy in self.copies)
        return [value for value in found if value is not None and math.isfinite(value)]


def find(paths: Sequence[str]) -> list[Setting]:
    """Groups the runs at these paths. Any other folder stands for its runs and its sweeps."""
    folders: dict[Path, RunFolder] = {}
    for given in map(RunFolder, paths):
        patterns = () if given.config.exists() else ("*/config.json", "*/trial-*/config.json")
        inside = sorted(config for pattern in patterns for config in given.path.glob(pattern))
        for folder in [RunFolder(config.parent) for config in inside] or [given]:
            folders.setdefault(folder.path.resolve(), folder)
    pools: dict[str, Setting] = {}
    for folder in folders.values():
        try:
            record = Record(folder)
        except UsageError as error:
            if len(folders) == 1 or not folder.config.exists():
                raise
            logger.warning("Leaving out a run: %s", error)
            continue
        config = (record.parts or [record])[0].config
        also = ("training_steps", "validation_interval", *(record.trial.get("values") or ()))
        keys = {key: config.get(key) for key in also} | record.identity
        keys = {k: v for k, v in keys.items() if k not in _POOLED_KEYS and v is not None}
        pools.setdefault(json.dumps(keys, sort_keys=True), Setting(keys, [])).records.append(record)
    if not pools:
        raise UsageError(f"{paths[0]}: holds no run that can be read.")
    return list(pools.values())


def differing_keys(settings: Sequence[Setting]) -> list[str]:
    """The keys whose values are not all the same."""
    keys = sorted({key for setting in settings for key in setting.keys})
    return [
        key for key in keys if any(s.keys.get(key) != settings[0].keys.get(key) for s in settings)
    ]


def difference(first: Setting, second: Setting, metric: str) -> tuple[Estimate, str] | None:
    """Returns the first setting's score less the second's, and what the interval is over."""
    first_scores = first.values(metric)
    second_scores = second.values(metric)
    if not first_scores or not second_scores:
        return None
    are_paired = first.are_folds and second.are_folds and len(first_scores) == len(second_scores)
    if are_paired and _same_rows(first, second):
        gaps = np.subtract(first_scores, second_scores)
        return intervals.mean(gaps, are_folds=True), "the same folds"
    if min(len(first_scores), len(second_scores)) > 1 and not (first.are_folds or second.are_folds):
        compare = intervals.interquartile_mean if first.is_agent else intervals.difference
        return compare(first_scores, second_scores), "seeds"
    if len(first_scores) == len(second_scores) == 1 and (
        found := _over_rows(first, second, metric)
    ):
        return found, "test rows, not seeds"
    gap = first.pool(first_scores).value - second.pool(second_scores).value
    return Estimate(gap, math.nan, math.nan), "nothing: add seeds"


def _each_once(copies: Sequence[Copy]) -> list[Copy]:
    kept: dict[str, Copy] = {}
    for copy in copies:
        if kept.setdefault(copy.label, copy).metrics != copy.metrics:
            logger.warning("One setting has two results for %s. The first is used.", copy.label)
    return list(kept.values())


def _averaged(label: str, seeds: Sequence[Copy]) -> Copy:
    by_name: Any = {name: [seed.metrics.get(name) for seed in seeds] for name in seeds[0].metrics}
    means = {
        name: None if None in values else float(np.mean(values)) for name, values in by_name.items()
    }
    return Copy(label, means, seeds[0].curves)


def _same_rows(first: Setting, second: Setting) -> bool:
    if first.are_folds and [c.label for c in first.copies] != [c.label for c in second.copies]:
        return False
    return bool(first.test_rows) and first.test_rows == second.test_rows


def _first_run(setting: Setting) -> Record:
    parts = [part for record in setting.records for part in record.parts]
    return min(parts, key=lambda part: part.config["data.fold"], default=setting.records[0])


def _over_rows(first: Setting, second: Setting, metric: str) -> Estimate | None:
    """A paired bootstrap, where both runs predicted one target for the same rows."""
    pair = [_first_run(setting).predictions for setting in (first, second)]
    if metric not in ("test/rmse", "test/mae", "test/accuracy") or not _same_rows(first, second):
        return None
    if not all(
        all(columns.get(name, [""])) for columns in pair for name in ("target", "prediction")
    ):
        return None
    first_score, second_score = (_score_by_rows(columns, metric) for columns in pair)
    count = len(pair[0]["target"])
    return intervals.over_rows(lambda rows: first_score(rows) - second_score(rows), count)


def _score_by_rows(columns: Mapping[str, list[str]], metric: str) -> Callable[[np.ndarray], float]:
    """Returns a run's metric as a function of the indices of test rows, with any row weights."""
    predicted, truth = np.array([columns["prediction"], columns["target"]])
    power = 2 if metric == "test/rmse" else 1
    if metric == "test/accuracy":
        scores = predicted == truth
    else:
        scores = np.abs(predicted.astype(float) - truth.astype(float)) ** power
    if "weight" not in columns:
        return lambda rows: scores[rows].mean() ** (1 / power)
    weights = np.array(columns["weight"], float)
    return lambda rows: np.average(scores[rows], weights=weights[rows]) ** (1 / power)
