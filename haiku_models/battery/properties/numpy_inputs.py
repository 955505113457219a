"""NumPy arrays do as well as JAX's. They are what data loaders and checkpoints give."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from haiku_models.battery import arrays, tolerance
from haiku_models.battery.report import Fault, Finding
from haiku_models.battery.subject import Point, Subject
from haiku_models.battery.variants import Function, Results, Variant

_HINT = (
    "NumPy's methods and operators are not JAX's in every respect, and its memory need not be in "
    "row order. Call jnp.asarray on the argument first."
)


def _read_only(array: np.ndarray) -> np.ndarray:
    copy = array.copy()
    copy.flags.writeable = False
    return copy


def _transposed(array: np.ndarray) -> np.ndarray:
    return array.copy(order="F")


def _strided(array: np.ndarray) -> np.ndarray:
    """Every other entry of a larger array, backwards."""
    return np.repeat(array[..., ::-1], 2, axis=-1)[..., ::-2] if array.ndim else array.copy()


# Read-only comes first: a model that writes into its argument then raises, at the very line.
_LAYOUTS = {"read-only": _read_only, "transposed": _transposed, "strided": _strided}


def numpy_inputs(subject: Subject) -> Iterator[str]:
    """NumPy inputs and parameters give the same results, and are left unchanged."""
    for stage, build, reference, point in [
        ("init", subject.init, subject.eager_init, subject.start),
        ("apply", subject.apply, subject.eager, subject.point),
    ]:
        for name, layout in _LAYOUTS.items():
            label = f"{stage} on {name} NumPy arrays"
            variant = Variant(
                label, lambda b=build, f=layout, s=label: _on_numpy(subject, b(), f, s)
            )
            yield from subject.comparison(reference, variant, _HINT).check(point)


def _on_numpy(
    subject: Subject, function: Function, layout: Callable[[np.ndarray], np.ndarray], label: str
) -> Function:
    def run(point: Point) -> Results:
        given = jax.tree.map(lambda x: x if arrays.is_key(x) else layout(np.asarray(x)), point)
        results = arrays.to_host(function(given))
        originals = _named(subject, point)
        for name, array in _named(subject, given).items():
            gap = tolerance.gap(originals[name], array, 0.0)
            if gap:
                summary = f"{label} changes them"
                raise Fault(Finding(summary, f"{name} {gap.text}", hint="Do not write in place."))
        return results

    return run


def _named(subject: Subject, point: Point) -> dict[str, Any]:
    owned = jax.tree.leaves_with_path({"parameter": point.params, "state": point.state})
    named = {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in owned}
    return named | dict(zip(subject.inputs.names, point.arrays, strict=True))
