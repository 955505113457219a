"""Several settings side by side, ranked on validation data. Each task has a separate ranking."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from haiku_models.errors import UsageError, counted, listing
from haiku_models.reports import charts, likeness, records, settings
from haiku_models.reports.settings import Setting
from haiku_models.reports.suite import Suite
from haiku_models.runs import directions, files, intervals, summary
from haiku_models.templates import markup
from haiku_models.templates.markup import Html

NO_SUITE = "expected finished runs of agents on two tasks or more."
_MOST_KEYS_IN_A_LABEL = 3
_ABOUT_IQM = (
    "Agents are ranked by the interquartile mean (IQM) of their seeds' scores, which leaves out "
    "the best and the worst quarter. A run itself prints the mean."
)


class Comparison:
    """The settings at some paths, by task.

    Args:
      paths: runs, or folders of them.
      metric: what to rank by and to compare. By default the runs are ranked as they choose their
        best weights, and compared by the figure that their field quotes.
      reference: as for `Suite`.
    """

    def __init__(
        self, paths: Sequence[str], metric: str | None = None, reference: str | None = None
    ) -> None:
        found = settings.find(paths)
        if metric:
            directions.check_metric(metric, _metric_names(found))
        self.rankings = [Ranking(group, metric) for group in likeness.by_task(found)]
        self.settings = [setting for ranking in self.rankings for setting in ranking.settings]
        self._task_keys = likeness.differing_keys([r.settings[0] for r in self.rankings])
        self.suite = None
        """The agents that were tested in an environment, if there are several tasks of those."""
        tested = [r for r in self.rankings if r.has_environment and r.compared.startswith("test/")]
        if len(tested) > 1:
            self.suite = Suite([r.settings for r in tested], tested[0].compared, reference)
        elif reference:
            raise UsageError(f"--reference: {NO_SUITE}")

    def title(self, ranking: "Ranking") -> str:
        """Says what sets a ranking's task apart, or nothing if there is only one task."""
        if len(self.rankings) == 1:
            return ""
        first = ranking.settings[0]
        keys = [key for key in self._task_keys if key in first.keys]
        named = listing([f"{key}={first.shown(key)}" for key in keys], 4)
        return f"Task {self.rankings.index(ranking) + 1}" + (named and f": {named}")

    def notes(self) -> list[str]:
        """Returns what a reader needs to know of the figures."""
        texts = []
        if len(self.rankings) > 1:
            cause = listing(self._task_keys) or "their test rows"
            texts.append(
                f"The runs are of {len(self.rankings)} tasks, which differ in {cause}. Each task "
                "has a ranking."
            )
        if any(ranking.statistic == "IQM" for ranking in self.rankings):
            texts.append(_ABOUT_IQM)
        return texts

    def text(self) -> str:
        """The rankings and the differences, for a terminal."""
        parts = [f"{self.title(ranking)}\n{ranking.text()}" for ranking in self.rankings]
        return "\n\n".join([part.removeprefix("\n") for part in parts] + self.overview())

    def overview(self) -> list[str]:
        """The notes, and any figures over all tasks, for a terminal."""
        return [*self.notes(), *([self.suite.text()] if self.suite else [])]

    def write(self, path: Path, title: str, *more: Html) -> None:
        """Writes the page, with `more` sections after the rankings."""
        summaries = [markup.section(self.title(r), *r.summary()) for r in self.rankings]
        details = [r.details(self.title(r).partition(":")[0]) for r in self.rankings]
        page = markup.document(
            title,
            *(markup.tag("p", note) for note in self.notes()),
            self.suite.section() if self.suite else Html(),
            *(summaries if len(summaries) > 1 else self.rankings[0].summary()),
            *more,
            *details,
        )
        with files.replacing(path) as file:
            file.write(page)


class Ranking:
    """The settings of one task, best first. `metric` is as for `Comparison`."""

    def __init__(self, found: Sequence[Setting], metric: str | None) -> None:
        known = _metric_names(found)
        short = metric and directions.short_name(metric)
        if f"validation/{short}" not in known:  # The metric is another task's.
            metric = short = None
        # Of fewer than four seeds, the interquartile mean is the mean.
        is_trimmed = any(setting.is_agent and len(setting.copies) >= 4 for setting in found)
        self.statistic = "IQM" if is_trimmed else "mean"
        self.has_environment = bool(found[0].keys.get("env.name"))
        self.headline = short or records.headline(sorted(known))
        selections = {record.selection for setting in found for record in setting.records}
        shared = selections.pop() if len(selections) == 1 else None
        by_name = f"validation/{self.headline}", bool(directions.is_higher_better(self.headline))
        self.ranked_by, higher = (
            directions.chosen_metric(metric, shared) if metric else shared or by_name
        )
        self.direction = "highest" if higher else "lowest"
        tested = f"test/{self.headline}"
        self.compared = tested if tested in known else f"validation/{self.headline}"

        def rank(setting: Setting) -> float:
            values = setting.values(self.ranked_by)
            if not values:
                return math.inf
            score = setting.pool(values).value
            return -score if higher else score

        self.settings = sorted(found, key=rank)
        self.keys = settings.differing_keys(found)

    def text(self) -> str:
        """The ranking and the differences, for a terminal."""
        tables = summary.aligned(self._ranking(), left=2), summary.aligned(self._differences())
        return "\n\n".join("\n".join(table) for table in tables if table)

    def summary(self) -> list[Html]:
        """The ranking and the differences, for a page."""
        header, *rows = self._ranking()
        coloured = [[markup.key(_colour(i), row[0]), *row[1:]] for i, row in enumerate(rows)]
        runs = counted(sum(len(setting.records) for setting in self.settings), "run")
        about = f"{counted(len(rows), 'setting')} in {runs}, the {self.direction} {self.ranked_by}"
        differences = self._differences()
        return [
            markup.aside(f"{about} first. Figures are over the copies, with 95% intervals."),
            markup.table([header, *coloured], "numbers ranking"),
            markup.aside("Differences from the first:") if differences else Html(),
            markup.table(differences, "numbers") if differences else Html(),
        ]

    def details(self, task: str) -> Html:
        """The curves, the keys and the folders, under headings that name any `task`."""
        suffix = task and f" ({task})"
        sections = [
            markup.section(f"Learning curves{suffix}", *self._curves()),
            markup.section(f"Settings that differ{suffix}", self._keys()),
            markup.folded(f"Run folders{suffix}", self._folders()),
        ]
        return markup.joined(sections)

    def _label(self, setting: Setting) -> str:
        if len(self.keys) > _MOST_KEYS_IN_A_LABEL or not self.keys:
            same_recipe = [s for s in self.settings if s.recipe == setting.recipe]
            keys = settings.differing_keys(same_recipe)
            named = [f"{key}={setting.shown(key)}" for key in keys[:_MOST_KEYS_IN_A_LABEL]]
            if len(keys) > len(named):
                named.append("…")
            return " ".join([setting.recipe, *named]).strip()
        return " ".join(f"{key}={setting.shown(key)}" for key in self.keys)

    def _legend(self, index: int) -> str:
        values = ", ".join(self.settings[index].shown(key) for key in self.keys)
        short = values if len(values) <= 24 else self.settings[index].recipe
        return f"#{index + 1} {short}"

    def _ranking(self) -> list[list[str]]:
        names = list(dict.fromkeys((self.ranked_by, f"validation/{self.headline}", self.compared)))
        columns = [(self.statistic, name) for name in names]
        columns = list(dict.fromkeys([*columns, ("mean", self.compared)]))
        rows = [["", "setting", "copies", *map(" ".join, columns), ""]]
        for index, setting in enumerate(self.settings):
            cells = [_score(setting, *column) for column in columns]
            count = counted(len(setting.copies), "fold" if setting.are_folds else "seed")
            states = [record.state for record in setting.records if record.state]
            state = states[0] if states else ""
            if 0 < len(states) < len(setting.records):
                state = f"{len(states)} unfinished left out"
            rows.append([f"#{index + 1}", self._label(setting), count, *cells, state])
        return rows

    def _differences(self) -> list[list[str]]:
        rows = []
        for index, other in enumerate(self.settings[1:], 2):
            found = settings.difference(self.settings[0], other, self.compared)
            if found:
                (value, lower, upper), over = found
                verdict = "clear" if lower > 0 or upper < 0 else "within the noise"
                shown = summary.with_interval(value, lower, upper)
                rows.append(
                    [f"#1 minus #{index}", shown, "" if math.isnan(lower) else verdict, over]
                )
        header = ["", f"difference in {self.statistic} {self.compared}", "", "interval over"]
        return [header, *rows] if rows else []

    def _curves(self) -> list[Html]:
        shown = self.settings[: len(charts.COLOURS)]
        unit = "environment steps" if shown[0].is_agent else "steps"
        names = (f"validation/{self.headline}", f"train/{self.headline}", "train/loss")
        figures = []
        for name in dict.fromkeys(names):
            by_setting = [
                [copy.curves[name] for copy in s.copies if name in copy.curves] for s in shown
            ]
            lines = [
                charts.pooled(self._legend(index), _colour(index), curves, setting.pool)
                for index, (setting, curves) in enumerate(zip(shown, by_setting, strict=True))
                if curves
            ]
            if lines:
                figures.append(charts.lines(name, lines, unit, wide=True))
        note = f"Lines are the {self.statistic} of the copies, and bands its 95% interval."
        if len(shown) < len(self.settings):
            note += f" These are the best {len(shown)} settings."
        return [markup.aside(note), markup.grid(figures[:2], "charts large")]

    def _keys(self) -> Html:
        if not self.keys:
            return Html()
        rows: Any = [["", *self.keys]]
        for rank, setting in enumerate(self.settings, 1):
            rows.append([f"#{rank}", *(setting.shown(key) for key in self.keys)])
        if len(self.keys) > len(rows):
            rows = list(zip(*rows, strict=True))
        return markup.table(rows)

    def _folders(self) -> Html:
        paths = (", ".join(str(r.folder.path) for r in s.records) for s in self.settings)
        return markup.table([["", "folders"], *([f"#{i}", p] for i, p in enumerate(paths, 1))])


def _metric_names(found: Sequence[Setting]) -> set[str]:
    return {name for s in found for copy in s.copies for name in (*copy.metrics, *copy.curves)}


def _score(setting: Setting, statistic: str, metric: str) -> str:
    values = setting.values(metric)
    if not values:
        return "-"
    if statistic == "IQM":
        return summary.with_interval(*setting.pool(values))
    return summary.with_interval(*intervals.mean(values, are_folds=setting.are_folds))


def _colour(index: int) -> str:
    return charts.COLOURS[index] if index < len(charts.COLOURS) else charts.GREY
