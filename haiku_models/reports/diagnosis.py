"""The sections of a report that say what a model leans on, and where it errs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from haiku_models.reports import charts, forecasts, records
from haiku_models.reports.charts import MODEL_COLOUR, TRUTH_COLOUR
from haiku_models.reports.records import Record
from haiku_models.runs import summary
from haiku_models.templates import markup
from haiku_models.templates.markup import Html, tag

_MOST_COLUMNS = 20
_LIFT_GROUPS = 10
_SHOWN_BY_GROUP = ("predicted_over_actual", "coverage", "nll")


def sections(record: Record) -> Html:
    """A section for each kind of diagnosis that the run's result has."""
    result = record.result or {}
    return markup.joined(
        [
            markup.section("Errors by step ahead", *forecasts.by_step(result)),
            markup.section("Lift", *_lift(record)),
            markup.section("Where it errs", *_over_time(result), *_by_group(result)),
            markup.section("Which columns matter", *_importances(result)),
            markup.section("How the prediction depends on them", *_dependence(result)),
        ]
    )


def _lift(record: Record) -> Sequence[Html]:
    columns = record.predictions if "test/deviance" in record.metrics else {}
    if "target" not in columns:
        return []
    ones = ["1"] * len(columns["target"])
    names = ("prediction", "target", "exposure", "weight")
    predicted, truth, exposure, weight = np.array([columns.get(n, ones) for n in names], float)
    order = np.argsort(predicted / exposure, kind="stable")
    before = np.cumsum((weight * exposure)[order]) - (weight * exposure)[order] / 2
    groups = (_LIFT_GROUPS * before / np.sum(weight * exposure)).astype(int)
    sizes, *totals = (
        np.bincount(groups, (weight * x)[order]) for x in (exposure, predicted, truth)
    )
    shown = np.flatnonzero(sizes)

    def draw(axes: Any) -> None:
        for total, colour in zip(totals, (MODEL_COLOUR, TRUTH_COLOUR), strict=True):
            axes.plot(shown + 1, total[shown] / sizes[shown], "o-", color=colour, ms=4)
        unit = " for an exposure of 1" if "exposure" in columns else ""
        axes.set(
            xticks=shown + 1, xlabel="equal groups, by rising prediction", ylabel=f"mean{unit}"
        )
        axes.set_ylim(bottom=0)

    legend = markup.legend((MODEL_COLOUR, TRUTH_COLOUR), ("predicted", "actual"))
    note = "Steep lines mean that the model tells low from high; lines together, that it is right."
    return [markup.aside(note), markup.grid([charts.figure("Test rows", legend, draw)])]


def _over_time(result: Mapping[str, Any]) -> Sequence[Html]:
    def chart(name: str, periods: Sequence[Mapping[str, Any]], metric: str) -> Html:
        def draw(axes: Any) -> None:
            axes.plot([period[metric] for period in periods], "o-", color=MODEL_COLOUR, ms=4)
            places = [0, len(periods) // 2, len(periods) - 1]
            axes.set_xticks(places, [periods[place]["from"][:10] for place in places])
            axes.set(xlim=(-1.5, len(periods) + 0.5), xlabel="equal groups of test rows, from")
            axes.set_ylim(0, 1.08 * max(period[metric] or 0 for period in periods) or 1)

        return charts.figure(f"{metric} over time", f"by {name}", draw)

    return [
        markup.grid(
            [
                chart(name, periods, metric)
                for metric in (_headline(result), "coverage")
                if metric in periods[0]
            ]
        )
        for name, periods in result.get("errors_over_time", {}).items()
    ]


def _by_group(result: Mapping[str, Any]) -> Sequence[Html]:
    tables = []
    for name, groups in result.get("errors_by_group", {}).items():
        known = [
            m for m in (_headline(result), *_SHOWN_BY_GROUP) if f"test/{m}" in result["metrics"]
        ][:2]
        rows = [
            [value, f"{scores['count']:,}", *(summary.number(scores.get(m)) for m in known)]
            for value, scores in groups.items()
        ]
        tables.append(markup.table([[name, "test rows", *known], *rows], "numbers"))
    note = markup.aside("The test metrics in the commonest groups. A small group's are rough.")
    return [note, markup.grid(tables, "charts large")] if tables else []


def _importances(result: Mapping[str, Any]) -> Sequence[Html]:
    ranked = sorted(result.get("importances", {}).items(), key=lambda pair: -(pair[1] or 0))
    if not ranked:
        return []
    most = max(ranked[0][1] or 0, 1e-12)
    rows = [
        [name, f"{rise or 0:z.3f}", tag("i", style=f"width: {max(rise or 0, 0) / most:.1%}")]
        for name, rise in ranked[:_MOST_COLUMNS]
    ]
    measures = {"rmse": "fall in R²", "accuracy": "rise in NLL"}
    measure = measures.get(_headline(result), f"rise in the scaled {_headline(result)}")
    note = (
        f"The {measure} on validation rows when one column is shuffled. It shows what this model "
        "leans on, not what causes the target, and is rough for columns that go together."
    )
    if len(ranked) > len(rows):
        note += f" These are the first {len(rows)} of {len(ranked)}; result.json has all."
    return [markup.aside(note), markup.table([["column", measure, ""], *rows], "bars")]


def _dependence(result: Mapping[str, Any]) -> Sequence[Html]:
    by_column = result.get("dependence", {})
    if not by_column:
        return []
    everything = np.concatenate([np.array(each["means"], float) for each in by_column.values()])
    margin = np.ptp(everything) / 20 or 1
    span = everything.min() - margin, everything.max() + margin

    def chart(name: str, found: Mapping[str, Any]) -> Html:
        values = np.array(found["dates"], "datetime64[s]") if "dates" in found else found["values"]
        means = found["means"]
        is_category = isinstance(values[0], str)

        def draw(axes: Any) -> None:
            if is_category:
                axes.plot(np.arange(len(means)) + 1, means, "o", color=MODEL_COLOUR)
                axes.set_xticks(np.arange(len(means)) + 1)
            elif "dates" in found:
                axes.plot(values.astype(float), means, "o-", color=MODEL_COLOUR, ms=3)
                ends = values[[0, -1]]
                axes.set_xticks(ends.astype(float), ends.astype("datetime64[D]").astype(str))
                axes.margins(x=0.15)
            else:
                axes.plot(values, means, "o-", color=MODEL_COLOUR, ms=3)
            axes.set(ylim=span, ylabel="mean prediction")

        key = (
            ", ".join(f"{i} {value[:30]}" for i, value in enumerate(values, 1))
            if is_category
            else ""
        )
        return charts.figure(name, key, draw)

    of_what = "probability of the second class" if _headline(result) == "accuracy" else "prediction"
    note = (
        f"The mean {of_what} when training rows are all given one value of a column. With several "
        "targets, it is the first's. haiku-models explain gives each row's parts."
    )
    return [markup.aside(note), markup.grid([chart(*pair) for pair in by_column.items()])]


def _headline(result: Mapping[str, Any]) -> str:
    return records.headline(result["metrics"])
