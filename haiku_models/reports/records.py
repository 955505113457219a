"""What a run folder says about its run, finished or not."""

import collections
import csv
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from haiku_models.config.resolve import short_keys
from haiku_models.runs import directions, files, metrics
from haiku_models.runs.folder import TRIAL_FILE, RunFolder
from haiku_models.runs.predictions import unguarded

_HEADLINES = (
    "return",
    "regret",
    "mase",
    "deviance",
    "pinball",
    "rmse",
    "accuracy",
    "perplexity",
    "chamfer",
    "loss",
)
_ENV_STEPS = "env_steps"


class Curve(NamedTuple):
    """A metric's finite values [X], at rising steps or environment steps [X]."""

    x: np.ndarray
    y: np.ndarray


@dataclasses.dataclass(frozen=True)
class Copy:
    """One seed's or one fold's part of a run: its metrics so far, and its curves."""

    label: str
    metrics: Mapping[str, float | None]
    curves: Mapping[str, Curve]


class Record:
    """Reads a run's files as they are needed."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        stored = folder.read_config()
        self.identity: dict[str, Any] = stored.pop("identity")
        self.config = short_keys(stored)
        self.result = files.read_json(folder.result) if folder.result.exists() else None
        folds = map(folder.fold, range(self.config.get("data.folds") or 0))
        self.folds = [Record(fold) for fold in folds if fold.config.exists()]

    @functools.cached_property
    def trial(self) -> dict[str, Any]:
        """For a sweep's trial, its "values" and any "error"."""
        path = self.folder.path / TRIAL_FILE
        return files.read_json(path) if path.exists() else {}

    @property
    def parts(self) -> list["Record"]:
        """The runs of single folds: this run if it is a fold, or else its folds."""
        return [self] if self.config.get("data.fold") is not None else self.folds

    @functools.cached_property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl."""
        return metrics.read_rows(self.folder.metrics)

    @functools.cached_property
    def env_steps_per_step(self) -> int | None:
        """How many environment steps make a step, if this is an agent's run."""
        rows = (row for row in self.rows if row["step"])
        sizes = (v // row["step"] for row in rows for k, v in row.items() if k.endswith(_ENV_STEPS))
        return next(sizes, None)

    @functools.cached_property
    def copies(self) -> list[Copy]:
        """The folds, or else the seeds. Where only a mean was logged, each seed has that curve."""
        if self.folds:
            return [Copy(f"fold {i}", f.metrics, f.curves) for i, f in enumerate(self.folds)]
        count = self.config.get("seeds")
        first = self.config["random_seed"]
        if not isinstance(count, int) or count == 1:
            return [Copy(f"seed {first}", self.metrics, self.curves)]
        rows = metrics.read_rows(self.folder.seed_metrics)
        seed_results = (self.result or {}).get("seeds")
        differing = {k for row in rows for k, v in row.items() if k != "step" and len({*v}) > 1}
        copies = []
        for index in range(count):
            seed_rows = [
                {k: row[k][index] for k in differing & {*row}} | {"step": row["step"]}
                for row in rows
            ]
            curves = self.curves | self._curves(seed_rows)
            final = seed_results[index]["metrics"] if seed_results else self._so_far(curves)
            copies.append(Copy(f"seed {first + index}", final, curves))
        return copies

    @functools.cached_property
    def curves(self) -> dict[str, Curve]:
        """The curve of each metric, and of the throughput."""
        return self._curves(self.rows + metrics.read_rows(self.folder.timings))

    @property
    def metrics(self) -> Mapping[str, float | None]:
        """The result's metrics or, before there is a result, those of the best validation."""
        return self.result["metrics"] if self.result else self._so_far(self.curves)

    @property
    def selection(self) -> tuple[str, bool]:
        """The validation metric that picks the best weights, and whether higher is better."""
        name = self.config["best_model_eval_metric"] or headline(self.curves or self.metrics)
        higher = self.config["best_model_eval_metric_higher_is_better"]
        if higher is None or not self.config["best_model_eval_metric"]:
            higher = bool(directions.is_higher_better(name))
        return "validation/" + name.removeprefix("validation/"), higher

    @property
    def state(self) -> str:
        """How far an unfinished run has come, or "" for a finished run."""
        if self.trial.get("error") and not self.result:
            return "failed"
        if self.folds:
            done = sum(fold.result is not None for fold in self.folds)
            return "" if self.result else f"{done} of {self.config['data.folds']} folds done"
        step = max((r["step"] for r in self.rows), default=0)
        total = self.config["training_steps"]
        return "" if self.result or step == total else f"at step {step:,} of {total or 0:,}"

    @functools.cached_property
    def predictions(self) -> dict[str, list[str]]:
        """The columns of test_predictions.csv, as text."""
        if not self.folder.test_predictions.exists():
            return {}
        with self.folder.test_predictions.open(encoding="utf-8", newline="") as file:
            columns = zip(*csv.reader(file), strict=False)
            return {name: list(map(unguarded, cells)) for name, *cells in columns}

    def random_score(self, metric: str) -> float | None:
        """What random actions scored, if this is an agent's finished run."""
        return (self.result or {}).get("baselines", {}).get("random", {}).get(metric)

    def _curves(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Curve]:
        points: dict[str, dict[int, float]] = collections.defaultdict(dict)
        for row in rows:
            for name, value in row.items():
                if "/" in name and value is not None and not name.endswith(_ENV_STEPS):
                    points[name][row["step"] * (self.env_steps_per_step or 1)] = value
        return {
            name: Curve(*np.array(sorted(by_step.items())).T) for name, by_step in points.items()
        }

    def _so_far(self, curves: Mapping[str, Curve]) -> dict[str, float]:
        if not curves:
            return {}
        selected, higher = self.selection
        if selected not in curves:
            return {}
        steps, scores = curves[selected]
        step = steps[scores.argmax() if higher else scores.argmin()]
        return {
            name: float(curve.y[curve.x == step][0])
            for name, curve in curves.items()
            if name.startswith("validation/") and step in curve.x
        }


def headline(names: Iterable[str]) -> str:
    """Picks the metric that is usually quoted from full `names`, and drops its section."""
    held_out = [
        name.partition("/")[2] for name in names if name.startswith(("test/", "validation/"))
    ]
    return next((name for name in (*_HEADLINES, *held_out) if name in held_out), "loss")
