"""S3D-G on clips: in class folders, or in a table with their targets."""

import dataclasses
import sys

from haiku_models import platform
from haiku_models.data.video.dataset import Clips
from haiku_models.experiments.image_resnet import ImageClassifier
from haiku_models.tasks.images.encoder import ClipEncoder
from haiku_models.tasks.images.models import MODELS
from haiku_models.tasks.supervised import Supervised


class VideoClassifier(ImageClassifier):
    """As for images, but an example has a time axis: [frames, height, width, 3]."""

    def make_task(self) -> Supervised:
        return Supervised(self, Clips, ClipEncoder, dataclasses.replace(MODELS, family="video"))


if __name__ == "__main__":
    platform.main(VideoClassifier, sys.argv)
