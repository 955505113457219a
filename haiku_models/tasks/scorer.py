"""Running a model through an encoder and a head: predictions and metrics.

Axes: B batch, N examples.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from haiku_models.data.dataset import Loaded
from haiku_models.data.examples import Examples
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks import unseen_values
from haiku_models.tasks.encoder import Encoder
from haiku_models.tasks.heads import classification
from haiku_models.tasks.heads.classification import ClassSummary
from haiku_models.tasks.heads.head import Head, exposed, pool
from haiku_models.tasks.heads.regression import level_of
from haiku_models.training.evaluation import ExampleMapper, Function
from haiku_models.training.selection import Checkpoint, Checkpoints
from haiku_models.training.state import PyTree, Weights

Exposure = np.ndarray | None
"""[N], or None for an exposure of 1."""
_ENTROPY_BINS = 20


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
        return self._summarised((only for (only,) in self._chunks([weights], encoded)), truth)

    def unsummarised(self, weights: Weights, encoded: Any) -> PyTree:
        """As `uncalibrated`, with the probability of every class."""
        return _joined([only for (only,) in self._chunks([weights], encoded)])

    def distributions(
        self, best_checkpoints: Checkpoints, encoded: Any, exposure: Exposure = None
    ) -> PyTree:
        """As `predicted`, with nothing summarised."""
        pooled = self.as_if_seen(best_checkpoints, encoded, exposure)
        return _allowing_for_unseen(pooled, encoded, best_checkpoints)

    def as_if_seen(
        self, best_checkpoints: Checkpoints, encoded: Any, exposure: Exposure = None
    ) -> PyTree:
        """As `distributions`, but faster, as no interval is widened for an unseen value."""
        chunks = self._chunks([best.weights for best in best_checkpoints], encoded, exposure)
        return _joined([self._pooled(by_seed, best_checkpoints) for by_seed in chunks])

    def predicted(
        self,
        best_checkpoints: Checkpoints,
        encoded: Any,
        truth: Any = None,
        exposure: Exposure = None,
    ) -> PyTree:
        """Returns the mean of the seeds' calibrated predictions."""
        chunks = self._chunks([best.weights for best in best_checkpoints], encoded, exposure)
        pooled = (self._pooled(by_seed, best_checkpoints) for by_seed in chunks)
        return _allowing_for_unseen(self._summarised(pooled, truth), encoded, best_checkpoints)

    def score(self, best_checkpoints: Checkpoints, examples: Examples) -> dict[str, float]:
        """Returns the metrics on labelled examples."""
        predicted = self._predicted_for(best_checkpoints, examples)
        return self._head.score(predicted, examples.targets, examples.weights)

    def test(self, best: Checkpoint, loaded: Loaded) -> dict[str, float]:
        """Returns one seed's metrics on the test part, if there is one."""
        if "test" not in loaded.parts:
            return {}
        predicted, unseen = self.tested([best], loaded)
        part = loaded.parts["test"]
        metrics = self._head.score(predicted, part.targets, part.weights)
        return metrics | (predicted.against(unseen) if unseen else {})

    def tested(self, best_checkpoints: Checkpoints, loaded: Loaded) -> tuple[PyTree, PyTree]:
        """Predicts for the test part and for unseen classes.

        Cached: the metrics and the predictions file both need them.
        """
        if self._tested is None or [*map(id, self._tested[0])] != [*map(id, best_checkpoints)]:
            predicted = self._predicted_for(best_checkpoints, loaded.parts["test"])
            unseen = None
            if loaded.unseen:
                encoded = self._encoder.encode(loaded.unseen.inputs)
                unseen = self.predicted(best_checkpoints, encoded)
            self._tested = list(best_checkpoints), predicted, unseen
        return self._tested[1:]

    def test_columns(self, predicted: Predictions, part: Examples) -> Predictions:
        """Returns the columns of test_predictions.csv, given the `predicted` ones."""
        given = {"weight": part.weights, "exposure": part.exposure}
        weighting = {name: array.tolist() for name, array in given.items() if array is not None}
        return {"id": part.ids, **predicted, **self._head.truth_columns(part.targets), **weighting}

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

    def blank(self, best: Checkpoint) -> PyTree:
        """Returns one prediction, from outputs of 0. It shows which columns a prediction has."""
        outputs: Any = np.zeros((1, self._head.num_outputs), np.float32)
        predicted = jax.tree.map(np.asarray, self._head.distribution(outputs))
        return self._head.summarise(self._head.calibrate(predicted, best.metrics), None)

    def traced(self, best_checkpoints: Checkpoints, batch: PyTree, exposure: Any) -> PyTree:
        """As `distributions`, in JAX, for an encoded `batch`."""
        by_seed = [self._model(best.weights, batch) for best in best_checkpoints]
        pooled = self._pooled(exposed(by_seed, exposure), best_checkpoints)
        return _allowing_for_unseen(pooled, batch, best_checkpoints)

    def _pooled(self, by_seed: Sequence[PyTree], best_checkpoints: Checkpoints) -> PyTree:
        fitted = [{**best.metrics, **(best.calibration or {})} for best in best_checkpoints]
        return pool(list(map(self._head.calibrate, by_seed, fitted)))

    def _predicted_for(self, best_checkpoints: Checkpoints, examples: Examples) -> PyTree:
        encoded = self._encoder.encode(examples.inputs)
        return self.predicted(best_checkpoints, encoded, examples.targets, examples.exposure)

    def _chunks(
        self, seeds: Sequence[Weights], encoded: Any, exposure: Exposure = None
    ) -> Iterator[list[PyTree]]:
        done = 0
        for by_seed in self._encoder.map(self._mapper, self._model, seeds, encoded):
            rows = slice(done, done + len(jax.tree.leaves(by_seed)[0]))
            widened = jax.tree.map(lambda array: array.astype(np.float64), by_seed)
            yield exposed(widened, None if exposure is None else exposure[rows])
            done = rows.stop

    def _summarised(self, chunks: Iterable[PyTree], truth: np.ndarray | None) -> PyTree:
        summaries = []
        done = 0
        for chunk in chunks:
            rows = slice(done, done + len(jax.tree.leaves(chunk)[0]))
            summaries.append(self._head.summarise(chunk, None if truth is None else truth[rows]))
            done = rows.stop
        return _joined(summaries)


def _allowing_for_unseen(predicted: PyTree, encoded: Any, best_checkpoints: Checkpoints) -> PyTree:
    """Widens a regression's intervals for the rows with a value that training never saw."""
    fitted = [best.calibration or {} for best in best_checkpoints]
    if not all(unseen_values.KEY in calibration for calibration in fitted):
        return predicted
    variance = pool(
        [unseen_values.added_variance(each[unseen_values.KEY], encoded) for each in fitted]
    )
    if isinstance(variance, np.ndarray) and not variance.any():
        return predicted
    return predicted.widened(variance, level_of(best_checkpoints))


def _joined(chunks: Sequence[PyTree]) -> PyTree:
    return chunks[0] if len(chunks) == 1 else jax.tree.map(lambda *x: np.concatenate(x), *chunks)
