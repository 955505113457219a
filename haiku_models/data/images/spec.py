"""The `data` section of an image recipe."""

import dataclasses

from haiku_models.data import parallel
from haiku_models.data.images.views import INTERPOLATIONS, MAX_SIDE
from haiku_models.data.tables.options import FileKeys
from haiku_models.data.tables.spec import TargetKeys
from haiku_models.errors import check_choice, require

_MOST_WORKERS = 32


@dataclasses.dataclass(frozen=True)
class SetSpec(FileKeys, TargetKeys):
    """What sets of images and of clips share. docs/reference-images.md explains each key."""

    path: str | None = "builtin:digits"
    column: str | None = None
    classes: str | None = None

    size: int | None = None
    crop_fraction: float | None = None
    interpolation: str | None = None

    skip_corrupt: bool = False
    stream: bool | None = None
    workers: int | None = None
    processes: bool | None = None

    def __post_init__(self) -> None:
        if self.interpolation is not None:
            check_choice("data.interpolation", self.interpolation, INTERPOLATIONS)
        crop = self.crop_fraction
        for key, holds, expected in [
            ("size", self.size is None or 1 <= self.size <= MAX_SIDE, f"1 to {MAX_SIDE}"),
            ("crop_fraction", crop is None or 0.1 <= crop <= 1, "0.1 to 1"),
            ("workers", self.workers is None or 1 <= self.workers <= 1024, "1 to 1024"),
        ]:
            require(holds, f"data.{key}", expected, getattr(self, key))
        super().__post_init__()

    @property
    def threads(self) -> int:
        """How many images to decode at once."""
        return self.workers or min(parallel.cores(), _MOST_WORKERS)


@dataclasses.dataclass(frozen=True)
class ImageSpec(SetSpec):
    """Which images to learn from, and how."""

    tfds_dir: str | None = None
    train_split: str | None = None
    validation_split: str | None = None
    test_split: str | None = None
    background: int = 255

    def __post_init__(self) -> None:
        super().__post_init__()
        grey = self.background
        require(0 <= grey <= 255, "data.background", "a grey from 0 to 255", grey)
