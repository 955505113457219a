"""A model's outputs as predictions of T targets, any of whose labels may be missing.

Axes: G graphs, T targets, O outputs: one for each number, and one for each class of each column.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import special

from haiku_models.data.tables.targets import ClassTarget, Target
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks.regression import Gaussians
from haiku_models.tasks.targets import task_of
from haiku_models.training.gradient import Loss

LOSSES = {
    "mae": jnp.abs,
    "mse": jnp.square,
    "huber": optax.huber_loss,
}

Predicted = list[Any]
"""For each target, `Gaussians` or probabilities."""


class Heads:
    """The loss, the metrics and the output columns. Each target is scored where it has labels."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self._targets = targets
        self.classifies = isinstance(targets[0], ClassTarget)
        self._tasks = [task_of(target) for target in targets]
        self._suffixes = [f"_{t.names[0]}" for t in targets] if len(targets) > 1 else [""]
        self._ends = np.cumsum([len(getattr(t, "classes", "1")) for t in targets]).tolist()
        self.num_outputs = self._ends[-1]

    def encode(self, truth: np.ndarray) -> np.ndarray:
        """Maps targets [G, T] to the model's scale."""
        return np.hstack([t.encode(truth[:, [index]]) for index, t in enumerate(self._targets)])

    def loss(self, outputs: jax.Array, targets: jax.Array, weights: jax.Array, name: str) -> Loss:
        """Compares outputs [G, O] with encoded targets [G, T]; numbers by `LOSSES[name]`."""
        if not self.classifies:
            return Loss(LOSSES[name](outputs - targets), weights)
        each = map(
            optax.softmax_cross_entropy_with_integer_labels,
            jnp.split(outputs, self._ends[:-1], axis=1),
            targets.astype(jnp.int32).T,
        )
        return Loss(jnp.stack(list(each), axis=1), weights)

    def predicted(self, outputs: np.ndarray) -> Predicted:
        """Reads outputs [G, O]. A number's variance is 1 until it is calibrated."""
        parts = np.split(outputs.astype(np.float64), self._ends[:-1], axis=1)
        if self.classifies:
            return [special.softmax(logits, axis=1) for logits in parts]
        return [Gaussians(mean, np.ones_like(mean)) for mean in parts]

    def constant(self, train: np.ndarray, count: int) -> Predicted:
        """Predicts the mean or the class shares of the training targets for `count` graphs."""
        if not self.classifies:
            return self.predicted(np.zeros((count, self.num_outputs)))
        sizes = np.diff(self._ends, prepend=0)
        tallies = (
            np.bincount(x[x >= 0].astype(int), None, n) for x, n in zip(train.T, sizes, strict=True)
        )
        return [np.tile(tally / tally.sum(), (count, 1)) for tally in tallies]

    def metrics(
        self, predicted: Predicted, truth: np.ndarray, *, validates: bool
    ) -> dict[str, float]:
        """Returns the means over targets, and each one's own. Validating fits the intervals."""
        each = {}
        for task, suffix, guess, column in zip(
            self._tasks, self._suffixes, predicted, truth.T, strict=True
        ):
            if (known := ~np.isnan(column)).any():
                labels = column[known].astype(int) if self.classifies else column[known, None]
                guess = jax.tree.map(lambda array, known=known: array[known], guess)
                each[suffix] = (task.validate if validates else task.score)(guess, labels)
        names = dict.fromkeys(name for metrics in each.values() for name in metrics)
        means = {name: _mean([m[name] for m in each.values() if name in m], name) for name in names}
        own = {
            name + suffix: value
            for suffix, metrics in each.items()
            for name, value in metrics.items()
            if name != "loss"
        }
        return means | own | {"count": len(truth)}

    def calibrate(self, predicted: Predicted, validation: Mapping[str, float]) -> Predicted:
        """Sizes the intervals. A target that validation has no label of takes the others' mean."""
        usual = validation.get("interval_scale")
        return [
            task.calibrate(guess, {"interval_scale": validation.get(f"interval_scale{s}", usual)})
            for task, s, guess in zip(self._tasks, self._suffixes, predicted, strict=True)
        ]

    def pool(self, seeds: Sequence[Predicted]) -> Predicted:
        """Averages the seeds' predictions."""
        return [task.pool(guesses) for task, *guesses in zip(self._tasks, *seeds, strict=True)]

    def columns(self, predicted: Predicted) -> Predictions:
        """Returns the output columns. Of two classes, the second's probability is `positive`."""
        found: dict[str, Any] = {}
        for task, suffix, guess in zip(self._tasks, self._suffixes, predicted, strict=True):
            found |= {name + suffix: column for name, column in task.columns(guess).items()}
            if self.classifies and guess.shape[1] == 2:
                found[f"positive{suffix}"] = guess[:, 1].tolist()
        return found

    def truth_columns(self, truth: np.ndarray) -> Predictions:
        """Returns the true values as output columns."""
        found = {}
        for task, suffix, column in zip(self._tasks, self._suffixes, truth.T, strict=True):
            values = (
                np.nan_to_num(column, nan=-1).astype(int) if self.classifies else column[:, None]
            )
            found[f"target{suffix}"] = task.truth_columns(values)["target"]
        return found


def _mean(values: Sequence[float], name: str) -> float:
    if name == "roc_auc":  # It is not defined for a target whose labels here are all alike.
        values = [value for value in values if not np.isnan(value)] or values
    return float(np.sqrt(np.mean(np.square(values))) if name == "rmse" else np.mean(values))
