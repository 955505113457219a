"""The tools for looking at a model work on it, and show all of it."""

from collections.abc import Callable, Iterable
from typing import Any

import jax

from haiku_models.battery import crashes, jaxprs, sites, variants, views
from haiku_models.battery.report import Fault, Finding
from haiku_models.battery.subject import Subject


def introspection(subject: Subject) -> None:
    """eval_shape, tabulate, the graphs, jaxpr_info and profiler scopes show the model."""
    for build, variant, point in [
        (subject.init, subject.eager_init, subject.start),
        (subject.apply, subject.eager, subject.initial),
    ]:
        _check_shapes(
            _tried("eval_shape", jax.eval_shape, build(), point), variant(point), variant.label
        )

    jaxpr, _, seen = subject.traced
    called = [site.module for site in seen if site.role == "output" and site.module]
    _require_all("tabulate", _tried("tabulate", views.table, subject), called)
    for name, abstract in [("to_dot", False), ("abstract_to_dot", True)]:
        graph = _tried(name, views.dot, subject, abstract=abstract)
        _require_all(name, graph, called)

    # The rest show operations, so a module that has none is rightly absent.
    working = [step.module for step in jaxprs.steps(jaxpr) if step.module]
    page = _tried("jaxpr_info", views.operations_page, subject)
    outermost = (sites.module_of(e.source_info.name_stack) for e in jaxpr.eqns)
    _require_all("the jaxpr_info page", page, filter(None, outermost), short=True)
    # A profiler shows these scopes, which XLA gets with each operation.
    plain = _tried("tracing", jax.make_jaxpr(subject.apply()), subject.initial)
    scopes = " ".join(str(step.equation.source_info.name_stack) for step in jaxprs.steps(plain))
    _require_all("the profiler's scopes", scopes, working, short=True)


def _tried(name: str, tool: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return tool(*arguments, **options)
    except Exception as error:
        raise Fault(crashes.explain(f"{name} raised an error", error)) from error


def _check_shapes(predicted: variants.Results, real: variants.Results, label: str) -> None:
    for leaf, first, second in variants.changed_forms(predicted, real):
        detail = f"{leaf} is {first} there, and really {second}"
        raise Fault(Finding(f"eval_shape differs from {label}", detail, leaf.module))


def _require_all(tool: str, text: str, modules: Iterable[str], short: bool = False) -> None:
    for module in dict.fromkeys(modules):
        if (module.rpartition("/")[2] if short else module) not in text:
            raise Fault(Finding(f"a module is missing from {tool}", module=module))
