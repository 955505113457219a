"""How much less is known of a row with a category, or a gap, that training never saw.

Such a value is encoded as an average one. Its true effect varies as the known values' effects do,
and that variance is added to the row's. Variances are on the model's scale.

Axes: N rows, D encoded inputs, T targets, K values of a category.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy  # SciPy imports `special` on first use.

from haiku_models.tasks.heads.intervals import USUAL_LEVEL, normal_reach

KEY = "unseen_values"
_MOST_ROWS = 20_000
_ROWS_PREDICTED = 64, 1024
_MOST_COLUMNS = 200


class Blank(NamedTuple):
    """A column's places among the encoded inputs, and the `values` there for an unseen value.

    Only a category has `flags`. No known value has the first continuous value and the first flag.
    """

    continuous: range
    flags: range
    values: np.ndarray


def measure(
    blanks: Sequence[Blank],
    train: tuple[np.ndarray, np.ndarray],
    validation: np.ndarray,
    predict: Callable[[np.ndarray], np.ndarray],
) -> dict[str, Any]:
    """Returns, as JSON, what shows each column to be blank, and the variance [T] that this adds.

    There are two measures. A category's mean targets differ, but that misses a value that changes
    another column's effect. The model's predictions move when a value is hidden, but too little
    if the model has learnt the value's effect through other columns. What has leaked there is
    noise in the prediction for a new value.

    Args:
      blanks: one for each column.
      train: the training inputs [N, D] and targets [N, T].
      validation: inputs [N, D].
      predict: maps inputs [N, D] to means [N, T].
    """
    inputs, targets = (array[:: -(-len(array) // _MOST_ROWS)] for array in train)
    residuals = _unexplained_by_numbers(inputs, targets, blanks)
    count = np.clip(len(validation), *_ROWS_PREDICTED)  # That shape has mostly been compiled.
    sample = inputs[np.linspace(0, len(inputs) - 1, count).astype(int)]
    usual = predict(sample)
    measured: dict[str, list[Any]] = {"places": [], "values": [], "variances": []}
    for blank in blanks:
        places = [*blank.continuous, *blank.flags]
        variance = np.zeros(targets.shape[1])
        if len(blanks) <= _MOST_COLUMNS:
            hidden = sample.copy()
            hidden[:, places] = blank.values
            variance = np.nan_to_num(np.mean((predict(hidden) - usual) ** 2, axis=0))
        if blank.flags:
            between, num_values = _between_values(inputs[:, blank.flags], residuals)
            leaked = np.maximum(np.sqrt(between) - np.sqrt(variance), 0) ** 2
            variance = np.maximum(between + leaked, variance) * _for_few(num_values)
        telltales = [0, len(blank.continuous) if blank.flags else 0]
        measured["places"].append([places[index] for index in telltales])
        measured["values"].append(blank.values[telltales].tolist())
        measured["variances"].append(variance)
    # Unseen values in the validation rows have widened every interval already. With cross-fitting,
    # such a value has its flag, but no mean target.
    firsts = {key: [pair[:1] for pair in measured[key]] for key in ("places", "values")}
    seen_shares = 1 - _are_blank(firsts, validation).mean(axis=0)
    variances = np.array(measured["variances"]) * seen_shares[:, None]
    most = np.maximum(targets.var(axis=0), variances.max(axis=0))
    return measured | {"variances": variances.tolist(), "most": most.tolist()}


def added_variance(measured: Mapping[str, Any], inputs: Any) -> Any:
    """Returns [N, T] for `inputs` [N, D], which are NumPy's or JAX's."""
    xp = inputs.__array_namespace__()
    total = _are_blank(measured, inputs).astype(inputs.dtype) @ xp.asarray(measured["variances"])
    return xp.minimum(total, xp.asarray([measured["most"]]))


def _are_blank(measured: Mapping[str, Any], inputs: Any) -> Any:
    """Returns [N, columns]."""
    values = np.array([measured["values"]], inputs.dtype)
    return (inputs[:, np.array(measured["places"])] == values).all(axis=2)


def _unexplained_by_numbers(
    inputs: np.ndarray, targets: np.ndarray, blanks: Sequence[Blank]
) -> np.ndarray:
    """The residuals [N, T] of a linear fit, which has too few inputs to tell categories apart."""
    taken = [
        place for blank in blanks if blank.flags for place in (*blank.continuous, *blank.flags)
    ]
    most = min(len(inputs) // 20, _MOST_COLUMNS)
    numbers = np.setdiff1d(np.arange(inputs.shape[1]), taken)[:most]
    design = np.column_stack([np.ones(len(inputs)), inputs[:, numbers]])
    return targets - design @ np.linalg.lstsq(design, targets, rcond=None)[0]


def _between_values(flags: np.ndarray, residuals: np.ndarray) -> tuple[np.ndarray, int]:
    """The variance [T] of the values' true mean residuals, and K, from centred `flags` [N, K]."""
    has_flag = flags.any(axis=1)
    _, values, sizes = np.unique(
        flags[has_flag].argmax(axis=1), return_inverse=True, return_counts=True
    )
    if len(sizes) < 2:
        return residuals.var(axis=0), 2
    residuals = residuals[has_flag]
    means = np.stack([np.bincount(values, column) / sizes for column in residuals.T], axis=1)
    within = np.sum((residuals - means[values]) ** 2, axis=0) / max(len(values) - len(sizes), 1)
    return np.maximum(means.var(axis=0) - within * np.mean(1 / sizes), 0), len(sizes)


def _for_few(count: int) -> float:
    """Turns the variance of `count` effects into that of Student's interval for one more."""
    reach = scipy.special.stdtrit(max(count - 1, 3), (1 + USUAL_LEVEL) / 2)
    return float((count + 1) / (count - 1) * (reach / normal_reach(USUAL_LEVEL)) ** 2)
