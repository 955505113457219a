"""Charts of test predictions: errors and intervals, or confusions, calibration and mistakes."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from haiku_models.reports import charts, illustrations
from haiku_models.reports.records import Record
from haiku_models.runs import files
from haiku_models.runs.predictions import MISTAKES_SHOWN
from haiku_models.templates import markup
from haiku_models.templates.markup import Html, tag

_MOST_TARGETS = 4
_MOST_POINTS = 1500
_MOST_CLASSES = 20
_BINS = 10


def of_run(record: Record) -> Html:
    """The sections for a run's test predictions and its illustrations."""
    path = record.folder.illustrations
    is_forecast = "test/mase" in record.metrics  # Its series differ too much for one scatter plot.
    columns = {} if is_forecast else record.predictions
    shown = files.read_json(path) if path.exists() else {}
    suffixes = [name.removeprefix("target") for name in columns if name.startswith("target")]
    parts = []
    for suffix in suffixes[:_MOST_TARGETS]:
        known = [row for row, cell in enumerate(columns[f"target{suffix}"]) if cell]
        names = ("target", "prediction", "lower", "upper", "probability")
        if not known:
            continue
        of_target = {name: columns[name + suffix] for name in names if name + suffix in columns}
        of_target["id"] = columns["id"]
        labelled = {name: [cells[row] for row in known] for name, cells in of_target.items()}
        if suffix:
            parts.append(tag("h3", suffix[1:]))
        parts.append(_numbers(labelled) if "lower" in labelled else _classes(labelled, shown))
    if len(suffixes) > _MOST_TARGETS:
        parts.append(
            markup.aside(f"These are the first {_MOST_TARGETS} of {len(suffixes)} targets.")
        )
    return markup.joined(
        [markup.section("Test predictions", *parts), illustrations.sections(shown)]
    )


def _numbers(columns: Mapping[str, Sequence[str]]) -> Html:
    names = ("target", "prediction", "lower", "upper")
    values = np.array([[float(cell or "nan") for cell in columns[name]] for name in names])
    truth, predicted, lower, upper = values[:, np.isfinite(values[:2]).all(axis=0)]
    if not len(truth):
        return markup.aside("No prediction is finite.")
    covered = (lower <= truth) & (truth <= upper)
    plotted = np.random.default_rng(0).permutation(len(truth))[:_MOST_POINTS]

    def scatter(axes: Any, x: np.ndarray, y: np.ndarray, labels: tuple[str, str]) -> None:
        size = 4.5 if len(plotted) < 200 else 2.5
        for inside, colour in zip((True, False), charts.COLOURS, strict=False):
            rows = plotted[covered[plotted] == inside]
            axes.plot(x[rows], y[rows], "o", color=colour, ms=size, alpha=0.6, mew=0)
        axes.set(xlabel=labels[0], ylabel=labels[1])

    def against_truth(axes: Any) -> None:
        axes.axline((truth[0], truth[0]), slope=1, color=charts.GREY, linewidth=1)
        scatter(axes, truth, predicted, ("true", "predicted"))

    def residuals(axes: Any) -> None:
        axes.axhline(0, color=charts.GREY, linewidth=1)
        scatter(axes, predicted, truth - predicted, ("predicted", "true minus predicted"))

    def coverage(axes: Any) -> None:
        bins = np.array_split(np.argsort(predicted), int(np.clip(len(predicted) // 20, 1, _BINS)))
        shares = [100 * covered[rows].mean() for rows in bins]
        axes.bar(np.arange(len(bins)) + 1, shares, color=charts.COLOURS[0], alpha=0.8, width=0.7)
        axes.axhline(90, color=charts.COLOURS[1], linewidth=1.2)
        axes.set(xticks=np.arange(len(bins)) + 1, xlim=(0, len(bins) + 1), ylim=(0, 100))
        axes.set(xlabel="equal groups of rows, by rising prediction", ylabel="% inside")

    legend = markup.legend(charts.COLOURS, ("inside its interval", "outside"))
    count = (
        f"{len(plotted):,} of {len(truth):,} rows"
        if len(plotted) < len(truth)
        else "every test row"
    )
    return markup.grid(
        [
            charts.figure("Predicted against true", legend, against_truth),
            charts.figure("Residuals", count, residuals),
            charts.figure(
                "Coverage of the 90% intervals", f"{covered.mean():.1%} in all", coverage
            ),
        ]
    )


def _classes(columns: Mapping[str, Sequence[str]], shown: Mapping[str, Any]) -> Html:
    pairs = list(zip(columns["target"], columns["prediction"], strict=True))
    wrong = [row for row, (truth, predicted) in enumerate(pairs) if truth != predicted]
    confidence = [float(cell or 0) for cell in columns["probability"]]
    wrong = sorted(wrong, key=lambda row: -confidence[row])[:MISTAKES_SHOWN]
    mistakes = [(columns["id"][row], *pairs[row], f"{confidence[row]:.1%}") for row in wrong]
    if not mistakes:
        worst = markup.aside("There are none.")
    elif images := shown.get("images"):
        worst = markup.grid([_pictured(images.get(row[0]), *row) for row in mistakes], "gallery")
    else:
        texts = shown.get("texts", {})
        header = ["id", "true", "predicted", "probability", "text" if texts else ""]
        worst = markup.table([header, *([*row, texts.get(row[0], "")] for row in mistakes)])
    reliability = _reliability(np.array(confidence), np.array([a == b for a, b in pairs]))
    return markup.joined([_confusions(pairs), reliability, tag("h3", "The surest mistakes"), worst])


def _reliability(confidence: np.ndarray, is_right: np.ndarray) -> Html:
    count = min(len(confidence) // 30, _BINS)
    if count < 2:
        return Html()
    bins = np.array_split(np.argsort(confidence, kind="stable"), count)
    stated, accuracy = ([100 * x[rows].mean() for rows in bins] for x in (confidence, is_right))

    def draw(axes: Any) -> None:
        axes.axline((100, 100), slope=1, color=charts.GREY, linewidth=1)
        axes.plot(stated, accuracy, "o-", color=charts.COLOURS[0], ms=4)
        span = min(*stated, *accuracy, 90) - 2, 102  # A flawless model would get axes beyond 100%.
        axes.set(xlabel="probability given, in %", ylabel="% right", xlim=span, ylim=span)

    chart = charts.figure("", "Equal groups of rows. Below the line, the model is too sure.", draw)
    return markup.joined([tag("h3", "Calibration"), markup.grid([chart])])


def _pictured(image: str | None, name: str, truth: str, predicted: str, confidence: str) -> Html:
    picture = illustrations.image(image, name) if image else ""
    caption = tag("b", truth), f"taken for {predicted}, {confidence}", markup.aside(name)
    return tag("figure", picture, tag("figcaption", *caption))


def _confusions(pairs: Sequence[tuple[str, str]]) -> Html:
    counts = collections.Counter(pairs)
    sizes = collections.Counter(truth for truth, _ in pairs)
    classes = sorted(
        {name for pair in counts for name in pair},
        key=lambda c: c.zfill(12) if c.isdecimal() else c,
    )
    if len(classes) > _MOST_CLASSES:
        common = [[*pair, n] for pair, n in counts.most_common() if pair[0] != pair[1]]
        note = markup.aside(f"The commonest confusions among {len(classes):,} classes.")
        return markup.joined([note, markup.table([["true", "predicted", "rows"], *common[:15]])])

    def cell(truth: str, predicted: str) -> Html:
        share = counts[truth, predicted] / max(sizes[truth], 1)
        shade, tint = (share, "26, 95, 180") if truth == predicted else (share**0.6, "230, 97, 0")
        style = (
            f"background: rgba({tint}, {shade:.2f}); color: {'#fff' if shade > 0.6 else '#1c2430'}"
        )
        return tag("span", f"{counts[truth, predicted]:,}" if share else "·", style=style)

    rows = [[truth, *(cell(truth, predicted) for predicted in classes)] for truth in classes]
    note = markup.aside("Each row is a true class, and each column what was predicted for it.")
    return markup.joined([note, markup.table([["", *classes], *rows], "numbers matrix")])
