"""Scoring predicted class probabilities.

Axes: N examples, K classes, D inputs.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from haiku_models.data import labels
from haiku_models.data.tables.targets import ClassTarget
from haiku_models.runs.predictions import MISTAKES_SHOWN, Predictions

_LEAST_PROBABILITY = 1e-7  # It is what a class that training never saw is taken to get.


class Classification:
    """The metrics and the output columns of a model of `target`, which predicts [N, K]."""

    def __init__(self, target: ClassTarget) -> None:
        self._classes = labels.typed(target.classes, target.label_type)

    def validate(self, predicted: np.ndarray, truth: np.ndarray) -> dict[str, float]:
        """Returns the metrics; nothing is fitted to the validation data."""
        return self.score(predicted, truth)

    def calibrate(self, predicted: np.ndarray, validation: Mapping[str, float]) -> np.ndarray:
        """Returns the probabilities as they are."""
        return predicted

    def score(self, predicted: np.ndarray, truth: np.ndarray) -> dict[str, float]:
        """Returns the metrics for class indices `truth` [N], in which -1 is an unknown class."""
        given = np.where(truth < 0, 0, predicted[np.arange(len(truth)), truth])
        nll = log_loss(given)
        metrics = {"accuracy": float(np.mean(predicted.argmax(axis=1) == truth))}
        if len(self._classes) == 2:
            metrics["roc_auc"] = roc_auc(predicted[:, 1], truth == 1)
        return metrics | {"nll": nll, "loss": nll, "count": len(truth)}

    def columns(self, predicted: np.ndarray) -> Predictions:
        """Returns the likeliest class, and its probability."""
        return {
            "prediction": [self._classes[index] for index in predicted.argmax(axis=1)],
            "probability": predicted.max(axis=1).tolist(),
        }

    def truth_columns(self, truth: np.ndarray) -> Predictions:
        """Returns the true classes as an output column; an unknown one is empty."""
        return {"target": [self._classes[index] if index >= 0 else None for index in truth]}

    def baselines(
        self, inputs: np.ndarray, truth: np.ndarray
    ) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
        """Fits a logistic regression and the class shares to the training `inputs` and `truth`."""
        from sklearn import dummy, exceptions, linear_model  # Takes over a second to import.

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", exceptions.ConvergenceWarning)
            warnings.filterwarnings("ignore", "The number of unique classes")
            linear = linear_model.LogisticRegression(max_iter=300).fit(inputs, truth)
            constant = dummy.DummyClassifier().fit(inputs, truth)
        return {"linear": linear.predict_proba, "constant": constant.predict_proba}

    @staticmethod
    def pool(seeds: Sequence[np.ndarray]) -> np.ndarray:
        """Averages the seeds' probabilities."""
        return np.mean(seeds, axis=0)


def log_loss(given: np.ndarray) -> float:
    """The mean negative log of the probabilities [N] that the true classes were `given`."""
    return float(-np.log(np.maximum(given, _LEAST_PROBABILITY)).mean())


def calibration_error(confidences: np.ndarray, is_right: np.ndarray, bins: int = 15) -> float:
    """The gap between confidence [N] and accuracy, averaged over bins of equal width by size."""
    places = np.clip(np.nan_to_num(confidences) * bins, 0, bins - 1).astype(int)
    return float(np.abs(np.bincount(places, confidences - is_right)).sum() / len(places))


def worst_mistakes(choices: np.ndarray, confidences: np.ndarray, truth: np.ndarray) -> list[int]:
    """The rows that a report may show: of those [N] that are wrong, the surest."""
    wrong = np.flatnonzero(choices != truth)
    return wrong[np.argsort(-confidences[wrong], kind="stable")[: 2 * MISTAKES_SHOWN]].tolist()


def roc_auc(scores: np.ndarray, positive: np.ndarray) -> float:
    """The area under the ROC curve of `scores` [N], or NaN unless both classes occur."""
    from sklearn import metrics

    if positive.all() or not positive.any() or not np.isfinite(scores).all():
        return np.nan
    return float(metrics.roc_auc_score(positive, scores))
