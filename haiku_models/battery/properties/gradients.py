"""Gradients exist, are finite, and are the derivatives of the function."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from haiku_models.battery import arrays, jaxprs, sites, variants
from haiku_models.battery.differences import FiniteDifferences, SlopeCheck
from haiku_models.battery.report import Fault, Finding, Remark, Skip
from haiku_models.battery.subject import VALUES, Point, Subject, objective
from haiku_models.battery.variants import Leaf, Variant
from haiku_models.errors import listing

_GRADIENTS = ("gradient", "input gradient")
_NOT_FINITE_HINT = (
    "sqrt, log, a norm and a division have no finite slope at 0, and jnp.where passes a NaN back "
    "from the branch that it did not take. Make the argument safe before the operation."
)
_RULE_HINT = (
    "A custom_vjp or custom_jvp rule is not the derivative of its function. If that is meant, as "
    "in a straight-through estimator, write it with stop_gradient or skip this property."
)
_INDEX_HINT = (
    "Look for an index that is out of range, such as a token beyond the vocabulary: JAX reads the "
    "nearest entry, but drops its gradient."
)
_UNUSED_HINT = (
    "That is usual for a head that this call does not use. Otherwise look for a result that is "
    "dropped or rounded."
)
_JAX = str(Path(jax.__file__).parent)


def gradients(subject: Subject) -> Iterator[Remark]:
    """Gradients are finite and agree with finite differences."""
    variants.require_finite(subject.compiled, subject.initial, VALUES)
    outputs = jax.tree.leaves(subject.traced[1]["output"])
    if not any(jax.dtypes.issubdtype(output.dtype, np.inexact) for output in outputs):
        raise Skip("the model has no floating-point output")
    if "gradient" not in subject.compiled(subject.initial):
        _explain_no_gradient(subject)
    found = []
    for point in (subject.initial, subject.point):
        variants.require_finite(subject.compiled, point, _GRADIENTS, _NOT_FINITE_HINT)
        results = subject.compiled(point)
        found.append(variants.leaves({part: results.get(part) for part in _GRADIENTS}))
    if not found[0]:
        raise Skip("the model has neither parameters nor inputs that vary continuously")
    unused = [
        leaf
        for leaf in found[0]
        if leaf.part == "gradient" and not any(at[leaf].any() for at in found)
    ]
    yield from _finite_differences(subject, subject.point, unused)


def _explain_no_gradient(subject: Subject) -> None:
    try:
        Variant("jax.grad", lambda: jax.jit(subject.with_gradients(subject.apply())))(subject.point)
    except Fault as fault:
        opaque = ("while", "pure_callback", "io_callback")
        modules = (op.module for op in jaxprs.operations(subject.traced[0]) if op.name in opaque)
        module = (
            fault.finding.module or next(iter(_custom_rules(subject)), None) or next(modules, None)
        )
        raise Fault(dataclasses.replace(fault.finding, module=module)) from fault


def _finite_differences(subject: Subject, point: Point, unused: list[Leaf]) -> Iterator[Remark]:
    named = {"gradient": point.params}
    named["input gradient"] = dict(zip(subject.inputs.names, point.arrays, strict=True))
    every = variants.leaves(named)
    varied = [
        leaf
        for leaf, array in every.items()
        if array.size
        and (arrays.is_float if leaf.part == "gradient" else arrays.is_continuous)(array)
    ]

    def function(values: list[Any]) -> jax.Array:
        merged = every | dict(zip(varied, values, strict=True))
        given = {leaf.path[0].key: x for leaf, x in merged.items() if leaf.part != "gradient"}
        params = jax.tree.map_with_path(
            lambda path, _: merged[Leaf("gradient", path)], point.params
        )
        moved = point._replace(params=params, arrays=[given[name] for name in subject.inputs.names])
        with sites.visiting():
            return objective(subject.apply()(jax.tree.map(jax.numpy.asarray, moved))["output"])

    differences = FiniteDifferences(function, [every[leaf] for leaf in varied], subject.resolution)
    stops = [s.module for s in jaxprs.operations(subject.traced[0]) if s.name == "stop_gradient"]
    unclear = []
    cut = []
    for index, leaf in enumerate(varied):
        slope = differences.check_slope(index)
        if stops and not slope.agrees:
            slope = differences.check_slope_with_stops(index)
            cut += [index] if slope.agrees else []
        if slope.agrees is False:
            raise Fault(_locate(subject, point, leaf, slope, bool(stops)))
        if slope.agrees is None:
            unclear.append(leaf)
    if cut:
        module = _first_to_cut(differences, cut[0], stops)
        yield Finding(
            f"stop_gradient (in {module or 'the function itself'}) changes the gradients",
            f"it cuts some or all of the gradient of {_names([varied[index] for index in cut])}",
            module,
            "It was taken as meant: finite differences held its results fixed.",
        )
    if unused:
        summary = f"these parameters get no gradient: {_names(unused)}"
        yield Finding(summary, module=unused[0].module, hint=_UNUSED_HINT)
    if len(unclear) == len(varied):
        raise Skip("gradients are finite, but the model is too rough for finite differences")
    if unclear:
        yield f"finite differences were too rough to judge {_names(unclear)}"


def _names(leaves: list[Leaf]) -> str:
    return listing([str(leaf).removeprefix("gradient of ") for leaf in leaves], limit=40)


def _first_to_cut(
    differences: FiniteDifferences, index: int, stops: list[str | None]
) -> str | None:
    """The module whose `stop_gradient` matters to array `index`. A softmax's never matters."""
    *others, last = dict.fromkeys(stops)
    for module in others:
        if not differences.check_slope_with_stops(index, free_module=module or "").agrees:
            return module
    return last


def _locate(subject: Subject, point: Point, leaf: Leaf, slope: SlopeCheck, stops: bool) -> Finding:
    """Checks the gradient at every site, from the last one backwards."""
    summary = "gradients disagree with finite differences"
    rules = _custom_rules(subject)
    hint = _RULE_HINT if rules else _INDEX_HINT
    visited: list[sites.Site] = []

    def function(amounts: list[Any] | None) -> jax.Array:
        visited.clear()

        def perturb(site: sites.Site, array: Any) -> Any:
            if not (isinstance(array, jax.core.Tracer) and arrays.is_float(array)):
                return array
            direction = np.random.default_rng(len(visited)).normal(size=array.shape)
            visited.append(site)
            amount = amounts[len(visited) - 1] if amounts else 0.0
            return array + jax.numpy.asarray(amount * direction, array.dtype)

        with sites.visiting(perturb):
            return objective(jax.jit(subject.apply())(point)["output"])

    wrong = []
    jax.eval_shape(function, None)
    if visited:
        zeros = [np.zeros((), jax.numpy.result_type(float))] * len(visited)
        differences = FiniteDifferences(function, zeros, subject.resolution)
        for index, site in reversed(list(enumerate(visited))):
            found = (
                differences.check_slope_with_stops(index)
                if stops
                else differences.check_slope(index)
            )
            if found.agrees is False:
                module, array = site.blame(backward=True)
                wrong.append(Finding(summary, f"backward, {array} {found}", module, hint))
                # In a loop, what comes after the fault also comes before it.
                if module in rules:
                    return wrong[-1]
    return wrong[0] if wrong else Finding(summary, f"the {leaf} {slope}", leaf.module, hint)


def _custom_rules(subject: Subject) -> list[str | None]:
    """The modules that use a custom derivative rule from outside JAX."""
    modules = []
    for op in jaxprs.operations(subject.traced[0]):
        if op.name in ("custom_vjp_call", "custom_jvp_call"):
            called = op.equation.params["call_jaxpr"]
            if _JAX not in jaxprs.body_of(called).debug_info.func_src_info:
                modules.append(op.module)
    return modules
