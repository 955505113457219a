"""Choosing the held-out rows to which a regression's intervals are fitted.

A few validation rows say little of the errors, and they have picked the weights besides. So the
run is repeated without some training rows, until enough rows have been held out.

Axes: N training examples.
"""

from collections.abc import Mapping

import numpy as np

from haiku_models.data.examples import Examples

_ENOUGH_UNITS = 50
_FOLDS = 5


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
