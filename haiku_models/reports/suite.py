"""Agents over several tasks, as papers report them: by task, normalised, and in aggregate."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from haiku_models.config.resolve import LENGTH_KEYS
from haiku_models.data.tables import numeric
from haiku_models.data.tables.files import read_table
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.table import bad_rows
from haiku_models.errors import UsageError, counted, listing
from haiku_models.reports import charts, likeness, settings
from haiku_models.reports.settings import Setting
from haiku_models.runs import aggregates, directions, files, intervals, predictions
from haiku_models.runs.intervals import Estimate
from haiku_models.runs.summary import aligned, with_interval
from haiku_models.templates import markup
from haiku_models.templates.markup import Html

Scale = tuple[float, float]
"""The scores that are normalised to 0 and to 1."""
_STATISTICS = {
    "IQM": aggregates.interquartile_mean,
    "mean": aggregates.mean,
    "median": aggregates.median,
}
_MOST_COMPARED = 5
_THRESHOLDS = 101
_ENOUGH_SEEDS = 10


class Task(NamedTuple):
    """A task's finished runs."""

    name: str
    scores: dict[str, np.ndarray]  # each seed's, by method
    scale: Scale

    def normalised(self, method: str) -> np.ndarray:
        """A method's scores on the task's scale. All are 0 if no run has beaten random actions."""
        low, high = self.scale
        return (self.scores[method] - low) / (high - low or np.inf)


class Suite:
    """Methods that were each trained on some tasks.

    A method is a recipe, with those of its given keys that vary within any one task. So a recipe
    stays one method when its defaults, or the user's keys, are chosen for each task.

    Args:
      by_task: the settings of each task.
      metric: the full name of the score.
      reference: a table with each task's `Scale`. By default that runs from the score of random
        actions to the best run's.
    """

    def __init__(
        self, by_task: Sequence[Sequence[Setting]], metric: str, reference: str | None = None
    ) -> None:
        self._metric = metric
        self._reference = reference
        firsts = [group[0] for group in by_task]
        environments = [first.records[0].config["env.name"] for first in firsts]
        names = _told_apart(environments, firsts, likeness.differing_keys)
        scales = _read_scales(reference, names) if reference else {}
        varied = _varied_keys(by_task)
        self.tasks = []
        for name, group in zip(names, by_task, strict=True):
            found = zip(_methods(group, varied), (s.values(metric) for s in group), strict=True)
            scores = {method: np.array(values) for method, values in found if values}
            if scores:
                self.tasks.append(Task(name, scores, scales.get(name) or self._scale(group)))
        methods = list(dict.fromkeys(method for task in self.tasks for method in task.scores))
        complete = {
            method: [task.normalised(method) for task in self.tasks]
            for method in methods
            if all(method in task.scores for task in self.tasks)
        }
        self.aggregates = {
            method: {name: statistic(scores) for name, statistic in _STATISTICS.items()}
            for method, scores in complete.items()
        }
        ranked = sorted(complete, key=lambda method: -self.aggregates[method]["IQM"].value)
        self.normalised = {method: complete[method] for method in ranked}
        """Of the methods that have every task, the highest IQM first."""
        self.methods = list(dict.fromkeys([*ranked, *methods]))

    def text(self) -> str:
        """The tables and their notes, for a terminal."""
        tables = ("\n".join(aligned(rows)) for rows in self._tables if rows[1:])
        return "\n\n".join([*tables, *self._notes()])

    def section(self) -> Html:
        """The tables and the performance profiles, for a page."""
        tables = (markup.tag("p", markup.table(t, "numbers")) for t in self._tables if t[1:])
        notes = map(markup.aside, self._notes())
        return markup.section("Over all tasks", *notes, *tables, self._profiles())

    def write_csv(self, path: Path) -> None:
        """Writes a row for each task and method, and then for each aggregate and method."""
        rows: list[dict[str, Any]] = [
            {"task": task.name, "method": method, "seeds": len(task.scores[method])}
            | _fields("score", intervals.mean(task.scores[method]))
            | _fields("normalised", intervals.mean(task.normalised(method)))
            | dict(zip(("low", "high"), task.scale, strict=True))
            for task, method in itertools.product(self.tasks, self.methods)
            if method in task.scores
        ]
        rows += [
            {"task": f"{name} of all tasks", "method": method}
            | _fields("normalised", self.aggregates[method][name])
            for name, method in itertools.product(_STATISTICS, self.normalised)
        ]
        with files.replacing(path) as file:
            predictions.write_csv(file, {key: [row.get(key) for row in rows] for key in rows[0]})

    def _scale(self, group: Sequence[Setting]) -> Scale:
        """From the score of random actions, or else the worst run's, to the best score."""
        scores = [score for setting in group for score in setting.values(self._metric)]
        is_lower_better = directions.is_higher_better(self._metric) is False
        best, worst = (min, max) if is_lower_better else (max, min)
        found = (r.random_score(self._metric) for setting in group for r in setting.records)
        low = next((score for score in found if score is not None), worst(scores))
        return low, best(low, *scores)

    @functools.cached_property
    def _tables(self) -> list[list[list[str]]]:
        def by_task(title: str, scores_of: Any) -> list[list[str]]:
            def cell(task: Task, method: str) -> str:
                if method not in task.scores:
                    return "-"
                return with_interval(*intervals.mean(scores_of(task, method)))

            rows = ([t.name, *(cell(t, method) for method in self.methods)] for t in self.tasks)
            return [[title, *self.methods], *rows]

        overall = [
            [method, *(with_interval(*each) for each in self.aggregates[method].values())]
            for method in self.normalised
        ]
        pairs = itertools.combinations([*self.normalised.items()][:_MOST_COMPARED], 2)
        chances = [
            [f"{first} over {second}", with_interval(*aggregates.probability_of_improvement(x, y))]
            for (first, x), (second, y) in pairs
        ]
        return [
            by_task(f"mean {self._metric}", lambda task, method: task.scores[method]),
            by_task("normalised", Task.normalised),
            [[f"normalised, over {counted(len(self.tasks), 'task')}", *_STATISTICS], *overall],
            [["", "probability of improvement"], *chances],
        ]

    def _notes(self) -> list[str]:
        scale = "0 for random actions and 1 for the best run here"
        scale = f"0 at low and 1 at high in {self._reference}" if self._reference else scale
        notes = [f"A normalised score is {scale}."]
        seeds = [len(task) for scores in self.normalised.values() for task in scores]
        if seeds and min(seeds) > 1:
            notes.append("Intervals over all tasks are 95%, from a bootstrap of each task's seeds.")
            if min(seeds) < _ENOUGH_SEEDS:
                notes[-1] += f" With only {min(seeds)} seeds, they are too narrow."
        if lacking := [method for method in self.methods if method not in self.normalised]:
            notes.append(f"No aggregate is given for {listing(lacking)}, as some task is missing.")
        return notes

    def _profiles(self) -> Html:
        if not self.normalised:
            return Html()
        runs = np.concatenate([task for scores in self.normalised.values() for task in scores])
        margin = 0.02 * max(np.ptp(runs), 1)
        thresholds = np.linspace(min(runs.min(), 0) - margin, max(runs.max(), 1), _THRESHOLDS)
        lines = [
            charts.Line(method, colour, thresholds, aggregates.profile(scores, thresholds))
            for colour, (method, scores) in zip(
                charts.COLOURS, self.normalised.items(), strict=False
            )
        ]
        title = "Performance profiles: the share of runs above a score"
        return markup.grid([charts.lines(title, lines, "normalised score", True)], "charts large")


def _fields(name: str, estimate: Estimate) -> dict[str, float | None]:
    numbers = [float(number) if np.isfinite(number) else None for number in estimate]
    return dict(zip((name, f"{name}_lower", f"{name}_upper"), numbers, strict=True))


def _given(setting: Setting) -> Setting:
    """The setting, with only the keys that the user gave."""
    config = setting.records[0].config
    known = {key: config.get(key) for key in LENGTH_KEYS} | setting.keys
    given = {key: known[key] for key in config.get("given_keys", ()) if key in known}
    return Setting(given, setting.records)


def _varied_keys(by_task: Sequence[Sequence[Setting]]) -> set[tuple[str, str]]:
    """Each recipe, with each given key that varies among its runs of any one task."""
    return {
        (recipe, key)
        for group in by_task
        for recipe in {setting.recipe for setting in group}
        for key in settings.differing_keys([_given(s) for s in group if s.recipe == recipe])
    }


def _methods(group: Sequence[Setting], varied: set[tuple[str, str]]) -> list[str]:
    """Names the methods of one task. Names clash only after edits to code or defaults."""
    given = map(_given, group)
    names = [_label(g.recipe, g, [k for k in g.keys if (g.recipe, k) in varied]) for g in given]
    return _told_apart(names, group, settings.differing_keys)


def _told_apart(
    names: Sequence[str], named: Sequence[Setting], differing_keys: Callable[..., list[str]]
) -> list[str]:
    """Adds, to each name that several settings have, the keys in which those settings differ."""
    pairs = list(zip(names, named, strict=True))
    return [
        _label(name, setting, differing_keys([other for n, other in pairs if n == name]))
        for name, setting in pairs
    ]


def _label(name: str, setting: Setting, keys: Sequence[str]) -> str:
    return " ".join([name, *(f"{key}={setting.shown(key)}" for key in keys if key in setting.keys)])


def _read_scales(path: str, tasks: Sequence[str]) -> Mapping[str, Scale]:
    options = ReadOptions(expected=("task", "low", "high"))
    table = read_table(path, options)
    name, *bounds = (table.column_named("--reference", column) for column in options.expected)
    rows = numeric.of_columns(table, bounds, options)
    faults = {row: "low and high are equal" for row, (a, b) in enumerate(rows.values) if a == b}
    faults |= {row: reasons[0] for row, reasons in rows.unreadable.items()}
    names = table.text(name).str.strip()
    faults |= dict.fromkeys(np.flatnonzero(names.duplicated()), "its task is listed twice")
    if faults:
        raise bad_rows(table, faults, "Give each task two scores, which become 0 and 1.")
    scales = dict(zip(names, map(tuple, rows.values.tolist()), strict=True))
    if lacking := [task for task in tasks if task not in scales]:
        raise UsageError(f"{path}: expected a row for each task, but it lacks {listing(lacking)}.")
    return scales
