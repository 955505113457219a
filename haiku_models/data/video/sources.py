"""Sets of clips: video files in class folders, an array, or generated clips.

Axes: N clips, T frames, H height, W width.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from haiku_models.data.images import arrays, folders, opening
from haiku_models.data.images.sources import NO_LABEL, ImageFacts, Source
from haiku_models.data.in_memory import InMemory
from haiku_models.data.video import decoding
from haiku_models.data.video.spec import VideoSpec
from haiku_models.errors import UsageError, check_choice

DIRECTIONS = ("down", "left", "right", "up")
_STEPS = ((1, 0), (0, -1), (0, 1), (-1, 0))


class VideoFiles(folders.Files):
    """Video files below a folder. `read` returns a file's path."""

    NOUN = "clip"
    AT_ONCE = 1
    ENDINGS = "mp4|m4v|mov|avi|mkv|webm|mpe?g|(m2?)?ts|vob|flv|wmv|asf|ogv|3gp|gif"
    FORMATS = decoding.FORMATS
    EXAMPLE = "running/1.mp4 and walking/2.avi"

    @staticmethod
    def recognises(path: Path) -> bool:
        """Only the ending counts, as pictures and sounds come in the same containers."""
        return False

    def read(self, index: int) -> tuple[Path, int]:
        return self._path(index).absolute(), int(self._labels[index])

    def examine(self, index: int) -> ImageFacts:
        path, label = self.read(index)
        decoding.timing(path)
        decoding.require_whole(path)
        height, width, channels = decoding.pictures(path, [math.inf], lambda x: x)[0].shape
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        return ImageFacts(label, digest, (height, width), channels, is_deep=False)


class ClipArray(Source):
    """Clips [N, T, H, W, 3] of bytes in memory."""

    NOUN = "clip"

    def __init__(
        self, title: str, clips: np.ndarray, labels: np.ndarray, classes: Sequence[str] = ()
    ) -> None:
        self.title = title
        self.classes = classes
        self._clips = clips
        self._labels = labels

    def __len__(self) -> int:
        return len(self._clips)

    def read(self, index: int) -> tuple[np.ndarray, int]:
        return self._clips[index], int(self._labels[index])


def parts(key: str, path: str, spec: VideoSpec) -> dict[str, Source]:
    """Returns the parts that the set at `path` comes in, by their names in `splits.PARTS`."""
    opening.refuse_target(key, path, spec)
    if path.startswith("builtin:"):
        check_choice(key, path, ["builtin:motion"])
        return {"train": ClipArray(path, *motion_clips(), DIRECTIONS)}
    place = opening.existing(f"{key}: ", path)
    if not place.is_dir():
        raise UsageError(
            f"{key}: expected a folder for each class, as in {VideoFiles.EXAMPLE}, or a table of "
            f"files; got the file {path}. If it is an archive, unpack it."
        )
    return folders.parts(key, place, VideoFiles)


def unlabelled(path: str) -> Source:
    """Returns the clips to predict for: a file, a folder at any depth, or an array of them."""
    if isinstance(path, InMemory):
        return _of_array(path, arrays.load(path))
    place = opening.existing("", path)
    if place.suffix.lower() != ".npy" or place.is_dir():
        return folders.unlabelled(place, VideoFiles)
    return _of_array(path, arrays.load(place))


def _of_array(path: str, loaded: Mapping[str, np.ndarray]) -> ClipArray:
    (array,) = loaded.values()
    has_shape = array.ndim in (4, 5) and array.shape[-1] == 3 and array.size
    if not has_shape or array.dtype != np.uint8:
        raise UsageError(
            f"{path}: expected clips as uint8 [count, frames, height, width, 3], or one clip; got "
            f"{array.dtype} {list(array.shape)}."
        )
    array = array.reshape(-1, *array.shape[-4:])
    return ClipArray(path, array, np.full(len(array), NO_LABEL))


def motion_clips(count: int = 1200) -> tuple[np.ndarray, np.ndarray]:
    """Returns uint8 clips [count, 16, 32, 32, 3], and indices into `DIRECTIONS`.

    A patterned square moves over a patterned background. It starts anywhere and wraps around the
    edges, so no single frame shows the class.
    """
    frames, side = 16, 32
    rng = np.random.default_rng(0)
    labels, made = rng.integers(0, len(DIRECTIONS), count), []
    for label in labels:
        ground, square = (
            rng.integers(0, 256, (2, side // 4, side // 4, 3)).repeat(4, 1).repeat(4, 2)
        )
        size, speed = rng.integers(side // 4, side // 2 + 1), rng.integers(1, 3)
        is_inside = (np.indices((side, side, 1)).max(axis=0) < size).astype(int)
        places = rng.integers(0, side, 2) + np.outer(np.arange(frames) * speed, _STEPS[label])
        layers = np.concatenate([square, is_inside], axis=-1)
        moved = np.stack([np.roll(layers, tuple(place), (0, 1)) for place in places])
        made.append(np.where(moved[..., 3:], moved[..., :3], ground[None] // 2).astype(np.uint8))
    return np.stack(made), labels
