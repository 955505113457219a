"""Haiku's tools for inspecting a model, and the property that they show every module."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import haiku as hk
import jax

from haiku_models.battery import crashes, jaxprs, sites, variants
from haiku_models.battery.report import Fault, Finding, Remark
from haiku_models.battery.subject import Point, Subject
from haiku_models.compat import patches

_jaxpr_info = hk.experimental.jaxpr_info


def introspection(subject: Subject) -> Iterator[Remark]:
    """eval_shape, tabulate, the graphs, jaxpr_info and profiler scopes show the model."""
    for build, variant, point in [
        (subject.init, subject.eager_init, subject.start),
        (subject.apply, subject.eager, subject.initial),
    ]:
        predicted = subject.trace(build(), point, "eval_shape")[1]
        for leaf, first, second in variants.changed_specs(predicted, variant(point)):
            detail = f"{leaf} is {first} there, and really {second}"
            raise Fault(Finding(f"eval_shape differs from {variant.label}", detail, leaf.module))

    jaxpr, _, visited = subject.traced
    called = [site.module for site in visited if site.role == "output" and site.module]
    # The last two show operations, so a module with no operations is absent.
    outermost = [sites.module_of(equation.source_info.name_stack) for equation in jaxpr.eqns]
    working = [op.module for op in jaxprs.operations(jaxpr)]
    yield from _shows("tabulate", lambda: table(subject), called)
    yield from _shows("to_dot", lambda: dot(subject, abstract=False), called)
    yield from _shows("abstract_to_dot", lambda: dot(subject, abstract=True), called)
    yield from _shows("jaxpr_info", lambda: operations_page(subject), outermost, short=True)
    yield from _shows("the profiler", lambda: _scopes(subject), working, short=True)


def _scopes(subject: Subject) -> str:
    """The name scopes that XLA gets with each operation, and a profiler shows."""
    jaxpr = jax.make_jaxpr(subject.apply())(subject.initial)
    return " ".join(str(op.equation.source_info.name_stack) for op in jaxprs.operations(jaxpr))


def _shows(
    tool: str, view: Callable[[], str], modules: Iterable[str | None], short: bool = False
) -> Iterator[Finding]:
    """Notes what a tool leaves out. An error is the model's fault only if a module raised it."""
    try:
        text = view()
    except Exception as error:
        finding = crashes.explain(f"{tool} raised an error", error)
        if finding.module:
            raise Fault(finding) from error
        yield finding
        return
    for module in filter(None, modules):
        if (module.rpartition("/")[2] if short else module) not in text:
            hint = "That is usual for a module whose result this call does not use."
            yield Finding(f"a module is missing from {tool}", module=module, hint=hint)
            return


def invocations(subject: Subject) -> Sequence[hk.experimental.MethodInvocation]:
    """Each call of a module, from `eval_summary`."""
    return _summarised(subject, hk.experimental.eval_summary)


def table(subject: Subject) -> str:
    """The summary that `tabulate` writes."""
    return _summarised(subject, hk.experimental.tabulate)


def dot(subject: Subject, *, abstract: bool) -> str:
    """The graph of every operation, in Graphviz's language."""
    tool = hk.experimental.abstract_to_dot if abstract else hk.to_dot
    with patches.working_to_dot():
        return tool(_apply(subject))(*jax.device_put(subject.initial[:4]))


def operations_page(subject: Subject) -> str:
    """The HTML page of `jaxpr_info`."""
    info = _jaxpr_info.make_model_info(_apply(subject), include_module_info=False)
    return _jaxpr_info.as_html_page(info(*subject.initial[:4]))


def _apply(subject: Subject) -> Callable[..., Any]:
    def model(params: Any, state: Any, key: Any, values: list[Any]) -> Any:
        # As a list: `to_dot` cannot label the fields of a registered class.
        return jax.tree.leaves(subject.apply()(Point(params, state, key, values, 0)))

    return model


def _summarised(subject: Subject, tool: Callable[..., Any]) -> Any:
    """Runs a tool that transforms the function itself, and returns no array."""
    results = []

    def run(values: list[Any]) -> None:
        results.append(tool(lambda values: subject.forward(values))(values))

    subject.on_one_device(run)(subject.start.arrays)
    return results[0]
