"""A sweep's trials as their folders tell of them, and their ranking."""

import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from haiku_models.errors import UsageError, suggestion
from haiku_models.reports import markup, records
from haiku_models.reports.comparison import Comparison
from haiku_models.reports.records import Record
from haiku_models.reports.settings import Setting
from haiku_models.runs import files, predictions, summary
from haiku_models.runs.folder import RunFolder

_MOST_SHOWN = 20


class Trial:
    """One trial's run folder. Its trial.json has its `values`, and its `error` if it failed."""

    def __init__(self, sweep: Path, number: int) -> None:
        self.number, self.folder = number, RunFolder(sweep / f"trial-{number:03}")
        self._file = self.folder.path / "trial.json"
        stored = files.read_json(self._file) if self._file.exists() else {}
        self.values: dict[str, str] | None = stored.get("values")
        self.error: str | None = stored.get("error")
        self.is_final = stored.get("is_final", False)
        self.record = Record(self.folder) if self.folder.result.exists() else None

    @property
    def is_settled(self) -> bool:
        """Whether it has ended, or has failed as it would again."""
        return self.record is not None or self.is_final

    def note(
        self, values: Mapping[str, str], error: str | None = None, *, is_final: bool = False
    ) -> None:
        """Writes trial.json."""
        self.folder.path.mkdir(parents=True, exist_ok=True)
        files.write_json(self._file, {"values": values, "error": error, "is_final": is_final})

    def ranked_by(self, metric: str | None) -> tuple[str, bool]:
        """Of a finished trial: the validation metric to go by, and whether higher is better."""
        assert self.record is not None
        if metric is None or f"validation/{metric}" == self.record.selection[0]:
            return self.record.selection
        known = [n.partition("/")[2] for n in self.record.metrics if n.startswith("validation/")]
        if metric not in known:
            raise UsageError(f"--metric: validation has no {metric!r}. {suggestion(metric, known)}")
        return f"validation/{metric}", summary.is_higher_better(metric)

    def loss(self, metric: str | None) -> float:
        """Its score, turned so that lower is better. Without one, infinity."""
        if self.record is None:
            return math.inf
        name, higher = self.ranked_by(metric)
        score = self.score(name)[0]
        return math.inf if score is None else -score if higher else score

    def score(self, name: str) -> tuple[Any, Any, Any]:
        """A metric over its seeds or folds, as reports pool it, with its bounds; or three Nones."""
        setting = Setting({}, [self.record] if self.record else [])
        if not self.record or not (values := setting.values(name)):
            return None, None, None
        value, lower, upper = map(float, setting.pool(values))
        return value, lower, upper


def conclude(
    sweep: Path, trials: Sequence[Trial], metric: str | None, command: Sequence[str]
) -> str:
    """Writes results.csv and report.html, and returns the ranking with the winner's command."""
    ranked = sorted((t for t in trials if t.values is not None), key=lambda t: t.loss(metric))
    best, keys = ranked[0], list(ranked[0].values or ())
    names = []
    if best.record is not None:
        headline = records.headline(best.record.metrics)
        wanted = (best.ranked_by(metric)[0], f"validation/{headline}", f"test/{headline}")
        names = [name for name in dict.fromkeys(wanted) if name in best.record.metrics]
    with files.replacing(sweep / "results.csv") as file:
        predictions.write_csv(file, _columns(ranked, keys, names))

    rows = [["trial", *keys, *names, ""]]
    rows += [
        [str(t.number), *(t.values or {}).values(), *_cells(t, names)] for t in ranked[:_MOST_SHOWN]
    ]
    lines = summary.aligned(rows, left=len(keys) + 1)
    lines += [f"and {len(ranked) - _MOST_SHOWN:,} more"] * (len(ranked) > _MOST_SHOWN)
    failures = [[t.number, t.error] for t in trials if t.error and t.record is None]
    lines += [""] * bool(failures)
    lines += [f"Trial {n}: {str(error).splitlines()[0]}" for n, error in failures[:_MOST_SHOWN]]
    if best.loss(metric) < math.inf:
        own = (f"--config.{key}={value}" for key, value in (best.values or {}).items())
        repeat = shlex.join([*command, *own])
        lines += ["", f"The best by {names[0]} is {best.folder.path}. To repeat it:", f"  {repeat}"]
        failed = [markup.table([["trial", "error"], *failures])] if failures else []
        Comparison([str(sweep)], metric).write(
            sweep / "report.html",
            sweep.resolve().name,
            markup.section("To repeat the winner", markup.tag("pre", repeat)),
            markup.section("Failed trials", *failed),
        )
    return "\n".join([*lines, "", f"Sweep folder: {sweep}"])


def _status(trial: Trial) -> str:
    return "done" if trial.record else "failed" if trial.error else "unfinished"


def _cells(trial: Trial, names: Sequence[str]) -> list[str]:
    scores = (summary.with_interval(*trial.score(name)) for name in names)
    return [*scores, "" if trial.record else _status(trial)]


def _columns(ranked: Sequence[Trial], keys: Sequence[str], first: Sequence[str]) -> dict[str, Any]:
    results = [(trial.record and trial.record.result) or {"metrics": {}} for trial in ranked]
    columns: dict[str, Any] = {"trial": [trial.number for trial in ranked]}
    columns |= {key: [(trial.values or {})[key] for trial in ranked] for key in keys}
    for name in dict.fromkeys(
        [*first, *(name for result in results for name in result["metrics"])]
    ):
        columns[name] = [result["metrics"].get(name) for result in results]
        if name in first:
            pooled = zip(*(trial.score(name) for trial in ranked), strict=True)
            columns |= dict(zip((name, f"{name}_lower", f"{name}_upper"), pooled, strict=True))
    return columns | {
        "status": list(map(_status, ranked)),
        "error": [None if trial.record else trial.error for trial in ranked],
        "folder": [trial.folder.path.name for trial in ranked],
    }
