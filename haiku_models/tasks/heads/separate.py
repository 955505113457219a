"""The head for several columns, any of whose labels may be missing.

Axes: B batch, N examples, T targets, O outputs.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.data.tables.targets import ClassTarget, SeparateTargets
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks.heads.classification import Classification
from haiku_models.tasks.heads.intervals import USUAL_LEVEL
from haiku_models.tasks.heads.regression import LEVEL, SCALE, SHAPE, Options, Regression
from haiku_models.training.objective import Loss
from haiku_models.training.state import PyTree


class Separate:
    """A head for each column, side by side. What it predicts is a list of what they do.

    A batch has "targets" [B, T] and their "weights" [B, T], which are 0 for a missing label.
    """

    def __init__(self, target: SeparateTargets, options: Options) -> None:
        self._classifies = target.task == "classification"
        self._heads: list[Any] = [
            Classification(own) if isinstance(own, ClassTarget) else Regression(own, options)
            for own in target.columns
        ]
        self._suffixes = [f"_{name}" for name in target.names] if len(self._heads) > 1 else [""]
        self._ends = np.cumsum([head.num_outputs for head in self._heads]).tolist()
        self.num_outputs = self._ends[-1]

    def data_info(self) -> dict[str, int]:
        return {"num_outputs": self.num_outputs}

    def loss(self, outputs: jax.Array, batch: PyTree) -> Loss:
        each = [
            head.loss(own, {"targets": self._as_truth(column)}).reshape(len(own), -1).mean(axis=1)
            for head, own, column in zip(
                self._heads, self._split(outputs), batch["targets"].T, strict=True
            )
        ]
        return Loss(jnp.stack(each, axis=1), batch["weights"])

    def distribution(self, outputs: jax.Array) -> list[Any]:
        pairs = zip(self._heads, self._split(outputs), strict=True)
        return [head.distribution(own) for head, own in pairs]

    def exported(self, predicted: list[Any]) -> dict[str, jax.Array]:
        results: dict[str, Any] = {}
        for head, suffix, own in self._each(predicted):
            results |= _suffixed(head.exported(own), suffix)
        return results

    def about(self, level: float = USUAL_LEVEL) -> dict[str, Any]:
        about: dict[str, Any] = {}
        for head, suffix in zip(self._heads, self._suffixes, strict=True):
            about |= _suffixed(head.about(level), suffix)
        return about

    def calibrate(self, predicted: list[Any], validation: Mapping[str, Any]) -> list[Any]:
        """A target that validation has no label of takes the others' mean scale."""

        def of_target(suffix: str) -> dict[str, Any]:
            scale = validation.get(SCALE + suffix, validation.get(SCALE))
            level = validation.get(LEVEL, USUAL_LEVEL)
            return {SCALE: scale, SHAPE: validation.get(SHAPE + suffix), LEVEL: level}

        return [head.calibrate(own, of_target(end)) for head, end, own in self._each(predicted)]

    def calibration(self, predicted: list[Any], truth: np.ndarray) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for head, suffix, own, column in self._labelled(predicted, truth):
            found |= _suffixed(head.calibration(own, column), suffix)
        return found

    def summarise(self, predicted: list[Any], truth: np.ndarray | None) -> list[Any]:
        return [
            head.summarise(own, None if truth is None else self._column(truth, index))
            for index, (head, _, own) in enumerate(self._each(predicted))
        ]

    def validate(self, predicted: list[Any], truth: np.ndarray) -> dict[str, float]:
        return self._metrics(predicted, truth, validates=True)

    def score(self, predicted: list[Any], truth: np.ndarray) -> dict[str, float]:
        return self._metrics(predicted, truth, validates=False)

    def columns(self, predicted: list[Any]) -> Predictions:
        """Of two classes, the second's probability is `positive`."""
        found: dict[str, Any] = {}
        for head, suffix, own in self._each(self.summarise(predicted, None)):
            found |= _suffixed(head.columns(own), suffix)
            if self._classifies and head.num_outputs == 2:
                found[f"positive{suffix}"] = own.of_last.tolist()
        return found

    def truth_columns(self, truth: np.ndarray) -> Predictions:
        found: dict[str, Any] = {}
        for index, (head, suffix) in enumerate(zip(self._heads, self._suffixes, strict=True)):
            found |= _suffixed(head.truth_columns(self._column(truth, index)), suffix)
        return found

    def constant(self, train: np.ndarray, truth: np.ndarray) -> list[Any]:
        return [
            head.constant(
                self._column(train[~np.isnan(train[:, index])], index), self._column(truth, index)
            )
            for index, head in enumerate(self._heads)
        ]

    def linear(self, features: Any, train: np.ndarray) -> None:
        return None

    def boosting(self, features: np.ndarray, train: np.ndarray) -> None:
        return None

    def _metrics(
        self, predicted: list[Any], truth: np.ndarray, *, validates: bool
    ) -> dict[str, float]:
        """The means over targets, and each one's own. Each is scored where it has labels."""
        each = {}
        for head, suffix, own, column in self._labelled(predicted, truth):
            judge = head.validate if validates else head.score
            each[suffix] = judge(own, column)
        names = dict.fromkeys(name for metrics in each.values() for name in metrics)
        found = {name: _mean([m[name] for m in each.values() if name in m], name) for name in names}
        for suffix, metrics in each.items():
            found |= _suffixed({k: v for k, v in metrics.items() if k != "loss"}, suffix)
        return found | {"count": len(truth)}

    def _labelled(self, predicted: list[Any], truth: np.ndarray) -> Iterator[tuple[Any, ...]]:
        """As `_each` with the truth, of those targets and rows that have labels."""
        for index, (head, suffix, own) in enumerate(self._each(predicted)):
            known = ~np.isnan(truth[:, index])
            if known.any():
                labelled = jax.tree.map(lambda array, known=known: array[known], own)
                yield head, suffix, labelled, self._column(truth[known], index)

    def _each(self, predicted: Sequence[Any]) -> Iterator[tuple[Any, str, Any]]:
        return zip(self._heads, self._suffixes, predicted, strict=True)

    def _split(self, outputs: jax.Array) -> list[jax.Array]:
        return jnp.split(outputs, self._ends[:-1], axis=-1)

    def _column(self, truth: np.ndarray, index: int) -> np.ndarray:
        """One of [N, T] as its own head takes it. A missing class is an unknown one."""
        column = truth[:, index]
        return self._as_truth(np.nan_to_num(column, nan=-1) if self._classifies else column)

    def _as_truth(self, column: Any) -> Any:
        return column.astype(np.int32) if self._classifies else column[:, None]


def _suffixed(named: Mapping[str, Any], suffix: str) -> dict[str, Any]:
    return {name + suffix: value for name, value in named.items()}


def _mean(values: Sequence[float], name: str) -> float:
    if name == "roc_auc":  # It is not defined for a target whose labels here are all alike.
        values = [value for value in values if not np.isnan(value)] or values
    return float(np.sqrt(np.mean(np.square(values))) if name == "rmse" else np.mean(values))
