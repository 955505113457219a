"""Runs that differ only in their seeds, pooled; and how sure a difference between two pools is."""

import dataclasses
import functools
import json
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from haiku_models.errors import UsageError
from haiku_models.reports.records import Copy, Record
from haiku_models.runs import intervals
from haiku_models.runs.folder import RunFolder
from haiku_models.runs.intervals import Estimate

logger = logging.getLogger(__name__)

_NO_SETTING = ("random_seed", "seeds", "data.fold")


@dataclasses.dataclass
class Setting:
    """The runs of one config on one set of data."""

    keys: dict[str, Any]
    records: list[Record]

    @functools.cached_property
    def copies(self) -> list[Copy]:
        """Each seed once, even if launched twice. Finished ones are not mixed with others."""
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
    def is_agent(self) -> bool:
        """Whether it learnt in an environment."""
        return any(record.unit_size for record in self.records)

    @property
    def pool(self) -> Callable[[Any], Estimate]:
        """Returns have heavy tails, so agents get the interquartile mean."""
        plain = functools.partial(intervals.mean, are_folds=self.are_folds)
        return intervals.interquartile_mean if self.is_agent else plain

    def values(self, metric: str) -> list[float]:
        """Those that are known and finite, of each copy."""
        found = (copy.metrics.get(metric) for copy in self.copies)
        return [value for value in found if value is not None and math.isfinite(value)]


def find(paths: Sequence[str]) -> list[Setting]:
    """Groups the runs at these paths. A folder that is no run stands for the runs inside it."""
    folders: dict[Path, RunFolder] = {}
    for given in map(RunFolder, paths):
        inside = [] if given.config.exists() else sorted(given.path.glob("*/config.json"))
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
        keys = {k: v for k, v in keys.items() if k not in _NO_SETTING and v is not None}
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
    """The first's score less the second's, and what its interval is over."""
    ours, theirs = first.values(metric), second.values(metric)
    if not ours or not theirs:
        return None
    if (
        first.are_folds
        and second.are_folds
        and _same_rows(first, second)
        and len(ours) == len(theirs)
    ):
        return intervals.mean(np.subtract(ours, theirs), are_folds=True), "the same folds"
    if min(len(ours), len(theirs)) > 1 and not (first.are_folds or second.are_folds):
        compare = intervals.interquartile_mean if first.is_agent else intervals.difference
        return compare(ours, theirs), "seeds"
    if len(ours) == len(theirs) == 1 and (found := _over_rows(first, second, metric)):
        return found, "test rows, not seeds"
    gap = first.pool(ours).value - second.pool(theirs).value
    return Estimate(gap, math.nan, math.nan), "nothing: add seeds"


def _each_once(copies: Sequence[Copy]) -> list[Copy]:
    kept: dict[str, Copy] = {}
    for copy in copies:
        if kept.setdefault(copy.label, copy).metrics != copy.metrics:
            logger.warning("One setting has two results for %s. The first is used.", copy.label)
    return list(kept.values())


def _averaged(label: str, seeds: Sequence[Copy]) -> Copy:
    each: Any = {name: [seed.metrics.get(name) for seed in seeds] for name in seeds[0].metrics}
    means = {name: None if None in own else float(np.mean(own)) for name, own in each.items()}
    return Copy(label, means, seeds[0].curves)


def _same_rows(first: Setting, second: Setting) -> bool:
    if first.are_folds and [c.label for c in first.copies] != [c.label for c in second.copies]:
        return False
    ours, theirs = (_first_run(setting).predictions for setting in (first, second))
    names = [name for name in ours if name == "id" or name.startswith("target")]
    return bool(names) and all(ours[name] == theirs.get(name) for name in names)


def _first_run(setting: Setting) -> Record:
    parts = [part for record in setting.records for part in record.parts]
    return min(parts, key=lambda part: part.config["data.fold"], default=setting.records[0])


def _over_rows(first: Setting, second: Setting, metric: str) -> Estimate | None:
    """A paired bootstrap, where both predicted one target for the same rows."""
    pair = [_first_run(setting).predictions for setting in (first, second)]
    if metric not in ("test/rmse", "test/mae", "test/accuracy") or not _same_rows(first, second):
        return None
    if not all(all(own.get(name, [""])) for own in pair for name in ("target", "prediction")):
        return None
    guesses, truth = np.array([own["prediction"] for own in pair]), np.array(pair[0]["target"])
    power = 2 if metric == "test/rmse" else 1
    if metric == "test/accuracy":
        each = guesses == truth[None]
    else:
        each = np.abs(guesses.astype(float) - truth.astype(float)[None]) ** power
    return intervals.over_rows(
        lambda rows: np.subtract(*each[:, rows].mean(axis=1) ** (1 / power)), len(truth)
    )
