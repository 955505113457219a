"""Running an ONNX file on a trial's rows, and refusing it if it differs from `predict`."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime

from haiku_models.errors import RunError
from haiku_models.inference.onnx.conversion import output_name, outside
from haiku_models.training.servable import Servable, label_array

_TOLERANCE = 1e-3  # of an output's spread over the rows
_ROUNDING = 2e-5  # of a number's size: float32's, after a network's worth of sums
_COARSE_ROUNDINGS = 8  # of a model's half precision
_ROWS_PER_EXCEPTION = 200  # Rounding can flip a near tie, or a gate.
_ONLY_ERRORS = 3


def prove(content: bytes, model: Servable, coarsest: np.dtype) -> int:
    """Returns how many rows were compared. `coarsest` is `predict`'s least precise arithmetic."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_ERRORS
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    expected = _expected(model)
    relative = max(_ROUNDING, _COARSE_ROUNDINGS * float(jnp.finfo(coarsest).eps))
    allowed = _allowed_differences(expected, relative)
    count = len(model.ports[0].trial)
    for rows in (slice(count), slice(1)):  # The batch size is free.
        feeds = {p.name: p.trial[rows].astype(outside(p.trial.dtype)) for p in model.ports}
        outputs = session.run([output_name(name, model.ports) for name in expected], feeds)
        for (name, values), found in zip(expected.items(), outputs, strict=True):
            agrees = found == values[rows]
            if name in allowed:
                agrees = np.isclose(found, values[rows], relative, allowed[name], equal_nan=True)
            wrong = np.flatnonzero(~agrees.reshape(len(found), -1).all(axis=1))
            if len(wrong) > count // _ROWS_PER_EXCEPTION:
                raise RunError(
                    "export: the ONNX file differs from `predict`, so it is not kept. In "
                    f"{len(wrong)} of {len(found)} rows its {name!r} differs, as "
                    f"{_first(found[wrong[0]])} for {_first(values[wrong[0]])}. "
                    "Export to a folder, or use predict."
                )
    return count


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


def _allowed_differences(expected: Mapping[str, np.ndarray], relative: float) -> dict[str, float]:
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
        name: _TOLERANCE * spread + relative * sizes[name.partition("_")[2]]
        for name, spread in spreads.items()
    }


def _first(values: np.ndarray) -> str:
    return str(np.ravel(values)[:4].tolist())
