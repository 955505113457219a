"""An experiment that classifies images or clips: its starting weights, metrics and `predict`.

Axes: B batch, N images, H height, W width, C channels, K classes.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from haiku_models.data.images import thumbnails
from haiku_models.data.labels import typed
from haiku_models.errors import UsageError, require
from haiku_models.nets import registry
from haiku_models.runs import files
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks import classification, portable
from haiku_models.tasks.images import scoring, setup, starting
from haiku_models.tasks.images.pixels import PixelExperiment
from haiku_models.tasks.images.scoring import Verdicts
from haiku_models.training import augmentation, transfer
from haiku_models.training.definition import Exportable
from haiku_models.training.experiment import mean_metrics
from haiku_models.training.selection import Best
from haiku_models.training.state import Context, PyTree, Weights

_AUGMENTATION_STREAM = 0xA06
_BINS = 20


class ImageExperiment(PixelExperiment):
    """A classifier that learns from shifted, mirrored and blended images.

    `forward` gets `normalised` inputs, and returns logits [B, K]. `loss` gets "targets" [B, K].
    """

    TIES_GO_TO_LATER = True
    KIND: ClassVar[str] = "images"
    """Of the runs that it can start from."""

    def check_config(self) -> None:
        super().check_config()
        area, alpha = self.config.augment.least_area, self.config.augment.mixup
        require(area is None or 0 < area <= 1, "augment.least_area", "above 0, up to 1", area)
        require(alpha >= 0, "augment.mixup", "0 or more", alpha)
        smoothing = self.config.label_smoothing
        require(0 <= smoothing < 1, "label_smoothing", "0 to below 1", smoothing)
        if not self.has_start() and (why := self.needs_start()):
            raise UsageError(why)

    def forward(self, inputs: jax.Array, is_training: bool) -> Any:
        return self.build_model()(inputs, is_training and not self.config.freeze_backbone)

    def loss(self, outputs: PyTree, batch: PyTree) -> jax.Array:
        return optax.softmax_cross_entropy(outputs, batch["targets"])

    # Its first weights.

    def has_start(self) -> bool:
        """Whether the config names trained weights."""
        return bool(self.config.get("pretrained") or self.config.init_from)

    def needs_start(self) -> str | None:
        """Says why the config must name trained weights, if it must."""
        if "model" in self.config and not self.config.freeze_backbone:
            return None
        keys = " or ".join(key for key in ("pretrained", "init_from") if key in self.config)
        why = "freeze_backbone" if self.config.freeze_backbone else "This recipe"
        return f"{why} needs trained weights: set {keys}."

    @functools.cached_property
    def start(self) -> starting.Start | None:
        """The trained weights."""
        if self.config.init_from:
            return starting.earlier_run(self.config.init_from, self.KIND)
        name = self.config.get("pretrained")
        return starting.pretrained(name, with_names=self.mode == "predict") if name else None

    def model_section(self) -> Mapping[str, Any]:
        """The registry entry's name and arguments."""
        inherits = self.start and "model" not in self.config
        return self.start.setup.model if self.start and inherits else self.config.model

    def fit_setup(self) -> setup.Setup:
        earlier = self.start and self.start.setup
        if earlier and self.mode == "predict":
            return earlier
        model = files.plain(self.model_section())
        if (
            self.start
            and ":" not in (name := model["name"])
            and registry.entry(name).family != self.FAMILY
        ):
            raise UsageError(
                f"{self.start.key}: that run's model, {name}, needs another recipe. Give it to the "
                "recipe that trained it, as init_from."
            )
        return setup.fit(self.dataset, self.spec, model, earlier)

    def initial_weights(self) -> Weights | None:
        return self.start and transfer.without(self.start.weights, self._is_new)

    def is_frozen(self, module: str) -> bool:
        return self.config.freeze_backbone and not starting.is_head(module)

    def weight_shapes(self) -> Weights:
        shapes = super().weight_shapes()
        if self.start and (given := self.initial_weights()):
            needs_head = self.config.freeze_backbone or self._is_new("logits")
            if needs_head and not any(map(starting.is_head, shapes.params)):
                raise UsageError(
                    f'{self.start.key}: expected a network whose last layer is called "logits", to '
                    'tell it from the backbone. Give that layer name="logits".'
                )
            if self.start.key != "pretrained":
                advice = transfer.that_run_has(self.start.setup.model)
            elif "model" in self.config:
                advice = "--config=image_finetune takes the model from the weights."
            else:
                advice = "The file may be incomplete."
            wanted = transfer.without(shapes, self._is_new)
            transfer.require_fit(self.start.key, given, wanted, advice)
        return shapes

    # What it learns from.

    def training_data(self) -> PyTree:
        _ = self._pad
        return super().training_data()

    def data_fingerprint(self) -> dict[str, str]:
        start = {self.start.key: self.start.digest} if self.start else {}
        return super().data_fingerprint() | start

    def default_steps(self) -> int:
        """30 epochs from scratch and 10 from trained weights, within limits."""
        epochs, least = (10, 100) if self.has_start() else (30, 500)
        return self.steps_of_epochs(epochs, least, 100_000)

    def augment(self, batch: PyTree, ctx: Context) -> PyTree:
        options = self.config.augment
        shifting, mixing = jax.random.split(jax.random.fold_in(ctx.key, _AUGMENTATION_STREAM))
        # Grey images are often of writing, which a mirror changes.
        flip = self.dataset.survey.channels > 1 if options.flip is None else options.flip
        pixels = augmentation.crop_and_flip(
            shifting, ctx.rows, batch["inputs"], self._pad, flip, options.crop
        )
        targets = jax.nn.one_hot(batch["targets"], len(self.setup.classes))
        batch = {
            "inputs": self.normalised(pixels),
            "targets": optax.smooth_labels(targets, self.config.label_smoothing),  # [B, K]
        }
        return (
            augmentation.mixup(mixing, ctx.rows, batch, options.mixup) if options.mixup else batch
        )

    # How it is judged.

    def validate(self, weights: Weights) -> Mapping[str, float]:
        truth = self.dataset.parts["validation"].labels
        verdicts = self._verdicts([weights], self.images_of("validation"), truth)
        return verdicts.metrics(truth, len(self.setup.classes))

    def test(self, best: Best) -> Mapping[str, float]:
        if (part := self.dataset.parts.get("test")) is None:
            return {}
        own, unseen = self._test([best])
        metrics = own.metrics(part.labels, len(self.setup.classes))
        return metrics | (own.against(unseen) if unseen else {})

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        parts = self.dataset.parts
        scores: dict[str, float] = {}
        for name in ("validation", "test")[: len(parts) - 1]:
            labels = parts["train"].labels, parts[name].labels
            scores |= mean_metrics(name, [scoring.constant(*labels, len(self.setup.classes))])
        return {"constant": scores}

    def test_predictions(self, bests: Sequence[Best]) -> Predictions | None:
        if (part := self.dataset.parts.get("test")) is None:
            return None
        return {
            "id": [part.source.name(int(index)) for index in part.indices],
            **self.columns(self._test(bests)[0]),
            "target": [self.setup.classes[label] for label in part.labels],
        }

    def columns(self, verdicts: Verdicts) -> dict[str, list[Any]]:
        """The columns that `predict` writes."""
        classes = typed(self.setup.classes, self.setup.label_type)
        return {
            "prediction": [classes[choice] for choice in verdicts.choice],
            "probability": verdicts.confidence.tolist(),
        }

    def predict(self, bests: Sequence[Best], path: str, keep: Sequence[str]) -> Predictions:
        weights = [best.weights for best in bests]
        if weights:
            self.require_stored_preprocessing()
        elif self.start:  # There is no run: these are pretrained weights, with their own head.
            self.weight_shapes()
            weights = [self.start.weights]
        return self.answer(path, keep, lambda images: self.columns(self._verdicts(weights, images)))

    def exportable(self, bests: Sequence[Best]) -> Exportable:
        def function(pixels: jax.Array) -> dict[str, jax.Array]:
            each = [self._probabilities(best.weights, (pixels,)) for best in bests]
            return portable.classes(sum(each[1:], each[0]) / len(each))

        self.require_stored_preprocessing()
        about = {"pixels": setup.HOW_TO_GIVE_PIXELS, "classes": self.setup.classes}
        return Exportable(function, (self.example_inputs(),), about)

    def illustrations(self, bests: Sequence[Best]) -> Mapping[str, Any] | None:
        if not hasattr(self, "_tested"):
            return None
        (own, unseen), part, view = self._tested[1:], self.dataset.parts["test"], self.setup.view
        worst = classification.worst_mistakes(own.choice, own.confidence, part.labels)
        names = (part.source.name(int(part.indices[row])) for row in worst)
        pictures = (thumbnails.as_text(part.image(row, view)) for row in worst)
        shown: dict[str, Any] = {"images": dict(zip(map(str, names), pictures, strict=True))}
        if unseen:
            edges = np.linspace(0, np.log(len(self.setup.classes)) + 1e-6, _BINS + 1)
            each = {"its own classes": own, "unseen classes": unseen}
            counts = {k: np.histogram(v.entropy, edges)[0].tolist() for k, v in each.items()}
            shown["entropies"] = {"edges": edges.tolist(), "counts": counts}
        return shown

    @functools.cached_property
    def _pad(self) -> int:
        side, options = min(self.setup.view.height, self.setup.view.width), self.config.augment
        if (crop := options.crop) is not None:
            require(1 <= crop <= side, "augment.crop", f"1 to the images' side, {side}", crop)
            is_resnet = self.setup.model["name"] != "lenet"
            require(is_resnet, "augment.crop", "None, as lenet takes images of one size", crop)
        if (pad := options.pad) is None:
            return side // 8 if options.least_area is None and crop is None else 0
        require(0 <= pad < side, "augment.pad", f"0 to below the images' side, {side}", pad)
        return pad

    def _is_new(self, module: str) -> bool:
        before = self.start.setup.classes if self.start else ()
        return starting.is_head(module) and list(before) != list(self.setup.classes)

    def _probabilities(self, weights: Weights, given: tuple[jax.Array, ...]) -> jax.Array:
        inputs = self.normalised(given[0])
        if not self.config.augment.flip_in_evaluation:
            return jax.nn.softmax(self.outputs(weights, inputs))
        both = self.outputs(weights, jnp.concatenate([inputs, inputs[..., ::-1, :]]))
        return jax.nn.softmax(both.reshape(2, len(inputs), -1)).mean(axis=0)

    def _test(self, bests: Sequence[Best]) -> tuple[Verdicts, Verdicts | None]:
        """On the test part, and on unseen classes. A lone seed's are asked for twice."""
        if len(bests) > 1 or getattr(self, "_tested", (None,))[0] is not bests[0]:
            seeds, unseen = [best.weights for best in bests], self.dataset.unseen
            own = self._verdicts(seeds, self.images_of("test"), self.dataset.parts["test"].labels)
            images = unseen and unseen.images(self.setup.view, self.spec.threads)
            others = self._verdicts(seeds, images) if images else None
            self._tested = bests[0] if len(bests) == 1 else None, own, others
        return self._tested[1:]

    def _verdicts(
        self, seeds: Sequence[Weights], images: Iterable[np.ndarray], truth: Any = None
    ) -> Verdicts:
        """Averages the seeds' probabilities for N `images`, whose classes may be known."""
        return Verdicts.joined(
            Verdicts.of(
                np.stack(each).mean(0, float),
                np.zeros(len(each[0]), int) if truth is None else truth[rows],
            )
            for rows, each in self.in_chunks(self._probabilities, seeds, images)
        )
