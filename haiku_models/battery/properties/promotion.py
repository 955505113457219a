"""Finds where a jaxpr promotes bfloat16 to float32 without an explicit cast."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from haiku_models.battery import arrays, jaxprs, variants
from haiku_models.battery.report import Finding, Remark
from haiku_models.battery.subject import Point, Subject
from haiku_models.battery.variants import Results

_CASTS = frozenset(
    {"astype", "asarray", "array", "convert_element_type", "sum", "mean", "var", "std", "cumsum"}
)
_PRODUCTS = ("dot_general", "conv_general_dilated")
HINT = (
    "bfloat16 meets a float32 array or a NumPy scalar, and all that follows runs in float32. Give "
    "constants the input's dtype, use Python numbers, or make the cast explicit with astype."
)


class _Width(NamedTuple):
    """What is known of an array's dtype.

    Attributes:
      intended: the array is wider than bfloat16 on purpose.
      promotion: the operation that widened the array implicitly.
      costly: a promotion that widened an earlier matrix product, whatever the dtype is now.
    """

    intended: bool = False
    promotion: jaxprs.Operation | None = None
    costly: jaxprs.Operation | None = None


class _Widths(jaxprs.Flow[_Width]):
    def __init__(self, has_float_inputs: bool) -> None:
        self._has_float_inputs = has_float_inputs

    def constant(self, value: Any) -> _Width:
        return _Width()

    def either(self, facts: Sequence[_Width]) -> _Width:
        intended, promotion, costly = (
            next(filter(None, field), None) for field in zip(_Width(), *facts, strict=True)
        )
        return _Width(bool(intended), None if intended else promotion, costly)

    def result(self, op: jaxprs.Operation, operands: Sequence[_Width], index: int) -> _Width:
        given = [v.aval for v in op.equation.invars]
        result = op.equation.outvars[index].aval
        width = self.either(operands)
        if not _is_wide(result):
            return _Width(costly=width.costly)
        if "initial_state" in str(op.equation.source_info.name_stack):
            return _Width(intended=True)  # Haiku's recurrent cores start from float32 zeros.
        if op.name == "convert_element_type" and not self._has_float_inputs and _is_explicit(op):
            return _Width(intended=True, costly=width.costly)  # There is no input dtype to follow.
        if any(getattr(shape, "dtype", None) == jnp.bfloat16 for shape in given):
            mixed = any(map(_is_wide, given))
            silent = mixed or (op.name == "convert_element_type" and not _is_explicit(op))
            width = self.either([width, _Width(not silent, op if silent else None)])
        if op.name in _PRODUCTS:
            return width._replace(costly=width.costly or width.promotion)
        return width


def _is_wide(shape: Any) -> bool:
    return arrays.is_float(shape) and jnp.finfo(shape.dtype).bits > 16


def _is_explicit(op: jaxprs.Operation) -> bool:
    """A jaxpr shows every cast alike, so this asks which JAX function the model called."""
    for frame in getattr(op.equation.source_info.traceback, "frames", ()):
        if "jax" not in frame.file_name.replace("\\", "/").split("/"):
            return False
        if frame.function_name in _CASTS:
            return True
    return False


def check(subject: Subject, point: Point) -> Iterator[Remark]:
    """Notes a promotion that reaches an output or a matrix product, at a point in bfloat16."""

    def outputs(point: Point) -> Results:
        return {"output": subject.apply()(point)["output"]}

    jaxpr, shapes, _ = subject.trace(outputs, point, "apply in bfloat16")
    marked = jax.tree.map(lambda _: False, point)._replace(
        state=jax.tree.map(_is_wide, point.state)
    )
    flow = _Widths(any(map(arrays.is_float, point.arrays)))
    results = flow.run(jaxpr, [_Width(intended) for intended in jax.tree.leaves(marked)])
    named = dict(zip(variants.leaves(shapes).items(), results, strict=True))
    for (leaf, _), width in named.items():
        op = width.costly or width.promotion
        if op:
            wide = arrays.describe(op.equation.outvars[0].aval)
            reached = leaf if width.promotion else "a matrix product"
            detail = f"forward, a bfloat16 array becomes {wide}{op.line}, which reaches {reached}"
            summary = "apply in bfloat16 is silently promoted"
            yield Finding(summary, detail, op.module, HINT)
            return
    kept = [(leaf, shape) for leaf, shape in named if _is_wide(shape)]
    if kept:
        leaf, shape = kept[0]
        yield f"{leaf} is {shape.dtype}, through an explicit cast, a constant, or such state"
