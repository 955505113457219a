"""The report of one run."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from haiku_models.reports import charts, diagnosis, pictures, records
from haiku_models.reports.records import Record
from haiku_models.runs import files, intervals, summary
from haiku_models.runs.folder import RunFolder
from haiku_models.templates import markup
from haiku_models.templates.markup import Html, tag

_THROUGHPUT = "steps_per_sec"
_USUAL_CURVES = (
    "loss",
    "bootstrap_loss",
    "spread",
    "kl",
    "roc_auc",
    "learning_rate",
    "grad_norm",
    "entropy",
    "episode_length",
)
_MOST_CHARTS = 6
_RETURNS = {"validation": "best actions, in validation", "train": "exploring, in training"}


def write(folder: RunFolder, output: Path | None = None) -> Path:
    """Writes the page, by default into the run's folder, and returns where."""
    text = page(Record(folder))
    path = output or folder.report
    with files.replacing(path) as file:
        file.write(text)
    return path


def page(record: Record) -> str:
    """The result first, then what explains it."""
    config = record.config
    result = record.result
    names = [config.get(key) for key in ("model.name", "data.path", "env.name")]
    about = " on ".join(Path(str(name)).name or str(name) for name in names if name)
    status = summary.opening(result) if result else f"This run has no result yet: {record.state}"
    opening = f"Run {record.folder.path.resolve().name}. {status}."
    return markup.document(
        f"{config['recipe']}: {about}" if about else config["recipe"],
        markup.aside(opening if result or record.state else ""),
        _findings(result or {}),
        _result(record),
        pictures.of_run(record),
        diagnosis.sections(record),
        markup.section("Learning curves", *_curves(record)),
        markup.section("Settings", _settings(record), _environment(record)),
    )


def _findings(result: Mapping[str, Any]) -> Html:
    warnings = [tag("li", text) for text in result.get("warnings", ())]
    if not warnings:
        return Html()
    return tag(
        "div", tag("b", "Before you trust these numbers"), tag("ul", *warnings), kind="found"
    )


def _result(record: Record) -> Html:
    result = record.result
    if result is None:
        return Html()
    name = records.headline(result["metrics"])
    name = f"test/{name}" if f"test/{name}" in result["metrics"] else f"validation/{name}"
    bounds = result.get("intervals", {}).get(name, (None, None))
    score = summary.with_interval(result["metrics"].get(name), *bounds)
    tiles = [tag("div", name.replace("/", " "), tag("b", score))] + [
        tag("div", f"{baseline.replace('_', ' ')} baseline", tag("b", summary.number(scores[name])))
        for baseline, scores in result.get("baselines", {}).items()
        if name in scores
    ]
    rows = [[copy.label, summary.number(copy.metrics.get(name))] for copy in record.copies]
    parts = [tag("div", *tiles, kind="tiles"), markup.table(summary.table(result), "numbers")]
    if "split" in result:
        parts.append(markup.aside(result["split"]))
    if len(rows) > 1:
        parts.append(markup.folded("Each by itself", markup.table([["", name], *rows], "numbers")))
    return markup.joined(parts)


def _curves(record: Record) -> Sequence[Html]:
    copies = record.copies
    unit = "environment steps" if record.env_steps_per_step else "steps"
    known = [n for n in copies[0].curves if not n.startswith("test/") and "/count" not in n]
    pool = functools.partial(intervals.mean, are_folds=bool(record.folds))

    def chart(metric: str) -> Html:
        names = [name for name in known if name.partition("/")[2] == metric]
        names.sort(key=lambda name: name.startswith("train/"))
        if "validation/rmse" in known:  # Then the two losses are different measures.
            names = names[-1:]
        labels = {name: name.partition("/")[0] for name in names}
        if metric == "regret":  # A bandit's baselines have curves too.
            rivals = [name for name in known if name.startswith("validation/regret_")]
            labels = dict.fromkeys(names, "model") | {n: n.partition("_")[2] for n in rivals}
        if metric == "return":
            labels = {name: _RETURNS.get(label, label) for name, label in labels.items()}
        lines = [
            charts.pooled(label, colour, [c.curves[name] for c in copies if name in c.curves], pool)
            for (name, label), colour in zip(labels.items(), charts.COLOURS, strict=False)
        ]
        if metric == "return":
            lines += _random_line(record, lines)
        return charts.lines(
            "throughput, in steps a second" if metric == _THROUGHPUT else metric, lines, unit
        )

    metrics = list(dict.fromkeys(name.partition("/")[2] for name in known))
    wanted = records.headline(known), "return_against_earlier", *_USUAL_CURVES
    usual = [m for m in dict.fromkeys(wanted) if m in metrics]
    others = [m for m in metrics if m not in (*usual, _THROUGHPUT) and not m.startswith("regret_")]
    first = (usual + others)[: _MOST_CHARTS - 1]
    if _THROUGHPUT in metrics:
        first.append(_THROUGHPUT)
    several = "folds" if record.folds else "seeds"
    note = f"Lines are means over {len(copies)} {several}, and bands their 95% intervals."
    return [
        markup.aside(note) if first and len(copies) > 1 else Html(),
        markup.grid([*map(chart, first)]),
    ]


def _random_line(record: Record, curves: Sequence[charts.Line]) -> list[charts.Line]:
    """An agent's baseline, across the width of its curves."""
    baseline = record.random_score("test/return")
    if baseline is None:
        return []
    x = np.linspace(0, max(curve.x[-1] for curve in curves), 3)
    no_band = np.full(3, np.nan)
    level = intervals.Estimate(np.full(3, baseline), no_band, no_band)
    return [charts.Line("random actions", charts.GREY, x, level)]


def _settings(record: Record) -> Html:
    """The experiment's keys are shown, and the launcher's keys are folded."""
    values = {key: value for key, value in sorted(record.config.items()) if value is not None}
    main_keys = {*record.identity, "training_steps"}
    main = [[key, value] for key, value in values.items() if key in main_keys]
    rest = [[key, value] for key, value in values.items() if key not in main_keys]
    half = (len(main) + 1) // 2
    halves = [
        markup.table([["key", "value"], *rows], "settings") for rows in (main[:half], main[half:])
    ]
    others = markup.folded("Other keys", markup.table([["key", "value"], *rest], "settings"))
    return markup.joined([markup.grid(halves, "charts large"), others])


def _environment(record: Record) -> Html:
    path = (record.folds or [record])[0].folder.environment
    if not path.exists():
        return Html()
    found = files.read_json(path)
    found |= found.pop("versions", {}) | found.pop("data_fingerprint", {})
    rows = [["", ""], *([name, value] for name, value in found.items() if value)]
    return markup.folded("Versions, devices and data", markup.table(rows, "settings"))
