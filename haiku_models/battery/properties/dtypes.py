"""The model works in bfloat16, as the harness runs it: state stays in its own dtype."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.battery import arrays, jaxprs, sites, tolerance, variants
from haiku_models.battery.report import Fault, Finding, Remark, Skip
from haiku_models.battery.subject import VALUES, Point, Subject
from haiku_models.battery.variants import Comparison, Function, Results, Variant

_CASTS = frozenset(
    {"astype", "asarray", "array", "convert_element_type", "sum", "mean", "var", "std", "cumsum"}
)
# bfloat16 has two or three digits, and a sound model may lose one of them: Haiku's batch norm does
# on a few rows. A true loss of accuracy leaves hardly any.
_CLOSE = 0.1
_WORTH_A_NOTE = 0.03
_PRODUCTS = ("dot_general", "conv_general_dilated")
_PROMOTION_HINT = (
    "bfloat16 meets a float32 array or a NumPy scalar, and all that follows runs in float32. Give "
    "constants the input's dtype, use Python numbers, or make the cast explicit with astype."
)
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
    _require_to_trace(subject, subject.init(), subject.start, "init in bfloat16")
    _require_to_trace(subject, subject.apply(), point, "apply in bfloat16")
    yield from _check_promotion(subject, _halved(point))

    def build() -> Function:
        function = jax.jit(subject.differentiated(subject.apply(), of_inputs=False))
        return lambda point: function(_halved(point))

    half = Variant("apply in bfloat16", build)
    parts = (
        ["gradient"]
        if variants.first_not_finite(subject.compiled(point), ["gradient"]) is None
        else []
    )
    variants.require_finite(half, point, [*VALUES, *parts], _ACCURACY_HINT)

    narrow = subject.trace(subject.apply(), _halved(point))[0]
    if _random_bits(narrow) != _random_bits(subject.traced[0]):
        yield "closeness was not judged: a key gives other samples in bfloat16 than in float32"
        return
    yield from _check_closeness(subject, half, "output")
    try:
        yield from _check_closeness(subject, half, "state")
    except Fault as fault:  # A moving average whose decay is rounded is still an average.
        yield dataclasses.replace(fault.finding, summary="state drifts in bfloat16")


def _require_to_trace(subject: Subject, function: Function, point: Point, label: str) -> None:
    """If a module raises on being given float32, the fault is that of the one that made it."""
    seen: list[sites.Site] = []
    try:
        subject.trace(function, _halved(point), label, seen)
    except Fault as fault:
        finding = fault.finding
        wide = [s for s in seen if s.role in ("input", "output") and s.form.startswith("float32")]
        if not any(site.module == finding.module and site.role == "input" for site in wide):
            raise
        module, array = wide[0].blame()
        detail = f"{array} is {wide[0].form}, and {finding.module} then raises {finding.detail}"
        raise Fault(Finding(finding.summary, detail, module, _PROMOTION_HINT)) from fault


def _check_closeness(subject: Subject, half: Variant, part: str) -> Iterator[Remark]:
    """Fails results that are further from float32's than both `_CLOSE` and nudging explain."""

    def widened(function: Function) -> Function:
        return lambda point: {part: _floats(arrays.to_host(function(point)[part]))}

    full = Variant("float32", widened, subject.compiled)
    narrow = Variant(half.label, widened, half)
    expected, found = (variants.leaves(variant(subject.point)) for variant in (full, narrow))
    shares = {leaf: _share(expected[leaf], found[leaf]) for leaf in expected}
    worst = max(shares, key=lambda leaf: shares[leaf], default=None)
    if worst is None or shares[worst] <= _WORTH_A_NOTE:
        return
    if shares[worst] > _CLOSE:
        relative = tolerance.resolution([jnp.bfloat16])
        comparison = Comparison(
            full, narrow, relative, _ACCURACY_HINT, judge=_judge, backward=False
        )
        list(comparison.check(subject.point))
    if part == "output":
        text = f"{worst} differs from float32's by {shares[worst]:.0%} (root mean square)"
        yield Finding(text, hint=_SENSITIVE_HINT) if shares[worst] > _CLOSE else text


def _share(expected: np.ndarray, found: np.ndarray) -> float:
    """The error's root mean square over the values', without fill values if there are others."""
    finite = np.isfinite(expected)
    if not np.isfinite(found[finite]).all():
        return np.inf
    ordinary = finite & (np.abs(expected) < tolerance.HUGE)
    if ordinary.any():
        finite = ordinary
    error = np.linalg.norm(found[finite] - expected[finite])
    return float(error and error / max(np.linalg.norm(expected[finite]), error * 1e-3))


def _random_bits(jaxpr: Any) -> list[int]:
    draws = (step for step in jaxprs.steps(jaxpr) if step.name == "random_bits")
    return [step.equation.params["bit_width"] for step in draws]


def _halved(point: Point) -> Point:
    return point._replace(
        params=arrays.cast(point.params, jnp.bfloat16),
        arrays=arrays.cast(point.arrays, jnp.bfloat16),
    )


def _floats(tree: Any) -> Any:
    """Leaves out choices, such as an argmax: a near tie among them may go either way."""
    return jax.tree.map(lambda x: arrays.numbers(x) if arrays.is_float(x) else None, tree)


def _judge(
    expected: Any, found: Any, relative: float, nudged: Sequence[Any]
) -> tolerance.Gap | None:
    if not arrays.is_float(expected):
        return None
    return tolerance.gap(_floats(expected), _floats(found), relative, _floats(nudged))


class _Width(NamedTuple):
    """What is known of an array's dtype.

    Attributes:
      meant: it is wider than bfloat16 on purpose.
      promotion: it is wider because of this step.
      costly: whatever it is now, this promotion widened a matrix product on the way to it.
    """

    meant: bool = False
    promotion: jaxprs.Step | None = None
    costly: jaxprs.Step | None = None


class _Widths(jaxprs.Flow[_Width]):
    def __init__(self, has_float_inputs: bool) -> None:
        self._has_float_inputs = has_float_inputs

    def constant(self, value: Any) -> _Width:
        return _Width()

    def either(self, facts: Sequence[_Width]) -> _Width:
        meant, promotion, costly = (
            next(filter(None, field), None) for field in zip(_Width(), *facts, strict=True)
        )
        return _Width(bool(meant), None if meant else promotion, costly)

    def result(self, step: jaxprs.Step, operands: Sequence[_Width], index: int) -> _Width:
        given = [v.aval for v in step.equation.invars]
        result = step.equation.outvars[index].aval
        width = self.either(operands)
        if not _is_wide(result):
            return _Width(costly=width.costly)
        if "initial_state" in str(step.equation.source_info.name_stack):
            return _Width(meant=True)  # Haiku's recurrent cores start from float32 zeros.
        if (
            step.name == "convert_element_type"
            and not self._has_float_inputs
            and _is_explicit(step)
        ):
            return _Width(meant=True, costly=width.costly)  # It has no input's dtype to follow.
        if any(getattr(shape, "dtype", None) == jnp.bfloat16 for shape in given):
            mixed = any(map(_is_wide, given))
            silent = mixed or (step.name == "convert_element_type" and not _is_explicit(step))
            width = self.either([width, _Width(not silent, step if silent else None)])
        if step.name in _PRODUCTS:
            return width._replace(costly=width.costly or width.promotion)
        return width


def _is_wide(shape: Any) -> bool:
    return arrays.is_float(shape) and jnp.finfo(shape.dtype).bits > 16


def _is_explicit(step: jaxprs.Step) -> bool:
    """A jaxpr shows every cast alike, so this asks which function of JAX's the model called."""
    for frame in getattr(step.equation.source_info.traceback, "frames", ()):
        if "jax" not in frame.file_name.replace("\\", "/").split("/"):
            return False
        if frame.function_name in _CASTS:
            return True
    return False


def _check_promotion(subject: Subject, point: Point) -> Iterator[Remark]:
    """Notes a promotion that reaches an output or a matrix product."""

    def outputs(point: Point) -> Results:
        return {"output": subject.apply()(point)["output"]}

    jaxpr, shapes, _ = subject.trace(outputs, point, "apply in bfloat16")
    marked = jax.tree.map(lambda _: False, point)._replace(
        state=jax.tree.map(_is_wide, point.state)
    )
    flow = _Widths(any(map(arrays.is_float, point.arrays)))
    results = flow.run(jaxpr, [_Width(meant) for meant in jax.tree.leaves(marked)])
    named = dict(zip(variants.leaves(shapes).items(), results, strict=True))
    for (leaf, _), width in named.items():
        step = width.costly or width.promotion
        if step:
            wide = arrays.describe(step.equation.outvars[0].aval)
            reached = leaf if width.promotion else "a matrix product"
            detail = f"forward, a bfloat16 array becomes {wide}{step.line}, which reaches {reached}"
            summary = "apply in bfloat16 is silently promoted"
            yield Finding(summary, detail, step.module, _PROMOTION_HINT)
            return
    kept = [(leaf, shape) for leaf, shape in named if _is_wide(shape)]
    if kept:
        leaf, shape = kept[0]
        yield f"{leaf} is {shape.dtype}, through an explicit cast, a constant, or such state"
