"""Running a model through an encoder and a head: predictions and metrics.

Axes: B batch, N examples, D encoded inputs.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from haiku_models.data.dataset import Loaded
from haiku_models.data.examples import Examples
from haiku_models.tasks import unseen_values
from haiku_models.tasks.encoder import Encoder
from haiku_models.tasks.heads import classification
from haiku_models.tasks.heads.classification import ClassSummary
from haiku_models.tasks.heads.head import Head, pool
from haiku_models.tasks.heads.intervals import USUAL_LEVEL
from haiku_models.tasks.heads.regression import LEVEL
from haiku_models.training.evaluation import ExampleMapper, Function
from haiku_models.training.selection import Checkpoint, Checkpoints
from haiku_models.training.state import PyTree, Weights

_ENTROPY_BINS = 20

# Permutation importances.
MOST_COLUMNS = 200
_MOST_ROWS = 1024
_LEAST_ROWS = 256  # Fewer rows are shuffled several times.
_MOST_SHUFFLES = 5


class Scorer:
    """Scores any encoder's inputs with any head.

    Args:
      encoder: feeds the model.
      head: reads the model's results.
      mapper: runs the model on the devices.
      model: maps weights and an encoded batch [B, ...] to the head's distribution.
    """

    def __init__(
        self, encoder: Encoder, head: Head, mapper: ExampleMapper, model: Function
    ) -> None:
        self._mapper = mapper
        self._encoder = encoder
        self._head = head
        self._model = model
        self._tested: tuple[Sequence[Checkpoint], PyTree, PyTree] | None = None

    def uncalibrated(self, weights: Weights, encoded: Any, truth: Any = None) -> PyTree:
        """Returns one seed's predictions, for the head to fit its calibration to."""
        return self._summarised([weights], encoded, truth, lambda by_seed: by_seed[0])

    def distributions(self, best_checkpoints: Checkpoints, encoded: Any) -> PyTree:
        """As `predicted`, with nothing summarised."""
        chunks = self._chunks([best.weights for best in best_checkpoints], encoded)
        pooled = _joined([self._pooled(by_seed, best_checkpoints) for by_seed in chunks])
        return _allowing_for_unseen(pooled, encoded, best_checkpoints)

    def predicted(self, best_checkpoints: Checkpoints, encoded: Any, truth: Any = None) -> PyTree:
        """Returns the mean of the seeds' calibrated predictions."""
        seeds = [best.weights for best in best_checkpoints]
        pooled = self._summarised(
            seeds, encoded, truth, lambda by_seed: self._pooled(by_seed, best_checkpoints)
        )
        return _allowing_for_unseen(pooled, encoded, best_checkpoints)

    def score(self, best: Checkpoint, examples: Examples) -> dict[str, float]:
        """Returns one seed's metrics on labelled examples."""
        encoded = self._encoder.encode(examples.inputs)
        return self._head.score(self.predicted([best], encoded, examples.targets), examples.targets)

    def test(self, best: Checkpoint, loaded: Loaded) -> dict[str, float]:
        """Returns one seed's metrics on the test part, if there is one."""
        if "test" not in loaded.parts:
            return {}
        predicted, unseen = self.tested([best], loaded)
        metrics = self._head.score(predicted, loaded.parts["test"].targets)
        return metrics | (predicted.against(unseen) if unseen else {})

    def tested(self, best_checkpoints: Checkpoints, loaded: Loaded) -> tuple[PyTree, PyTree]:
        """Predicts for the test part and for unseen classes.

        Cached: the metrics and the predictions file both need them.
        """
        if self._tested is None or _ids(self._tested[0]) != _ids(best_checkpoints):
            part = loaded.parts["test"]
            encode = self._encoder.encode
            predicted = self.predicted(best_checkpoints, encode(part.inputs), part.targets)
            unseen = None
            if loaded.unseen:
                unseen = self.predicted(best_checkpoints, encode(loaded.unseen.inputs))
            self._tested = list(best_checkpoints), predicted, unseen
        return self._tested[1:]

    def importances(self, best_checkpoints: Checkpoints, part: Examples) -> dict[str, float]:
        """Returns how much the `loss` on a part rises when each input column is shuffled."""
        columns = self._encoder.inputs_by_column()
        if not 0 < len(columns) <= MOST_COLUMNS:
            return {}

        def loss(encoded: np.ndarray, truth: np.ndarray) -> float:
            return self._head.score(self.predicted(best_checkpoints, encoded, truth), truth)["loss"]

        encoded = self._encoder.encode(part.inputs)
        return permutation_importances(loss, encoded, part.targets, columns)

    def illustrations(self, loaded: Loaded) -> dict[str, Any] | None:
        """Shows a classifier's worst mistakes. Uses no device, as only one host calls this."""
        if self._tested is None or not isinstance(self._tested[1], ClassSummary):
            return None
        _, predicted, unseen = self._tested
        part = loaded.parts["test"]
        worst = classification.worst_mistakes(predicted.choice, predicted.confidence, part.targets)
        shown = self._encoder.illustrate(part, worst)
        if unseen:
            edges = np.linspace(0, np.log(self._head.num_outputs) + 1e-6, _ENTROPY_BINS + 1)
            groups = {"its own classes": predicted, "unseen classes": unseen}
            counts = {k: np.histogram(v.entropy, edges)[0].tolist() for k, v in groups.items()}
            shown["entropies"] = {"edges": edges.tolist(), "counts": counts}
        return shown or None

    def exported(self, best_checkpoints: Checkpoints, batch: PyTree) -> dict[str, jax.Array]:
        """As `Head.exported`, from an encoded batch [B, ...] on the device."""
        by_seed = [self._model(best.weights, batch) for best in best_checkpoints]
        pooled = self._pooled(by_seed, best_checkpoints)
        return self._head.exported(_allowing_for_unseen(pooled, batch, best_checkpoints))

    def _pooled(self, by_seed: Sequence[PyTree], best_checkpoints: Checkpoints) -> PyTree:
        fitted = [{**best.metrics, **(best.calibration or {})} for best in best_checkpoints]
        return pool(list(map(self._head.calibrate, by_seed, fitted)))

    def _chunks(self, seeds: Sequence[Weights], encoded: Any) -> Iterator[list[PyTree]]:
        for by_seed in self._encoder.map(self._mapper, self._model, seeds, encoded):
            yield jax.tree.map(lambda array: array.astype(np.float64), by_seed)

    def _summarised(
        self,
        seeds: Sequence[Weights],
        encoded: Any,
        truth: np.ndarray | None,
        combine: Callable[[Sequence[PyTree]], PyTree],
    ) -> PyTree:
        chunks = []
        done = 0
        for by_seed in self._chunks(seeds, encoded):
            combined = combine(by_seed)
            count = len(jax.tree.leaves(combined)[0])
            chunk_truth = None if truth is None else truth[done : done + count]
            chunks.append(self._head.summarise(combined, chunk_truth))
            done += count
        return _joined(chunks)


def _allowing_for_unseen(predicted: PyTree, encoded: Any, best_checkpoints: Checkpoints) -> PyTree:
    """Widens a regression's intervals for the rows with a value that training never saw."""
    fitted = [best.calibration or {} for best in best_checkpoints]
    if not all(unseen_values.KEY in calibration for calibration in fitted):
        return predicted
    variance = pool(
        [unseen_values.added_variance(each[unseen_values.KEY], encoded) for each in fitted]
    )
    return predicted.widened(variance, fitted[0].get(LEVEL, USUAL_LEVEL))


def _ids(checkpoints: Checkpoints) -> list[int]:
    return [id(checkpoint) for checkpoint in checkpoints]


def _joined(chunks: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *chunks)


def permutation_importances(
    loss: Callable[[np.ndarray, np.ndarray], float],
    inputs: np.ndarray,
    truth: np.ndarray,
    columns: Mapping[str, Sequence[int]],
) -> dict[str, float]:
    """Returns the rise in `loss` when each column is shuffled (Breiman 2001), the largest first.

    Args:
      loss: maps inputs and their targets to a loss.
      inputs: [N, D].
      truth: [N, ...].
      columns: by name, the indices of the inputs that a column makes. They are shuffled together.
    """
    generator = np.random.default_rng(0)
    rows = generator.permutation(len(inputs))[:_MOST_ROWS]
    inputs = inputs[rows]
    truth = truth[rows]
    shuffles = min(math.ceil(_LEAST_ROWS / len(rows)), _MOST_SHUFFLES)

    def shuffled_loss(places: Sequence[int], shift: int) -> float:
        changed = inputs.copy()
        changed[:, places] = np.roll(inputs[:, places], shift, axis=0)  # The rows are shuffled.
        return loss(changed, truth)

    usual = loss(inputs, truth)
    rises = {
        name: float(np.mean([shuffled_loss(places, 1 + k) for k in range(shuffles)]) - usual)
        for name, places in columns.items()
    }
    return dict(sorted(rises.items(), key=lambda pair: -pair[1]))
