"""Image classification with a ResNet or a LeNet, from scratch or from trained weights."""

import sys

import jax
import optax

from haiku_models import platform
from haiku_models.tasks.images.experiment import ImageExperiment
from haiku_models.training.state import PyTree


class ImageClassifier(ImageExperiment):
    """Descends the cross-entropy of logits [batch, classes]."""

    def forward(self, inputs: jax.Array, is_training: bool) -> jax.Array:
        return self.build_model()(inputs, is_training and not self.config.freeze_backbone)

    def loss(self, outputs: jax.Array, batch: PyTree) -> jax.Array:
        return optax.softmax_cross_entropy(outputs, batch["targets"])


if __name__ == "__main__":
    platform.main(ImageClassifier, sys.argv)
