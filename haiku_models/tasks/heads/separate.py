"""The head for several columns, any of whose labels may be missing.

Axes: B batch, N examples, T targets, O outputs.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.data.tables.targets import ClassTarget, SeparateTargets
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks.heads import regression_metrics, weighted
from haiku_models.tasks.heads.classification import Classification
from haiku_models.tasks.heads.intervals import USUAL_LEVEL
from haiku_models.tasks.heads.losses import RegressionLoss
from haiku_models.tasks.heads.regression import LEVEL, MOMENTS, SCALE, SHAPE, Regression
from haiku_models.tasks.heads.weighted import RowWeights
from haiku_models.training.objective import Loss
from haiku_models.training.state import PyTree


class Separate:
    """A head for each column, side by side. Predictions are a list with an item for each head.

    A batch has "targets" [B, T] and their "weights" [B, T], which are 0 for a missing label.
    """

    def __init__(self, target: SeparateTargets, loss: RegressionLoss) -> None:
        self._classifies = target.task == "classification"
        self._heads: list[Any] = [
            Classification(column) if isinstance(column, ClassTarget) else Regression(column, loss)
            for column in target.columns
        ]
        self._suffixes = [f"_{name}" for name in target.names] if len(self._heads) > 1 else [""]
        self._ends = np.cumsum([head.num_outputs for head in self._heads]).tolist()
        self.num_outputs = self._ends[-1]

    def data_info(self) -> dict[str, int]:
        return {"num_outputs": self.num_outputs}

    def output_directions(self) -> list[int]:
        return [direction for head in self._heads for direction in head.output_directions()]

    def loss(self, outputs: jax.Array, batch: PyTree) -> Loss:
        truth = jnp.where(batch["weights"] > 0, batch["targets"], 1)  # Any loss can take a 1.
        losses = [
            head.loss(part, {"targets": self._as_truth(column)}).reshape(len(part), -1).mean(axis=1)
            for head, part, column in zip(self._heads, self._split(outputs), truth.T, strict=True)
        ]
        return Loss(jnp.stack(losses, axis=1), batch["weights"])

    def distribution(self, outputs: jax.Array) -> list[Any]:
        return [head.distribution(part) for head, _, part in self._with_heads(self._split(outputs))]

    def exported(self, predicted: list[Any]) -> dict[str, jax.Array]:
        return self._merged(head.exported(part) for head, _, part in self._with_heads(predicted))

    def served(self, predicted: list[Any]) -> dict[str, jax.Array]:
        return self._merged(head.served(part) for head, _, part in self._with_heads(predicted))

    def labels(self) -> dict[str, np.ndarray]:
        return self._merged(head.labels() for head in self._heads)

    def about(self, level: float = USUAL_LEVEL) -> dict[str, Any]:
        return self._merged(head.about(level) for head in self._heads)

    def calibrate(self, predicted: list[Any], validation: Mapping[str, Any]) -> list[Any]:
        """A target with no validation labels takes the mean scale of the other targets."""

        def of_target(suffix: str) -> dict[str, Any]:
            scale = validation.get(SCALE + suffix, validation.get(SCALE))
            level = validation.get(LEVEL, USUAL_LEVEL)
            fitted = {key: validation.get(key + suffix) for key in (SHAPE, MOMENTS)}
            return {SCALE: scale, LEVEL: level, **fitted}

        return [
            head.calibrate(part, of_target(end)) for head, end, part in self._with_heads(predicted)
        ]

    def calibration(
        self,
        predicted: list[Any],
        truth: np.ndarray,
        clusters: np.ndarray | None = None,
        weights: RowWeights = None,
    ) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for head, suffix, part, column, known in self._labelled(predicted, truth):
            labels = None if clusters is None else clusters[known]
            fitted = head.calibration(part, column, labels, weighted.take(weights, known))
            results |= _suffixed(fitted, suffix)
        return results

    def summarise(self, predicted: list[Any], truth: np.ndarray | None) -> list[Any]:
        return [
            head.summarise(part, None if truth is None else self._column(truth, index))
            for index, (head, _, part) in enumerate(self._with_heads(predicted))
        ]

    def validate(
        self, predicted: list[Any], truth: np.ndarray, weights: RowWeights = None
    ) -> dict[str, float]:
        return self._metrics(predicted, truth, weights, validates=True)

    def score(
        self, predicted: list[Any], truth: np.ndarray, weights: RowWeights = None
    ) -> dict[str, float]:
        return self._metrics(predicted, truth, weights, validates=False)

    def columns(self, predicted: list[Any]) -> Predictions:
        """Of two classes, the second class's probability is `positive`."""
        results: dict[str, Any] = {}
        for head, suffix, part in self._with_heads(self.summarise(predicted, None)):
            results |= _suffixed(head.columns(part), suffix)
            if self._classifies and head.num_outputs == 2:
                results[f"positive{suffix}"] = part.of_last.tolist()
        return results

    def truth_columns(self, truth: np.ndarray) -> Predictions:
        pairs = enumerate(self._heads)
        return self._merged(head.truth_columns(self._column(truth, index)) for index, head in pairs)

    def constant(
        self, train: np.ndarray, truth: np.ndarray, weights: RowWeights = None
    ) -> list[Any]:
        constants = []
        for index, head in enumerate(self._heads):
            known = ~np.isnan(train[:, index])
            columns = self._column(train[known], index), self._column(truth, index)
            constants.append(head.constant(*columns, weighted.take(weights, known)))
        return constants

    def linear(self, features: Any, train: np.ndarray, weights: RowWeights = None) -> None:
        return None

    def boosting(self, features: np.ndarray, train: np.ndarray, weights: RowWeights = None) -> None:
        return None

    def _metrics(
        self, predicted: list[Any], truth: np.ndarray, weights: RowWeights, *, validates: bool
    ) -> dict[str, float]:
        """The means over targets, and each target's metrics, scored where it has labels."""
        by_target = {}
        for head, suffix, part, column, known in self._labelled(predicted, truth):
            judge = head.validate if validates else head.score
            by_target[suffix] = judge(part, column, weighted.take(weights, known))
        return regression_metrics.joined(by_target) | {"count": len(truth)}

    def _labelled(self, predicted: list[Any], truth: np.ndarray) -> Iterator[tuple[Any, ...]]:
        """As `_with_heads` for the rows that have labels, with the labels and their mask."""
        for index, (head, suffix, part) in enumerate(self._with_heads(predicted)):
            known = ~np.isnan(truth[:, index])
            if known.any():
                labelled = jax.tree.map(lambda array, known=known: array[known], part)
                yield head, suffix, labelled, self._column(truth[known], index), known

    def _merged(self, by_head: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
        """Joins one dict for each head, whose keys get that head's suffix."""
        pairs = zip(by_head, self._suffixes, strict=True)
        return {name + suffix: x for named, suffix in pairs for name, x in named.items()}

    def _with_heads(self, predicted: Sequence[Any]) -> Iterator[tuple[Any, str, Any]]:
        return zip(self._heads, self._suffixes, predicted, strict=True)

    def _split(self, outputs: jax.Array) -> list[jax.Array]:
        return jnp.split(outputs, self._ends[:-1], axis=-1)

    def _column(self, truth: np.ndarray, index: int) -> np.ndarray:
        """A column of [N, T], in the form that its head takes. A missing class becomes -1."""
        column = truth[:, index]
        return self._as_truth(np.nan_to_num(column, nan=-1) if self._classifies else column)

    def _as_truth(self, column: Any) -> Any:
        return column.astype(np.int32) if self._classifies else column[:, None]


def _suffixed(named: Mapping[str, Any], suffix: str) -> dict[str, Any]:
    return {name + suffix: value for name, value in named.items()}
