"""Temperature scaling (Guo et al. 2017), for a classifier that has learnt from softened labels.

Label smoothing and mixup teach a model to doubt itself, so its probabilities fall short of its
accuracy. One number, fitted on held-out examples, corrects them and keeps the classes' order.

Axes: N examples, K classes.
"""

from typing import Any

import numpy as np
import scipy  # Imports `optimize` and `special` lazily.

KEY = "class_temperature"
"""In a checkpoint's calibration."""
_PRIOR_STD = 0.5  # of the temperature's logarithm, so that a few examples leave it near 1
_LOG_BOUNDS = -3.0, 3.0


def fit(probabilities: np.ndarray, truth: np.ndarray) -> float:
    """The likeliest temperature for probabilities [N, K], given `truth` [N] with -1 for unknown."""
    known = truth >= 0
    logits = np.log(np.maximum(probabilities[known], np.finfo(np.float32).tiny))
    of_truth = logits[np.arange(len(logits)), truth[known]]

    def cost(log_temperature: float) -> float:
        factor = np.exp(-log_temperature)
        losses = scipy.special.logsumexp(factor * logits, axis=1) - factor * of_truth
        return losses.sum() + (log_temperature / _PRIOR_STD) ** 2 / 2

    return float(np.exp(scipy.optimize.minimize_scalar(cost, bounds=_LOG_BOUNDS).x))


def scaled(probabilities: Any, temperature: float) -> Any:
    """Applies a temperature to probabilities [N, K], in NumPy or in JAX."""
    powers = (probabilities / probabilities.max(axis=1, keepdims=True)) ** (1 / temperature)
    return powers / powers.sum(axis=1, keepdims=True)
