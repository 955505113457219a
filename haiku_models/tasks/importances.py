"""Permutation importances (Breiman 2001): how much worse a model gets without a column.

Axes: N examples, D encoded inputs.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

MOST_COLUMNS = 200
_MOST_ROWS = 1024
_LEAST_ROWS = 256  # Fewer are shuffled several times,
_MOST_SHUFFLES = 5  # but no more often than this.


def by_shuffling(
    loss: Callable[[np.ndarray, np.ndarray], float],
    inputs: np.ndarray,
    truth: np.ndarray,
    columns: Mapping[str, Sequence[int]],
) -> dict[str, float]:
    """Returns the rise in `loss` when each column is shuffled among the rows, the largest first.

    Args:
      loss: of some inputs, given their targets.
      inputs: [N, D].
      truth: [N, ...].
      columns: by name, which of the D inputs are made from it. Those move together.
    """
    generator = np.random.default_rng(0)
    rows = generator.permutation(len(inputs))[:_MOST_ROWS]
    inputs = inputs[rows]
    truth = truth[rows]
    shuffles = min(-(-_LEAST_ROWS // len(rows)), _MOST_SHUFFLES)

    def shuffled_loss(places: Sequence[int], shift: int) -> float:
        changed = inputs.copy()
        changed[:, places] = np.roll(inputs[:, places], shift, axis=0)  # The order is random.
        return loss(changed, truth)

    usual = loss(inputs, truth)
    rises = {
        name: float(np.mean([shuffled_loss(places, 1 + k) for k in range(shuffles)]) - usual)
        for name, places in columns.items()
    }
    return dict(sorted(rises.items(), key=lambda pair: -pair[1]))
