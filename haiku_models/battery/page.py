"""A check's results, with the model's summary and graph, as one self-contained HTML page."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from haiku_models.battery import arrays, diagram, modes
from haiku_models.battery.properties import introspection
from haiku_models.battery.report import Report
from haiku_models.battery.runner import Battery
from haiku_models.battery.subject import Subject
from haiku_models.templates import markup


class _View(NamedTuple):
    """A part of the page, or the reason why it could not be made."""

    value: Any = None
    reason: str = ""


def document(title: str, sections: Iterable[markup.Html]) -> str:
    """The whole page."""
    return markup.page(title, sections, ["check.css"])


def section(battery: Battery, report: Report) -> markup.Html:
    """One case's part of a page."""
    subject = battery.subject
    faults = [report[name].finding for name in report.failed]
    at_fault = {fault.module for fault in faults if fault and fault.module}
    results = [(r.verdict, [[r.name], [r.verdict], lines]) for r, lines in report.rows()]
    with modes.checking():
        return markup.render(
            "check.html",
            report=report,
            results=results,
            summary=_try_view(lambda: _summary(subject)),
            graph=_try_view(lambda: _graph(subject, at_fault)),
            operations=_try_view(lambda: introspection.operations_page(subject)),
            dot=_try_view(lambda: _without_font(introspection.dot(subject, abstract=True))),
        )


def _summary(subject: Subject) -> dict[str, Any]:
    params, state = subject.initial[:2]
    rows = []
    for call in introspection.invocations(subject):
        module: Any = call.module_details.module
        method = call.module_details.method_name
        name = module.module_name
        owned = params.get(name, {})
        cells = [
            [name + ("" if method == "__call__" else f".{method}"), type(module).__name__],
            _specs((call.args_spec, call.kwargs_spec)),
            _specs(call.output_spec),
            [f"{key}: {arrays.describe(array)}" for key, array in owned.items()],
            [f"{_count(owned):,}" if owned else ""],
        ]
        rows.append(("", cells))
    totals = f"{_count(params):,} parameters, and {_count(state):,} numbers of state."
    return {"totals": totals, "rows": rows}


def _graph(subject: Subject, at_fault: set[str]) -> markup.Html:
    graph = diagram.nodes(subject)
    if len(graph) > diagram.MAX_NODES:
        raise ValueError(f"it has {len(graph):,} nodes, and up to {diagram.MAX_NODES} are drawn")
    return diagram.svg(graph, at_fault)


def _specs(tree: object) -> list[str]:
    return [arrays.describe(spec) for spec in jax.tree.leaves(tree) if hasattr(spec, "dtype")]


def _count(tree: object) -> int:
    return sum(math.prod(array.shape) for array in jax.tree.leaves(tree))


def _without_font(dot: str) -> str:
    """Leaves out the web font that Haiku's graph asks for."""
    return "".join(line for line in dot.splitlines(keepends=True) if "@import url" not in line)


def _try_view(make: Callable[[], Any]) -> _View:
    try:
        return _View(make())
    except Exception as error:
        return _View(reason=str(error).partition("\n")[0] or type(error).__name__)
