"""Several settings side by side, ranked on validation data."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from haiku_models.errors import UsageError, counted, suggestion
from haiku_models.reports import charts, records, settings
from haiku_models.reports.settings import Setting
from haiku_models.runs import directions, files, summary
from haiku_models.templates import markup
from haiku_models.templates.markup import Html

_MOST_KEYS_IN_A_LABEL = 3
_ABOUT_DATA = ("data.", "env.", "training data")


class Comparison:
    """The settings at some paths, best first.

    Args:
      paths: runs, or folders of them.
      metric: what to rank by and to compare. By default the runs are ranked as they choose their
        best weights, and compared by the figure that their field quotes.
    """

    def __init__(self, paths: Sequence[str], metric: str | None = None) -> None:
        found = settings.find(paths)
        known = {name for s in found for c in s.copies for name in (*c.metrics, *c.curves)}
        short = metric and metric.rpartition("/")[2].partition(":")[0]
        if short and f"validation/{short}" not in known:
            choices = sorted(n.partition("/")[2] for n in known if n.startswith("validation/"))
            raise UsageError(
                f"--metric: no run has validated {short!r}. {suggestion(short, choices)}"
            )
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
        return "\n\n".join(["\n".join(table) for table in tables if table] + self.warnings())

    def write(self, path: Path, title: str, *more: Html) -> None:
        """Writes the page, with `more` sections after the ranking."""
        header, *rows = self._ranking()
        coloured = [[markup.key(_colour(i), row[0]), *row[1:]] for i, row in enumerate(rows)]
        kind = "interquartile means with bootstrap" if self.settings[0].is_agent else "means with"
        runs = counted(sum(len(setting.records) for setting in self.settings), "run")
        about = f"{counted(len(rows), 'setting')} in {runs}"
        about += f", the {self.direction} {self.ranked_by} first."
        differences = self._differences()
        page = markup.document(
            title,
            markup.aside(f"{about} Figures are {kind} 95% intervals."),
            *(markup.tag("p", markup.tag("b", warning)) for warning in self.warnings()),
            markup.table([header, *coloured], "numbers ranking"),
            *more,
            markup.section("Differences", differences and markup.table(differences, "numbers")),
            markup.section("Learning curves", *self._curves()),
            markup.section("Settings that differ", self._keys()),
            markup.folded("Run folders", self._folders()),
        )
        with files.replacing(path) as file:
            file.write(page)

    def _label(self, setting: Setting) -> str:
        if len(self.keys) > _MOST_KEYS_IN_A_LABEL or not self.keys:
            same_recipe = [s for s in self.settings if _recipe(s) == _recipe(setting)]
            keys = settings.differing_keys(same_recipe)
            named = [f"{key}={_value(setting, key)}" for key in keys[:_MOST_KEYS_IN_A_LABEL]]
            if len(keys) > len(named):
                named.append("…")
            return " ".join([_recipe(setting), *named]).strip()
        return " ".join(f"{key}={_value(setting, key)}" for key in self.keys)

    def _legend(self, index: int) -> str:
        values = ", ".join(_value(self.settings[index], key) for key in self.keys)
        short = values if len(values) <= 24 else _recipe(self.settings[index])
        return f"#{index + 1} {short}"

    def _ranking(self) -> list[list[str]]:
        names = list(dict.fromkeys((self.ranked_by, f"validation/{self.headline}", self.compared)))
        rows = [["", "setting", "copies", *names, ""]]
        for index, setting in enumerate(self.settings):
            scores = [setting.values(name) for name in names]
            cells = [
                summary.with_interval(*setting.pool(values)) if values else "-" for values in scores
            ]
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
                    [f"#1 less #{index}", shown, "" if math.isnan(lower) else verdict, over]
                )
        return [["", self.compared, "", "interval over"], *rows] if rows else []

    def warnings(self) -> list[str]:
        """Returns reasons to doubt the ranking."""
        texts = []
        keys = [key for key in self.keys if key.startswith(_ABOUT_DATA) and key != "env.steps"]
        if keys:
            texts.append(
                f"The runs differ in {', '.join(keys)}: their scores may not be comparable."
            )
        if any(setting.is_agent and 1 < len(setting.copies) < 10 for setting in self.settings):
            texts.append("With under ten seeds, these intervals are too narrow.")
        return texts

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
        is_cut = len(shown) < len(self.settings)
        note = markup.aside(f"The best {len(shown)}.") if is_cut else Html()
        return [note, markup.grid(figures[:2], "charts large")]

    def _keys(self) -> Html:
        if not self.keys:
            return Html()
        rows: Any = [["", *self.keys]]
        for rank, setting in enumerate(self.settings, 1):
            rows.append([f"#{rank}", *(_value(setting, key) for key in self.keys)])
        if len(self.keys) > len(rows):
            rows = list(zip(*rows, strict=True))
        return markup.table(rows)

    def _folders(self) -> Html:
        paths = (", ".join(str(r.folder.path) for r in s.records) for s in self.settings)
        return markup.table([["", "folders"], *([f"#{i}", p] for i, p in enumerate(paths, 1))])


def _recipe(setting: Setting) -> str:
    return setting.records[0].config["recipe"]


def _value(setting: Setting, key: str) -> str:
    """Returns a key's value as the user gave it. The identity has a file's hash, not its path."""
    value = setting.keys.get(key)
    given = setting.records[0].config.get(key)
    if isinstance(value, str) and value.startswith("content ") and isinstance(given, str):
        return f"{Path(given).name} ({value.removeprefix('content ')[:6]})"
    if value is None:
        return "-"
    return json.dumps(value) if isinstance(value, list) else str(value)


def _colour(index: int) -> str:
    return charts.COLOURS[index] if index < len(charts.COLOURS) else charts.GREY
