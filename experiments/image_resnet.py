"""Image classification with a ResNet or a LeNet, from scratch or from trained weights."""

import sys

from haiku_models import platform
from haiku_models.tasks.images.experiment import ImageExperiment


class ImageClassifier(ImageExperiment):
    """Descends the cross-entropy, as its base does. Change `forward` or `loss` in a subclass."""


if __name__ == "__main__":
    platform.main(ImageClassifier, sys.argv)
