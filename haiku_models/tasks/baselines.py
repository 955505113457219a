"""The simple methods that a supervised run is set beside.

Axes: N examples, D encoded inputs.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import threadpoolctl

from haiku_models import findings
from haiku_models.data.dataset import Loaded
from haiku_models.data.examples import Examples
from haiku_models.runs.metrics import mean_metrics
from haiku_models.tasks.encoder import Encoder
from haiku_models.tasks.heads.head import Head, exposed
from haiku_models.tasks.heads.regression import uncentred
from haiku_models.tasks.validating import clusters_of
from haiku_models.training.state import PyTree

logger = findings.logger(__name__)

_MOST_LINEAR_VALUES = 4_000_000  # N times D. A fit holds several copies in float64.
_MOST_BOOSTED_VALUES = 10_000_000  # N times D times the outputs: about half a minute
_LEAST_ROWS_COUNTED = 2000  # With fewer rows, a tree takes hardly less time.


Predict = Callable[[str], PyTree]
"""Predicts for the part of this name."""


def scores(encoder: Encoder, head: Head, loaded: Loaded) -> dict[str, Any]:
    """Fits, calibrates and tests each baseline that applies. Returns their metrics, by name."""
    parts = {**loaded.parts, **({"pooled": loaded.pooled} if loaded.pooled else {})}
    features = encoder.linear_features({name: part.inputs for name, part in parts.items()}) or {}
    fits: dict[str, Callable[..., Any]] = {"linear": head.linear} if features else {}
    if encoder.SUITS_TREES and _can_boost(features["train"], head):
        fits["boosting"] = head.boosting

    def fitted(name: str, part: str) -> Predict | None:
        train = parts[part].as_rates()
        rows = _sample(features[part]) if name == "linear" else slice(None)
        weights = None if train.weights is None else train.weights[rows]
        predict = fits[name](features[part][rows], train.targets[rows], weights)
        return predict and (lambda held_out: predict(features[held_out]))

    found = {}
    for name in fits:
        # Beside any other work, OpenMP's threads would spend minutes waiting for each other.
        with (
            findings.optional(f"The {name} baseline"),
            threadpoolctl.threadpool_limits(1, "openmp"),
        ):
            if predict := fitted(name, "train"):
                # To be fair, the test is of a fit to all the rows that the model learnt from.
                is_refitted = "pooled" in parts and "test" in parts
                final = fitted(name, "pooled") if is_refitted else None
                found[name] = _metrics(head, loaded, predict, final or predict)
    return found | {"constant": of_constant(head, loaded)}


def of_constant(head: Head, loaded: Loaded) -> dict[str, float]:
    """The metrics of the best constant."""

    def fitted(examples: Examples) -> Predict:
        train = examples.as_rates()
        return lambda part: head.constant(train.targets, loaded.parts[part].targets, train.weights)

    return _metrics(head, loaded, fitted(loaded.parts["train"]), fitted(loaded.learnt_from))


def _sample(features: Any) -> np.ndarray | slice:
    """Picks the rows to keep of dense `features` [N, D] that are too many."""
    count, width = features.shape
    most = max(_MOST_LINEAR_VALUES // width, _LEAST_ROWS_COUNTED)
    if count <= most or not isinstance(features, np.ndarray):
        return slice(None)
    logger.info("The linear baseline is fitted to %s of the training rows.", f"{most:,}")
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def _can_boost(features: Any, head: Head) -> bool:
    rows, width = features.shape
    if max(rows, _LEAST_ROWS_COUNTED) * width * head.num_outputs <= _MOST_BOOSTED_VALUES:
        return True
    logger.info("The boosting baseline is left out, as it would take long on this table.")
    return False


def _metrics(head: Head, loaded: Loaded, validated: Predict, tested: Predict) -> dict[str, float]:
    part = loaded.parts["validation"]
    predicted = exposed(validated("validation"), part.exposure)
    metrics = head.validate(predicted, part.targets, part.weights)
    found = mean_metrics("validation", [metrics])
    if test := loaded.parts.get("test"):
        fitted = head.calibration(predicted, part.targets, clusters_of(part, loaded), part.weights)
        calibrated = head.calibrate(
            exposed(tested("test"), test.exposure), metrics | uncentred(fitted)
        )
        found |= mean_metrics("test", [head.score(calibrated, test.targets, test.weights)])
    return found
