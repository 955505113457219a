"""S3D-G on clips: in class folders, or in a table with their targets."""

import sys

from haiku_models import platform
from haiku_models.data.video.dataset import Clips
from haiku_models.tasks.images.task import image_task
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.task import Task


class VideoClassifier(GradientExperiment):
    """As for images, but an example has a time axis: [frames, height, width, 3]."""

    TIES_GO_TO_LATER = True
    VALIDATIONS_A_RUN = 10

    def make_task(self) -> Task:
        return image_task(self, Clips, family="video")


if __name__ == "__main__":
    platform.main(VideoClassifier, sys.argv)
