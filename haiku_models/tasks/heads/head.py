"""The interface of a head, and the choice of one for a target.

Axes: B batch, E members of an ensemble, O outputs, N examples, D features.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from haiku_models.data.tables.targets import AnyTarget, ClassTarget, SeparateTargets
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks.heads.classification import Classification
from haiku_models.tasks.heads.losses import RegressionLoss
from haiku_models.tasks.heads.regression import Regression
from haiku_models.tasks.heads.separate import Separate
from haiku_models.tasks.heads.weighted import RowWeights
from haiku_models.training.objective import Loss
from haiku_models.training.state import PyTree


class Head(Protocol):
    """What a model's outputs mean. `predicted` is a result of `distribution`, a row an example.

    Outputs are [B, O], or [B, E, O] from an ensemble, whose members' mixture is the prediction.
    """

    num_outputs: int

    def data_info(self) -> dict[str, int]:
        """Returns what a model has to know to give the right outputs."""

    def output_directions(self) -> Sequence[int]:
        """Returns [O]: 1 for an output that raises the prediction, -1 lowers it, 0 does neither."""

    def about(self, level: float = ...) -> dict[str, Any]:
        """Returns JSON that says what exported results mean, with intervals at `level`."""

    # On the device.

    def loss(self, outputs: jax.Array, batch: PyTree) -> jax.Array | Loss:
        """Compares outputs with the batch's "targets", on the model's scale."""

    def distribution(self, outputs: jax.Array) -> PyTree:
        """Reads outputs as a predictive distribution."""

    def exported(self, predicted: PyTree) -> dict[str, jax.Array]:
        """Returns an exported program's results."""

    def served(self, predicted: PyTree) -> dict[str, jax.Array]:
        """Returns `columns` in JAX, for an ONNX file. A class is its index among the `labels`."""

    def labels(self) -> dict[str, np.ndarray]:
        """Returns the classes, by the name of each of the `served` arrays that holds indices."""

    # On the device or the host.

    def calibrate(self, predicted: PyTree, validation: Mapping[str, Any]) -> PyTree:
        """Applies what `validate` fitted, and what `calibration` fitted if it is present."""

    # On the host.

    def summarise(self, predicted: PyTree, truth: np.ndarray | None) -> PyTree:
        """Keeps only what the methods below need, so that a large set fits in memory."""

    def validate(
        self, predicted: PyTree, truth: np.ndarray, weights: RowWeights = None
    ) -> dict[str, float]:
        """Returns the metrics, and whatever is fitted to the validation data."""

    def calibration(
        self,
        predicted: PyTree,
        truth: np.ndarray,
        clusters: np.ndarray | None = None,
        weights: RowWeights = None,
    ) -> dict[str, Any]:
        """Returns, as JSON, what is fitted to held-out rows only when a run ends.

        `clusters` [N] labels the rows that belong together, if the split has told.
        """

    def score(
        self, predicted: PyTree, truth: np.ndarray, weights: RowWeights = None
    ) -> dict[str, float]:
        """Returns the metrics of calibrated predictions."""

    def columns(self, predicted: PyTree) -> Predictions:
        """Returns `predict`'s columns."""

    def truth_columns(self, truth: np.ndarray) -> Predictions:
        """Returns the true values as output columns."""

    def constant(self, train: np.ndarray, truth: np.ndarray, weights: RowWeights = None) -> PyTree:
        """Predicts, for each row of `truth`, the best constant for the `train` targets."""

    def linear(
        self, features: Any, train: np.ndarray, weights: RowWeights = None
    ) -> Callable[[Any], PyTree] | None:
        """Fits a linear model to the training `features` [N, D], if the head supports one."""

    def boosting(
        self, features: np.ndarray, train: np.ndarray, weights: RowWeights = None
    ) -> Callable[[Any], PyTree] | None:
        """Fits scikit-learn's gradient boosting, with its defaults."""


def for_target(target: AnyTarget, loss: RegressionLoss) -> Head:
    """Returns the head that predicts `target`. Only regression uses the `loss`."""
    if isinstance(target, SeparateTargets):
        return Separate(target, loss)
    if isinstance(target, ClassTarget):
        return Classification(target)
    return Regression(target, loss)


def exposed(predicted: PyTree, exposure: Any) -> PyTree:
    """Scales a log link's means and variances [N, T] from an exposure of 1 to `exposure` [N]."""
    if exposure is None:
        return predicted
    return jax.tree.map(lambda array: array * exposure[:, None], predicted)


def pool(seeds: Sequence[PyTree]) -> PyTree:
    """Averages the seeds' calibrated predictions."""
    if len(seeds) == 1:
        return seeds[0]
    return jax.tree.map(lambda *arrays: sum(arrays[1:], arrays[0]) / len(arrays), *seeds)
