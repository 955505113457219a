"""A model as an ONNX file has it: named inputs, named outputs, and rows to prove the file on.

Axes: B batch, N rows of the trial.
"""

import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.errors import UsageError
from haiku_models.training.state import PyTree

OTHER = -1.0
"""The code of any text that a port does not know."""
TRIAL_ROWS = 256
GENERATED = "all generated"
_MOST_NUMBERED = 64
_COARSEST = 0.01  # float32's steps, as a share of a column's spread
_NOTHING: Mapping[str, Any] = types.MappingProxyType({})


class Port(NamedTuple):
    """One input.

    Attributes:
      name: what the caller gives it by.
      trial: [N, ...], in the dtype that the caller gives. Texts are objects.
      meaning: what the caller is to give.
      codes: for texts, the number that the function gets in place of each.
      is_time: whether it is float64 days. The function gets two float32 arrays that sum to them.
    """

    name: str
    trial: np.ndarray
    meaning: str
    codes: Mapping[str, float] | None = None
    is_time: bool = False

    def for_function(self, values: np.ndarray) -> PyTree:
        """Maps what a caller gives to what the function gets."""
        if self.codes is not None:
            codes = [self.codes.get(text, OTHER) for text in values.flat]
            return np.array(codes, np.float32).reshape(values.shape)
        if self.is_time:
            return values.astype(np.float32), (values - values.astype(np.float32)).astype(
                np.float32
            )
        return values.astype(jax.dtypes.canonicalize_dtype(values.dtype))


class Servable(NamedTuple):
    """A model for `haiku-models export --output=FILE.onnx`.

    Attributes:
      function: maps the ports' arrays [B, ...], by name, to named arrays [B, ...], row by row.
      ports: the inputs.
      predicted: what `predict` gives for the trial, under the outputs' names.
      trial_rows: says what the trial's rows are.
      labels: for an output of indices, what each index stands for.
      drawn: the outputs that are drawn at random.
      about: JSON for the file's metadata.
    """

    function: Callable[[Mapping[str, Any]], Mapping[str, jax.Array]]
    ports: Sequence[Port]
    predicted: Mapping[str, Any]
    trial_rows: str = GENERATED
    labels: Mapping[str, np.ndarray] = _NOTHING
    drawn: Collection[str] = ()
    about: Mapping[str, Any] = _NOTHING


class Serving(NamedTuple):
    """What a task may use to make its trial.

    Attributes:
      predict: the predictor's method.
      with_data: returns the run's task with its data loaded, or None if the data is gone.
      history: returns what a run on series keeps of its data.
    """

    predict: Callable[..., Any]
    with_data: Callable[[], Any]
    history: Callable[[], Mapping[str, np.ndarray]]


class Inputs(NamedTuple):
    """An encoder's part of a `Servable`.

    Attributes:
      ports: the inputs.
      joined: maps the ports' arrays, by name, to an encoded batch.
      frame: the trial as a table for `predict`.
      encoded: or else the trial as `predict` has it once it has read and encoded its input.
    """

    ports: Sequence[Port]
    joined: Callable[[Mapping[str, Any]], PyTree]
    frame: Any = None
    encoded: Any = None


def no_onnx(what: str) -> UsageError:
    """The error for inputs that only Python can make, as by a tokenizer."""
    return UsageError(
        f"export: an ONNX file cannot make this model's inputs from {what}. Give --output a "
        "folder's name for a JAX program, or use predict."
    )


def require_float32(what: str, centre: float, spread: float) -> None:
    """Refuses numbers that differ too little, for their size, to survive in float32."""
    if np.spacing(np.float32(abs(centre))) > _COARSEST * spread:
        raise UsageError(
            f"export: {what} lies near {centre:.6g} and varies by about {spread:.3g}, which the "
            "float32 of an ONNX file would blur. Subtract a constant from it, and train again."
        )


def named_arrays(stem: str, tree: PyTree) -> dict[str, Any]:
    """Names each array by the `stem`, and by its keys."""
    pairs = jax.tree.leaves_with_path(tree)
    keys = (jax.tree_util.keystr(path, simple=True, separator="_") for path, _ in pairs)
    return {"_".join(filter(None, (stem, key))): x for key, (_, x) in zip(keys, pairs, strict=True)}


def ports_of(trial: PyTree, meaning: str) -> tuple[list[Port], Callable[..., PyTree]]:
    """Makes a port of each array, "inputs" or a dict's key; and a map from the ports to a tree."""
    named = named_arrays("" if isinstance(trial, Mapping) else "inputs", trial)
    ports = [Port(name, np.asarray(jnp.asarray(array)), meaning) for name, array in named.items()]
    structure = jax.tree.structure(trial)
    return ports, lambda given: jax.tree.unflatten(structure, map(given.get, named))


def as_columns(name: str, array: jax.Array) -> dict[str, jax.Array]:
    """Names an output [B, ...]. A few numbers a row are also the columns NAME_0, NAME_1, ..."""
    flat = array.reshape(len(array), -1)
    if flat.shape[1] == 1:
        return {name: flat[:, 0]}
    count = flat.shape[1] if flat.shape[1] <= _MOST_NUMBERED else 0
    return {name: array} | {f"{name}_{index}": flat[:, index] for index in range(count)}


def label_array(labels: Sequence[Any]) -> np.ndarray:
    """Returns classes in the type that `predict` gives them: numbers, truth values or texts."""
    array = np.array([getattr(label, "value", label) for label in labels])
    return array.astype(object) if array.dtype.kind == "U" else array
