"""Catching a loss that pairs each row's output with every row's target, as [B, 1] - [B] does.

After a mean, the result may have the right shape again. So the jaxpr is searched for an operation
between a column and a row of the batch, of which one comes from the outputs and the other does not.
A ranking loss pairs outputs with outputs, and targets with targets, and is left alone.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from haiku_models.errors import UsageError
from haiku_models.training.state import PyTree

_UNUSUAL_ROWS = 1009  # No other axis is likely to have this size.


class _Value(NamedTuple):
    sources: frozenset[str]  # of "outputs" and "batch"
    axis: int | None = None  # if it is [B, B] only by broadcasting, the axis along which it varies


def check(loss: Callable[..., Any], outputs: PyTree, batch: PyTree, rows: int) -> None:
    """Refuses a `loss` that broadcasts over the `rows` of `outputs` and `batch`."""
    for size in (_UNUSUAL_ROWS, rows):  # The loss may be written for one batch size.
        shapes = _resized((outputs, batch), rows, size)
        if size == 1 or (jaxpr := _traced(loss, shapes, "allow")) is None:
            continue
        values = [_Value(frozenset({"outputs"}))] * len(jax.tree.leaves(outputs))
        values += [_Value(frozenset({"batch"}))] * len(jax.tree.leaves(batch))
        found = list(_crossings(jaxpr, values, size))
        # Axes that are written out mean pairs. `jnp.where` never shows whether they were.
        if found and ("select_n" in found or _traced(loss, shapes, "raise") is None):
            raise UsageError(
                f"loss: combines shapes [{rows}, 1] and [{rows}], which broadcast to [{rows}, "
                f"{rows}]: every row's output meets every other row's target. Give both one shape, "
                "as with outputs[:, 0]. For pairs of rows, write x[:, None] and y[None, :]."
            )
        return


def _resized(tree: PyTree, rows: int, size: int) -> PyTree:
    def resized(array: Any) -> jax.ShapeDtypeStruct:
        shape = jnp.shape(array)
        shape = (size, *shape[1:]) if shape[:1] == (rows,) else shape
        return jax.ShapeDtypeStruct(shape, jnp.result_type(array))

    return jax.tree.map(resized, tree)


def _traced(loss: Callable[..., Any], shapes: PyTree, promotion: str) -> core.Jaxpr | None:
    with contextlib.suppress(Exception), jax.numpy_rank_promotion(promotion):
        return jax.make_jaxpr(lambda *both: loss(*both))(*shapes).jaxpr
    return None


def _crossings(jaxpr: core.Jaxpr, inputs: Sequence[_Value], rows: int) -> Iterator[str]:
    """Yields the name of each operation that crosses outputs with the batch."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    for equation in jaxpr.eqns:
        operands = [_value_of(atom, known, rows) for atom in equation.invars]
        columns, lines = (
            {
                "outputs" in operand.sources
                for operand in operands
                if operand.axis == axis and operand.sources
            }
            for axis in (0, 1)
        )
        inner = equation.params.get("jaxpr")
        if equation.primitive.name == "jit" and inner is not None:
            yield from _crossings(inner.jaxpr, operands, rows)
        elif columns and lines and columns != lines and equation.primitive.name != "dot_general":
            yield equation.primitive.name
        result = _Value(frozenset().union(*(operand.sources for operand in operands)))
        if equation.primitive.name == "broadcast_in_dim":
            result = result._replace(axis=_kept_axis(equation, rows))
        known |= dict.fromkeys(equation.outvars, result)


def _value_of(atom: Any, known: dict[Any, _Value], rows: int) -> _Value:
    value = _Value(frozenset()) if isinstance(atom, core.Literal) else known.get(atom)
    value = value or _Value(frozenset())
    shape: Any = getattr(atom.aval, "shape", ())
    if shape == (rows, rows):
        return value
    return value._replace(axis={(rows, 1): 0, (1, rows): 1}.get(shape))


def _kept_axis(broadcast: Any, rows: int) -> int | None:
    sizes = broadcast.invars[0].aval.shape
    axes = zip(broadcast.params["broadcast_dimensions"], sizes, strict=True)
    kept = [axis for axis, size in axes if size == rows]
    return kept[0] if len(kept) == 1 else None
