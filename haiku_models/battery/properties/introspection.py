"""The tools for looking at a model work on it, and show all of it."""

from collections.abc import Callable, Iterable, Iterator

import jax

from haiku_models.battery import crashes, jaxprs, sites, variants, views
from haiku_models.battery.report import Fault, Finding, Remark
from haiku_models.battery.subject import Subject


def introspection(subject: Subject) -> Iterator[Remark]:
    """eval_shape, tabulate, the graphs, jaxpr_info and profiler scopes show the model."""
    for build, variant, point in [
        (subject.init, subject.eager_init, subject.start),
        (subject.apply, subject.eager, subject.initial),
    ]:
        predicted = subject.trace(build(), point, "eval_shape")[1]
        for leaf, first, second in variants.changed_forms(predicted, variant(point)):
            detail = f"{leaf} is {first} there, and really {second}"
            raise Fault(Finding(f"eval_shape differs from {variant.label}", detail, leaf.module))

    jaxpr, _, seen = subject.traced
    called = [site.module for site in seen if site.role == "output" and site.module]
    # The last two show operations, so a module that has none is rightly absent.
    outermost = [sites.module_of(equation.source_info.name_stack) for equation in jaxpr.eqns]
    working = [step.module for step in jaxprs.steps(jaxpr)]
    yield from _shows("tabulate", lambda: views.table(subject), called)
    yield from _shows("to_dot", lambda: views.dot(subject, abstract=False), called)
    yield from _shows("abstract_to_dot", lambda: views.dot(subject, abstract=True), called)
    yield from _shows("jaxpr_info", lambda: views.operations_page(subject), outermost, short=True)
    yield from _shows("the profiler", lambda: _scopes(subject), working, short=True)


def _scopes(subject: Subject) -> str:
    """A profiler shows these, which XLA gets with each operation."""
    jaxpr = jax.make_jaxpr(subject.apply())(subject.initial)
    return " ".join(str(step.equation.source_info.name_stack) for step in jaxprs.steps(jaxpr))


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
