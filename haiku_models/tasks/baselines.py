"""The simple methods that a supervised run is set beside.

Axes: N examples, D encoded inputs.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import threadpoolctl

from haiku_models import findings
from haiku_models.data.examples import Examples
from haiku_models.runs.metrics import mean_metrics
from haiku_models.tasks.calibrating import validation_clusters
from haiku_models.tasks.encoder import Encoder
from haiku_models.tasks.heads.head import Head
from haiku_models.training.state import PyTree

logger = findings.logger(__name__)

_MOST_LINEAR_VALUES = 4_000_000  # N times D. A fit holds several copies in float64.
_MOST_BOOSTED_VALUES = 10_000_000  # N times D times the outputs: about half a minute
_LEAST_ROWS_COUNTED = 2000  # With fewer rows, a tree takes hardly less time.


def scores(encoder: Encoder, head: Head, parts: Mapping[str, Examples]) -> dict[str, Any]:
    """Fits, calibrates and tests each baseline that applies. Returns their metrics, by name."""
    features = encoder.linear_features({name: part.inputs for name, part in parts.items()}) or {}
    fits: dict[str, Callable[..., Any]] = {"linear": head.linear} if features else {}
    if encoder.SUITS_TREES and _can_boost(features["train"], head):
        fits["boosting"] = head.boosting
    found = {}
    for name, fit in fits.items():
        # Beside any other work, OpenMP's threads would spend minutes waiting for each other.
        with (
            findings.optional(f"The {name} baseline"),
            threadpoolctl.threadpool_limits(1, "openmp"),
        ):
            train = features["train"], parts["train"].targets
            predict = fit(*(_sample(*train) if name == "linear" else train))
            if predict:
                held_out = {part: predict(features[part]) for part in parts if part != "train"}
                found[name] = _metrics(head, held_out, parts)
    return found | {"constant": of_constant(head, parts)}


def of_constant(head: Head, parts: Mapping[str, Examples]) -> dict[str, float]:
    """The metrics of the best constant."""
    train = parts["train"].targets
    held_out = {
        name: head.constant(train, parts[name].targets) for name in parts if name != "train"
    }
    return _metrics(head, held_out, parts)


def _sample(features: Any, targets: np.ndarray) -> tuple[Any, np.ndarray]:
    """Thins out dense `features` [N, D] that are too many, with their targets."""
    count, width = features.shape
    most = max(_MOST_LINEAR_VALUES // width, _LEAST_ROWS_COUNTED)
    if count <= most or not isinstance(features, np.ndarray):
        return features, targets
    logger.info("The linear baseline is fitted to %s of the training rows.", f"{most:,}")
    rows = np.sort(np.random.default_rng(0).choice(count, most, replace=False))
    return features[rows], targets[rows]


def _can_boost(features: Any, head: Head) -> bool:
    rows, width = features.shape
    if max(rows, _LEAST_ROWS_COUNTED) * width * head.num_outputs <= _MOST_BOOSTED_VALUES:
        return True
    logger.info("The boosting baseline is left out, as it would take long on this table.")
    return False


def _metrics(
    head: Head, predictions: Mapping[str, PyTree], parts: Mapping[str, Examples]
) -> dict[str, float]:
    validation = predictions["validation"], parts["validation"].targets
    metrics = head.validate(*validation)
    found = mean_metrics("validation", [metrics])
    if "test" in parts:
        fitted = metrics | head.calibration(*validation, validation_clusters(parts))
        calibrated = head.calibrate(predictions["test"], fitted)
        found |= mean_metrics("test", [head.score(calibrated, parts["test"].targets)])
    return found
