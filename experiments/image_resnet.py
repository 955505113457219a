"""Image classification with a ResNet or a LeNet, from scratch or from trained weights.

Axes: B batch, K classes.
"""

import functools
import sys

import jax
import numpy as np
import optax

from haiku_models import platform
from haiku_models.errors import require
from haiku_models.tasks.images.experiment import ImageExperiment
from haiku_models.training import augmentation
from haiku_models.training.state import Context, PyTree

_AUGMENTATION_STREAM = 0xA06


class ImageClassifier(ImageExperiment):
    """Descends the cross-entropy on shifted, mirrored and blended images."""

    def check_config(self) -> None:
        super().check_config()
        smoothing, alpha = self.config.label_smoothing, self.config.augment.mixup
        require(0 <= smoothing < 1, "label_smoothing", "0 to below 1", smoothing)
        require(alpha >= 0, "augment.mixup", "0 or more", alpha)

    def training_data(self) -> PyTree:
        _ = self._pad
        return super().training_data()

    def default_steps(self) -> int:
        """30 epochs from scratch and 10 from trained weights, within limits."""
        has_weights = self.config.pretrained or self.config.init_from
        epochs, least = (10, 100) if has_weights else (30, 500)
        steps = epochs * (self.num_examples or 0) / self.config.batch_size
        return int(np.clip(round(steps, -2), least, 100_000))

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

    def forward(self, inputs: jax.Array, is_training: bool) -> jax.Array:
        return self.build_model()(inputs, is_training and not self.config.freeze_backbone)

    def loss(self, outputs: jax.Array, batch: PyTree) -> jax.Array:
        return optax.softmax_cross_entropy(outputs, batch["targets"])

    @functools.cached_property
    def _pad(self) -> int:
        side, options = min(self.setup.view.shape[:2]), self.config.augment
        if (crop := options.crop) is not None:
            require(1 <= crop <= side, "augment.crop", f"1 to the images' side, {side}", crop)
            is_resnet = self.setup.model["name"] != "lenet"
            require(is_resnet, "augment.crop", "None, as lenet takes images of one size", crop)
        if (pad := options.pad) is None:
            return side // 8 if options.least_area is None and crop is None else 0
        require(0 <= pad < side, "augment.pad", f"0 to below the images' side, {side}", pad)
        return pad


if __name__ == "__main__":
    platform.main(ImageClassifier, sys.argv)
