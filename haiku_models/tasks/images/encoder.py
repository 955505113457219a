"""Images and clips as inputs: cut to one view, kept in memory or streamed, and augmented.

Axes: B batch, N images, H height, W width, C channels, K classes. A clip has T frames before H.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from haiku_models import findings
from haiku_models.data import parallel
from haiku_models.data.examples import Examples
from haiku_models.data.images import lazy, thumbnails
from haiku_models.data.images.lazy import LazyImages
from haiku_models.data.images.spec import ImageSpec
from haiku_models.data.video.spec import VideoSpec
from haiku_models.data.video.views import ClipView
from haiku_models.errors import require, require_positive
from haiku_models.tasks.encoder import Encoder
from haiku_models.tasks.images import setup
from haiku_models.tasks.images.setup import Setup
from haiku_models.training.batches import TrainingSet
from haiku_models.training.devices import Devices
from haiku_models.training.evaluation import ExampleMapper, Function
from haiku_models.training.servable import Inputs, Port
from haiku_models.training.state import AXIS, Context, PyTree, Weights
from haiku_models.training.streaming import Stream

logger = findings.logger(__name__)

MOST_BYTES_IN_MEMORY = 2**30
_BATCHES_AT_ONCE = 4
_AUGMENTATION_STREAM = 0xA06
_LINEAR_SIDE = 8
_USUAL_SIDE = 64  # of images whose size is not known yet
_LEAST_PIXELS_PER_DEVICE = 2**18
_MOST_LINEAR_IMAGES = 100_000


class ImageEncoder(Encoder):
    """A batch's inputs are pixels [B, H, W, C] from 0 to 255, until they are `normalised`."""

    SPEC: ClassVar[type] = ImageSpec
    TRIAL_EXAMPLES = 16

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        self._spec = self.SPEC(**config.data)

    def check_config(self) -> None:
        require_positive(self.config, "optimizer.reference_batch_size")
        if "augment" not in self.config:
            return
        area = self.config.augment.least_area
        alpha = self.config.augment.mixup
        smoothing = self.config.label_smoothing
        require(area is None or 0 < area <= 1, "augment.least_area", "above 0, up to 1", area)
        require(alpha >= 0, "augment.mixup", "0 or more", alpha)
        require(0 <= smoothing < 1, "label_smoothing", "0 to below 1", smoothing)

    @functools.cached_property
    def setup(self) -> Setup:
        """The view, the statistics and the classes."""
        return Setup.from_json(self.fitted)

    def fit(self, inputs: LazyImages) -> dict[str, Any]:
        return self.refit(inputs, {})

    def refit(self, inputs: LazyImages, earlier: Mapping[str, Any]) -> dict[str, Any]:
        stem = self.config.get("model", {}).get("stem")
        return setup.fit(inputs, self._spec, stem, Setup.from_json(earlier) if earlier else None)

    def to_json(self, inputs: Any) -> dict[str, Any]:
        return {}

    def encode(self, inputs: LazyImages) -> Iterable[np.ndarray]:
        """Decodes the images lazily."""
        lazy.rescale(inputs.source, self.setup.array_spans)
        images = inputs.images(self.setup.view, self._spec.threads)
        return images if inputs.survey else parallel.tracked(images, len(inputs), "Predicting")

    def encode_for_reuse(self, inputs: LazyImages) -> Iterable[np.ndarray]:
        if self._fits_in_memory(len(inputs)):
            return self._stacked(inputs)
        return _Redecoded(self, inputs)

    def normalised(self, pixels: jax.Array) -> jax.Array:
        """Standardises each channel of [..., C], in full precision."""
        dtype = self.precision.dtype
        mean = np.array(self.setup.mean, dtype, ndmin=pixels.ndim)
        std = np.array(self.setup.std, dtype, ndmin=pixels.ndim)
        return (jnp.asarray(pixels, dtype) - mean) / std

    def example_inputs(self) -> np.ndarray:
        return np.zeros((2, *self.setup.view.shape), np.float32)

    # Training.

    def training_set(self, devices: Devices) -> TrainingSet:
        train = self.train
        if "augment" in self.config:
            _ = self._pad  # Checks augment.pad and augment.crop.
        streams = self._streams(len(train))
        shape = " by ".join(map(str, self.setup.view.shape))
        logger.info("An input is %s. Inputs are %s.", shape, "streamed" if streams else "in memory")
        if not streams:
            return TrainingSet({"inputs": self._stacked(train.inputs), **self.labels})
        lazy.rescale(train.inputs.source, self.setup.array_spans)
        is_random = bool(self._host_augmentation_key())
        read = lazy.Reader(
            train.inputs, self.labels, self.setup.view, is_random, self._option("least_area")
        )
        in_processes = self._spec.processes
        if in_processes is None:  # On a CPU, the model leaves no cores for worker processes.
            is_accelerated = devices.list[0].platform != "cpu"
            in_processes = is_accelerated and train.inputs.source.IS_ON_DISK
        return TrainingSet(stream=Stream(len(train), read, self._spec.threads, in_processes))

    def least_rows_per_device(self) -> int:
        return _LEAST_PIXELS_PER_DEVICE // (self._spec.size or _USUAL_SIDE) ** 2

    def augment(self, batch: PyTree, ctx: Context) -> PyTree:
        """Shifts, mirrors and blends images. Class indices become probabilities [B, K]."""
        options = self.config.augment
        shifting, mixing = jax.random.split(jax.random.fold_in(ctx.key, _AUGMENTATION_STREAM))
        pixels = crop_and_flip(
            shifting, ctx.rows, batch["inputs"], self._pad, self._flips, options.crop
        )
        targets = batch["targets"]
        if self.setup.classes:
            targets = jax.nn.one_hot(targets, len(self.setup.classes))
            targets = optax.smooth_labels(targets, self.config.label_smoothing)
        batch = batch | {"inputs": self.normalised(pixels), "targets": targets}
        if options.mixup:
            return mixup(mixing, ctx.rows, batch, options.mixup)
        return batch

    @property
    def fits_temperature(self) -> bool:
        softens_labels = self.config.get("label_smoothing") or self._option("mixup")
        return bool(softens_labels and self.config.get("fit_temperature"))

    # Evaluation.

    def evaluate(self, model: Function, weights: Weights, batch: PyTree) -> PyTree:
        inputs = self.normalised(batch[0])
        if not self._option("flip_in_evaluation"):
            return model(weights, inputs)
        both = model(weights, jnp.concatenate([inputs, inputs[..., ::-1, :]]))
        return jax.tree.map(lambda x: x.reshape(2, len(inputs), -1).mean(axis=0), both)

    def map(
        self,
        mapper: ExampleMapper,
        model: Function,
        seeds: Sequence[Weights],
        encoded: Iterable[np.ndarray],
    ) -> Iterator[list[PyTree]]:
        """`model` is given pixels, and each image's index [B]."""
        seeds = list(map(mapper.upload, seeds))
        remaining = iter(encoded)
        size = self.config.eval_batch_size
        done = 0
        while images := list(itertools.islice(remaining, size * _BATCHES_AT_ONCE)):
            count = len(images)
            if done:  # Pads a short last chunk, which would need another compilation.
                images += images[:1] * (size - count)
            pixels = np.stack(images)
            batch = pixels, np.arange(done, done + len(pixels), dtype=np.int32)
            by_seed = [mapper.map(model, weights, batch) for weights in seeds]
            yield jax.tree.map(lambda array, count=count: array[:count], by_seed)
            done += count

    def linear_features(self, parts: Mapping[str, LazyImages]) -> dict[str, Any] | None:
        """For regression: the mean colours of a coarse grid, over all frames."""
        if self.setup.classes or len(parts["train"]) > _MOST_LINEAR_IMAGES:
            return None
        return {
            name: np.stack([_coarse(image) / 255 for image in self.encode(images)])
            for name, images in parts.items()
        }

    def illustrate(self, examples: Examples, indices: Sequence[int]) -> dict[str, Any]:
        ids = examples.ids
        images = {str(ids[i]): examples.inputs.image(i, self.setup.view) for i in indices}
        return {"images": {name: thumbnails.as_text(image) for name, image in images.items()}}

    def export_inputs(self) -> tuple[np.ndarray, dict[str, Any]]:
        how = "0 to 255, resized and cropped as `view` in preprocessing.json says"
        return self.example_inputs(), {"pixels": how}

    def from_export(self, given: jax.Array) -> PyTree:
        return (given,)

    def check_servable(self) -> None:
        """Any view of images has a fixed shape."""

    def served_inputs(self, held_out: Examples | None) -> Inputs:
        view = self.setup.view
        if held_out:
            pixels = np.stack(list(self.encode(held_out.inputs)))
        else:
            shape = self.TRIAL_EXAMPLES, *view.shape
            pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        meaning = f"0 to 255, already resized and cropped: {view}"
        port = Port("pixels", pixels.astype(np.float32), meaning)
        return Inputs([port], lambda given: (given[port.name],), encoded=pixels)

    @functools.cached_property
    def _flips(self) -> bool:
        """By default not for grey images, often of writing, nor for targets such as an angle."""
        if self.config.augment.flip is not None:
            return self.config.augment.flip
        return self.train.inputs.survey.channels > 1 and bool(self.setup.classes)

    @functools.cached_property
    def _pad(self) -> int:
        side = min(self.setup.view.height, self.setup.view.width)
        options = self.config.augment
        crop = options.crop
        if crop is not None:
            require(1 <= crop <= side, "augment.crop", f"1 to the images' side, {side}", crop)
            takes_any_size = self.setup.model["name"] != "lenet"
            require(takes_any_size, "augment.crop", "None, as lenet takes images of one size", crop)
        pad = options.pad
        if pad is None:
            shifts = self.setup.classes and options.least_area is None and crop is None
            return side // 8 if shifts else 0
        require(0 <= pad < side, "augment.pad", f"0 to below the images' side, {side}", pad)
        return pad

    def _option(self, name: str) -> Any:
        return self.config.get("augment", {}).get(name)

    def _host_augmentation_key(self) -> str | None:
        """The config key, if any, that makes the host crop each example anew from its original."""
        if getattr(self.setup.view, "frame_rate", None):  # The frames cover only a window.
            return "data.frame_rate"
        return None if self._option("least_area") is None else "augment.least_area"

    def _streams(self, count: int) -> bool:
        key = self._host_augmentation_key()
        stream = self._spec.stream
        require(not key or stream is not False, "data.stream", f"True, as {key} is set", stream)
        return bool(key) or not self._fits_in_memory(count)

    def _fits_in_memory(self, count: int) -> bool:
        view = self.setup.view
        size = count * math.prod(view.shape) * np.dtype(view.dtype).itemsize
        return size <= MOST_BYTES_IN_MEMORY if self._spec.stream is None else not self._spec.stream

    def _stacked(self, images: LazyImages) -> np.ndarray:
        lazy.rescale(images.source, self.setup.array_spans)
        return images.stacked(self.setup.view, self._spec.threads)


class ClipEncoder(ImageEncoder):
    """A batch's inputs are pixels [B, T, H, W, C]."""

    SPEC = VideoSpec

    def least_rows_per_device(self) -> int:
        return super().least_rows_per_device() // (self._spec.frames or ClipView.frames)


class _Redecoded:
    """Images that are decoded anew for each pass."""

    def __init__(self, encoder: ImageEncoder, images: LazyImages) -> None:
        self._encode = functools.partial(encoder.encode, images)

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self._encode())


def _coarse(image: np.ndarray) -> np.ndarray:
    """Maps [..., H, W, C] to at most 8 x 8 x C means."""
    means = image.reshape(-1, *image.shape[-3:]).mean(axis=0)
    for axis in (0, 1):
        bands = np.array_split(means, min(_LINEAR_SIDE, means.shape[axis]), axis)
        means = np.stack([band.mean(axis) for band in bands], axis)
    return means.ravel()


def crop_and_flip(
    key: jax.Array, rows: jax.Array, images: jax.Array, pad: int, flip: bool, side: int | None
) -> jax.Array:
    """Reflects `pad` pixels at each edge of [B, H, W, C], crops at random, and mirrors half.

    The crop is a square of `side`, or by default H by W. A clip's frames share one crop.
    """

    def indices(key: jax.Array, length: int) -> jax.Array:
        size = side or length
        start = jax.random.randint(key, (), -pad, length + pad - size + 1, jnp.int32)
        return length - 1 - jnp.abs(length - 1 - jnp.abs(jnp.arange(size) + start))

    def crop(row: jax.Array, image: jax.Array) -> jax.Array:
        down, across, mirror = jax.random.split(jax.random.fold_in(key, row), 3)
        ys = indices(down, image.shape[-3])
        xs = indices(across, image.shape[-2])
        if flip:
            xs = jnp.where(jax.random.bits(mirror, (), jnp.uint32) % 2 == 1, xs[::-1], xs)
        return image[..., ys, :, :][..., xs, :]

    return jax.vmap(crop)(rows, images) if pad or flip or side else images


def mixup(key: jax.Array, rows: jax.Array, batch: PyTree, alpha: float) -> PyTree:
    """Blends each row of float arrays [B, ...] with its partner in the reversed global batch.

    A row's share is drawn from Beta(alpha, alpha) (Zhang et al. 2018). Call it inside the pmap.
    """
    shares = jax.vmap(
        lambda row: jax.random.beta(jax.random.fold_in(key, row), alpha, alpha, dtype=jnp.float32)
    )(rows)
    devices = jax.lax.axis_size(AXIS)

    def blend(array: jax.Array) -> jax.Array:
        other = array[::-1]
        if devices > 1:
            other = jax.lax.ppermute(other, AXIS, [(d, devices - 1 - d) for d in range(devices)])
        share = shares.reshape(-1, *[1] * (array.ndim - 1)).astype(array.dtype)
        return share * array + (1 - share) * other

    return jax.tree.map(blend, batch)
