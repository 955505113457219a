"""The `data` section of a video recipe."""

import dataclasses

from haiku_models.data.images.spec import SetSpec
from haiku_models.errors import require

MAX_SAMPLED_FRAMES = 1024


@dataclasses.dataclass(frozen=True)
class VideoSpec(SetSpec):
    """Which clips to learn from, and how. docs/video.md explains each key."""

    path: str | None = "builtin:motion"
    frames: int | None = None
    frame_rate: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        frames, rate, most = self.frames, self.frame_rate, MAX_SAMPLED_FRAMES
        require(frames is None or 1 <= frames <= most, "data.frames", f"1 to {most:,}", frames)
        require(rate is None or 0 < rate <= 1000, "data.frame_rate", "above 0, up to 1,000", rate)
        require(self.path is not None, "data.path", "a folder of class folders", self.path)
