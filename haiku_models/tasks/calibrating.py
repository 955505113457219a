"""Fitting a regression's intervals to held-out rows.

A few validation rows say little of the errors, and they have picked the weights besides. So the
run is repeated without some training rows, until enough rows have been held out.

Axes: N training examples.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from haiku_models.data.examples import Examples
from haiku_models.data.tables.targets import AnyTarget
from haiku_models.tasks import unseen_values
from haiku_models.tasks.encoder import Encoder
from haiku_models.tasks.heads.head import Head
from haiku_models.tasks.scorer import Scorer
from haiku_models.training.state import Weights
from haiku_models.training.task import Refit

_ENOUGH_UNITS = 50
_FOLDS = 5


class Calibrator(NamedTuple):
    """A task's parts, and the validation part's inputs as the `encoder` has encoded them."""

    scorer: Scorer
    encoder: Encoder
    head: Head
    target: AnyTarget
    parts: Mapping[str, Examples]
    validation_inputs: Any

    def fit(self, weights: Weights, refits: Sequence[Refit]) -> dict[str, Any]:
        """Returns the head's calibration, with the variance that unseen values add."""
        train = self.parts["train"]
        truth = self.parts["validation"].targets
        clusters = validation_clusters(self.parts)
        predicted = self.scorer.uncalibrated(weights, self.validation_inputs, truth)
        held_out = [(predicted, truth, clusters)]
        for mask, refitted in refits:
            part = train.take(mask)
            predicted = self.scorer.uncalibrated(refitted, self.encoder.encode(part.inputs))
            held_out.append((predicted, part.targets, part.unit_of_each.clusters()))
        fitted = self.head.calibration(*jax.tree.map(lambda *x: np.concatenate(x), *held_out))
        blanks = self.encoder.blanks()
        if fitted and clusters is not None and blanks:
            fitted[unseen_values.KEY] = unseen_values.measure(
                blanks,
                (train.inputs, self.target.encode(train.targets)),
                self.validation_inputs,
                lambda inputs: self.scorer.uncalibrated(weights, inputs).mean,
            )
        return fitted


def folds_to_refit(parts: Mapping[str, Examples]) -> list[np.ndarray]:
    """Returns a mask [N] of the training rows to hold out, for each further run that is needed."""
    units = parts["train"].unit_of_each
    if units.times is not None or units.by_position:  # A fold would be predicted from its future.
        return []
    count = len(np.unique(parts["validation"].unit_of_each.keys))
    masks: list[np.ndarray] = []
    folds = units.folds(_FOLDS)
    for fold in np.unique(folds):
        if count >= _ENOUGH_UNITS or (folds == fold).all():
            break
        masks.append(folds == fold)
        count += len(np.unique(units.keys[masks[-1]]))
    return masks


def validation_clusters(parts: Mapping[str, Examples]) -> np.ndarray | None:
    """Labels the validation rows that belong together. A split by position does not tell."""
    if parts["train"].unit_of_each.by_position:
        return None
    return parts["validation"].unit_of_each.clusters().astype(np.uint64)
