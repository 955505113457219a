"""The few lines with which a run ends."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

_NOT_SHOWN = ("count", "loss", "interval_scale")
_UNITS = {"return": "episodes", "regret": "choices", "perplexity": "tokens"}
_MOST_LINES = 16


def summarise(result: Mapping[str, Any] | None, folder: Path) -> str:
    """Sets out a run's result.json: its test metrics beside the baselines', and where it is."""
    if result is None:
        return f"Run folder: {folder}"
    metrics = result["metrics"]
    part = "test" if any(name.startswith("test/") for name in metrics) else "validation"
    columns = {"model": metrics, **result.get("baselines", {})}
    names = [name for name in metrics if name.startswith(f"{part}/")]
    hidden = ("count",) if f"{part}/perplexity" in metrics else _NOT_SHOWN
    names = [n for n in names if not n.startswith(hidden, len(part) + 1)] or names
    count = metrics.get(f"{part}/count")
    unit = next((unit for name, unit in _UNITS.items() if f"{part}/{name}" in metrics), "rows")
    rows = [[part if count is None else f"{part} ({count:,.0f} {unit})", *columns]]
    rows += [
        [name.removeprefix(f"{part}/"), *(_number(column.get(name)) for column in columns.values())]
        for name in names[:_MOST_LINES]
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]
    ending = "Stopped early after" if result["stopped_early"] else "Trained for"
    which = (
        f"Means over {len(result['seeds'])} seeds, each with the weights that validation chose"
        if "seeds" in result
        else f"Validation chose the weights of step {result['step']:,}"
    )
    head = f"{ending} {result['last_step']:,} steps. {which}:"
    return "\n".join([head, "", *table, "", f"Run folder: {folder}"])


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:#.4g}"
