"""Scoring a classifier a batch at a time, so that memory does not grow with images times classes.

Axes: N images, K classes.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from haiku_models.tasks import classification

_TOP = 5


class Verdicts(NamedTuple):
    """What is kept of each image's probabilities; each is [N]."""

    choice: np.ndarray
    confidence: np.ndarray
    of_truth: np.ndarray
    rank: np.ndarray  # how many classes come before the true one
    of_last: np.ndarray
    entropy: np.ndarray  # in nats

    @classmethod
    def of(cls, probabilities: np.ndarray, truth: np.ndarray) -> Self:
        """Reduces probabilities [N, K]. Of equal ones, the first class comes first."""
        given = probabilities[np.arange(len(truth)), truth][:, None]
        earlier = np.arange(probabilities.shape[1]) < truth[:, None]
        behind = (probabilities < given) | ((probabilities == given) & ~earlier)
        choice, confidence = probabilities.argmax(axis=1), probabilities.max(axis=1)
        last, entropy = probabilities[:, -1].copy(), special.entr(probabilities).sum(axis=1)
        return cls(choice, confidence, given[:, 0], (~behind).sum(axis=1), last, entropy)

    @classmethod
    def joined(cls, batches: Iterable[Self]) -> Self:
        """One batch's after another's."""
        return cls(*map(np.concatenate, zip(*batches, strict=True)))

    def metrics(self, truth: np.ndarray, num_classes: int) -> dict[str, float]:
        """Returns the metrics, with top-5 accuracy or ROC-AUC where they apply."""
        metrics = {"accuracy": float(np.mean(self.rank == 0))}
        if num_classes > _TOP:
            metrics["accuracy_top5"] = float(np.mean(self.rank < _TOP))
        if num_classes == 2:
            metrics["roc_auc"] = classification.roc_auc(self.of_last, truth == 1)
        nll = classification.log_loss(self.of_truth)
        error = classification.calibration_error(self.confidence, self.rank == 0)
        metrics |= {"nll": nll, "calibration_error": error, "entropy": float(self.entropy.mean())}
        return metrics | {"loss": nll, "count": len(truth)}

    def against(self, unseen: Self) -> dict[str, float]:
        """Returns the mean entropy on `unseen` classes, and how well entropy tells them apart."""
        both = np.concatenate([self.entropy, unseen.entropy])
        area = classification.roc_auc(both, np.arange(len(both)) >= len(self.entropy))
        return {"entropy_unseen": float(unseen.entropy.mean()), "roc_auc_unseen": area}


def constant(train: np.ndarray, truth: np.ndarray, num_classes: int) -> dict[str, float]:
    """The metrics of always predicting the classes' shares among the `train` labels."""
    shares = np.bincount(train, minlength=num_classes) / len(train)
    classes, which = np.unique(truth, return_inverse=True)
    each = Verdicts.joined(Verdicts.of(shares[None], label[None]) for label in classes)
    return Verdicts(*(column[which] for column in each)).metrics(truth, num_classes)
