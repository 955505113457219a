"""Clips, as a dataset."""

from haiku_models.data.images.dataset import Images
from haiku_models.data.images.sources import Source
from haiku_models.data.video import sources
from haiku_models.data.video.spec import VideoSpec


class Clips(Images):
    """Images with a time axis: [frames, height, width, 3]."""

    NOUN = "clip"
    SPEC = VideoSpec
    FILES = sources.VideoFiles

    def open_sets(self, key: str, path: str) -> dict[str, Source]:
        return sources.parts(key, path, self.spec)

    def open_inputs(self, path: str) -> Source:
        return sources.unlabelled(path)
