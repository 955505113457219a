"""A ResNet or a LeNet on images, from scratch or from trained weights.

`GradientExperiment` transforms `forward`, and training/objective.py takes `jax.grad` of `loss`.
training/program.py runs that update under `jax.pmap`, with the state donated. For another loss,
subclass this experiment and override `loss`, as docs/architecture.md shows.

Axes: B batch, H height, W width, C channels, K classes.
"""

import dataclasses
import sys

import jax
import optax

from haiku_models import platform
from haiku_models.data.images.dataset import Images
from haiku_models.tasks.images.encoder import ImageEncoder
from haiku_models.tasks.images.models import MODELS
from haiku_models.tasks.supervised import Supervised
from haiku_models.training.gradient import GradientExperiment, Loss
from haiku_models.training.state import PyTree


class ImageClassifier(GradientExperiment):
    """Predicts each image's class, or the numbers that a table lists beside its file name."""

    TIES_GO_TO_LATER = True  # Accuracy often ties, and later weights have had more decay.
    VALIDATIONS_PER_RUN = 10
    task: Supervised

    def make_task(self) -> Supervised:
        """`Images` reads the files, and `ImageEncoder` resizes, augments and normalises them."""
        cls = type(self)
        is_plain = cls.forward is ImageClassifier.forward and cls.loss is ImageClassifier.loss
        models = dataclasses.replace(MODELS, follows_head=is_plain)
        return Supervised(self, Images, ImageEncoder, models)

    def forward(self, inputs: jax.Array, is_training: bool) -> jax.Array:
        """Maps normalised images [B, H, W, C] to logits [B, K], or to a regression's outputs."""
        resnet = self.task.build_model()  # `config.model`: a `nets.ResNet` in most recipes
        return resnet(inputs, is_training and not self.config.freeze_backbone)

    def loss(self, outputs: jax.Array, batch: PyTree) -> jax.Array | Loss:
        """Cross-entropy [B] with "targets" [B, K]: one-hot labels, after smoothing and mixup."""
        if self.task.classifies and outputs.shape == batch["targets"].shape:
            return optax.softmax_cross_entropy(outputs, batch["targets"])
        return self.head.loss(outputs, batch)  # such as `regression_loss`, in tasks/heads/


if __name__ == "__main__":
    platform.main(ImageClassifier, sys.argv)
