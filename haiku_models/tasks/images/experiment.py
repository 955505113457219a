"""An experiment that classifies images: its data, its starting weights, its metrics and `predict`.

Axes: B batch, N images, H height, W width, C channels, K classes.
"""

import functools
import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.data import parallel
from haiku_models.data.images import dataset, opening, thumbnails
from haiku_models.data.images.decoding import UnreadableError
from haiku_models.data.images.spec import ImageSpec
from haiku_models.errors import UsageError, counted, require
from haiku_models.nets import registry
from haiku_models.runs import files
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks import classification, portable
from haiku_models.tasks.images import scoring, setup, starting
from haiku_models.tasks.images.scoring import Verdicts
from haiku_models.training import transfer
from haiku_models.training.definition import Exportable
from haiku_models.training.experiment import mean_metrics
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.selection import Best
from haiku_models.training.state import PyTree, Weights
from haiku_models.training.streaming import Stream

logger = logging.getLogger(__name__)

MOST_BYTES_IN_MEMORY = 2**30
_BATCHES_AT_ONCE = 4


class ImageExperiment(GradientExperiment):
    """An experiment on the images that `config.data` names. A subclass has the model and the loss.

    A batch is a dict of "inputs", pixels [B, H, W, C] from 0 to 255, and "targets", class indices.
    `forward` gets `normalised` inputs, and returns logits [B, K].
    """

    TIES_GO_TO_LATER = True
    VALIDATIONS_A_RUN = 10

    def check_config(self) -> None:
        super().check_config()
        _ = self.spec
        self.require_positive("optimizer.reference_batch_size")
        area = self.config.augment.least_area
        require(area is None or 0 < area <= 1, "augment.least_area", "above 0, up to 1", area)
        if "model" in self.config:
            registry.check_fits(self.config.model.name, "image", "classification")
        needs_weights = self.config.freeze_backbone or "model" not in self.config
        if needs_weights and not (self.config.pretrained or self.config.init_from):
            why = "freeze_backbone" if self.config.freeze_backbone else "This recipe"
            raise UsageError(f"{why} needs trained weights: set pretrained or init_from.")

    def build_model(self) -> Any:
        """Builds the model for these classes. Call it inside a Haiku transform."""
        return registry.build(
            data_info={"num_classes": len(self.setup.classes)}, **self.setup.model
        )

    def normalised(self, pixels: jax.Array) -> jax.Array:
        """Standardises each channel of [B, H, W, C], in full precision."""
        dtype = self.precision.dtype
        mean, std = (np.array([[[x]]], dtype) for x in (self.setup.mean, self.setup.std))
        return (jnp.asarray(pixels, dtype) - mean) / std

    @functools.cached_property
    def spec(self) -> ImageSpec:
        """The config's `data` section."""
        return ImageSpec(**self.config.data)

    @functools.cached_property
    def dataset(self) -> dataset.ImageDataset:
        """The images, checked and split."""
        return dataset.load(self.spec)

    @functools.cached_property
    def setup(self) -> setup.Setup:
        """The model, the classes and the preprocessing."""
        if self.stored_preprocessing is not None:
            return setup.Setup.from_json(self.stored_preprocessing)
        earlier = self._start and self._start.setup
        if earlier and self.mode == "predict":
            return earlier
        model = earlier.model if earlier and "model" not in self.config else self.config.model
        return setup.fit(self.dataset, self.spec, files.plain(model), earlier)

    # What it learns from.

    def training_data(self) -> PyTree:
        view, parts = self.setup.view, self.dataset.parts
        self._check_model()
        logger.info(
            "%s of %d by %d by %d in %d classes, %s: %s.",
            *(
                counted(sum(map(len, parts.values())), "image"),
                *view.shape,
                len(self.setup.classes),
            ),
            "streamed" if self._streams else "in memory",
            ", ".join(f"{len(part):,} {name}" for name, part in parts.items()),
        )
        if self._streams:
            return None
        train = parts["train"]
        return {"inputs": train.stacked(view, self.spec.threads), "targets": train.labels}

    def training_stream(self) -> Stream | None:
        train, view = self.dataset.parts["train"], self.setup.view
        area = self.config.augment.least_area

        def read(row: int, rng: np.random.Generator) -> PyTree:
            image = train.image(row, view, None if area is None else (area, rng))
            return {"inputs": image, "targets": train.labels[row]}

        return Stream(len(train), read, self.spec.threads) if self._streams else None

    def example_inputs(self) -> np.ndarray:
        return np.zeros((2, *self.setup.view.shape), np.float32)

    def initial_weights(self) -> Weights | None:
        return self._start and transfer.without(self._start.weights, self._is_new)

    def is_frozen(self, module: str) -> bool:
        return self.config.freeze_backbone and not starting.is_head(module)

    def data_fingerprint(self) -> dict[str, str]:
        start = {self._start.key: self._start.digest} if self._start else {}
        return self.dataset.fingerprints | start

    def preprocessing(self) -> Any:
        return self.setup.to_json()

    # How it is judged.

    def validate(self, weights: Weights) -> Mapping[str, float]:
        truth = self.dataset.parts["validation"].labels
        images = self._validation_images
        if images is None:
            images = self.dataset.parts["validation"].images(self.setup.view, self.spec.threads)
        return self._verdicts([weights], images, truth).metrics(truth, len(self.setup.classes))

    def test(self, best: Best) -> Mapping[str, float]:
        if (part := self.dataset.parts.get("test")) is None:
            return {}
        self._last_test = best, self._test([best])
        return self._last_test[1].metrics(part.labels, len(self.setup.classes))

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
        tested, verdicts = getattr(self, "_last_test", (None, None))
        if verdicts is None or len(bests) > 1 or bests[0] is not tested:
            verdicts = self._test(bests)
        self._predicted = verdicts
        return {
            "id": [part.source.name(int(index)) for index in part.indices],
            **self._columns(verdicts),
            "target": [self.setup.classes[label] for label in part.labels],
        }

    def predict(self, bests: Sequence[Best], path: str, keep: Sequence[str]) -> Predictions:
        if keep:
            raise UsageError("--keep: images have no columns. Each row's id is its file's name.")
        weights = [best.weights for best in bests]
        if weights:
            self.require_stored_preprocessing()
        elif self._start:  # There is no run: these are pretrained weights, with their own head.
            self._check_model()
            weights = [self._start.weights]
        source = opening.unlabelled(path, self.setup.view.shape)
        dataset.rescale(source, self.setup.scale)
        view, notes = self.setup.view, [""] * len(source)

        def read(index: int) -> np.ndarray:
            try:
                return view.centre(source.read(index)[0])
            except UnreadableError as error:
                notes[index] = f"the image {error}"
                return np.zeros(view.shape, view.dtype)

        images = parallel.in_threads(read, range(len(source)), self.spec.threads)
        images = parallel.tracked(images, len(source), "Predicting")
        columns = self._columns(self._verdicts(weights, images, np.zeros(len(source), int)))
        return {
            "id": [source.name(index) for index in range(len(source))],
            **{
                k: [None if n else v for n, v in zip(notes, c, strict=True)]
                for k, c in columns.items()
            },
            "note": notes,
        }

    def exportable(self, bests: Sequence[Best]) -> Exportable:
        def function(pixels: jax.Array) -> dict[str, jax.Array]:
            each = [self._probabilities(best.weights, pixels) for best in bests]
            return portable.classes(sum(each[1:], each[0]) / len(each))

        self.require_stored_preprocessing()
        how = "0 to 255, resized and cropped as `view` in preprocessing.json says"
        return Exportable(
            function, (self.example_inputs(),), {"pixels": how, "classes": self.setup.classes}
        )

    def illustrations(self, bests: Sequence[Best]) -> Mapping[str, Any] | None:
        if (verdicts := getattr(self, "_predicted", None)) is None:
            return None
        part, view = self.dataset.parts["test"], self.setup.view
        worst = classification.worst_mistakes(verdicts.choice, verdicts.confidence, part.labels)
        names = (part.source.name(int(part.indices[row])) for row in worst)
        pictures = (thumbnails.as_text(part.image(row, view)) for row in worst)
        return {"images": dict(zip(map(str, names), pictures, strict=True))}

    @functools.cached_property
    def _start(self) -> starting.Start | None:
        if self.config.init_from:
            return starting.earlier_run(self.config.init_from)
        name = self.config.pretrained
        return starting.pretrained(name, with_names=self.mode == "predict") if name else None

    @functools.cached_property
    def _streams(self) -> bool:
        if self.config.augment.least_area is not None:  # Such crops are cut from the originals.
            stream = self.spec.stream
            require(
                stream is not False, "data.stream", "True, as augment.least_area is set", stream
            )
            return True
        return not self._fits("train")

    @functools.cached_property
    def _validation_images(self) -> Iterable[np.ndarray] | None:
        part = self.dataset.parts["validation"]
        return (
            part.stacked(self.setup.view, self.spec.threads) if self._fits("validation") else None
        )

    def _fits(self, part: str) -> bool:
        view = self.setup.view
        size = len(self.dataset.parts[part]) * math.prod(view.shape) * np.dtype(view.dtype).itemsize
        return size <= MOST_BYTES_IN_MEMORY if self.spec.stream is None else not self.spec.stream

    def _is_new(self, module: str) -> bool:
        before = self._start.setup.classes if self._start else ()
        return starting.is_head(module) and list(before) != list(self.setup.classes)

    def _check_model(self) -> None:
        shapes = self.weight_shapes()
        if self._start and (given := self.initial_weights()):
            advice = "--config=image_finetune takes the model from the weights."
            advice = advice if "model" in self.config else "The file may be incomplete."
            transfer.require_fit(
                self._start.key, given, transfer.without(shapes, self._is_new), advice
            )

    def _probabilities(self, weights: Weights, pixels: jax.Array) -> jax.Array:
        inputs = self.normalised(pixels)
        if not self.config.augment.flip_in_evaluation:
            return jax.nn.softmax(self.outputs(weights, inputs))
        both = self.outputs(weights, jnp.concatenate([inputs, inputs[:, :, ::-1]]))
        return jax.nn.softmax(both.reshape(2, len(inputs), -1)).mean(axis=0)

    def _test(self, bests: Sequence[Best]) -> Verdicts:
        part = self.dataset.parts["test"]
        images = part.images(self.setup.view, self.spec.threads)
        return self._verdicts([best.weights for best in bests], images, part.labels)

    def _verdicts(
        self, seeds: Sequence[Weights], images: Iterable[np.ndarray], truth: np.ndarray
    ) -> Verdicts:
        """Averages the seeds' probabilities for N `images`, of which it holds a few batches."""

        def chunks() -> Iterator[Verdicts]:
            remaining, size = iter(images), self.config.eval_batch_size * _BATCHES_AT_ONCE
            for start in range(0, len(truth), size):
                pixels = np.stack(list(itertools.islice(remaining, size)))
                count = len(pixels)
                if start:  # A short last chunk would otherwise get a program of its own.
                    pixels = np.resize(
                        pixels, (max(count, size // _BATCHES_AT_ONCE), *pixels.shape[1:])
                    )
                each = [self.map_examples(self._probabilities, w, pixels)[:count] for w in seeds]
                yield Verdicts.of(np.stack(each).mean(0, float), truth[start : start + size])

        return Verdicts.joined(chunks())

    def _columns(self, verdicts: Verdicts) -> dict[str, list[Any]]:
        return {
            "prediction": [self.setup.classes[choice] for choice in verdicts.choice],
            "probability": verdicts.confidence.tolist(),
        }
