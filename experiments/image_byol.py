"""BYOL (Grill et al. 2020): from one view of an image, predict a slow copy's projection of another.

Axes: B batch, N images, S a view's side, C channels, P the projection's size, K classes.
"""

import functools
import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

from haiku_models import findings, platform
from haiku_models.errors import UsageError, require
from haiku_models.nets import byol, registry
from haiku_models.tasks.images.embedding import Embedding
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.selection import Checkpoint, Checkpoints
from haiku_models.training.state import AXIS, Context, Metrics, PyTree, Weights
from haiku_models.training.two_views import Views

logger = findings.logger(__name__)

_VIEWS_STREAM = 0xB701
_COLLAPSED_SPREAD = 0.05
_SAMPLED_IMAGES = 500


class Byol(GradientExperiment):
    """The target network is a moving average of the online network, and gets no gradient.

    If images have labels, a linear probe learns them from the embedding, behind a stop_gradient.
    """

    VALIDATIONS_PER_RUN = 10
    task: Embedding

    def make_task(self) -> Embedding:
        return Embedding(self)

    def check_config(self) -> None:
        super().check_config()
        _ = self._views  # Building them checks the `views` keys.
        decay = self.config.target_decay
        require(0 <= decay <= 1, "target_decay", "0 to 1", decay)

    def default_steps(self) -> int:
        """20 epochs, within limits."""
        return self.steps_of_epochs(20, 500, 100_000)

    def weight_shapes(self) -> Weights:
        try:
            shapes = super().weight_shapes()
            with self.precision.scope():
                jax.eval_shape(self.outputs, shapes, super().example_inputs())
        except UsageError:
            raise
        except (TypeError, ValueError) as error:
            raise UsageError(
                "model.name: expected a network that gives features where num_outputs is None, for "
                f"views and for whole images alike, as a ResNet does by pooling. Got: {error}"
            ) from error
        return shapes

    def hyperparameters(self) -> dict[str, float]:
        return super().hyperparameters() | {"target_decay": self.config.target_decay}

    def example_inputs(self) -> np.ndarray:
        view = self.task.encoder.setup.view
        side = self._views.size or min(view.shape[:2])
        return np.zeros((2, 2, side, side, view.channels), np.float32)

    def augment(self, batch: PyTree, ctx: Context) -> PyTree:
        key = jax.random.fold_in(ctx.key, _VIEWS_STREAM)
        return batch | {"inputs": self._two_views(key, ctx.rows, batch["inputs"])}

    def forward(self, inputs: jax.Array, is_training: bool) -> PyTree:
        """Takes two views [B, 2, S, S, C], which pass through separately, or plain images."""
        online = self._network(is_target=False)
        outputs = {}
        if inputs.ndim == 4:
            embedding = online(inputs, is_training).embedding
        else:
            target = self._network(is_target=True)
            views = inputs.swapaxes(0, 1)
            by_online = [online(view, is_training) for view in views]
            by_target = [target(view, is_training) for view in views]
            embedding = by_online[0].embedding
            outputs["predictions"] = jnp.stack([jnp.asarray(x.prediction) for x in by_online], 1)
            outputs["targets"] = jnp.stack([x.projection for x in by_target], 1)  # [B, 2, P]
        count = len(self.task.encoder.setup.classes)
        if count:
            outputs["logits"] = hk.Linear(count, name="probe")(jax.lax.stop_gradient(embedding))
        return outputs | {"embedding": embedding}

    def loss(self, outputs: PyTree, batch: PyTree) -> jax.Array:
        loss = byol.loss(outputs["predictions"], outputs["targets"])
        if "logits" not in outputs:
            return loss
        labels = jax.nn.one_hot(batch["targets"], outputs["logits"].shape[-1])  # 0 for no label
        return loss + optax.softmax_cross_entropy(outputs["logits"], labels)

    def measures(self, outputs: PyTree, batch: PyTree) -> Metrics:
        directions = byol.unit(outputs["targets"][:, 0])
        mean = jax.lax.pmean(directions.mean(axis=0, keepdims=True), AXIS)
        variance = jax.lax.pmean(((directions - mean) ** 2).mean(axis=0), AXIS)
        loss = byol.loss(outputs["predictions"], outputs["targets"]).mean()
        return {"bootstrap_loss": loss, "spread": _spread(variance)}

    def descends(self, module: str) -> bool:
        return not module.startswith("target/")

    def after_descent(self, weights: Weights, ctx: Context) -> Weights:
        decay = byol.target_decay(ctx.hyper["target_decay"], ctx.step, ctx.hyper["decay_steps"])
        target = {k: v for k, v in weights.params.items() if not self.descends(k)}
        online = {name: weights.params[name.replace("target", "online", 1)] for name in target}
        moved = optax.incremental_update(online, target, 1 - decay)
        return weights._replace(params=weights.params | moved)

    def validate(self, weights: Weights) -> Mapping[str, float]:
        labels = self.task.loaded.parts["validation"].targets
        return self._score(weights, self.task.validator.inputs, labels)

    def test(self, best: Checkpoint) -> Mapping[str, float]:
        if best.metrics["spread"] < _COLLAPSED_SPREAD and best.metrics["count"] > 1:
            logger.warning(
                "The projections have collapsed to a point, so the low loss means nothing. Lower "
                "optimizer.learning_rate, or raise target_decay."
            )
        part = self.task.loaded.parts.get("test")
        if part is None:
            return {}
        return self._score(best.weights, self.task.encoder.encode(part.inputs), part.targets)

    def test_on(self, best_checkpoints: Checkpoints, path: str) -> list[Mapping[str, float]]:
        task = self.task
        examples = task.dataset.labelled(path, task.target)
        return [
            self._score(best.weights, task.encoder.encode(examples.inputs), examples.targets)
            for best in best_checkpoints
        ]

    def _score(
        self, weights: Weights, images: Iterable[np.ndarray], labels: np.ndarray
    ) -> dict[str, float]:
        """Returns the metrics of N images."""
        results = self.task.map_images(self._evaluate_batch, weights, images)
        metrics = {
            "bootstrap_loss": results["loss"].mean(dtype=float),
            "spread": _spread(results["direction"].var(0, float)),
        }
        is_known = labels >= 0
        if is_known.any():
            metrics = {"accuracy": np.mean((results["choice"] == labels)[is_known])} | metrics
        return {name: float(value) for name, value in metrics.items()} | {"count": len(labels)}

    @functools.cached_property
    def _views(self) -> Views:
        return Views(**self.config.views)

    @functools.cached_property
    def _black_and_white(self) -> tuple[float, float]:
        """The range of pixel values. Floats may be standardised, or in an instrument's units."""
        view = self.task.encoder.setup.view
        if view.dtype == "uint8":
            return 0, 255
        train = self.task.loaded.parts["train"].inputs
        sample = train[np.arange(0, len(train), math.ceil(len(train) / _SAMPLED_IMAGES))]
        ends = np.array([(x.min(), x.max()) for x in sample.images(view, 1)])
        black = min(float(ends.min()), 0)
        return black, max(float(ends.max()), black + 1e-6)

    def _two_views(self, key: jax.Array, rows: jax.Array, pixels: jax.Array) -> jax.Array:
        return self.task.encoder.normalised(self._views(key, rows, pixels, *self._black_and_white))

    def _network(self, is_target: bool) -> byol.BYOL:
        info = {"encoder": lambda: self.task.build_model(with_head=False), "is_target": is_target}
        return registry.build("byol", info, **self.config.heads)

    def _evaluate_batch(
        self, weights: Weights, batch: tuple[jax.Array, jax.Array]
    ) -> dict[str, jax.Array]:
        """An image has the same two views at every validation. The probe sees the whole image."""
        pixels, indices = batch
        views = self._two_views(jax.random.key(0), indices, pixels)
        both = self.outputs(weights, views)
        whole = self.outputs(weights, self.task.encoder.normalised(pixels))
        loss = byol.loss(both["predictions"], both["targets"])
        direction = both["targets"][:, 0]
        probed = {"choice": whole["logits"].argmax(axis=1)} if "logits" in whole else {}
        return {"loss": loss, "direction": byol.unit(direction), **probed}


def _spread(variance: Any) -> Any:
    """Maps unit vectors' variances [P] to 1 if they are spread evenly, and 0 if all are equal."""
    return (variance**0.5).mean() * len(variance) ** 0.5


if __name__ == "__main__":
    platform.main(Byol, sys.argv)
