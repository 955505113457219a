"""Rewriting a jaxpr in the operations that jax2onnx converts and onnxruntime runs.

Calls are inlined, a choice by platform takes its default, and all that depends only on the weights
is computed now. A few operations, which fail there with a free batch size or with whole numbers,
are written in other operations.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_DRAW = "rng_uniform"


def rewritten(closed: core.ClosedJaxpr) -> tuple[core.ClosedJaxpr, list[Any]]:
    """Also returns the shapes of some new, last arguments: uniform noise, from 0 to 1."""
    plain = _retraced(closed)
    jaxpr, _ = partial_eval.dce_jaxpr(plain.jaxpr, [True] * len(plain.out_avals), instantiate=True)
    noise = [each.outvars[0] for each in jaxpr.eqns if each.primitive.name == _DRAW]
    equations = [each for each in jaxpr.eqns if each.primitive.name != _DRAW]
    names = jaxpr.debug_info._replace(arg_names=None)
    lifted = jaxpr.replace(invars=[*jaxpr.invars, *noise], eqns=equations, debug_info=names)
    return core.ClosedJaxpr(lifted, plain.consts), [_shape(each.aval) for each in noise]


def _shape(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def _retraced(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    return jax.make_jaxpr(functools.partial(_evaluate, closed))(*map(_shape, closed.in_avals))


def _evaluate(program: Any, *arguments: Any) -> list[Any]:
    """Runs a jaxpr, which may be a closed one."""
    jaxpr = getattr(program, "jaxpr", program)
    given = [*getattr(program, "consts", ()), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, core.Literal) else values[variable]

    for equation in jaxpr.eqns:
        results = _apply(equation, *map(read, equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(equation: Any, *operands: Any) -> Sequence[Any]:
    name = equation.primitive.name
    params = equation.params
    results = [variable.aval for variable in equation.outvars]
    is_constant = not any(isinstance(x, jax.core.Tracer) for x in operands) and name != _DRAW
    if name == "cond" and params.get("branches_platforms"):
        return _evaluate(params["branches"][-1], *operands[1:])
    if name == "jit" and params["name"] == "_uniform" and not is_constant:
        _, low, high = operands  # Every draw of floats in jax.random comes through this function.
        zero = jnp.zeros((), results[0].dtype)
        return [low + (high - low) * lax.rng_uniform(zero, zero + 1, results[0].shape)]
    if name in _CALLS:
        return _evaluate(params.get("jaxpr") or params["call_jaxpr"], *operands)
    if is_constant and not any(map(_has_free_size, results)):
        with jax.ensure_compile_time_eval():
            return _bind(equation, operands, params)
    rewrite = _REWRITES.get(name)
    if rewrite and (result := rewrite(results[0], *operands, **params)) is not None:
        return [result]
    if name in ("scan", "while", "cond"):
        params = params | {
            key: jax.tree.map(_retraced, params[key])
            for key in params.keys() & {"jaxpr", "cond_jaxpr", "body_jaxpr", "branches"}
        }
    return _bind(equation, operands, params)


def _bind(equation: Any, operands: Sequence[Any], params: Any) -> Sequence[Any]:
    results = equation.primitive.bind(*operands, **params)
    return results if equation.primitive.multiple_results else [results]


def _has_free_size(x: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, jnp.shape(x)))


# Each of these takes the result's shape, the operands and the parameters. None changes nothing.


def _pad(result: Any, x: jax.Array, value: Any, padding_config: Any) -> jax.Array | None:
    if any(interior or min(before, after) < 0 for before, after, interior in padding_config):
        return None
    for axis, (before, after, _) in enumerate(padding_config):
        shapes = ((*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in (before, after))
        first, last = ([jnp.full(shape, value)] if shape[axis] else [] for shape in shapes)
        x = jnp.concatenate([*first, x, *last], axis)
    return x


def _remainder(result: Any, x: jax.Array, divisor: jax.Array) -> jax.Array:
    quotient = lax.div(x, divisor)
    return lax.sub(x, lax.mul(divisor, jnp.trunc(quotient).astype(result.dtype)))


def _shift_left(result: Any, x: jax.Array, places: jax.Array) -> jax.Array | None:
    unsigned = (jnp.asarray(each).astype(jnp.uint32) for each in (x, places))
    return lax.shift_left(*unsigned).astype(result.dtype) if result.dtype == jnp.int32 else None


def _running_maximum(result: Any, x: jax.Array, axis: int, reverse: bool) -> jax.Array | None:
    """Exact for whole numbers below 2**24, such as indices."""
    is_whole = jnp.issubdtype(result.dtype, jnp.integer)
    return lax.cummax(x.astype(jnp.float32), axis, reverse).astype(x.dtype) if is_whole else None


def _concatenate(result: Any, *arrays: jax.Array, dimension: int) -> jax.Array:
    """Leaves out arrays with no elements: ONNX reads a size of 0 as "the same as before"."""
    return jnp.concatenate([x for x in arrays if x.shape[dimension] != 0] or arrays, dimension)


def _product(result: Any, a: Any, b: Any, dimension_numbers: Any, **params: Any) -> jax.Array:
    """A product of plain matrices. Any other would be an Einsum, which is several times slower."""
    (summed_a, summed_b), (paired_a, paired_b) = dimension_numbers
    length = math.prod(a.shape[axis] for axis in summed_a)
    if length == 0:
        return jnp.zeros(result.shape, result.dtype)

    def matrices(x: Any, paired: Any, summed: Any, *, is_left: bool) -> jax.Array:
        free = [axis for axis in range(x.ndim) if axis not in (*paired, *summed)]
        groups = [paired] * bool(paired) + ([free, summed] if is_left else [summed, free])
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        with jax.ensure_compile_time_eval():
            return jnp.transpose(x, [axis for group in groups for axis in group]).reshape(sizes)

    left = matrices(a, paired_a, summed_a, is_left=True)
    right = matrices(b, paired_b, summed_b, is_left=False)
    return jnp.matmul(left, right).astype(result.dtype).reshape(result.shape)


def _gather(
    result: Any, x: Any, starts: Any, dimension_numbers: Any, slice_sizes: Any, **params: Any
) -> jax.Array | None:
    """Where each row has its own indices, computes the place of each result in the flat `x`."""
    if not _has_free_size(starts):
        return None
    axes = dimension_numbers
    batch_axes = [axis for axis in range(result.ndim) if axis not in axes.offset_dims]
    paired = dict(zip(axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True))
    offset_axes = iter(axes.offset_dims)
    places = jnp.zeros(result.shape, jnp.int32)
    is_inside: Any = True
    for axis, size in enumerate(x.shape):
        places *= size
        if axis in axes.start_index_map:
            start = starts[..., axes.start_index_map.index(axis)].astype(jnp.int32)
            start = lax.broadcast_in_dim(start, result.shape, batch_axes)
            clipped = jnp.clip(start, 0, size - slice_sizes[axis])
            is_inside &= clipped == start
            places += clipped
        if axis not in axes.collapsed_slice_dims:
            along = batch_axes[paired[axis]] if axis in paired else next(offset_axes)
            places += lax.broadcasted_iota(jnp.int32, result.shape, along) if size != 1 else 0
    of_flat = lax.GatherDimensionNumbers((), (0,), (0,))
    taken = lax.gather(jnp.ravel(x), places[..., None], of_flat, (1,), mode="promise_in_bounds")
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    return jnp.where(is_inside, taken, params["fill_value"]) if fills else taken


_REWRITES: dict[str, Callable[..., jax.Array | None]] = {
    "pad": _pad,
    "rem": _remainder,
    "shift_left": _shift_left,
    "cummax": _running_maximum,
    "concatenate": _concatenate,
    "dot_general": _product,
    "gather": _gather,
}
