"""The table recipes as scikit-learn estimators. docs/estimators.md explains them.

Axes: N rows, T targets, K classes.
"""

import dataclasses
import numbers
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn import base, metrics, utils
from sklearn.utils import multiclass, validation

from haiku_models.data import frames
from haiku_models.data.examples import Examples
from haiku_models.data.tables import plain_rows
from haiku_models.data.tables.choose_features import are_codes
from haiku_models.data.tables.table import left_out, loose_name
from haiku_models.errors import UsageError
from haiku_models.estimators import fitting

__all__ = ["Classifier", "Regressor"]

_KEYS = {
    "hidden_sizes": "model.hidden_sizes",
    "num_members": "model.num_members",
    "dropout_rate": "model.dropout_rate",
    "learning_rate": "optimizer.learning_rate",
    "weight_decay": "optimizer.weight_decay",
    "batch_size": "batch_size",
    "epochs": "epochs",
    "training_steps": "training_steps",
    "increasing": "data.increasing",
    "decreasing": "data.decreasing",
    "objective": "regression_loss",
    "quantile": "quantile",
    "tweedie_power": "tweedie_power",
}


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class _TableEstimator(base.BaseEstimator):
    """The parameters of both estimators. None means the recipe's default."""

    hidden_sizes: Sequence[int] | None = None
    num_members: int | None = None
    dropout_rate: float | None = None
    learning_rate: float | None = None
    weight_decay: float | None = None
    batch_size: int | None = None
    epochs: float | None = None
    training_steps: int | None = None
    increasing: Sequence[str | int] | None = None
    decreasing: Sequence[str | int] | None = None
    recipe: str = "table_mlp"
    overrides: Mapping[str, Any] | None = None
    checkpoint_dir: str | os.PathLike[str] | None = None
    random_state: int | np.random.RandomState | None = 0

    def __sklearn_tags__(self) -> utils.Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def explain(self, X: Any) -> pd.DataFrame:
        """As `Predictor.explain`: what each column of `X` adds to each row's prediction."""
        rows = self._new_rows(X)
        parts = self.model_.explain(rows)
        labels = zip(rows.columns, self._labels, strict=False)
        parts = parts.rename(columns={name: label for name, label in labels if label != "base"})
        return parts.set_axis(X.index) if isinstance(X, pd.DataFrame) else parts

    def _fit(self, inputs: pd.DataFrame, targets: np.ndarray, task: str, **weighting: Any) -> None:
        """Trains on `targets` [N, T], with any `weight` and `exposure` [N]."""
        self._column_names = list(inputs.columns)
        table, settings = _with_targets(inputs, targets, weighting)
        settings |= {"data.task": task, "data.test_fraction": 0.0, "random_seed": self._seed()}
        overrides = dict(self.overrides or {})
        for name, key in _KEYS.items():
            value = getattr(self, name, None)
            if value is None:
                continue
            if key in overrides:
                raise UsageError(f"{name} and overrides[{key!r}] are one setting. Give only one.")
            settings[key] = np.asarray(value).tolist()  # A search may give NumPy's numbers.
        self.model_ = fitting.fit(self.recipe, settings | overrides, table, self.checkpoint_dir)

    def _new_rows(self, given: Any) -> pd.DataFrame:
        validation.check_is_fitted(self, "model_")
        return _as_frame(self, given, reset=False)

    def _examples(self, given: Any) -> Examples:
        """Encodes rows to predict for. A few plain rows need none of scikit-learn's checks."""
        if not hasattr(self, "model_"):
            validation.check_is_fitted(self, "model_")
        cells = plain_rows.cells_of(given)
        examples = None
        if (
            cells
            and (cells.names or []) == self._labels
            and len(cells.rows[0]) == self.n_features_in_
        ):
            examples = self.model_.read_plain(cells._replace(names=self._column_names))
        return examples or self.model_.read(self._new_rows(given))

    def _seed(self) -> int:
        if isinstance(self.random_state, numbers.Integral):
            return int(self.random_state)
        return int(utils.check_random_state(self.random_state).randint(2**31 - 1))


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Regressor(base.RegressorMixin, _TableEstimator):
    """Predicts one number or several, with calibrated intervals."""

    objective: str | None = None
    quantile: float | None = None
    tweedie_power: float | None = None

    def __sklearn_tags__(self) -> utils.Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None, exposure: Any = None) -> Self:
        """Learns `y` [N] or [N, T] from a frame of any library, an array or a list of rows.

        Of several targets, any may be NaN. The expected `y` is proportional to any `exposure` [N].
        """
        given = y = _as_targets(y)
        if isinstance(y, pd.DataFrame | np.ndarray) and y.ndim == 2 and y.shape[1] > 1:
            y = utils.check_array(y, dtype=float, ensure_all_finite="allow-nan", input_name="y")
        else:
            y = validation.validate_data(self, y=y, multi_output=True, y_numeric=True)
        inputs = _as_frame(self, X, reset=True)
        targets = np.asarray(y, float).reshape(len(y), -1)
        self._fit(inputs, targets, "regression", weight=sample_weight, exposure=exposure)
        self._target_shape = y.shape[1:]
        self._target_labels = list(getattr(given, "columns", range(targets.shape[1])))
        return self

    def predict(self, X: Any, return_std: bool = False, exposure: Any = None) -> Any:
        """Returns predictions in the shape that `y` had, and if asked their standard deviations."""
        columns = self._columns(X, None, exposure)
        return (columns["prediction"], columns["std"]) if return_std else columns["prediction"]

    def predict_interval(self, X: Any, level: float = 0.9, exposure: Any = None) -> np.ndarray:
        """Returns the lower and the upper ends, [N, 2] or [N, T, 2]."""
        columns = self._columns(X, level, exposure)
        return np.stack([columns["lower"], columns["upper"]], axis=-1)

    def score(self, X: Any, y: Any, sample_weight: Any = None, exposure: Any = None) -> float:
        """Returns R², as any regressor does: the mean over targets, each on its labelled rows."""
        predicted = self.predict(X, exposure=exposure)
        weights = np.ones(len(predicted)) if sample_weight is None else np.asarray(sample_weight)
        truth = np.asarray(_as_targets(y), float).reshape(len(predicted), -1)
        scores = [
            metrics.r2_score(column[known], values[known], sample_weight=weights[known])
            for column, values in zip(truth.T, predicted.reshape(truth.shape).T, strict=True)
            if (known := ~np.isnan(column)).any()
        ]
        return float(np.mean(scores))

    def explain(self, X: Any) -> pd.DataFrame:
        """As a classifier's. With several targets, the columns end in the targets' names."""
        parts = super().explain(X)
        if len(self._target_labels) > 1:
            labels = np.repeat(self._target_labels, parts.shape[1] // len(self._target_labels))
            stems = (name.rpartition("_")[0] for name in parts)
            parts.columns = [f"{stem}_{label}" for stem, label in zip(stems, labels, strict=True)]
        return parts

    def _columns(self, given: Any, level: float | None, exposure: Any) -> dict[str, np.ndarray]:
        rows = self._examples(given)
        if exposure is not None:
            exposure = _for_each_row("exposure", exposure, len(rows))
        head, predicted = self.model_.predict(rows, level, exposure)
        arrays = head.quantities(predicted)
        return {name: values.reshape(-1, *self._target_shape) for name, values in arrays.items()}


class Classifier(base.ClassifierMixin, _TableEstimator):
    """Predicts one column of classes."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learns `y` [N] from a frame of any library, an array or a list of rows."""
        y = validation.validate_data(self, y=_as_targets(y))
        multiclass.check_classification_targets(y)
        inputs = _as_frame(self, X, reset=True)
        classes, indices = np.unique(y, return_inverse=True)
        self._fit(inputs, indices[:, None], "classification", weight=sample_weight)
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns [N, K], in the order of `classes_`. A class that only validation saw gets 0."""
        rows = self._examples(X)
        head, predicted = self.model_.predict(rows, None)
        learned = [int(index) for index in head.about()["classes"]]
        probabilities = np.zeros((len(rows), len(self.classes_)))
        probabilities[:, learned] = predicted / predicted.sum(axis=1, keepdims=True)
        return probabilities

    def predict(self, X: Any) -> np.ndarray:
        """Returns the likeliest classes, [N]."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]


def _as_frame(estimator: Any, given: Any, *, reset: bool) -> pd.DataFrame:
    """Checks rows as scikit-learn does, and gives their columns the names used in `fit`."""
    frame = frames.of(given, "X")
    if reset:
        estimator._labels = [] if frame is None else list(frame.columns)
    if frame is None:
        # A list keeps its mix of types, which NumPy would make text.
        rows = np.array(given, object) if isinstance(given, list | tuple) else given
        rows = pd.DataFrame(rows).to_numpy() if np.ma.isMaskedArray(rows) else rows
        options = {"dtype": None, "ensure_all_finite": "allow-nan"}
        frame = pd.DataFrame(validation.validate_data(estimator, rows, reset=reset, **options))
    else:
        if not reset:
            frame = _in_fitted_order(frame, estimator._labels, frames.are_records(given))
        validation.validate_data(estimator, frame, reset=reset, skip_check_array=True)
        frame = frame.reset_index(drop=True)
    frame = frame.set_axis(_column_names(estimator), axis="columns").infer_objects()
    for name in frame.columns[frame.dtypes == np.dtype(object)]:
        _require_scalars(name, frame[name])
    return frame


def _in_fitted_order(frame: pd.DataFrame, labels: list[Any], are_records: bool) -> pd.DataFrame:
    """Picks the columns that `fit` had, by name. If any is absent, scikit-learn will say which."""
    names, given = ([str(label) for label in each] for each in (labels, frame.columns))
    empty = left_out(names, given, names, are_records=are_records)
    has_all = set(names) <= {*given, *empty} and len(set(given)) == len(given)
    has_names = any(isinstance(label, str) for label in labels)
    if not has_all or not (has_names or len(given) == len(names)):
        return frame
    return frame.set_axis(given, axis="columns").reindex(columns=names).set_axis(labels, axis=1)


def _as_targets(given: Any) -> Any:
    """Makes a DataFrame of a frame of any library. scikit-learn reads any other `y` by itself."""
    frame = frames.of(given, "y")
    return given if frame is None else frame


def _for_each_row(name: str, given: Any, count: int) -> np.ndarray:
    """Checks the weights or the exposure of `count` rows. One number stands for all."""
    values = np.full(count, given, float) if np.isscalar(given) else np.asarray(given, float)
    if values.shape != (count,):
        raise ValueError(
            f"{name}: expected a number for each of {count} rows, got shape {values.shape}."
        )
    for row in np.flatnonzero(~((values >= 0) & (values < np.inf)))[:1]:
        raise ValueError(f"{name}, row {row}: expected 0 or more, got {values[row]}.")
    return values


def _with_targets(
    frame: pd.DataFrame, targets: np.ndarray, weighting: Mapping[str, Any]
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Adds `targets` [N, T] and any `weighting` to the frame. Also returns its `data` keys.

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
    numeric = [name for name, dtype in dtypes if dtype.kind in "iuf"]
    settings: dict[str, Any] = {
        "data.target": names,
        "data.numeric": [
            n for n in numeric if not are_codes(n, frame[n].to_numpy(float, na_value=np.nan))
        ],
        "data.categorical": [name for name, dtype in dtypes if dtype == "category"],
    }
    added = dict(zip(names, targets.T, strict=True))
    for key, argument in (("weight", "sample_weight"), ("exposure", "exposure")):
        if weighting.get(key) is not None:
            added[f"{stem} {key}"] = _for_each_row(argument, weighting[key], len(frame))
            settings[f"data.{key}"] = f"{stem} {key}"
            if not added[f"{stem} {key}"].any():
                raise ValueError(
                    f"{argument}: is zero for every row, so none is left to learn from."
                )
    return frame.assign(**added), settings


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
