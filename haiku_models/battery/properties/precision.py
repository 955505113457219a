"""The model loses no more digits to rounding than its inputs force it to.

The reference is the same computation in float64. Some error comes from the data: an
input of 1000 ± 0.01 has only two digits of its spread left in float32. So the tolerance is how far
the reference moves when parameters and inputs are nudged by one rounding.
"""

import bisect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from haiku_models.battery import arrays, jaxprs, tolerance, variants, widening
from haiku_models.battery.report import OUTSIDE_MODULES, Fault, Finding, Remark, Skip
from haiku_models.battery.subject import Point, Subject
from haiku_models.battery.variants import Leaf, Results

_FAULT = 1e-3  # of an array's largest value: fewer than three of float32's seven digits are left
_NOTE = 1e-4
_ZERO = 1e-12  # An array that is zero in exact arithmetic is all rounding.
_FLOAT32 = tolerance.resolution([np.float32])
_NUDGE = 2 * float(np.finfo(np.float32).eps)
_HINT = (
    "Near-equal numbers are subtracted, as in a variance taken as E[x²] - E[x]², or a result "
    "overflows on the way. Subtract the mean or the maximum first, or standardise the inputs. "
    "nets.BatchNorm does the first, and hk.BatchNorm does not."
)
_NARROW_HINT = (
    "If that is meant, as in mixed precision, check the model in float32 too: every tolerance "
    "follows the coarsest dtype, so small faults go unseen."
)

Arrays = dict[Leaf, Any]


def precision(subject: Subject) -> Iterator[Remark]:
    """Results agree with float64's, as far as the inputs' own digits allow."""
    jaxpr, shapes, _ = subject.traced
    if subject.resolution != _FLOAT32:
        yield _narrowing(subject)
        return

    def compiled(keeps: widening.Choice) -> Callable[[Point], Arrays]:
        function = widening.of_jaxpr(jaxpr, shapes, keeps)
        return lambda point: _inexact_leaves(function(point))

    def finding(point: Point, reference: _Reference, share: float) -> Finding | None:
        results = subject.compiled(point)
        detail = reference.first_gap(
            _inexact_leaves({part: results[part] for part in shapes}), share
        )
        if detail is None:
            return None
        op = _culprit(jaxpr, lambda keeps: reference.first_gap(compiled(keeps)(point), share))
        return _finding(detail, op)

    exact = compiled(lambda op: False)
    references = [
        (point, _Reference(exact, point)) for point in (subject.initial, subject.perturbed)
    ]
    for point, reference in references:
        if fault := finding(point, reference, _FAULT):
            raise Fault(fault)
    for point, reference in references:
        if note := finding(point, reference, _NOTE):
            yield note
            return


def _narrowing(subject: Subject) -> Finding:
    """The note on a model that is given only float32, and rounds it to half precision."""
    given = [leaf.dtype for leaf in jax.tree.leaves(subject.initial)]
    if tolerance.resolution(given) != _FLOAT32:
        raise Skip("the model's coarsest floats are not float32")
    made = (
        (op, v.aval) for op in jaxprs.operations(subject.traced[0]) for v in op.equation.outvars
    )
    op, array = next(
        (op, array)
        for op, array in made
        if arrays.is_float(array) and tolerance.resolution([array.dtype]) > _FLOAT32
    )
    detail = f"{op.name}{op.line} makes {arrays.describe(array)}"
    return Finding("float32 is rounded to half precision", detail, op.module, _NARROW_HINT)


class _Reference:
    """Results in float64 at one point, and what they become under nudges."""

    def __init__(self, exact: Callable[[Point], Arrays], point: Point) -> None:
        wide = arrays.cast(point, np.float64)  # Or a nudge would be rounded away.
        self._expected = exact(wide)
        self._nudged = [exact(nudged) for nudged in tolerance.nudges(wide, _NUDGE)]

    def first_gap(self, found: Arrays, share: float) -> str | None:
        """Describes the first array that is off by over `share`, and more than nudges explain."""
        for leaf, expected in self._expected.items():
            if np.isnan(expected).any() or np.abs(expected).max(initial=0) < _ZERO:
                continue
            moved = [results[leaf] for results in self._nudged]
            if gap := tolerance.gap(expected, found[leaf], share, moved):
                return f"{leaf} {gap.text}"
        return None


def _inexact_leaves(results: Results) -> Arrays:
    return variants.leaves(arrays.floats_as_numbers(results, np.inexact))


def _culprit(jaxpr: Any, is_wrong: Callable[[widening.Choice], object]) -> jaxprs.Operation | None:
    """Finds the operation after which switching to float64 no longer repairs the result."""
    ops = list(jaxprs.operations(jaxpr))
    places = {op.place: index for index, op in enumerate(ops)}

    def is_lost_by(last: int) -> bool:
        return bool(is_wrong(lambda op: places[op.place] <= last))

    index = bisect.bisect_left(range(len(ops)), True, key=is_lost_by)
    return ops[index] if index < len(ops) else None


def _finding(detail: str, op: jaxprs.Operation | None) -> Finding:
    summary = "float32 loses digits that float64 keeps"
    if op is None:  # Only the compiler's rewriting of the whole program loses the digits.
        return Finding(summary, detail, hint=_HINT)
    where = "" if op.module else f", in {OUTSIDE_MODULES}"
    detail += f". They are lost at {op.name}{op.line}{where}"
    return Finding(summary, detail, op.module, _HINT)
