"""A check's results, with the model's summary and graph, as one page that loads nothing."""

import math
from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import Any

import jax

from haiku_models.battery import arrays, diagram, modes, views
from haiku_models.battery.report import Report
from haiku_models.battery.runner import Battery
from haiku_models.battery.subject import Subject

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; margin: 2rem auto;
  max-width: 72rem; padding: 0 1rem }
table { border-collapse: collapse } .wide { overflow-x: auto }
th, td { text-align: left; vertical-align: top; padding: .3rem .9rem .3rem 0;
  border-bottom: 1px solid #dde2e8 }
.summary td, svg text, pre { font: 12px/1.5 ui-monospace, monospace }
.summary td { white-space: nowrap } .summary :is(td, th):last-child { text-align: right }
.passed td:nth-child(2) { color: #17693a } .skipped, .aside { color: #5d6775 }
.failed td:nth-child(-n+2) { color: #b3261e; font-weight: 600 }
svg text { text-anchor: middle; fill: #1c2430 } svg .shape { fill: #5d6775 }
svg path { fill: none; stroke: #5d6775; marker-end: url(#tip) } svg polygon { fill: #5d6775 }
svg rect { fill: #fff; stroke: #aab3bf } .layer rect { fill: #e7effb; stroke: #6b8fc7 }
.input rect, .output rect { fill: #f1f3f5 } .fault rect { fill: #fde7e5; stroke: #b3261e }
iframe { width: 100%; height: 32rem; border: 1px solid #dde2e8 }
pre { overflow: auto; max-height: 32rem }
summary { cursor: pointer; margin: .5rem 0 }
"""


def document(title: str, sections: Iterable[str]) -> str:
    """The whole page."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head>\n"
        f"<body>{''.join(sections)}</body></html>\n"
    )


def section(battery: Battery, report: Report) -> str:
    """One case's part of a page. A view that the model breaks is replaced by the reason."""
    subject = battery.subject
    at_fault = {r.finding.module for r in report.results if r.finding and r.finding.module}
    rows = [(r.status, [[r.name], [str(r.status)], lines]) for r, lines in report.rows()]
    with modes.checking():
        return "\n".join(
            [
                f"<h1>{escape(report.title)}</h1><p>{escape(report.tally())}</p>",
                _table("results", ["Property", "Result", "Detail"], rows),
                f'<p class="aside">{escape(report.tolerance)}</p>',
                f"<h2>Summary</h2>{_or_why_not(lambda: _summary(subject))}",
                f"<h2>Graph</h2>{_or_why_not(lambda: _graph(subject, at_fault))}",
                "<details><summary>Every operation, from jaxpr_info</summary>",
                _or_why_not(lambda: _sandboxed(views.operations_page(subject))),
                "</details><details><summary>Every operation, as source for Graphviz</summary>",
                _or_why_not(lambda: _source(views.dot(subject, abstract=True))),
                "</details>",
            ]
        )


def _summary(subject: Subject) -> str:
    params, state = subject.initial[:2]
    rows = []
    for call in views.invocations(subject):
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
    headings = ["Module", "Inputs", "Outputs", "Own parameters", "Count"]
    totals = f"<p>{_count(params):,} parameters, and {_count(state):,} numbers of state.</p>"
    return totals + _table("summary", headings, rows)


def _graph(subject: Subject, at_fault: set[str]) -> str:
    graph = diagram.nodes(subject)
    if len(graph) > diagram.MAX_NODES:
        raise ValueError(f"it has {len(graph):,} nodes, and up to {diagram.MAX_NODES} are drawn")
    return f'<div class="wide">{diagram.svg(graph, at_fault)}</div>'


def _specs(tree: object) -> list[str]:
    return [arrays.describe(spec) for spec in jax.tree.leaves(tree) if hasattr(spec, "dtype")]


def _count(tree: object) -> int:
    return sum(math.prod(array.shape) for array in jax.tree.leaves(tree))


def _table(
    kind: str, headings: Sequence[str], rows: Iterable[tuple[str, Sequence[Sequence[str]]]]
) -> str:
    """A row is its class and its cells; a cell is lines of plain text."""
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "\n".join(
        f'<tr class="{style}">'
        + "".join(f"<td>{'<br>'.join(map(escape, cell))}</td>" for cell in cells)
        + "</tr>"
        for style, cells in rows
    )
    return f'<div class="wide"><table class="{kind}"><tr>{head}</tr>\n{body}</table></div>'


def _source(dot: str) -> str:
    """Leaves out the web font that Haiku's graph asks for."""
    lines = (line for line in dot.splitlines(keepends=True) if "@import url" not in line)
    return f"<pre>{escape(''.join(lines))}</pre>"


def _sandboxed(page: str) -> str:
    """Haiku escapes nothing in its page, so it gets a frame that can load and run nothing."""
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    # Its script only folds the tree, which is shown unfolded instead.
    head = (
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        "<style>ol { display: block !important } .expander, .flops { display: none }</style>"
    )
    return f'<iframe title="jaxpr_info" sandbox srcdoc="{escape(head + page)}"></iframe>'


def _or_why_not(view: Callable[[], str]) -> str:
    try:
        return view()
    except Exception as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        return f'<p class="aside">This cannot be shown: {escape(reason)}.</p>'
