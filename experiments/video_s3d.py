"""Video classification with S3D-G, from class folders of clips."""

import functools
import sys

from haiku_models import platform
from haiku_models.data.images import dataset
from haiku_models.data.images.sources import Source
from haiku_models.data.video import sources
from haiku_models.data.video.spec import VideoSpec
from haiku_models.data.video.views import ClipView
from haiku_models.tasks.images.experiment import ImageExperiment


class VideoClassifier(ImageExperiment):
    """An image classifier whose examples have a time axis: [frames, height, width, 3]."""

    FAMILY, KIND = "video", "clips"

    @functools.cached_property
    def spec(self) -> VideoSpec:
        return VideoSpec(**self.config.data)

    @functools.cached_property
    def dataset(self) -> dataset.ImageDataset:
        return dataset.load(self.spec, sources.parts)

    def open_inputs(self, path: str) -> Source:
        return sources.unlabelled(path)

    def drawn_on_host(self) -> str | None:
        """At a given rate the frames cover only a window, which starts anew at each step."""
        has_rate = isinstance(view := self.setup.view, ClipView) and view.frame_rate
        return "data.frame_rate" if has_rate else super().drawn_on_host()


if __name__ == "__main__":
    platform.main(VideoClassifier, sys.argv)
