"""JAX's and Haiku's transforms change no result."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import haiku as hk
import jax
import numpy as np
from haiku._src import stateful  # `hk.jit` is no longer public.

from haiku_models.battery import arrays, recording, variants
from haiku_models.battery.arrays import PyTree
from haiku_models.battery.report import Fault, Finding
from haiku_models.battery.subject import MAPPED, VALUES, Point, Subject, looped, on_device
from haiku_models.battery.variants import Results, Variant

_POINTS = 3
_ONE_BY_ONE = "one jitted call after another"
_PYTHON_RUNS_ONCE = (
    "Under a transform, Python code runs once, on arrays with no values. Look for NumPy's or "
    "Python's random numbers, counters and other side effects, and tests of an array's type."
)
_RUNS_AGAIN = (
    "Rematerialising runs the forward pass again, so it must be free of side effects and of "
    "randomness that does not come from a key."
)


def jit(subject: Subject) -> Iterator[str]:
    """Compiled equals eager, gradients too."""
    for variant in (subject.eager, subject.compiled):
        variants.require_finite(variant, subject.initial, VALUES)
    yield from _if_no_gradient(subject)
    compare = functools.partial(subject.comparison, hint=_PYTHON_RUNS_ONCE)
    yield from compare(subject.compiled_init, subject.eager_init).check(subject.start)
    eager = Variant("eager jax.grad", lambda: on_device(subject.differentiated(subject.apply())))
    for variant in (subject.eager, eager):
        yield from compare(subject.compiled, variant).check(subject.point)

    def inside(values: list[Any]) -> PyTree:
        return stateful.jit(lambda values: subject.forward(values))(values)

    init = Variant("init with jit inside the transform", lambda: jax.jit(subject.init(inside)))
    yield from compare(subject.compiled_init, init).check(subject.start)
    apply = Variant("apply with jit inside the transform", lambda: on_device(subject.apply(inside)))
    yield from compare(subject.compiled, apply).check(subject.point)


def vmap(subject: Subject) -> Iterator[str]:
    """Mapping over inputs and keys equals a loop."""
    inits, applies = _loops(subject)
    starts = subject.several(_POINTS, subject.start)
    points = subject.several(_POINTS)
    init = Variant("init under jax.vmap", lambda: jax.jit(jax.vmap(subject.init(), (MAPPED,))))
    yield from subject.comparison(inits, init).check(starts)
    apply = Variant("apply under jax.vmap", lambda: jax.jit(jax.vmap(subject.apply(), (MAPPED,))))
    yield from subject.comparison(applies, apply).check(points)

    written = _written_state(subject)
    if written:
        yield f"hk.vmap was not tried: it cannot map a call that writes state, such as {written[0]}"
        return

    def inside(transform: Callable[..., variants.Function]) -> variants.Function:
        def run(points: Point) -> Results:
            def forward(values: list[Any], shard: Any) -> PyTree:
                with recording.shard(shard):
                    return subject.forward(values)

            def mapped(values: list[Any]) -> PyTree:
                return hk.vmap(forward, split_rng=False)(values, points.shard)

            return transform(mapped)(points._replace(key=points.key[0], shard=0))

        return jax.jit(run)

    apply = Variant("apply under hk.vmap", lambda: _only("output", inside(subject.apply)))
    yield from subject.comparison(applies, apply).check(_with_one_key(points))
    starts = _with_one_key(starts)
    if any(
        (arrays.numbers(x) != arrays.numbers(x)[:1]).any() for x in jax.tree.leaves(inits(starts))
    ):
        yield "hk.vmap was not tried in init, whose results depend on the inputs"
    else:
        init = Variant("init under hk.vmap", lambda: inside(subject.init))
        first = Variant(
            inits.label, lambda f: lambda points: f(points.pick(0)), subject.compiled_init
        )
        yield from subject.comparison(first, init).check(starts)


def remat(subject: Subject) -> Iterator[str]:
    """Rematerialising changes no value or gradient."""
    yield from _if_no_gradient(subject)

    def inside(values: list[Any]) -> PyTree:
        return hk.remat(lambda values: subject.forward(values))(values)

    for name, init, apply in [
        ("hk.remat", lambda: subject.init(inside), lambda: subject.apply(inside)),
        ("jax.remat", lambda: jax.remat(subject.init()), lambda: jax.remat(subject.apply())),
    ]:
        variant = Variant(f"init under {name}", lambda f=init: jax.jit(f()))
        yield from subject.comparison(subject.compiled_init, variant, _RUNS_AGAIN).check(
            subject.start
        )
        variant = Variant(
            f"apply under {name}", lambda f=apply: jax.jit(subject.differentiated(f()))
        )
        yield from subject.comparison(subject.compiled, variant, _RUNS_AGAIN).check(subject.point)


def scan(subject: Subject) -> Iterator[str]:
    """Steps that pass their state on agree under hk.scan, lax.scan and a loop."""
    _require_fixed_state_specs(subject)

    def inits(points: Point) -> Results:
        return jax.lax.map(lambda rest: subject.init()(Point({}, {}, *rest)), points[2:])

    def outside(points: Point) -> Results:
        def step(state: PyTree, rest: Any) -> tuple[PyTree, PyTree]:
            results = subject.apply()(Point(points.params, state, *rest))
            return results["state"], results["output"]

        state, output = jax.lax.scan(step, points.state, points[2:])
        return {"output": output, "state": state}

    def inside(points: Point) -> Results:
        def step(_: None, rest: Any) -> tuple[None, PyTree]:
            key, values, shard = rest
            with hk.with_rng(key), recording.shard(shard):
                return None, subject.forward(values)

        scanned = subject.apply(lambda _: hk.scan(step, None, points[2:])[1])
        return scanned(points._replace(key=points.key[0], shard=0))

    variant = Variant("init under lax.scan", lambda: jax.jit(functools.partial(inits)))
    comparison = subject.comparison(_loops(subject)[0], variant, _PYTHON_RUNS_ONCE)
    yield from comparison.check(subject.several(_POINTS, subject.start))
    loop = looped(subject.compiled, _ONE_BY_ONE, threads_state=True)
    for name, function in {"lax.scan": outside, "hk.scan": inside}.items():
        variant = Variant(f"apply under {name}", lambda f=function: jax.jit(functools.partial(f)))
        yield from subject.comparison(loop, variant, _PYTHON_RUNS_ONCE).check(
            subject.several(_POINTS)
        )


def _written_state(subject: Subject) -> list[str]:
    names = []

    def note(proceed: Any, value: Any, context: Any) -> Any:
        names.append(context.full_name.removeprefix("~/"))
        return proceed(value)

    def watched(values: list[Any]) -> PyTree:
        with hk.custom_setter(note):
            return subject.forward(values)

    subject.trace(subject.init(watched), subject.start, "tracing init")
    subject.trace(subject.apply(watched), subject.initial)
    return names


def _if_no_gradient(subject: Subject) -> Iterator[str]:
    if not subject.is_differentiable:
        yield "only values were compared, as the model has no gradient: see gradients"


def _require_fixed_state_specs(subject: Subject) -> None:
    """A compiled loop carries arrays of fixed shapes and dtypes, so the harness needs this too."""
    states = ({"state": state} for state in (subject.initial.state, subject.traced[1]["state"]))
    for leaf, before, after in variants.changed_specs(*states):
        raise Fault(
            Finding(
                "apply changes the state's shape or dtype, so no compiled loop can carry it",
                f"{leaf} is {before} after init, and {after} after apply",
                leaf.module,
                "Make all state in init, and write it back in the same shape and dtype.",
            )
        )


def _loops(subject: Subject) -> tuple[Variant, Variant]:
    return looped(subject.compiled_init, _ONE_BY_ONE), looped(subject.compiled, _ONE_BY_ONE)


def _with_one_key(points: Point) -> Point:
    return points._replace(key=np.broadcast_to(points.key[0], points.key.shape))


def _only(part: str, function: variants.Function) -> variants.Function:
    return lambda point: {part: function(point)[part]}
