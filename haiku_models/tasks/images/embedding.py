"""The task of learning to embed images, which need no labels.

Axes: B batch, N images, F features.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from haiku_models.data.examples import Examples
from haiku_models.data.images import thumbnails
from haiku_models.data.images.dataset import Images
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks.encoder import Model
from haiku_models.tasks.images import starting
from haiku_models.tasks.images.encoder import ImageEncoder
from haiku_models.tasks.models import Models
from haiku_models.tasks.supervised import Supervised
from haiku_models.training.selection import Checkpoint
from haiku_models.training.state import PyTree, Weights
from haiku_models.training.task import Exportable

_SEARCHED = 2000
_QUERIES = 8
_NEIGHBOURS = 7


class Embedding(Supervised):
    """Its classes are only a probe's, and "targets" are -1 for images with no label.

    The experiment defines `embed(weights, inputs)`, from normalised images to features [B, F], and
    `score(weights, images, labels)`, which returns metrics.
    """

    encoder: ImageEncoder
    required_hooks = ("forward", "loss")

    def __init__(self, experiment: Any) -> None:
        dataset = functools.partial(Images, needs_labels=False)
        # Without labels there is no probe.
        models = Models(
            "image", last_layer="probe", needs_last_layer=False, open_start=starting.with_own_model
        )
        super().__init__(experiment, dataset, ImageEncoder, models)

    def mapped(self, function: Model, weights: Weights, images: Iterable[np.ndarray]) -> PyTree:
        """Applies a function of weights and (pixels, each image's number) to N images."""
        chunks = [own for (own,) in self.encoder.map(function, [weights], images)]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *chunks)

    def validate(self, weights: Weights) -> Mapping[str, float]:
        labels = self.loaded.parts["validation"].targets
        return self.experiment.score(weights, self._validation_inputs, labels)

    def test(self, best: Checkpoint) -> Mapping[str, float]:
        part = self.loaded.parts.get("test")
        return {} if part is None else self._score(best, part)

    def test_on(
        self, best_checkpoints: Sequence[Checkpoint], path: str
    ) -> Sequence[Mapping[str, float]]:
        examples = self.dataset.labelled(path, self.target)
        return [self._score(best, examples) for best in best_checkpoints]

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        known = {name: part.targets[part.targets >= 0] for name, part in self.loaded.parts.items()}
        train = known.pop("train")
        scores = {
            f"{name}/accuracy": self.head.score(self.head.constant(train, own), own)["accuracy"]
            for name, own in known.items()
            if len(own) and len(train)
        }
        return {"constant": scores} if scores else {}

    def test_predictions(self, best_checkpoints: Sequence[Checkpoint]) -> None:
        return None

    def predicted_columns(
        self, best_checkpoints: Sequence[Checkpoint], encoded: Any
    ) -> Predictions:
        features = self.mapped(self._embed, self._best(best_checkpoints), encoded)
        return {f"prediction_{index}": own.tolist() for index, own in enumerate(features.T)}

    def exportable(self, best_checkpoints: Sequence[Checkpoint]) -> Exportable:
        self.experiment.require_stored_preprocessing()
        weights = self._best(best_checkpoints)
        example, about = self.encoder.export_inputs()
        return Exportable(lambda x: {"prediction": self._embed(weights, (x,))}, (example,), about)

    def illustrations(self, best_checkpoints: Sequence[Checkpoint]) -> Mapping[str, Any]:
        """Some held-out images, each with those whose embeddings point most nearly its way."""
        images = self.loaded.parts["validation"].inputs
        images = images[np.random.default_rng(0).permutation(len(images))[:_SEARCHED]]
        features = self.mapped(
            self._embed, self._best(best_checkpoints), self.encoder.encode(images)
        )
        features -= features.mean(axis=0)
        features /= np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)
        likeness = features[:_QUERIES] @ features.T
        np.fill_diagonal(likeness, np.inf)
        rows = np.argsort(-likeness, axis=1, kind="stable")[:, : 1 + _NEIGHBOURS]
        view = self.experiment.setup.view
        return {
            "neighbours": [[thumbnails.as_text(images.image(i, view)) for i in r] for r in rows]
        }

    def _best(self, best_checkpoints: Sequence[Checkpoint]) -> Weights:
        """Seeds' embeddings cannot be averaged, so they are of one."""
        return self.experiment.selection.best_seed(best_checkpoints).weights

    def _score(self, best: Checkpoint, examples: Examples) -> Mapping[str, float]:
        images = self.encoder.encode(examples.inputs)
        return self.experiment.score(best.weights, images, examples.targets)

    def _embed(self, weights: Weights, given: tuple[jax.Array, ...]) -> jax.Array:
        return self.experiment.embed(weights, self.experiment.normalised(given[0]))
