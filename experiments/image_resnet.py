"""A ResNet or a LeNet on images, from scratch or from trained weights.

`GradientExperiment` (training/gradient.py) transforms `forward` and differentiates `loss`.
training/program.py runs that update under `jax.pmap`, with the state donated. For another loss,
subclass this experiment and override `loss`.

Axes: B batch, H height, W width, C channels, K classes.
"""

import sys

import jax
import optax

from haiku_models import platform
from haiku_models.data.images.dataset import Images
from haiku_models.tasks.images.encoder import ImageEncoder
from haiku_models.tasks.images.models import MODELS
from haiku_models.tasks.supervised import Supervised
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.state import PyTree


class ImageClassifier(GradientExperiment):
    """Predicts classes, or numbers from a table of files."""

    TIES_GO_TO_LATER = True
    VALIDATIONS_A_RUN = 10
    task: Supervised

    def make_task(self) -> Supervised:
        """`Images` reads the files, and `ImageEncoder` resizes, augments and normalises them."""
        return Supervised(self, Images, ImageEncoder, MODELS)

    def forward(self, inputs: jax.Array, is_training: bool) -> jax.Array:
        """Maps normalised images [B, H, W, C] to logits [B, K], or to a regression's outputs."""
        resnet = self.task.build_model()  # `nets.ResNet`, with the config's `model` keys
        return resnet(inputs, is_training and not self.config.freeze_backbone)

    def loss(self, outputs: jax.Array, batch: PyTree) -> jax.Array:
        """Cross-entropy [B] with "targets" [B, K]: one-hot labels, after smoothing and mixup."""
        if self.task.classifies and outputs.shape == batch["targets"].shape:
            return optax.softmax_cross_entropy(outputs, batch["targets"])
        return self.head.loss(outputs, batch)  # such as `regression_loss`, in tasks/heads/


if __name__ == "__main__":
    platform.main(ImageClassifier, sys.argv)
