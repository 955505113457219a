"""The few lines with which a run ends."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from haiku_models import redaction

_NOT_SHOWN = ("count", "loss", "interval_scale")
_UNITS = {"return": "episodes", "regret": "choices", "perplexity": "tokens", "chamfer": "points"}
_ACTIONS = {0: "greedy", 1: "sampled"}  # by is_sampled, which is a mean over any seeds
_MOST_LINES = 16


def summarise(result: Mapping[str, Any] | None, folder: Path | str) -> str:
    """Sets out a run's result.json: its test metrics beside the baselines', and where it is."""
    place = f"Run folder: {redaction.text(str(folder))}"
    if result is None:
        return place
    return "\n".join([f"{opening(result)}:", "", *aligned(table(result)), "", place])


def opening(result: Mapping[str, Any]) -> str:
    """Says how long a run trained, and what its figures are of."""
    ending = "Stopped early after" if result["stopped_early"] else "Trained for"
    which = f"Validation chose the weights of step {result['step']:,}"
    for several in {"seeds", "folds"} & {*result}:
        which = f"Means over {len(result[several])} {several}"
        if "intervals" in result:
            which += ", with 95% intervals"
    return f"{ending} {result['last_step']:,} steps. {which}"


def table(result: Mapping[str, Any]) -> list[list[str]]:
    """A header, and a row for each metric with the model's value and each baseline's."""
    metrics = result["metrics"]
    baselines = result.get("baselines", {})
    part = "test" if any(name.startswith("test/") for name in metrics) else "validation"
    names = [name for name in metrics if name.startswith(f"{part}/")]
    hidden = ("count",) if f"{part}/perplexity" in metrics else _NOT_SHOWN
    names = [n for n in names if not n.startswith(hidden, len(part) + 1)] or names
    count = metrics.get(f"{part}/count")
    unit = next((unit for name, unit in _UNITS.items() if f"{part}/{name}" in metrics), "rows")
    rows = [[part if count is None else f"{part} ({count:,.0f} {unit})", "model", *baselines]]
    for name in names[:_MOST_LINES]:
        label = name.removeprefix(f"{part}/")
        value = with_interval(metrics[name], *result.get("intervals", {}).get(name, (None, None)))
        if label == "is_sampled":
            label, value = "actions", _ACTIONS.get(metrics[name], "by seed")
        rows.append([label, value, *(number(other.get(name)) for other in baselines.values())])
    return rows


def aligned(rows: Sequence[Sequence[str]], left: int = 1) -> list[str]:
    """Lines of a table, whose first `left` columns are flush left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def with_interval(value: float | None, lower: float | None, upper: float | None) -> str:
    """A value with its interval, if it has one: as ± where that is even on both sides."""
    if value is None or lower is None or upper is None or not math.isfinite(upper - lower):
        return number(value)
    if math.isclose(value - lower, upper - value, rel_tol=1e-6):
        return f"{number(value)} ± {number(upper - value, 2)}"
    return f"{number(value)} ({number(lower)} to {number(upper)})"


def number(value: float | None, digits: int = 4) -> str:
    """A metric, to a few digits."""
    if value is None:
        return "-"
    if math.isnan(value):
        return "undefined"
    is_large = 10 ** (digits - 1) <= abs(value) < 1e12
    return f"{value:,.0f}" if is_large else f"{value:#.{digits}g}"
