"""The charts of a forecast: series with their forecasts, and the errors by step ahead."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from haiku_models.reports import charts
from haiku_models.reports.charts import MODEL_COLOUR, TRUTH_COLOUR
from haiku_models.templates import markup
from haiku_models.templates.markup import Html


def series(examples: Sequence[Mapping[str, Any]]) -> list[Html]:
    """Draws each example's history, forecast and interval, and what came if that is known."""

    def chart(example: Mapping[str, Any]) -> Html:
        names = "history", "truth", "prediction", "lower", "upper"
        history, truth, prediction, lower, upper = (np.array(example[n], float) for n in names)
        ahead = np.arange(len(prediction)) + 1
        marks: Any = {"marker": "o", "ms": 2.5 if len(history) < 60 else 0, "lw": 1.1}

        def draw(axes: Any) -> None:
            axes.plot(np.arange(len(history)) + 1 - len(history), history, charts.GREY, **marks)
            edges = ahead if len(ahead) > 1 else [0.75, 1.25]
            axes.fill_between(edges, lower, upper, color=MODEL_COLOUR, alpha=0.18, linewidth=0)
            axes.plot(ahead, truth, TRUTH_COLOUR, **marks)
            axes.plot(ahead, prediction, MODEL_COLOUR, **marks | {"lw": 1.6})
            axes.set(xlabel="steps ahead")

        return charts.figure(example["name"], f"from {example['from']}", draw)

    keys = {"history": charts.GREY, "forecast, with its 90% interval": MODEL_COLOUR}
    if any(value is not None for example in examples for value in example["truth"]):
        keys["what came"] = TRUTH_COLOUR
    legend = markup.legend(keys.values(), keys)
    return [markup.aside(legend), markup.grid([*map(chart, examples)])]


def by_step(result: Mapping[str, Any]) -> list[Html]:
    """Draws the backtest's MASE beside seasonal naive's, and its coverage."""
    if "errors_by_step" not in result:
        return []
    curves = {name: np.array(values, float) for name, values in result["errors_by_step"].items()}
    steps = np.arange(len(curves["mase"])) + 1
    style: Any = {"marker": "o", "ms": 3.5 if len(steps) < 30 else 0}

    def errors(axes: Any) -> None:
        axes.plot(steps, curves["seasonal_naive_mase"], charts.GREY, **style)
        axes.plot(steps, curves["mase"], MODEL_COLOUR, **style)
        axes.set(xlabel="steps ahead", xlim=(0, len(steps) + 1), ylim=(0, None))

    def coverage(axes: Any) -> None:
        axes.axhline(90, color=TRUTH_COLOUR, linewidth=1.2)
        axes.plot(steps, 100 * curves["coverage"], MODEL_COLOUR, **style)
        axes.set(xlabel="steps ahead", ylabel="% inside", xlim=(0, len(steps) + 1), ylim=(0, 102))

    legend = markup.legend((MODEL_COLOUR, charts.GREY), ("model", "seasonal naive"))
    figures = [
        charts.figure("MASE", legend, errors),
        charts.figure("Coverage of the 90% intervals", "", coverage),
    ]
    return [markup.grid(figures)]
