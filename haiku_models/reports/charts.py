"""Charts as inline SVG. A user's words go in the caption, so Matplotlib never interprets them."""

import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from haiku_models.reports.records import Curve
from haiku_models.runs.intervals import Estimate
from haiku_models.templates import markup
from haiku_models.templates.markup import Html

COLOURS = ("#1a5fb4", "#e66100", "#26a269", "#c01c28", "#813d9c", "#986a44", "#d56199", "#2190a4")
MODEL_COLOUR, TRUTH_COLOUR = COLOURS[:2]
GREY = "#8a94a3"
_LABEL_COLOUR = "#5d6775"
_MOST_POINTS = 400
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fixed",
    "font.size": 9,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": _LABEL_COLOUR,
    "ytick.color": _LABEL_COLOUR,
    "axes.labelcolor": _LABEL_COLOUR,
    "axes.edgecolor": "#aab3bf",
    "axes.grid": True,
    "grid.color": "#edf0f4",
    "axes.axisbelow": True,
    "lines.linewidth": 1.6,
}


class Line(NamedTuple):
    """A curve with its band, which may be NaN."""

    label: str
    colour: str
    x: np.ndarray
    y: Estimate


def pooled(label: str, colour: str, curves: Sequence[Curve], pool: Callable[..., Estimate]) -> Line:
    """Pools curves over the range that they share. Their steps may differ, so this interpolates."""
    first = max(c.x[0] for c in curves)
    last = min(c.x[-1] for c in curves)
    x = np.unique(np.concatenate([c.x for c in curves]).clip(min(first, last), last))
    x = x[np.unique(np.linspace(0, len(x) - 1, _MOST_POINTS).round().astype(int))]
    values = np.array([np.interp(x, *curve) for curve in curves])
    return Line(label, colour, x, pool(values if np.ptp(values, axis=0).any() else values[:1]))


def figure(title: object, note: object, draw: Callable[[Any], None], wide: bool = False) -> Html:
    """A chart with its caption. `draw` is given the axes."""
    with mpl.rc_context(_STYLE):
        chart = Figure(figsize=(5.6, 3.3) if wide else (3.9, 2.8))
        text = io.StringIO()
        left = 0.12 if wide else 0.175
        axes = chart.add_axes((left, 0.16, 0.96 - left, 0.8))
        for axis, most_ticks in ((axes.xaxis, 5), (axes.yaxis, 6)):
            axis.set_major_locator(ticker.MaxNLocator(most_ticks, steps=[1, 2, 2.5, 5, 10]))
            axis.set_major_formatter(_short)
        draw(axes)
        chart.savefig(
            text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format"))
        )
    picture = Html(text.getvalue()[text.getvalue().index("<svg") :])
    return markup.tag("figure", markup.tag("figcaption", markup.tag("b", title), note), picture)


def lines(title: object, curves: Sequence[Line], unit: str, wide: bool = False) -> Html:
    """Curves against steps of some `unit`, with a legend."""

    def draw(axes: Any) -> None:
        for line in curves[::-1]:
            marker = "o" if len(line.x) < 3 else None
            axes.plot(line.x, line.y.value, color=line.colour, marker=marker, markersize=4)
        axes.set_ylim(_limits(curves) or axes.get_ylim())  # A band of two seeds would dwarf all.
        for line in curves:
            if np.isfinite(line.y.lower).any():
                axes.fill_between(line.x, *line.y[1:], color=line.colour, alpha=0.15, linewidth=0)
        axes.set_xlabel(unit)

    legend = markup.joined(markup.key(line.colour, line.label) for line in curves if line.label)
    return figure(title, legend, draw, wide)


def _limits(curves: Sequence[Line]) -> tuple[float, float] | None:
    """The curves' range, with a margin for bands. A start that is far off may leave the frame."""
    values = np.concatenate([line.y.value for line in curves])
    later = np.concatenate([line.y.value[len(line.x) // 20 :] for line in curves])
    span = np.ptp(later) or np.ptp(values)
    if not span:
        return None
    low = max(values.min(), later.min() - span)
    high = min(values.max(), later.max() + span)
    bands = [np.median(np.nan_to_num(line.y.upper - line.y.lower)) for line in curves]
    margin = np.clip(0.7 * max(bands), 0.05 * (high - low), high - low)
    return low - margin, high + margin


def _short(value: float, position: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12 and len(text := f"{value / size:.6g}{letter}") <= 6:
            return text
    return f"{value:.6g}"
