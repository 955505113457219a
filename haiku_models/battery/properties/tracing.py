"""The model traces cleanly under JAX's strict modes."""

import dataclasses
import gc
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax

from haiku_models.battery import arrays, crashes, sites
from haiku_models.battery.report import Fault, Finding, Remark
from haiku_models.battery.subject import Point, Subject
from haiku_models.battery.variants import Function, Results, Variant

_BROADCAST = re.compile(r"together for (\S+) on shapes (.*) and with .*jax_numpy_rank_promotion")
_BROADCAST_HINT = (
    "That is harmless for a bias, but it would also turn [B] against [B, 1] into [B, B]. To make "
    "it explicit, add the axes, as in b[None, :]."
)


def tracer_leaks(subject: Subject) -> None:
    """No traced array outlives init or apply."""
    for stage, build, point in _stages(subject):
        try:
            _abstractly(f"{stage} under jax.checking_leaks", build, jax.checking_leaks)(point)
        except Fault as fault:
            if "Leaked trace" not in fault.finding.detail:
                raise
            finding = fault.finding
        else:
            continue
        module, detail = _find_leak(build(), point) or (finding.module, finding.detail)
        summary = f"{stage} leaks a tracer"
        raise Fault(dataclasses.replace(finding, summary=summary, module=module, detail=detail))


def rank_promotion(subject: Subject) -> Iterator[Remark]:
    """No array is broadcast to a higher rank implicitly."""
    for stage, build, point in _stages(subject):
        try:
            _abstractly(f"tracing {stage}", build, lambda: jax.numpy_rank_promotion("raise"))(point)
        except Fault as fault:
            found = _BROADCAST.search(str(fault.__cause__))
            if found is None:
                raise
            where = crashes.line_of(fault.__cause__)
            summary = "an array is broadcast to a higher rank"
            detail = f"{found[1]} on shapes {found[2]}{where}"
            yield Finding(summary, detail, fault.finding.module, _BROADCAST_HINT)
            return


def _stages(subject: Subject) -> list[tuple[str, Callable[[], Function], Point]]:
    return [("init", subject.init, subject.start), ("apply", subject.apply, subject.initial)]


def _abstractly(label: str, build: Callable[[], Function], mode: Callable[[], Any]) -> Variant:
    def run(point: Point) -> Results:
        with mode():
            jax.eval_shape(build(), point)
        return {}

    return Variant(label, lambda: run)


def _find_leak(function: Function, point: Point) -> tuple[str | None, str] | None:
    """Traces again, and looks where a tracer that is still alive was made.

    Each module gets copies of what it is given, so the module that made a tracer also leaked it.
    """

    def copy(site: sites.Site, array: Any) -> Any:
        return array.copy() if isinstance(array, jax.core.Tracer) else array

    before = _live_tracers()
    with sites.visiting(copy):
        try:
            jax.eval_shape(function, point)
        except jax.errors.UnexpectedTracerError:  # The model uses a tracer that it leaked earlier.
            return None
    leaked = [tracer for key, tracer in _live_tracers().items() if key not in before]
    places = [getattr(getattr(tracer, "_line_info", None), "name_stack", "") for tracer in leaked]
    found = zip(map(sites.module_of, places), leaked, strict=True)
    for module, tracer in sorted(found, key=lambda pair: pair[0] is None):
        return module, f"a traced {arrays.describe(tracer)} is still held after the trace has ended"
    return None


def _live_tracers() -> dict[int, Any]:
    gc.collect()
    return {id(x): x for x in gc.get_objects() if issubclass(type(x), jax.core.Tracer)}
