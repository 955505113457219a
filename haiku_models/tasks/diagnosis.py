"""What a trained model leans on, and where it errs: the parts of result.json that explain a run.

Axes: N examples, D encoded inputs, G values of a column.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from haiku_models.data.dataset import Loaded
from haiku_models.data.examples import Examples
from haiku_models.data.split_plan import Plan
from haiku_models.data.tables import content, series
from haiku_models.errors import UsageError
from haiku_models.tasks.heads import weighted
from haiku_models.tasks.heads.head import Head
from haiku_models.training.state import PyTree

_MOST_COLUMNS = 200
_USUAL_ROWS = 1024
_LEAST_ROWS = 256  # Fewer rows are shuffled several times.
_MOST_PREDICTIONS = 400_000
_MOST_SHUFFLES = 5
_VALUES = 15
_ROWS_AVERAGED = 256
_MOST_GROUPS = 12
_ROWS_A_PERIOD = 30


def importances(
    loss: Callable[[Examples], float],
    examples: Examples,
    columns: Mapping[str, Sequence[int]],
    wanted_rows: int,
) -> dict[str, float]:
    """Returns the rise in `loss` when each column is shuffled (Breiman 2001), the largest first.

    Args:
      loss: maps labelled examples to a loss.
      examples: with inputs [N, D].
      columns: by name, the indices of the inputs that a column makes. They are shuffled together.
      wanted_rows: how many of the examples to use, if more than usual and if time allows.
    """
    if not 0 < len(columns) <= _MOST_COLUMNS:
        return {}
    affordable = min(wanted_rows, _MOST_PREDICTIONS // len(columns))
    examples = examples.sample(max(_USUAL_ROWS, affordable))
    order = np.random.default_rng(0).permutation(len(examples))
    shuffles = min(math.ceil(_LEAST_ROWS / len(examples)), _MOST_SHUFFLES)

    def shuffled_loss(places: Sequence[int], shift: int) -> float:
        inputs = examples.inputs.copy()
        inputs[order[:, None], places] = inputs[np.roll(order, shift)[:, None], places]
        return loss(dataclasses.replace(examples, inputs=inputs))

    usual = loss(examples)
    rises = {
        name: float(np.mean([shuffled_loss(places, 1 + k) for k in range(shuffles)]) - usual)
        for name, places in columns.items()
    }
    return dict(sorted(rises.items(), key=lambda pair: -pair[1]))


def dependence(
    predict: Callable[[np.ndarray], np.ndarray],
    inputs: np.ndarray,
    places: Sequence[int],
    cells: pd.Series,
) -> dict[str, list[Any]]:
    """Returns the mean prediction when every row is given one value of a column (Friedman 2001).

    Args:
      predict: maps inputs [N, D] to one number [N] for each.
      inputs: [N, D], in a random order.
      places: the indices of the inputs that the column makes.
      cells: [N], the column's numbers, dates or categories.
    """
    present = cells.dropna()
    if pd.api.types.is_string_dtype(cells):
        common = present.value_counts().index[:_MOST_GROUPS]
        shown = present[present.isin(common)].drop_duplicates().sort_values()
    else:
        ranks = np.linspace(0.02, 0.98, _VALUES) * len(present)
        shown = present.sort_values().iloc[ranks.astype(int)].drop_duplicates()
    grid = np.repeat(inputs[None, :_ROWS_AVERAGED], len(shown), axis=0)  # [G, N, D]
    grid[:, :, places] = inputs[shown.index][:, None, places]
    means = predict(grid.reshape(-1, inputs.shape[1])).reshape(len(shown), -1).mean(axis=1)
    is_date = shown.dtype.kind == "M"
    return {
        "dates" if is_date else "values": (shown.astype(str) if is_date else shown).tolist(),
        "means": means.tolist(),
    }


def errors(
    head: Head, predicted: PyTree, loaded: Loaded, plan: Plan, cells: Mapping[str, pd.Series]
) -> dict[str, Any]:
    """Scores the test part by group and by period.

    Args:
      head: computes the metrics.
      predicted: the calibrated predictions for the test part.
      loaded: the data.
      plan: has the split's groups or times, which come first.
      cells: the test part's values [N] in some further columns, of categories or of dates.
    """
    part = loaded.parts["test"]

    def scored(rows: np.ndarray) -> dict[str, float]:
        chosen = jax.tree.map(lambda array: array[rows], predicted)
        return head.score(chosen, part.targets[rows], weighted.take(part.weights, rows))

    found: dict[str, Any] = {}
    for name, column in (_split_cells(part, plan) | dict(cells)).items():
        values = column.dropna()
        if pd.api.types.is_string_dtype(column):
            common = values.value_counts().index[:_MOST_GROUPS]
            groups = {value: scored(np.flatnonzero(column == value)) for value in common}
            found.setdefault("errors_by_group", {})[name] = groups
        elif (count := min(len(values) // _ROWS_A_PERIOD, _MOST_GROUPS)) > 1:
            periods = np.array_split(values.sort_values(kind="stable").index.to_numpy(), count)
            by_start = [{"from": str(values[rows[0]]), **scored(rows)} for rows in periods]
            found.setdefault("errors_over_time", {name: by_start})
    return found


def _split_cells(part: Examples, plan: Plan) -> dict[str, pd.Series]:
    """The `part`'s values [N] in the column that it was split by, if it has that column."""
    columns = part.columns
    names = [*filter(None, map(part.table.find, plan.time or plan.group))] if columns else []
    if columns is None or not names:
        return {}
    if plan.group:
        return {names[0]: pd.Series(content.labels(columns, names[0])[part.rows], dtype="str")}
    with contextlib.suppress(UsageError):
        times = pd.Series(series.read_times(columns, names)[part.rows])
        is_date = len(names) == 1 and columns.kind(names[0]) == "date"
        return {", ".join(names): as_dates(times) if is_date else times}
    return {}


def as_dates(days: pd.Series) -> pd.Series:
    """Makes dates of `days` since 1970."""
    return (days * 86_400).round().astype("datetime64[s]")
