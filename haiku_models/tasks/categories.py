"""How much less is known of a row whose category training never saw.

Such a value is encoded as zeros, and so gets an average effect. Its true effect varies as the known
values' effects do, and that variance is added to the row's. Variances are on the model's scale.

Axes: N rows, D encoded inputs, T targets, K values of a category.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy  # SciPy imports `special` on first use.

from haiku_models.tasks.heads.intervals import USUAL_LEVEL, normal_reach

KEY = "unseen_categories"
_MOST_ROWS = 20_000
_MOST_ROWS_PREDICTED = 1024
_MOST_COLUMNS = 200


class Category(NamedTuple):
    """Where a category is among the encoded inputs: its mean targets, and a flag for each value."""

    means: range
    flags: range


def measure(
    categories: Sequence[Category],
    train: tuple[np.ndarray, np.ndarray],
    validation: np.ndarray,
    predict: Callable[[np.ndarray], np.ndarray],
) -> dict[str, Any]:
    """Returns, as JSON, each category's places and the variance [T] that an unseen value adds.

    There are two measures. The values' mean targets differ, but that misses a value that changes
    another column's effect. The model's predictions move when a value is hidden, but too little
    if the model has learnt the value's effect through other columns. What has leaked there is
    noise in the prediction for a new value.

    Args:
      categories: the inputs' categories.
      train: the training inputs [N, D] and targets [N, T].
      validation: inputs [N, D].
      predict: maps inputs [N, D] to means [N, T].
    """
    inputs, targets = (array[:: -(-len(array) // _MOST_ROWS)] for array in train)
    validation = validation[:: -(-len(validation) // _MOST_ROWS_PREDICTED)]
    residuals = _unexplained_by_numbers(inputs, targets, categories)
    usual = predict(validation)
    columns = []
    for category in categories:
        places = [*category.means, *category.flags]
        # Unseen values in the validation part have widened every interval already.
        seen_share = validation[:, places].any(axis=1).mean()
        between, count = _between_values(inputs[:, category.flags], residuals)
        variance = seen_share * between
        if len(categories) <= _MOST_COLUMNS:
            hidden = validation.copy()
            hidden[:, places] = 0
            moved = np.nan_to_num(np.mean((predict(hidden) - usual) ** 2, axis=0))
            leaked = np.maximum(np.sqrt(variance) - np.sqrt(moved), 0) ** 2
            variance = np.maximum(variance + leaked, moved)
        columns.append({"places": places, "variance": (variance * _for_few(count)).tolist()})
    most = np.max([targets.var(axis=0), *(column["variance"] for column in columns)], axis=0)
    return {"columns": columns, "most": most.tolist()}


def added_variance(measured: Mapping[str, Any], inputs: Any) -> Any:
    """Returns [N, T] for `inputs` [N, D], which are NumPy's or JAX's."""
    xp = inputs.__array_namespace__()
    columns = measured["columns"]
    is_seen = xp.stack([xp.any(inputs[:, c["places"]] != 0, axis=1) for c in columns], axis=1)
    total = (~is_seen).astype(inputs.dtype) @ xp.asarray([c["variance"] for c in columns])
    return xp.minimum(total, xp.asarray([measured["most"]]))


def _unexplained_by_numbers(
    inputs: np.ndarray, targets: np.ndarray, categories: Sequence[Category]
) -> np.ndarray:
    """The residuals [N, T] of a linear fit, which has too few inputs to tell the values apart."""
    taken = [place for category in categories for part in category for place in part]
    numbers = np.setdiff1d(np.arange(inputs.shape[1]), taken)[
        : min(len(inputs) // 20, _MOST_COLUMNS)
    ]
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
