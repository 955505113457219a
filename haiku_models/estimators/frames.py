"""What scikit-learn's users give, as the tables that a recipe reads.

Axes: N rows, T targets.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import validation

from haiku_models.data.tables.table import loose_name


def inputs(estimator: Any, given: Any, *, is_new: bool) -> pd.DataFrame:
    """Checks rows as scikit-learn does, and gives their columns the names used in `fit`."""
    if isinstance(given, pd.DataFrame):
        validation.validate_data(estimator, given, reset=not is_new, skip_check_array=True)
        frame = given.reset_index(drop=True)
    else:
        # A list keeps its mix of types, which NumPy would make text.
        rows = np.array(given, object) if isinstance(given, list) else given
        options = {"dtype": None, "ensure_all_finite": "allow-nan"}
        frame = pd.DataFrame(validation.validate_data(estimator, rows, reset=not is_new, **options))
    frame = frame.set_axis(_column_names(estimator), axis="columns").infer_objects()
    for name in frame.columns[frame.dtypes == np.dtype(object)]:
        _require_scalars(name, frame[name])
    return frame


def labelled(frame: pd.DataFrame, targets: np.ndarray) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Returns the frame with `targets` [N, T] added, and the `data` keys that describe it.

    Dtypes are trusted, so that no column of numbers is left out as an id, or read as dates.
    """
    validation.check_consistent_length(frame, targets)
    if len(frame) < 2:
        raise ValueError(f"X: expected rows to train and to validate on, got {len(frame)} sample.")
    stem = "y"
    while any(loose_name(name).startswith(stem) for name in frame):
        stem += "y"
    names = [f"{stem}{index}" for index in range(targets.shape[1])]
    dtypes = list(frame.dtypes.items())
    settings = {
        "data.target": names,
        "data.numeric": [name for name, dtype in dtypes if dtype.kind in "iuf"],
        "data.categorical": [name for name, dtype in dtypes if dtype == "category"],
    }
    return frame.join(pd.DataFrame(targets, columns=names)), settings


def _column_names(estimator: Any) -> list[str]:
    """The user's column names if the table reader can tell them apart, or else x0, x1, ..."""
    count = estimator.n_features_in_
    names = [str(name) for name in getattr(estimator, "feature_names_in_", ())]
    if len({loose_name(name) for name in names} - {""}) == count:
        return names
    return [f"x{index}" for index in range(count)]


def _require_scalars(name: str, column: pd.Series) -> None:
    for kind in column.map(type).unique():
        if issubclass(kind, Collection) and not issubclass(kind, str | bytes):
            raise TypeError(
                f"X, column {name!r}: each argument must be a string, a date or a number, not "
                f"{kind.__name__}."
            )
