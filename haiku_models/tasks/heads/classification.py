"""The head for one column of classes.

Axes: B batch, E members of an ensemble, N examples, K classes, D features.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy  # Imports `special` lazily.

from haiku_models.data import labels
from haiku_models.data.tables.targets import ClassTarget
from haiku_models.errors import UsageError
from haiku_models.runs.predictions import MISTAKES_SHOWN, Predictions
from haiku_models.tasks.heads import temperature, weighted
from haiku_models.tasks.heads.weighted import RowWeights
from haiku_models.training.servable import label_array
from haiku_models.training.state import PyTree

_LEAST_PROBABILITY = 1e-7  # also for a class that training never saw
_TOP = 5
_BINS = 15


class ClassSummary(NamedTuple):
    """What is kept of each example's probabilities, so that memory does not grow with N times K."""

    choice: np.ndarray
    confidence: np.ndarray
    of_truth: np.ndarray  # the true class's probability
    rank: np.ndarray  # how many classes come before the true one
    of_last: np.ndarray  # the last class's probability, for ROC-AUC
    entropy: np.ndarray  # in nats

    @classmethod
    def of(cls, probabilities: np.ndarray, truth: np.ndarray) -> Self:
        """Reduces probabilities [N, K], given `truth` [N] in which -1 is an unknown class.

        Of equal probabilities, the first class comes first.
        """
        count = probabilities.shape[1]
        given = probabilities[np.arange(len(truth)), truth][:, None]
        earlier = np.arange(count) < truth[:, None]
        behind = (probabilities < given) | ((probabilities == given) & ~earlier)
        return cls(
            choice=probabilities.argmax(axis=1),
            confidence=probabilities.max(axis=1),
            of_truth=np.where(truth < 0, 0, given[:, 0]),
            rank=np.where(truth < 0, count, (~behind).sum(axis=1)),
            of_last=probabilities[:, -1].copy(),
            entropy=scipy.special.entr(probabilities).sum(axis=1),
        )

    @classmethod
    def joined(cls, batches: Iterable[Self]) -> Self:
        """Concatenates the summaries of several batches."""
        return cls(*map(np.concatenate, zip(*batches, strict=True)))

    def metrics(
        self, truth: np.ndarray, num_classes: int, weights: RowWeights = None
    ) -> dict[str, float]:
        """Returns the metrics, with top-5 accuracy or ROC-AUC where they apply."""
        metrics = {"accuracy": weighted.mean(self.rank == 0, weights)}
        if num_classes > _TOP:
            metrics["accuracy_top5"] = weighted.mean(self.rank < _TOP, weights)
        if num_classes == 2:
            metrics["roc_auc"] = roc_auc(self.of_last, truth == 1, weights)
        nll = log_loss(self.of_truth, weights)
        error = calibration_error(self.confidence, self.rank == 0, weights)
        entropy = weighted.mean(self.entropy, weights)
        metrics |= {"nll": nll, "calibration_error": error, "entropy": entropy}
        return metrics | {"loss": nll, "count": len(truth)}

    def against(self, unseen: Self) -> dict[str, float]:
        """Returns the mean entropy on `unseen` classes, and how well entropy tells them apart."""
        both = np.concatenate([self.entropy, unseen.entropy])
        area = roc_auc(both, np.arange(len(both)) >= len(self.entropy))
        return {"entropy_unseen": float(unseen.entropy.mean()), "roc_auc_unseen": area}


class Classification:
    """A model gives K logits. Predictions are probabilities [N, K], or their `ClassSummary`."""

    def __init__(self, target: ClassTarget) -> None:
        self._target = target
        self._classes = labels.typed(target.classes, target.label_type)
        self.num_outputs = len(target.classes)

    def data_info(self) -> dict[str, int]:
        return {"num_outputs": self.num_outputs, "num_classes": self.num_outputs}

    def output_directions(self) -> list[int]:
        """What rises is the second class's probability."""
        if self.num_outputs != 2:
            raise UsageError(
                "data.increasing and data.decreasing: expected numbers or two classes as the "
                f"target, got {self.num_outputs} classes. For ranks, set data.task=regression."
            )
        return [-1, 1]

    def loss(self, outputs: jax.Array, batch: PyTree) -> jax.Array:
        """The targets are class indices [B], or probabilities [B, K] after smoothing or mixup."""
        truth = batch["targets"]
        is_soft = truth.ndim == 2
        truth = truth[:, None] if outputs.ndim == 3 else truth
        if is_soft:
            return optax.softmax_cross_entropy(outputs, jnp.broadcast_to(truth, outputs.shape))
        truth = jnp.broadcast_to(truth, outputs.shape[:-1])
        return optax.softmax_cross_entropy_with_integer_labels(outputs, truth)

    def distribution(self, outputs: jax.Array) -> jax.Array:
        probabilities = jax.nn.softmax(outputs)
        return probabilities.mean(axis=1) if outputs.ndim == 3 else probabilities

    def exported(self, predicted: jax.Array) -> dict[str, jax.Array]:
        """The likeliest class's index [B], and every class's probability [B, K]."""
        return {"prediction": predicted.argmax(axis=1), "probabilities": predicted}

    def served(self, predicted: jax.Array) -> dict[str, jax.Array]:
        likeliest = {"prediction": predicted.argmax(axis=1), "probability": predicted.max(axis=1)}
        return likeliest | {"probabilities": predicted}

    def labels(self) -> dict[str, np.ndarray]:
        return {"prediction": label_array(self._classes)}

    def about(self, level: float | None = None) -> dict[str, Any]:
        return {"targets": self._target.names, "classes": self._target.classes}

    def calibrate(self, predicted: Any, validation: Mapping[str, Any]) -> Any:
        fitted = validation.get(temperature.KEY)
        return predicted if fitted is None else temperature.scaled(predicted, fitted)

    def calibration(
        self,
        predicted: Any,
        truth: np.ndarray,
        clusters: np.ndarray | None = None,
        weights: RowWeights = None,
    ) -> dict[str, Any]:
        return {}

    def summarise(
        self, predicted: np.ndarray | ClassSummary, truth: np.ndarray | None
    ) -> ClassSummary:
        if isinstance(predicted, ClassSummary):
            return predicted
        return ClassSummary.of(predicted, np.zeros(len(predicted), int) if truth is None else truth)

    def validate(
        self, predicted: np.ndarray | ClassSummary, truth: np.ndarray, weights: RowWeights = None
    ) -> dict[str, float]:
        return self.score(predicted, truth, weights)

    def score(
        self, predicted: np.ndarray | ClassSummary, truth: np.ndarray, weights: RowWeights = None
    ) -> dict[str, float]:
        return self.summarise(predicted, truth).metrics(truth, self.num_outputs, weights)

    def columns(self, predicted: np.ndarray | ClassSummary) -> Predictions:
        """The likeliest class, and its probability."""
        summary = self.summarise(predicted, None)
        return {
            "prediction": [self._classes[index] for index in summary.choice.tolist()],
            "probability": summary.confidence,
        }

    def truth_columns(self, truth: np.ndarray) -> Predictions:
        """An unknown class is empty."""
        return {"target": [self._classes[index] if index >= 0 else None for index in truth]}

    def constant(
        self, train: np.ndarray, truth: np.ndarray, weights: RowWeights = None
    ) -> ClassSummary:
        """Predicts each class's frequency in the training targets."""
        known = train >= 0
        counts = np.bincount(train[known], weighted.take(weights, known), self.num_outputs)
        shares = counts / counts.sum()
        classes, which = np.unique(truth, return_inverse=True)
        by_class = ClassSummary.joined(ClassSummary.of(shares[None], k[None]) for k in classes)
        return ClassSummary(*(column[which] for column in by_class))

    def linear(
        self, features: Any, train: np.ndarray, weights: RowWeights = None
    ) -> Callable[[Any], np.ndarray]:
        """A logistic regression."""
        from sklearn import linear_model  # Takes over a second to import.

        return self._fitted(linear_model.LogisticRegression(max_iter=300), features, train, weights)

    def boosting(
        self, features: np.ndarray, train: np.ndarray, weights: RowWeights = None
    ) -> Callable[[Any], np.ndarray]:
        from sklearn import ensemble

        # Early stopping makes a stratified split, which fails for a class with one row.
        stops = "auto" if np.unique(train, return_counts=True)[1].min() > 1 else False
        model = ensemble.HistGradientBoostingClassifier(early_stopping=stops, random_state=0)
        return self._fitted(model, features, train, weights)

    def _fitted(
        self, model: Any, features: Any, train: np.ndarray, weights: RowWeights
    ) -> Callable[[Any], np.ndarray]:
        from sklearn import exceptions

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", exceptions.ConvergenceWarning)
            warnings.filterwarnings("ignore", "The number of unique classes")
            model.fit(features, train, sample_weight=weights)

        def predict(new: Any) -> np.ndarray:
            probabilities = np.zeros((new.shape[0], self.num_outputs))
            probabilities[:, model.classes_] = model.predict_proba(new)
            return probabilities

        return predict


def log_loss(given: np.ndarray, weights: RowWeights = None) -> float:
    """The mean negative log of the probabilities [N] `given` to the true classes."""
    return weighted.mean(-np.log(np.maximum(given, _LEAST_PROBABILITY)), weights)


def calibration_error(
    confidences: np.ndarray, is_right: np.ndarray, weights: RowWeights = None
) -> float:
    """The gap between confidence [N] and accuracy, averaged over bins, weighted by their counts."""
    places = np.clip(np.nan_to_num(confidences) * _BINS, 0, _BINS - 1).astype(int)
    shares = np.ones(len(places)) if weights is None else weights
    gaps = np.bincount(places, shares * (confidences - is_right))
    return float(np.abs(gaps).sum() / shares.sum())


def worst_mistakes(choices: np.ndarray, confidences: np.ndarray, truth: np.ndarray) -> list[int]:
    """The indices of the most confident wrong predictions, for the report."""
    wrong = np.flatnonzero(choices != truth)
    return wrong[np.argsort(-confidences[wrong], kind="stable")[: 2 * MISTAKES_SHOWN]].tolist()


def roc_auc(scores: np.ndarray, positive: np.ndarray, weights: RowWeights = None) -> float:
    """The area under the ROC curve of `scores` [N], or NaN unless both classes occur."""
    from sklearn import metrics

    if positive.all() or not positive.any() or not np.isfinite(scores).all():
        return np.nan
    return float(metrics.roc_auc_score(positive, scores, sample_weight=weights))
