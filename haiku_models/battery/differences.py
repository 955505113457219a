"""Checks a function's gradient against finite differences."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import batching, mlir

from haiku_models.battery import arrays, jaxprs, widening

# As fractions of an array's typical size. Small steps cross no kink; large steps survive an
# operation that rounds, such as a callback.
_STEPS = (1e-6, 1e-7, 1e-5, 1e-4, 1e-3, 3e-3, 1e-2)
_RELATIVE = 1e-4
_ROUNDINGS = 32
_CERTAINTY = 10  # A mismatch counts only if it is this many times its uncertainty.


@dataclasses.dataclass(frozen=True)
class SlopeCheck:
    """The gradient and finite differences, along a random direction in one array.

    Attributes:
      agrees: None if the differences disagree with each other, as at a kink.
      claimed: the slope by the gradient.
      measured: the slope by finite differences.
    """

    agrees: bool | None
    claimed: float
    measured: float

    def __str__(self) -> str:
        return (
            f"gives a slope of {self.claimed:.4g} along a random direction, and finite "
            f"differences give {self.measured:.4g}"
        )


class _Estimate(NamedTuple):
    slope: float
    bend: float  # between the forward and the backward difference
    rounding: float


class FiniteDifferences:
    """Measures a scalar function of a list of arrays, with the same operations in float64.

    Args:
      function: the function.
      values: host arrays of floats.
      resolution: the function's relative rounding error, which also affects its derivative.
    """

    def __init__(
        self,
        function: Callable[[list[Any]], jax.Array],
        values: Sequence[np.ndarray],
        resolution: float,
    ) -> None:
        self._function = function
        self._examples = list(values)
        self._values = arrays.cast(self._examples, np.float64)
        self._relative = max(_RELATIVE, resolution)
        self._gradients = widening.widened(jax.grad(function), self._examples)(self._values)
        self._plain = widening.widened(function, self._examples)
        self._held: dict[str | None, Callable[..., Any]] = {}
        self._centre = float(self._plain(self._values))

    def check_slope(self, index: int) -> SlopeCheck:
        """Checks the gradient of array number `index`."""
        return self._check_slope(index, self._plain)

    def check_slope_with_stops(self, index: int, free_module: str | None = None) -> SlopeCheck:
        """`check_slope`, with the result of every `stop_gradient` held constant.

        The exception is a `stop_gradient` in `free_module`, which is "" for code outside modules.
        """
        if free_module not in self._held:
            self._held[free_module] = self._holding(free_module)
        return self._check_slope(index, functools.partial(self._held[free_module], self._values))

    def _holding(self, free_module: str | None) -> Callable[..., jax.Array]:
        traced = jax.make_jaxpr(self._function)(self._examples)
        holding = core.jaxpr_as_fun(_with_holds(traced, jaxprs.TOP, free_module))

        def both(centre: list[Any], moved: list[Any]) -> jax.Array:
            pairs = map(jnp.stack, zip(centre, moved, strict=True))
            return jax.vmap(holding)(*pairs)[0][1]

        return widening.widened(both, self._examples, self._examples)

    def _check_slope(self, index: int, function: Callable[..., jax.Array]) -> SlopeCheck:
        value = self._values[index]
        rng = np.random.default_rng(index)
        direction = rng.uniform(0.5, 1.5, value.shape) * rng.choice([-1, 1], value.shape)
        direction *= arrays.typical_size(value)
        claimed = float(np.sum(self._gradients[index] * direction))

        def at(step: float) -> float:
            moved = list(self._values)
            moved[index] = value + step * direction
            return float(function(moved))

        estimates = {}
        for step in _STEPS:
            above = at(step)
            below = at(-step)
            size = max(abs(above), abs(below), abs(claimed))
            found = estimates[step] = _Estimate(
                slope=(above - below) / (2 * step),
                bend=abs(above - 2 * self._centre + below) / step,
                rounding=_ROUNDINGS * float(np.finfo(np.float64).eps) * size / step,
            )
            allowed = self._relative * abs(claimed) + found.rounding
            if abs(found.slope - claimed) <= allowed:
                return SlopeCheck(True, claimed, found.slope)
        return _judge(claimed, [estimates[step] for step in sorted(estimates)])


def _judge(claimed: float, estimates: Sequence[_Estimate]) -> SlopeCheck:
    """No step size confirmed the gradient. It is wrong if two sizes agree on another slope."""
    if any(estimate.slope for estimate in estimates):  # Otherwise the function is flat.
        estimates = [estimate for estimate in estimates if estimate.slope]
    uncertainties = {
        first.slope: abs(first.slope - second.slope) + first.bend + first.rounding
        for first, second in itertools.pairwise(estimates)
        if np.isfinite([*first, *second]).all()
    }
    if not uncertainties:
        return SlopeCheck(None, claimed, np.nan)
    best = min(uncertainties, key=lambda slope: uncertainties[slope])
    return SlopeCheck(
        False if abs(best - claimed) > _CERTAINTY * uncertainties[best] else None, claimed, best
    )


# The identity. Under vmap, every entry gets the value of the first entry.
_hold = core.Primitive("hold")
_hold.def_abstract_eval(lambda shape: shape)
mlir.register_lowering(_hold, lambda context, value: [value])
batching.primitive_batchers[_hold] = lambda values, axes: (jnp.take(values[0], 0, axes[0]), None)


def _with_holds(value: Any, outer: jaxprs.Operation, free_module: str | None) -> Any:
    """Puts `_hold` in place of `stop_gradient`, in a jaxpr or in an operation's parameter."""
    if type(value) is tuple:
        return tuple(_with_holds(item, outer, free_module) for item in value)
    if isinstance(value, core.Jaxpr):
        ops = map(outer.inside, value.eqns)
        return value.replace(eqns=[_equation_with_holds(op, free_module) for op in ops])
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=_with_holds(value.jaxpr, outer, free_module))
    return value


def _equation_with_holds(op: jaxprs.Operation, free_module: str | None) -> Any:
    equation = op.equation
    if op.name == "stop_gradient" and (op.module or "") != free_module:
        return equation.replace(primitive=_hold)
    params = {key: _with_holds(value, op, free_module) for key, value in equation.params.items()}
    return equation.replace(params=params)
