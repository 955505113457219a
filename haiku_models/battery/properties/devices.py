"""Several devices give the same results as one."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.battery import arrays, layouts
from haiku_models.battery.properties import batches
from haiku_models.battery.report import Fault, Finding, Remark, Skip
from haiku_models.battery.subject import Point, Subject, looped
from haiku_models.battery.variants import Comparison, Function, Results, Variant
from haiku_models.errors import UsageError
from haiku_models.nets import dropout

MOST_DEVICES = 4
SPLIT_HINT = (
    "Each device sees only its own rows. Reduce over the device axis wherever rows are mixed "
    "(cross_replica_axis in batch norm), and draw noise by global row, as nets.row_dropout does."
)
_REPLICA_HINT = (
    "The harness averages it after each step, which mends that. In a loop that does not, the "
    "devices drift apart."
)
_DEFAULT_AXIS = "battery"


def pmap(subject: Subject) -> Iterator[Remark]:
    """Several devices, with donated arguments, give what one device gives."""
    devices = _several_devices()
    for stage, build, reference, point in [
        ("init", subject.init, subject.compiled_init, subject.start),
        ("apply", subject.apply, subject.compiled, subject.point),
    ]:
        label = f"{stage} on {len(devices)} devices"
        variant = Variant(label, lambda build=build: _replicas(build(), devices))
        comparison = subject.comparison(looped(reference, "one device"), variant)
        yield from comparison.check(subject.several(len(devices), point))

    if subject.case.data_parallel or subject.case.axis_name:
        yield from _split_comparison(subject, devices).check(subject.point)
        if subject.case.axis_name and subject.initial.state:
            yield from _check_replicas(subject, devices)
        return
    # Mixing rows, as batch norm does, is not a fault, but the user should know.
    try:
        comparison = _split_comparison(subject, devices)
    except (Fault, UsageError):
        yield "each device had a whole batch: one could not be split along batch_axis"
        return
    try:
        yield from comparison.check(subject.point)
    except Fault as fault:
        if fault.__cause__ is not None:  # The model raised.
            yield f"each device had a whole batch: splitting one gave {fault.finding.detail}"
            return
        module = fault.finding.module
        where = f", from {module} on" if module else ""
        yield Finding(
            f"splitting a batch over devices changes the results{where}, so training will depend "
            "on the device count",
            module=module,
            hint=SPLIT_HINT,
        )


def _check_replicas(subject: Subject, devices: Sequence[Any]) -> Iterator[Remark]:
    """A model with collectives should leave the same state on each device, without an average."""
    try:
        yield from _split_comparison(subject, devices, only_local_state=True).check(subject.point)
    except Fault as fault:
        summary = "devices end with different state"
        yield dataclasses.replace(fault.finding, summary=summary, hint=_REPLICA_HINT)


def _several_devices() -> Sequence[Any]:
    devices = jax.local_devices()
    if len(devices) == 1 and devices[0].platform != "cpu":
        try:
            devices = jax.local_devices(backend="cpu")
        except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
            devices = []
    if len(devices) < 2:
        raise Skip(
            "JAX has only one device. Set JAX_NUM_CPU_DEVICES=4 before it starts, or use "
            "`haiku-models check`"
        )
    return devices[:MOST_DEVICES]


def _replicas(function: Function, devices: Sequence[Any]) -> Function:
    """Gives each device a different point, and donates its buffers."""
    # The point is returned too, so that every donated buffer has a result to be reused for.
    mapped = jax.pmap(lambda point: (function(point), point), devices=devices, donate_argnums=0)
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("d",)), jax.P("d"))

    def run(points: Point) -> Results:
        copies = arrays.stack([points.pick(index) for index in range(len(devices))])
        return mapped(jax.device_put(copies, sharding, may_alias=False))[0]

    return run


def _by_leaf(function: Callable[[Any, int | None], Any], tree: Any, axes: batches.Axes) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, map(function, leaves, axes))


def _split_comparison(
    subject: Subject, devices: Sequence[Any], *, only_local_state: bool = False
) -> Comparison:
    """Compares the whole batch with its parts, joined as the harness joins them.

    With `only_local_state`, compares only the first device's state, before any average.
    """
    axes, size = subject.inputs.axes(subject.case.batch_axis, "batch_axis")
    count = next((n for n in range(len(devices), 1, -1) if size % n == 0), None)
    if count is None:
        raise UsageError(
            f"batch_axis: expected a batch that 2 to {len(devices)} devices can share equally, "
            f"got {size} rows. Give the case an even number."
        )
    found = batches.find(subject, axes, size // count)
    name = subject.case.axis_name or _DEFAULT_AXIS

    def join(array: jax.Array, axis: int | None = None) -> jax.Array:
        if axis is not None:
            return jax.lax.all_gather(array, name, axis=axis, tiled=True)
        is_averaged = arrays.is_float(array) and not only_local_state
        return jax.lax.pmean(array, name) if is_averaged else array

    def joined(point: Point) -> Results:
        shard = jax.lax.axis_index(name)

        def local(array: jax.Array, axis: int | None) -> jax.Array:
            if axis is None:
                return array
            length = array.shape[axis] // count
            return jax.lax.dynamic_slice_in_dim(array, shard * length, length, axis)

        state = _by_leaf(local, point.state, found.state)
        values = _by_leaf(local, point.arrays, axes)
        with dropout.global_rows(local(jnp.arange(size), 0)):
            results = subject.apply(alone=False)(
                point._replace(state=state, arrays=values, shard=shard)
            )
        return {
            "output": _by_leaf(join, results["output"], found.outputs),
            "state": _by_leaf(join, results["state"], found.state),
        }

    def on_each(point: Point, _: jax.Array) -> Results:
        if only_local_state:
            return {"state": joined(point)["state"]}
        results = subject.differentiated(joined, of_inputs=False)(point)
        return results | {
            part: jax.tree.map(join, results[part]) for part in {"gradient"} & {*results}
        }

    def build() -> Function:
        untraced = functools.partial(on_each)  # JAX would reuse a trace that records nothing.
        mapped = jax.pmap(untraced, name, in_axes=(None, 0), devices=devices[:count])
        return lambda point: arrays.take(arrays.to_host(mapped(point, np.arange(count))), 0)

    variant = Variant(f"apply with the batch split over {count} devices", build)
    whole = subject.compiled.named("one device")
    return subject.comparison(
        whole, variant, SPLIT_HINT, judge=layouts.by_rows(size), join=layouts.joined
    )
