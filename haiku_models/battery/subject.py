"""A case prepared for the properties: its pure functions, and the points to run them at."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.battery import (
    arrays,
    inputs,
    jaxprs,
    modes,
    recording,
    sites,
    tolerance,
    variants,
)
from haiku_models.battery.arrays import PyTree
from haiku_models.battery.report import Fault, Skip
from haiku_models.battery.variants import Comparison, Function, Results, Variant
from haiku_models.nets.case import Case

HaikuFunction = Callable[[list[Any]], PyTree]
VALUES = ("output", "state")
_JITTER = 0.1
_MASKED = -1e6  # Logits at or below it would swamp the derivatives of all other outputs.


class Point(NamedTuple):
    """Everything that `apply` takes. `init` uses the key and the arrays."""

    params: PyTree
    state: PyTree
    key: Any  # uint32 [2]
    arrays: list[Any]
    shard: Any  # this point's index among several, for recording

    def pick(self, index: int) -> "Point":
        """Returns point number `index` of `Subject.several`."""
        return Point(self.params, self.state, *arrays.take(self[2:], index))


MAPPED = Point(None, None, 0, 0, 0)  # type: ignore[arg-type]
"""The axes of `Subject.several`."""


class Subject:
    """What the properties of one case share, each part computed when it is first needed."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.inputs = inputs.Inputs(case.inputs)
        values = self.inputs.arrays
        values = values if case.padding else inputs.with_distinct_rows(values)
        self.rows_were_copies = values is not self.inputs.arrays
        self.start = Point({}, {}, _key(0), values, np.int32(0))
        """The point for `init`."""
        self.eager_init = Variant("eager init", lambda: on_device(self.init()))
        self.eager = Variant("eager apply", lambda: on_device(self.apply()))
        self.compiled_init = Variant("init under jit", lambda: jax.jit(self.init()))
        self.compiled = Variant(
            "apply under jit", lambda: modes.optimised(jax.jit(self.differentiated(self.apply())))
        )

    # Pure functions. Each call returns a new function, so JAX's caches never skip a trace.

    def forward(self, values: list[Any]) -> PyTree:
        """The model as a Haiku function of the input arrays."""
        return self.case.forward(*self.inputs.arguments(values))

    def init(self, forward: HaikuFunction | None = None) -> Function:
        """Returns `init` of the model, or of another Haiku function."""

        def init(point: Point) -> Results:
            transformed = hk.transform_with_state(forward or self.forward)
            with recording.shard(point.shard):
                params, state = transformed.init(point.key, point.arrays)
            return {"parameter": params, "state": state}

        return self.on_one_device(init)

    def apply(self, forward: HaikuFunction | None = None, *, alone: bool = True) -> Function:
        """Returns `apply`. Unless `alone`, the caller must bind the case's device axis."""

        def apply(point: Point) -> Results:
            transformed = hk.transform_with_state(forward or self.forward)
            with recording.shard(point.shard):
                output, state = transformed.apply(*point[:4])
            return {"output": output, "state": state}

        return self.on_one_device(apply) if alone else apply

    def on_one_device(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Gives the model's collectives, if it has any, an axis of size one."""
        name = self.case.axis_name
        if name is None:
            return function

        def bound(*arguments: Any) -> Any:
            mapped = jax.vmap(lambda: function(*arguments), axis_name=name, axis_size=1)
            return jax.tree.map(lambda leaf: leaf[0], mapped())

        return bound

    def with_gradients(self, apply: Function, *, of_inputs: bool = True) -> Function:
        """Adds to the results the gradients of `objective`."""
        chosen = [
            i for i, x in enumerate(self.start.arrays) if of_inputs and arrays.is_continuous(x)
        ]

        def differentiated(point: Point) -> Results:
            def scalar(params: PyTree, values: list[Any]) -> tuple[jax.Array, Results]:
                given = dict(enumerate(point.arrays)) | dict(zip(chosen, values, strict=True))
                merged = jax.tree.map(
                    lambda new, old: old if new is None else new,
                    params,
                    point.params,
                    is_leaf=_is_none,
                )
                results = apply(point._replace(params=merged, arrays=list(given.values())))
                return objective(results["output"]), results

            floats = jax.tree.map(lambda p: p if arrays.is_float(p) else None, point.params)
            gradient = jax.grad(scalar, argnums=(0, 1), has_aux=True)
            (of_params, of_values), results = gradient(floats, [point.arrays[i] for i in chosen])
            named = {self.inputs.names[i]: g for i, g in zip(chosen, of_values, strict=True)}
            return results | {"gradient": of_params} | ({"input gradient": named} if named else {})

        return differentiated

    def differentiated(self, apply: Function, *, of_inputs: bool = True) -> Function:
        """`with_gradients`, if the model is differentiable. If not, `gradients` says why."""
        if self.is_differentiable:
            return self.with_gradients(apply, of_inputs=of_inputs)
        return apply

    # Points.

    @functools.cached_property
    def initial(self) -> Point:
        """The point with the parameters and state that `init` gives."""
        made = self.eager_init(self.start)
        return self.start._replace(params=made["parameter"], state=made["state"], key=_key(1))

    @functools.cached_property
    def perturbed(self) -> Point:
        """`initial` with perturbed parameters, as zero or tiny weights hide earlier layers."""
        rng = np.random.default_rng(0)

        def jitter(array: np.ndarray) -> np.ndarray:
            noise = _JITTER * rng.uniform(-1, 1, array.shape)
            scaled = array * _gain(array) * (1 + noise)
            return np.asarray(np.where(array == 0, noise, scaled), array.dtype)

        return self.initial._replace(params=arrays.map_floats(jitter, self.initial.params))

    @functools.cached_property
    def point(self) -> Point:
        """Where most properties are checked: `perturbed`, if the results are finite there."""
        if self._is_finite(self.perturbed):
            return self.perturbed
        if self._is_finite(self.initial):  # A parameter may have a limited range.
            return self.initial
        raise Skip("the model's results are not finite, so they cannot be compared: see jit")

    def several(self, count: int, point: Point | None = None) -> Point:
        """Returns `count` points with different inputs and keys, stacked along `MAPPED`."""
        point = point or self.point
        rng = np.random.default_rng(1)
        values = [point.arrays, *(inputs.other_inputs(point.arrays, rng) for _ in range(count - 1))]
        rest = [(_key(2 + i), value, np.int32(i)) for i, value in enumerate(values)]
        return Point(point.params, point.state, *arrays.stack(rest))

    # Results of tracing.

    def trace(
        self,
        function: Function,
        point: Point,
        label: str = "tracing apply",
        visited: list[sites.Site] | None = None,
    ) -> tuple[Any, Results, list[sites.Site]]:
        """Returns a function's jaxpr with its modules marked, its results' shapes and its sites.

        The sites are also appended to `visited`, so the caller has them even after an error.
        """
        found = [] if visited is None else visited
        traced: list[Any] = []

        def visit(site: sites.Site, array: Any) -> Any:
            found.append(site)
            return array

        def run(point: Point) -> Results:
            with sites.visiting(visit):
                traced.extend(jax.make_jaxpr(function, return_shape=True)(point))
            return {}

        Variant(label, lambda: run)(point)
        return traced[0], traced[1], found

    @functools.cached_property
    def traced(self) -> tuple[Any, Results, list[sites.Site]]:
        """`trace` of `apply`."""
        return self.trace(self.apply(), self.initial)

    @functools.cached_property
    def resolution(self) -> float:
        """The rounding to expect, by the coarsest dtype that the model computes in."""
        dtypes = {leaf.dtype for leaf in jax.tree.leaves(self.initial)}
        try:
            dtypes |= jaxprs.dtypes(self.traced[0])
        except Fault:  # The model may still run eagerly.
            dtypes.add(np.dtype(np.float32))
        return tolerance.resolution(dtypes)

    def comparison(
        self, reference: Variant, other: Variant, hint: str = "", **options: Any
    ) -> Comparison:
        """Two variants that should agree to this model's rounding."""
        return dataclasses.replace(Comparison(reference, other, self.resolution, hint), **options)

    @functools.cached_property
    def is_differentiable(self) -> bool:
        """Whether `jax.grad` can be taken at all."""
        try:
            jax.eval_shape(self.with_gradients(self.apply()), self.initial)
        except Exception:
            return False
        return True

    def _is_finite(self, point: Point) -> bool:
        try:
            results = self.compiled(point)
        except Fault:
            results = self.eager(point)
        return variants.first_not_finite(results, VALUES) is None


def objective(output: PyTree) -> jax.Array:
    """Sums the outputs with fixed random weights. A plain sum of probabilities is constant."""
    rng = np.random.default_rng(2)
    total = jnp.zeros((), float)
    for leaf in filter(
        lambda x: jnp.iscomplexobj(x) or arrays.is_float(x), jax.tree.leaves(output)
    ):
        weights = rng.normal(size=leaf.shape).astype(total.dtype)
        real = leaf.real + leaf.imag if jnp.iscomplexobj(leaf) else leaf
        real = real.astype(total.dtype)
        total += jnp.sum(jnp.where(real <= _MASKED, 0, real) * weights)
    return total


def looped(variant: Variant, label: str, *, threads_state: bool = False) -> Variant:
    """Runs a variant at each of `Subject.several` in turn, and stacks all but the gradients."""

    def build(function: Function) -> Function:
        def loop(points: Point) -> Results:
            rounds = []
            for index in range(len(points.shard)):
                results = arrays.to_host(function(points.pick(index)))
                rounds.append({part: results[part] for part in results if "gradient" not in part})
                if threads_state:
                    points = points._replace(state=results["state"])
            return arrays.stack(rounds) | ({"state": points.state} if threads_state else {})

        return loop

    return Variant(label, build, variant)


def viewed(subject: Subject, apply: Function, view: Callable[[PyTree], PyTree]) -> Function:
    """Compiles `apply` with `view` of its output, and the gradients of that view."""

    def with_view(point: Point) -> Results:
        results = apply(point)
        return results | {"output": view(results["output"])}

    return jax.jit(subject.differentiated(with_view, of_inputs=False))


def on_device(function: Function) -> Function:
    """Runs a function eagerly, on JAX arrays."""
    return lambda point: function(jax.device_put(point))


def _gain(weights: np.ndarray) -> float:
    """The factor that brings a matrix's or a kernel's largest entry up to 1 / sqrt(fan-in)."""
    if weights.ndim < 2 or not weights.any():
        return 1.0
    fan_in = weights.size / weights.shape[-1]
    return max(1.0, fan_in**-0.5 / float(np.abs(weights).max()))


def _key(seed: int) -> np.ndarray:
    return np.array(jax.random.PRNGKey(seed))


def _is_none(value: object) -> bool:
    return value is None
