"""An experiment that learns to embed images, which need no labels: its data and its `predict`.

Axes: B batch, N images, H height, W width, C channels, F features.
"""

import abc
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from haiku_models.data.images import dataset, thumbnails
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks.images import scoring, setup
from haiku_models.tasks.images.pixels import PixelExperiment
from haiku_models.training.definition import Exportable
from haiku_models.training.selection import Best
from haiku_models.training.state import Weights

_SEARCHED, _QUERIES, _NEIGHBOURS = 2000, 8, 7


class EmbeddingExperiment(PixelExperiment):
    """A `PixelExperiment` whose "targets" are -1 for images with no label."""

    @abc.abstractmethod
    def embed(self, weights: Weights, inputs: jax.Array) -> jax.Array:
        """Maps `normalised` images [B, H, W, C] to features [B, F]."""

    @functools.cached_property
    def dataset(self) -> dataset.ImageDataset:
        return dataset.load(self.spec, needs_labels=False)

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        known = {name: part.labels[part.labels >= 0] for name, part in self.dataset.parts.items()}
        train, count = known.pop("train"), len(self.setup.classes)
        scores = {
            f"{name}/accuracy": scoring.constant(train, labels, count)["accuracy"]
            for name, labels in known.items()
            if len(labels) and len(train)
        }
        return {"constant": scores} if scores else {}

    def predict(self, bests: Sequence[Best], path: str, keep: Sequence[str]) -> Predictions:
        """Seeds' embeddings cannot be averaged, so these are of one."""

        def columns(images: Iterable[np.ndarray]) -> dict[str, Any]:
            features = self._features(self.selection.best_seed(bests).weights, images)
            return {f"prediction_{index}": own.tolist() for index, own in enumerate(features.T)}

        self.require_stored_preprocessing()
        return self.answer(path, keep, columns)

    def exportable(self, bests: Sequence[Best]) -> Exportable:
        self.require_stored_preprocessing()
        weights = self.selection.best_seed(bests).weights
        return Exportable(
            lambda pixels: {"prediction": self._embed(weights, (pixels,))},
            (PixelExperiment.example_inputs(self),),
            {"pixels": setup.HOW_TO_GIVE_PIXELS},
        )

    def illustrations(self, bests: Sequence[Best]) -> Mapping[str, Any]:
        """Some held-out images, each with those whose embeddings point most nearly its way."""
        part, view = self.dataset.parts["validation"], self.setup.view
        part = part.take(np.random.default_rng(0).permutation(len(part))[:_SEARCHED])
        weights = self.selection.best_seed(bests).weights
        features = self._features(weights, part.images(view, self.spec.threads))
        features -= features.mean(axis=0)
        features /= np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)
        likeness = features[:_QUERIES] @ features.T
        np.fill_diagonal(likeness, np.inf)
        rows = np.argsort(-likeness, axis=1, kind="stable")[:, : 1 + _NEIGHBOURS]
        return {"neighbours": [[thumbnails.as_text(part.image(i, view)) for i in r] for r in rows]}

    def _embed(self, weights: Weights, given: tuple[jax.Array, ...]) -> jax.Array:
        return self.embed(weights, self.normalised(given[0]))

    def _features(self, weights: Weights, images: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate([own for _, (own,) in self.in_chunks(self._embed, [weights], images)])
