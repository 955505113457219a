"""The model works in bfloat16, as the harness runs it: state keeps its dtype."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.battery import arrays, jaxprs, sites, tolerance, variants
from haiku_models.battery.properties import promotion
from haiku_models.battery.report import Fault, Finding, Remark, Skip
from haiku_models.battery.subject import VALUES, Point, Subject
from haiku_models.battery.variants import Comparison, Function, Variant

# bfloat16 has two or three digits, and a correct model may lose one, as Haiku's batch norm does on
# a few rows. A real loss of accuracy leaves hardly any digits.
_CLOSE = 0.1
_WORTH_A_NOTE = 0.03
_ACCURACY_HINT = (
    "bfloat16 keeps under three digits. Compute statistics, long sums and differences of "
    "near-equal numbers in float32, and cast the result back. Haiku's own batch norm needs that "
    "if its decay is above 0.998, or a feature's mean is many times its spread."
)
_SENSITIVE_HINT = (
    "Rounding the inputs and parameters to bfloat16 does that by itself, so no layer is at fault. "
    "Standardise the inputs, or train in float32."
)


def dtypes(subject: Subject) -> Iterator[Remark]:
    """In bfloat16, results stay finite and close, and nothing is promoted silently."""
    point = subject.point
    if not any(map(arrays.is_float, jax.tree.leaves((point.params, point.arrays)))):
        raise Skip("the model has no floating-point parameter or input")
    _traced_in_bfloat16(subject, subject.init(), subject.start, "init in bfloat16")
    narrow = _traced_in_bfloat16(subject, subject.apply(), point, "apply in bfloat16")
    yield from promotion.check(subject, _in_bfloat16(point))

    def build() -> Function:
        function = jax.jit(subject.differentiated(subject.apply(), of_inputs=False))
        return lambda point: function(_in_bfloat16(point))

    half = Variant("apply in bfloat16", build)
    parts = (
        ["gradient"]
        if variants.first_not_finite(subject.compiled(point), ["gradient"]) is None
        else []
    )
    variants.require_finite(half, point, [*VALUES, *parts], _ACCURACY_HINT)

    if _random_bits(narrow) != _random_bits(subject.traced[0]):
        yield "closeness was not judged: a key gives other samples in bfloat16 than in float32"
        return
    yield from _check_closeness(subject, half, "output")
    try:
        yield from _check_closeness(subject, half, "state")
    except Fault as fault:  # A moving average whose decay is rounded is still an average.
        yield dataclasses.replace(fault.finding, summary="state drifts in bfloat16")


def _traced_in_bfloat16(subject: Subject, function: Function, point: Point, label: str) -> Any:
    """Returns the jaxpr. If a module raises on a float32 input, blames that array's source."""
    visited: list[sites.Site] = []
    try:
        return subject.trace(function, _in_bfloat16(point), label, visited)[0]
    except Fault as fault:
        finding = fault.finding
        wide = [
            s for s in visited if s.role in ("input", "output") and s.spec.startswith("float32")
        ]
        if not any(site.module == finding.module and site.role == "input" for site in wide):
            raise
        module, array = wide[0].blame()
        detail = f"{array} is {wide[0].spec}, and {finding.module} then raises {finding.detail}"
        raise Fault(Finding(finding.summary, detail, module, promotion.HINT)) from fault


def _check_closeness(subject: Subject, half: Variant, part: str) -> Iterator[Remark]:
    """Fails results that are further from float32's than both `_CLOSE` and nudging explain."""

    def widened(function: Function) -> Function:
        return lambda point: {part: arrays.floats_as_numbers(arrays.to_host(function(point)[part]))}

    full = Variant("float32", widened, subject.compiled)
    narrow = Variant(half.label, widened, half)
    expected, found = (variants.leaves(variant(subject.point)) for variant in (full, narrow))
    errors = {leaf: _relative_error(expected[leaf], found[leaf]) for leaf in expected}
    worst = max(errors, key=lambda leaf: errors[leaf], default=None)
    if worst is None or errors[worst] <= _WORTH_A_NOTE:
        return
    if errors[worst] > _CLOSE:
        relative = tolerance.resolution([jnp.bfloat16])
        comparison = Comparison(
            full, narrow, relative, _ACCURACY_HINT, judge=_judge, backward=False
        )
        list(comparison.check(subject.point))
    if part == "output":
        text = f"{worst} differs from float32's by {errors[worst]:.0%} (root mean square)"
        yield Finding(text, hint=_SENSITIVE_HINT) if errors[worst] > _CLOSE else text


def _relative_error(expected: np.ndarray, found: np.ndarray) -> float:
    """The relative root-mean-square error. Fill values are left out unless all are fill values."""
    finite = np.isfinite(expected)
    if not np.isfinite(found[finite]).all():
        return np.inf
    ordinary = finite & (np.abs(expected) < tolerance.HUGE)
    if ordinary.any():
        finite = ordinary
    error = np.linalg.norm(found[finite] - expected[finite])
    return float(error and error / max(np.linalg.norm(expected[finite]), error * 1e-3))


def _random_bits(jaxpr: Any) -> list[int]:
    draws = (op for op in jaxprs.operations(jaxpr) if op.name == "random_bits")
    return [op.equation.params["bit_width"] for op in draws]


def _in_bfloat16(point: Point) -> Point:
    return point._replace(
        params=arrays.cast(point.params, jnp.bfloat16),
        arrays=arrays.cast(point.arrays, jnp.bfloat16),
    )


def _judge(
    expected: Any, found: Any, relative: float, nudged: Sequence[Any]
) -> tolerance.Gap | None:
    if not arrays.is_float(expected):
        return None
    expected, found, nudged = arrays.floats_as_numbers((expected, found, nudged))
    return tolerance.gap(expected, found, relative, nudged)
