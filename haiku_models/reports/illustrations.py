"""What an experiment has chosen to show: forecasts, texts, entropies, neighbours or clouds."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from haiku_models.reports import charts, forecasts
from haiku_models.templates import markup
from haiku_models.templates.markup import Html, tag


def sections(shown: Mapping[str, Any]) -> Html:
    """A section for each kind that illustrations.json has."""
    kinds: Mapping[str, Any] = {
        "forecasts": ("Forecasts", forecasts.series),
        "backtests": ("The backtest's last forecasts", forecasts.series),
        "samples": ("Samples", _samples),
        "entropies": ("Classes that it has not seen", _entropies),
        "neighbours": ("Nearest neighbours", _neighbours),
        "clouds": ("The clouds", _clouds),
    }
    return markup.joined(
        markup.section(title, *draw(shown[kind]))
        for kind, (title, draw) in kinds.items()
        if kind in shown
    )


def image(png: str, description: str) -> Html:
    """A picture that is given in Base64."""
    return tag("img", src=f"data:image/png;base64,{png}", alt=description)


def _samples(samples: Sequence[Mapping[str, str]]) -> list[Html]:
    parts = []
    for sample in samples:
        if "given" in sample:
            parts.append(markup.aside(sample["given"]))
        parts.append(tag("pre", sample["text"]))
    return parts


def _entropies(histograms: Mapping[str, Any]) -> list[Html]:
    def draw(axes: Any) -> None:
        for counts, colour in zip(histograms["counts"].values(), charts.COLOURS, strict=False):
            shares = 100 * np.array(counts) / max(sum(counts), 1)
            axes.stairs(shares, histograms["edges"], color=colour, fill=True, alpha=0.55)
        axes.set(xlabel="entropy of the prediction, in nats", ylabel="% of test examples")

    legend = markup.legend(charts.COLOURS, histograms["counts"])
    return [markup.grid([charts.figure("How unsure it is", legend, draw)])]


def _neighbours(rows: Sequence[Sequence[str]]) -> list[Html]:
    note = "Each row is a validation image, and then those whose embeddings are most like its own."
    strips = [
        tag("div", *(image(png, "neighbour" if i else "query") for i, png in enumerate(row)))
        for row in rows
    ]
    return [markup.aside(note), markup.grid(strips, "strips")]


def _clouds(given: Mapping[str, Any]) -> list[Html]:
    clouds = {name: np.array(points, float) for name, points in given.items()}
    colours = {"source": charts.GREY, "target": charts.COLOURS[1], "moved": charts.COLOURS[0]}

    def view(names: Sequence[str], pair: Sequence[int]) -> Html:
        labels = ["xyz"[axis] for axis in pair]

        def draw(axes: Any) -> None:
            for name in names:
                points = clouds[name][:, pair].T
                axes.plot(*points, "o", color=colours[name], ms=1.8, alpha=0.6, mew=0)
            axes.set(xlabel=labels[0], ylabel=labels[1])
            axes.set_aspect("equal", "datalim")

        legend = markup.joined(markup.key(colours[name], name) for name in names)
        return charts.figure(f"In {labels[0]} and {labels[1]}", legend, draw)

    pairs = [*map(list, itertools.combinations(range(clouds["source"].shape[1]), 2))]
    views = [view(["source"], pairs[0]), *(view(["target", "moved"], pair) for pair in pairs[:2])]
    return [markup.grid(views)]
