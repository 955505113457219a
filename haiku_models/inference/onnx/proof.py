"""Running an ONNX file on a trial's rows, and refusing it if it differs from `predict`."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime

from haiku_models.errors import RunError
from haiku_models.inference.onnx.conversion import callers_dtype, output_name
from haiku_models.training.servable import Servable, label_array

# Each has a share of an output's spread, and the share of the rows that may differ by more. The
# last bit of an input can move a row across a narrow bin, a gate or a near tie.
_LIMITS = (1e-3, 1 / 10), (3e-2, 1 / 200)
_ROUNDING = 2e-5  # of a number's size: float32's, after a network's worth of sums
_COARSE_ROUNDINGS = 8  # of a model's half precision
_SINGLE_ROWS = 3
_ONLY_ERRORS = 3


def prove(content: bytes, model: Servable, coarsest: np.dtype) -> int:
    """Returns how many rows were compared. `coarsest` is `predict`'s least precise arithmetic."""
    expected = _expected(model)
    found = _run(content, model, list(expected))
    relative = max(_ROUNDING, _COARSE_ROUNDINGS * float(jnp.finfo(coarsest).eps))
    count = len(model.ports[0].trial)
    for tolerance, share_of_rows in _LIMITS:
        allowed = _allowed_differences(expected, tolerance, relative)
        for name, values in expected.items():
            agrees = found[name] == values
            if name in allowed:
                agrees = np.isclose(found[name], values, relative, allowed[name], equal_nan=True)
            wrong = np.flatnonzero(~agrees.reshape(count, -1).all(axis=1))
            if len(wrong) > share_of_rows * count:
                raise RunError(
                    "export: the ONNX file differs from `predict`, so it is not kept. In "
                    f"{len(wrong)} of {count} rows its {name!r} differs, as "
                    f"{_first(found[name][wrong[0]])} for {_first(values[wrong[0]])}. "
                    "Export to a folder, or use predict."
                )
    return count


def _run(content: bytes, model: Servable, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Runs a few rows singly and the rest at once, to show that the batch size is free."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_ERRORS
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    wanted = [output_name(name, model.ports) for name in names]
    trial = {port.name: port.trial.astype(callers_dtype(port.trial.dtype)) for port in model.ports}
    rows = np.arange(len(model.ports[0].trial))
    batches = [
        session.run(wanted, {name: values[batch] for name, values in trial.items()})
        for batch in np.split(rows, rows[1 : _SINGLE_ROWS + 1])
    ]
    return dict(zip(names, map(np.concatenate, zip(*batches, strict=True)), strict=True))


def _expected(model: Servable) -> Mapping[str, np.ndarray]:
    """`predict`'s columns; and for an output that `predict` lacks, what JAX computes."""
    given = {port.name: port.for_function(port.trial) for port in model.ports}
    computed = jax.device_get(jax.jit(model.function)(given))
    for name, labels in model.labels.items():
        computed[name] = labels[computed[name]]
    return {
        name: _as_array(model.predicted.get(name, values)).reshape(values.shape)
        for name, values in computed.items()
        if name not in model.drawn
    }


def _as_array(column: Any) -> np.ndarray:
    return label_array(column) if isinstance(column, list) else np.asarray(column)


def _allowed_differences(
    expected: Mapping[str, np.ndarray], tolerance: float, relative: float
) -> dict[str, float]:
    """For each output of floats, a share of its spread, and the rounding of its usual size.

    Both go by distinct values, since most may be at a limit, as illegal choices' logits are. An
    interval's end near 0 has the rounding of its prediction, whose name has the same ending.
    """
    spreads = {}
    sizes: dict[str, float] = collections.defaultdict(float)
    for name, values in expected.items():
        if values.dtype.kind == "f":
            distinct = np.unique(np.nan_to_num(values, posinf=0, neginf=0))
            spreads[name] = float(np.median(np.abs(distinct - np.median(distinct))))
            ending = name.partition("_")[2]
            sizes[ending] = max(sizes[ending], float(np.median(np.abs(distinct))))
    return {
        name: tolerance * spread + relative * sizes[name.partition("_")[2]]
        for name, spread in spreads.items()
    }


def _first(values: np.ndarray) -> str:
    return str(np.ravel(values)[:4].tolist())
