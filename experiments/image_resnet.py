"""A ResNet or a LeNet on images, from scratch or from trained weights."""

import sys

from haiku_models import platform
from haiku_models.tasks.images.task import image_task
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.task import Task


class ImageClassifier(GradientExperiment):
    """Predicts classes, or numbers from a table of files. Change `forward` or `loss` in a subclass.

    `forward` gets normalised images. For K classes it returns logits [B, K], and `loss` gets
    "targets" [B, K].
    """

    TIES_GO_TO_LATER = True
    VALIDATIONS_A_RUN = 10

    def make_task(self) -> Task:
        return image_task(self)


if __name__ == "__main__":
    platform.main(ImageClassifier, sys.argv)
