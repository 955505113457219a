"""A sweep's trials, read from their folders, and their ranking."""

import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from haiku_models import redaction
from haiku_models.reports import records, writing
from haiku_models.reports.comparison import Comparison
from haiku_models.reports.records import Record
from haiku_models.reports.settings import Setting
from haiku_models.runs import directions, files, predictions, summary
from haiku_models.runs.folder import TRIAL_FILE, WINNER_FILE, RunFolder

_MOST_SHOWN = 20
_POOLED_KEYS = ("random_seed", "data.fold")  # Trials that differ in these are pooled, not ranked.

Metric = tuple[str, bool]
"""A validation metric's full name, and whether higher is better."""


class Trial:
    """One trial's run folder. Its trial.json has its `values`, and its `error` if it failed."""

    def __init__(self, sweep: Path, number: int) -> None:
        self.number = number
        self.folder = RunFolder(sweep / f"trial-{number:03}")
        self._file = self.folder.path / TRIAL_FILE
        stored = files.read_json(self._file) if self._file.exists() else {}
        self.values: dict[str, str] | None = stored.get("values")
        self.error: str | None = stored.get("error")
        self._is_final = stored.get("is_final", False)
        self.record = Record(self.folder) if self.folder.result.exists() else None

    @property
    def is_settled(self) -> bool:
        """Whether the trial has finished, or has failed in a way that would repeat."""
        return self.record is not None or self._is_final

    def write(
        self, values: Mapping[str, str], error: str | None = None, *, is_final: bool = False
    ) -> None:
        """Writes trial.json. After an error that `is_final`, the trial is not tried again."""
        self.folder.path.mkdir(parents=True, exist_ok=True)
        content = {"values": redaction.settings(values), "error": error and redaction.text(error)}
        files.write_json(self._file, content | {"is_final": is_final})

    def loss(self, metric: Metric | None) -> float:
        """The trial's score, negated if higher is better. Infinity if it has no score."""
        if metric is None:
            return math.inf
        name, is_higher_better = metric
        score, _, _ = self.score(name)
        if score is None:
            return math.inf
        return -score if is_higher_better else score

    def score(self, name: str) -> tuple[Any, Any, Any]:
        """A metric pooled over seeds or folds, with its lower and upper bounds; or three Nones."""
        if self.record and (values := (setting := Setting({}, [self.record])).values(name)):
            value, lower, upper = map(float, setting.pool(values))
            return value, lower, upper
        return None, None, None


def ranked_by(trials: Sequence[Trial], flag: str | None) -> Metric | None:
    """The metric to rank by: `--metric`, or else the first finished trial's selection metric."""
    record = next((trial.record for trial in trials if trial.record), None)
    if record is None:
        return None
    if not flag:
        return record.selection
    directions.check_metric(flag, record.metrics)
    return directions.chosen_metric(flag, record.selection)


def conclude(sweep: Path, trials: Sequence[Trial], flag: str | None, command: Sequence[str]) -> str:
    """Writes results.csv and report.html, and returns the ranking with the winner's command."""
    metric = ranked_by(trials, flag)
    ranked = sorted((t for t in trials if t.values is not None), key=lambda t: t.loss(metric))
    best = ranked[0]
    keys = list(best.values or ())
    names = []
    if best.record is not None and metric is not None:
        headline = records.headline(best.record.metrics)
        wanted = (metric[0], f"validation/{headline}", f"test/{headline}")
        names = [name for name in dict.fromkeys(wanted) if name in best.record.metrics]
    with files.replacing(sweep / "results.csv") as file:
        predictions.write_csv(file, _columns(ranked, keys, names))

    rows = [["trial", *keys, *names, ""]]
    rows += [
        [str(t.number), *(t.values or {}).values(), *_cells(t, names)] for t in ranked[:_MOST_SHOWN]
    ]
    lines = summary.aligned(rows, left=len(keys) + 1)
    if len(ranked) > _MOST_SHOWN:
        lines.append(f"and {len(ranked) - _MOST_SHOWN:,} more")
    failures = [
        f"Trial {t.number}: {t.error.splitlines()[0]}" for t in trials if t.error and not t.record
    ]
    if failures:
        lines += ["", *failures[:_MOST_SHOWN]]
    if metric is not None and best.loss(metric) < math.inf:
        lines += ["", *_winner(sweep, ranked, metric, command)]
    return "\n".join([*lines, "", f"Sweep folder: {sweep}"])


def _winner(
    sweep: Path, ranked: Sequence[Trial], metric: Metric, command: Sequence[str]
) -> list[str]:
    comparison = Comparison([str(sweep)], f"{metric[0]}:{'max' if metric[1] else 'min'}")
    are_pooled = bool({*_POOLED_KEYS} & {*(ranked[0].values or ())})
    lines = [comparison.text()] if are_pooled else comparison.overview()
    lines = [line for text in lines for line in (text, "")]
    if comparison.suite:
        comparison.suite.write_csv(sweep / "tasks.csv")
    repeats = []
    for ranking in comparison.rankings:  # Each task has a winner.
        candidates = ranking.settings[:1] if are_pooled else ranking.settings
        folders = [record.folder.path for setting in candidates for record in setting.records]
        best = next((t for t in ranked if t.record and t.folder.path in folders), None)
        if best is None:
            continue
        flags = (
            f"--config.{k}={v}" for k, v in (best.values or {}).items() if k not in _POOLED_KEYS
        )
        repeats.append(shlex.join(map(redaction.text, [*command, *flags])))
        heading = f"The {ranking.direction} {metric[0]} is that of {best.folder.path}."
        lines += filter(None, [comparison.title(ranking), f"{heading} To repeat it:"])
        lines.append(f"  {repeats[-1]}")
    with files.replacing(sweep / WINNER_FILE) as file:
        file.writelines(f"{repeat}\n" for repeat in repeats)
    writing.write_study(comparison, sweep, sweep / "report.html")
    return lines


def _status(trial: Trial) -> str:
    return "done" if trial.record else "failed" if trial.error else "unfinished"


def _cells(trial: Trial, names: Sequence[str]) -> list[str]:
    scores = (summary.with_interval(*trial.score(name)) for name in names)
    return [*scores, "" if trial.record else _status(trial)]


def _columns(ranked: Sequence[Trial], keys: Sequence[str], first: Sequence[str]) -> dict[str, Any]:
    results = [(trial.record and trial.record.result) or {"metrics": {}} for trial in ranked]
    columns: dict[str, Any] = {"trial": [trial.number for trial in ranked]}
    columns |= {key: [(trial.values or {})[key] for trial in ranked] for key in keys}
    names = [name for result in results for name in result["metrics"]]
    for name in dict.fromkeys([*first, *names]):
        columns[name] = [result["metrics"].get(name) for result in results]
        if name in first:
            pooled = zip(*(trial.score(name) for trial in ranked), strict=True)
            columns |= dict(zip((name, f"{name}_lower", f"{name}_upper"), pooled, strict=True))
    return columns | {
        "status": list(map(_status, ranked)),
        "error": [None if trial.record else trial.error for trial in ranked],
        "folder": [trial.folder.path.name for trial in ranked],
    }
