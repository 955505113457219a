"""What all experiments on images or clips share: the set, its batches, and reading new ones.

Axes: B batch, N images, H height, W width, C channels. A clip has T frames before H.
"""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.data import parallel
from haiku_models.data.images import dataset, opening
from haiku_models.data.images.decoding import UnreadableError
from haiku_models.data.images.sources import Source
from haiku_models.data.images.spec import ImageSpec, SetSpec
from haiku_models.errors import UsageError, counted, require
from haiku_models.nets import registry
from haiku_models.runs import files
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks.images.setup import Setup, fit
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.state import PyTree, Weights
from haiku_models.training.streaming import Stream

logger = logging.getLogger(__name__)

MOST_BYTES_IN_MEMORY = 2**30
_BATCHES_AT_ONCE = 4


class PixelExperiment(GradientExperiment):
    """An experiment on the set that `config.data` names.

    A batch is a dict of "inputs", pixels [B, H, W, C] from 0 to 255, and "targets", class indices.
    """

    VALIDATIONS_A_RUN = 10
    FAMILY: ClassVar[str] = "image"
    """Of the registry's models that it can train."""
    RESUMES_AS_FITTED = True

    def check_config(self) -> None:
        super().check_config()
        _ = self.spec
        self.require_positive("optimizer.reference_batch_size")
        if "model" in self.config:
            registry.check_fits(self.config.model.name, self.FAMILY, "classification")

    # For subclasses to use.

    def build_model(self, with_head: bool = True) -> Any:
        """Builds the model, inside a Haiku transform. Without its head it gives features."""
        info = {"num_classes": len(self.setup.classes) if with_head else None}
        return registry.build(data_info=info, **self.setup.model)

    def normalised(self, pixels: jax.Array) -> jax.Array:
        """Standardises each channel of [..., C], in full precision."""
        dtype = self.precision.dtype
        mean, std = (
            np.array(x, dtype, ndmin=pixels.ndim) for x in (self.setup.mean, self.setup.std)
        )
        return (jnp.asarray(pixels, dtype) - mean) / std

    @functools.cached_property
    def setup(self) -> Setup:
        """The model, the classes and the preprocessing."""
        if self.stored_preprocessing is not None:
            return Setup.from_json(self.stored_preprocessing)
        return self.fit_setup()

    def images_of(self, part: str) -> Iterable[np.ndarray]:
        """A part's images. Those for validation are kept, if they fit in memory."""
        if part == "validation" and self._fits(part):
            return self._validation_images
        return self.dataset.parts[part].images(self.setup.view, self.spec.threads)

    def in_chunks(
        self,
        function: Callable[[Weights, PyTree], PyTree],
        seeds: Sequence[Weights],
        images: Iterable[np.ndarray],
    ) -> Iterator[tuple[slice, list[PyTree]]]:
        """Maps a function of pixels and their numbers over `images`, a few batches at a time.

        It yields which images a chunk has, and each seed's results.
        """
        remaining, size, start = iter(images), self.config.eval_batch_size, 0
        while some := list(itertools.islice(remaining, size * _BATCHES_AT_ONCE)):
            count = len(some)
            # A short last chunk would otherwise get a program of its own.
            pixels = np.stack(some + some[:1] * (size - count if start else 0))
            inputs = pixels, np.arange(start, start + len(pixels), dtype=np.int32)
            each = [self.map_examples(function, weights, inputs) for weights in seeds]
            yield slice(start, start + count), jax.tree.map(lambda x, n=count: x[:n], each)
            start += count

    def answer(
        self,
        path: str,
        keep: Sequence[str],
        columns_of: Callable[[Iterable[np.ndarray]], Mapping[str, Sequence[Any]]],
    ) -> Predictions:
        """Gives `columns_of` the images at `path`. One that is unreadable gets only a note."""
        source = self.open_inputs(path)
        if keep:
            raise UsageError(
                f"--keep: {source.NOUN}s have no columns. Each row's id is its file's name."
            )
        dataset.rescale(source, self.setup.array_spans)
        view, notes = self.setup.view, [""] * len(source)

        def read(index: int) -> np.ndarray:
            try:
                return view.centre(source.read(index)[0])
            except UnreadableError as error:
                notes[index] = f"the {source.NOUN} {error}"
                return np.zeros(view.shape, view.dtype)

        chunk = -(-source.AT_ONCE // 4)
        images = parallel.in_threads(read, range(len(source)), self.spec.threads, chunk)
        columns = columns_of(parallel.tracked(images, len(source), "Predicting"))
        return {
            "id": [source.name(index) for index in range(len(source))],
            **{
                name: [None if note else value for note, value in zip(notes, column, strict=True)]
                for name, column in columns.items()
            },
            "note": notes,
        }

    # For subclasses to change.

    @functools.cached_property
    def spec(self) -> SetSpec:
        """The config's `data` section."""
        return ImageSpec(**self.config.data)

    @functools.cached_property
    def dataset(self) -> dataset.ImageDataset:
        """The images, checked and split."""
        return dataset.load(self.spec)

    def open_inputs(self, path: str) -> Source:
        """Opens what `predict` is given."""
        return opening.unlabelled(path, self.setup.view.shape)

    def fit_setup(self) -> Setup:
        """Makes the `setup` of a new run."""
        return fit(self.dataset, self.spec, files.plain(self.config.model), None)

    def drawn_on_host(self) -> str | None:
        """The key, if any is set, that has each example cut anew from its original."""
        return "augment.least_area" if self._least_area is not None else None

    # What it learns from.

    def training_data(self) -> PyTree:
        view, parts, classes = self.setup.view, self.dataset.parts, self.setup.classes
        for part in parts.values():  # A resumed run keeps its scale.
            dataset.rescale(part.source, self.setup.array_spans)
        self.weight_shapes()
        logger.info(
            "%s of %s %s, %s: %s.",
            counted(sum(map(len, parts.values())), parts["train"].source.NOUN),
            " by ".join(map(str, view.shape)),
            f"in {len(classes)} classes" if classes else "with no labels",
            "streamed" if self._streams else "in memory",
            ", ".join(f"{len(part):,} {name}" for name, part in parts.items()),
        )
        if self._streams:
            return None
        train = parts["train"]
        return {"inputs": train.stacked(view, self.spec.threads), "targets": train.labels}

    def training_stream(self) -> Stream | None:
        train, view, is_random = self.dataset.parts["train"], self.setup.view, self.drawn_on_host()

        def read(row: int, rng: np.random.Generator) -> PyTree:
            image = train.image(row, view, (self._least_area, rng) if is_random else None)
            return {"inputs": image, "targets": train.labels[row]}

        return Stream(len(train), read, self.spec.threads) if self._streams else None

    def example_inputs(self) -> np.ndarray:
        return np.zeros((2, *self.setup.view.shape), np.float32)

    def data_fingerprint(self) -> dict[str, str]:
        return self.dataset.fingerprints

    def preprocessing(self) -> Any:
        return self.setup.to_json()

    @functools.cached_property
    def _least_area(self) -> float | None:
        return self.config.get("augment", {}).get("least_area")

    @functools.cached_property
    def _streams(self) -> bool:
        if key := self.drawn_on_host():
            stream = self.spec.stream
            require(stream is not False, "data.stream", f"True, as {key} is set", stream)
            return True
        return not self._fits("train")

    @functools.cached_property
    def _validation_images(self) -> np.ndarray:
        return self.dataset.parts["validation"].stacked(self.setup.view, self.spec.threads)

    def _fits(self, part: str) -> bool:
        view = self.setup.view
        size = len(self.dataset.parts[part]) * math.prod(view.shape) * np.dtype(view.dtype).itemsize
        return size <= MOST_BYTES_IN_MEMORY if self.spec.stream is None else not self.spec.stream
