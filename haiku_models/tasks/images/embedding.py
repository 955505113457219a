"""The task of learning to embed images, which need no labels.

Axes: B batch, N images, F features.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from haiku_models.data.images import thumbnails
from haiku_models.data.images.dataset import Images
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks.exported_model import served_inputs
from haiku_models.tasks.images import models
from haiku_models.tasks.images.encoder import ImageEncoder
from haiku_models.tasks.models import Models
from haiku_models.tasks.supervised import Supervised
from haiku_models.training.evaluation import Function
from haiku_models.training.selection import Checkpoints
from haiku_models.training.servable import Servable, Serving
from haiku_models.training.state import PyTree, Weights
from haiku_models.training.task import Exportable, Runner

_SEARCHED = 2000
_QUERIES = 8
_NEIGHBOURS = 7


class Embedding(Supervised):
    """Classes serve only a linear probe, and "targets" are -1 for images with no label.

    The model's outputs have an "embedding" [B, F]. The runner has to define the scoring hooks.
    """

    encoder: ImageEncoder
    REQUIRED_HOOKS = ("forward", "loss", "validate", "test", "test_on")

    def __init__(self, runner: Runner) -> None:
        dataset = functools.partial(Images, needs_labels=False)
        # Without labels there is no probe.
        encoders = Models(
            "image", last_layer="probe", needs_last_layer=False, open_start=models.open_run
        )
        super().__init__(runner, dataset, ImageEncoder, encoders)

    def map_images(
        self, function: Function, weights: Weights, images: Iterable[np.ndarray]
    ) -> PyTree:
        """Applies a function of weights and (pixels, image indices) to N images."""
        chunks = self.encoder.map(self.runner.mapper, function, [weights], images)
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *(chunk[0] for chunk in chunks))

    def embed(self, weights: Weights, given: tuple[jax.Array, ...]) -> jax.Array:
        """Maps (pixels [B, H, W, C], ...) to features [B, F]."""
        return self.runner.outputs(weights, self.encoder.normalised(given[0]))["embedding"]

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        known = {name: part.targets[part.targets >= 0] for name, part in self.loaded.parts.items()}
        train = known.pop("train")
        scores = {
            f"{name}/accuracy": self.head.score(self.head.constant(train, y), y)["accuracy"]
            for name, y in known.items()
            if len(y) and len(train)
        }
        return {"constant": scores} if scores else {}

    def test_predictions(self, best_checkpoints: Checkpoints) -> None:
        return None

    def predicted_columns(
        self, best_checkpoints: Checkpoints, encoded: Any, exposure: Any = None
    ) -> Predictions:
        features = self.map_images(self.embed, self.best_weights(best_checkpoints), encoded)
        return {f"prediction_{index}": column.tolist() for index, column in enumerate(features.T)}

    def exportable(self, best_checkpoints: Checkpoints) -> Exportable:
        weights = self.best_weights(best_checkpoints)
        example, about = self.encoder.export_inputs()
        return Exportable(lambda x: {"prediction": self.embed(weights, (x,))}, (example,), about)

    def servable(self, best_checkpoints: Checkpoints, serving: Serving) -> Servable:
        weights = self.best_weights(best_checkpoints)
        inputs, trial_rows = served_inputs(self.encoder, serving)
        predicted = {"prediction": self.map_images(self.embed, weights, inputs.encoded)}
        return Servable(
            lambda given: {"prediction": self.embed(weights, inputs.joined(given))},
            *(inputs.ports, predicted, trial_rows),
        )

    def illustrations(self, best_checkpoints: Checkpoints) -> Mapping[str, Any]:
        """Some held-out images, each with its nearest neighbours by cosine similarity."""
        images = self.loaded.parts["validation"].inputs
        images = images[np.random.default_rng(0).permutation(len(images))[:_SEARCHED]]
        weights = self.best_weights(best_checkpoints)
        features = self.map_images(self.embed, weights, self.encoder.encode(images))
        features -= features.mean(axis=0)
        features /= np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)
        similarity = features[:_QUERIES] @ features.T
        np.fill_diagonal(similarity, np.inf)
        rows = np.argsort(-similarity, axis=1, kind="stable")[:, : 1 + _NEIGHBOURS]
        view = self.encoder.setup.view
        return {
            "neighbours": [[thumbnails.as_text(images.image(i, view)) for i in r] for r in rows]
        }
