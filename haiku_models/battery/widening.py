"""Runs a traced function in float64, whatever dtypes its code asks for.

JAX's x64 mode is not usable as a reference: it keeps every explicit cast to float32, and a
key gives other samples in it. Here the operations are the same, and only their rounding differs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from haiku_models.battery import arrays, jaxprs
from haiku_models.battery.report import Skip

Choice = Callable[[jaxprs.Operation], bool]

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "remat2")
# These primitives depend on their dtype, or call code that does.
_AS_WRITTEN = ("bitcast_convert_type", "nextafter", "reduce_precision", "callback", "ffi_call")


def widened(function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """Traces a function at `examples`, and compiles it with all its floats in float64."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    return of_jaxpr(jaxpr, shapes, lambda op: False)


def of_jaxpr(jaxpr: Any, shapes: Any, keeps: Choice) -> Callable[..., Any]:
    """As `widened`, with results like `shapes`. Operations that `keeps` picks keep their dtype."""
    compiled = jax.jit(functools.partial(_run, jaxpr, keeps, jaxprs.TOP))

    def run(*arguments: Any) -> Any:
        with jax.enable_x64(True):
            try:
                results = arrays.to_host(compiled(*jax.tree.leaves(arguments)))
            except Exception as error:  # The model has been traced, so this is not its fault.
                reason = str(error).partition("\n")[0]
                raise Skip(f"the model has an operation with no float64 form: {reason}") from error
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run


def _run(jaxpr: Any, keeps: Choice, outer: jaxprs.Operation, *arguments: Any) -> list[Any]:
    body = jaxprs.body_of(jaxpr)
    given = [*getattr(jaxpr, "consts", ()), *arguments]
    known = dict(zip([*body.constvars, *body.invars], given, strict=True))

    def read(variable: Any) -> Any:
        value = variable.val if isinstance(variable, core.Literal) else known[variable]
        return _cast(value, _wide(variable.aval.dtype))

    for equation in body.eqns:
        results = _apply(outer.inside(equation), keeps, [read(v) for v in equation.invars])
        known |= zip(equation.outvars, results, strict=True)
    return [read(variable) for variable in body.outvars]


def _apply(op: jaxprs.Operation, keeps: Choice, operands: Sequence[Any]) -> Sequence[Any]:
    equation = op.equation
    if op.name in _CALLS:
        called = next(
            equation.params[k] for k in ("jaxpr", "call_jaxpr", "call") if k in equation.params
        )
        return _run(called, keeps, op, *operands)
    params = equation.params
    if op.name.endswith(_AS_WRITTEN) or (not op.is_control_flow and keeps(op)):
        pairs = zip(operands, equation.invars, strict=True)
        operands = [_cast(operand, variable.aval.dtype) for operand, variable in pairs]
    else:
        params = {key: _wide_parameter(value, keeps, op) for key, value in params.items()}
    results = equation.primitive.bind(*operands, **params)
    return results if equation.primitive.multiple_results else [results]


def _wide_parameter(value: Any, keeps: Choice, op: jaxprs.Operation) -> Any:
    """Widens a dtype, or traces a jaxpr again, such as a loop's body."""
    if isinstance(value, np.dtype):
        return _wide(value)
    if type(value) is tuple:
        return tuple(_wide_parameter(item, keeps, op) for item in value)
    if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return value
    given: list[Any] = [v.aval for v in jaxprs.body_of(value).invars]
    shapes = [jax.ShapeDtypeStruct(aval.shape, _wide(aval.dtype)) for aval in given]
    traced = jax.make_jaxpr(functools.partial(_run, value, keeps, op))(*shapes)
    return traced if isinstance(value, core.ClosedJaxpr) else traced.jaxpr


def _wide(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype(np.complex128)
    return np.dtype(np.float64) if jnp.issubdtype(dtype, jnp.floating) else dtype


def _cast(value: Any, dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jax.dtypes.extended):
        return value
    return jax.lax.convert_element_type(value, dtype)
