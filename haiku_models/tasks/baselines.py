"""What a model has to beat: a linear model, gradient boosting and a constant.

Axes: N examples, D features.
"""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import threadpoolctl

from haiku_models.data.examples import Examples
from haiku_models.runs.metrics import mean_metrics
from haiku_models.tasks.encoder import Encoder
from haiku_models.tasks.heads.head import Head
from haiku_models.training.state import PyTree

logger = logging.getLogger(__name__)

MOST_BOOSTED_VALUES = 10_000_000  # N times D times the outputs: about half a minute
_LEAST_ROWS_COUNTED = 2000  # With fewer, a tree takes hardly less time.


def scores(
    encoder: Encoder, head: Head, parts: Mapping[str, Examples]
) -> dict[str, dict[str, float]]:
    """Fits, calibrates and tests each that applies. Returns their metrics, by name."""
    train = parts["train"].targets
    held_out = [name for name in parts if name != "train"]
    features = encoder.linear_features({name: own.inputs for name, own in parts.items()}) or {}
    fits: dict[str, Callable[..., Any]] = {"linear": head.linear} if features else {}
    if encoder.SUITS_TREES and _can_boost(features["train"], head):
        fits["boosting"] = head.boosting
    guesses = {}
    # Beside any other work, OpenMP's threads would spend minutes waiting for each other.
    with threadpoolctl.threadpool_limits(1, "openmp"):
        for name, fit in fits.items():
            predict = fit(features["train"], train)
            if predict:
                guesses[name] = {part: predict(features[part]) for part in held_out}
    guesses["constant"] = {part: head.constant(train, parts[part].targets) for part in held_out}
    return {name: _judged(head, guess, parts) for name, guess in guesses.items()}


def _can_boost(features: Any, head: Head) -> bool:
    rows, width = features.shape
    if max(rows, _LEAST_ROWS_COUNTED) * width * head.num_outputs <= MOST_BOOSTED_VALUES:
        return True
    logger.info("The boosting baseline is left out, as it would take long on this table.")
    return False


def _judged(
    head: Head, guesses: Mapping[str, PyTree], parts: Mapping[str, Examples]
) -> dict[str, float]:
    validation = guesses["validation"], parts["validation"].targets
    metrics = head.validate(*validation)
    found = mean_metrics("validation", [metrics])
    if "test" in parts:
        calibrated = head.calibrate(guesses["test"], metrics | head.calibration(*validation))
        found |= mean_metrics("test", [head.score(calibrated, parts["test"].targets)])
    return found
