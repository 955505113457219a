"""What every kind of image set offers: any one image, as it is stored, with its label."""

import abc
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from haiku_models.data.images import decoding
from haiku_models.data.images.depth import Levels

NO_LABEL = -1


class ImageFacts(NamedTuple):
    """What decoding one image shows."""

    label: int
    digest: bytes  # of the stored bytes
    shape: tuple[int, int]
    channels: int
    is_deep: bool  # whether the image has more than 8 bits
    levels: Levels | None = None  # of a deep file's samples
    pixel_digest: bytes = b""  # equal for copies in other formats, if every pixel was decoded


class Source(abc.ABC):
    """Images, or clips, by index. A source may be read from several threads.

    Attributes:
      title: the source's name in messages.
      classes: the names that its labels index.
      label_type: the labels' original type, as in `data.labels`.
    """

    NOUN: ClassVar[str] = "image"
    AT_ONCE: ClassVar[int] = 64
    """How many images a thread decodes in one go."""
    IS_ON_DISK: ClassVar[bool] = False
    """Whether the source holds only file paths, and so is cheap to copy to a process."""
    title: str
    classes: Sequence[str]
    label_type: str = "text"

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, index: int) -> tuple[Any, int]:
        """Returns an image, as a view takes it, and its label; or raises `UnreadableError`."""

    def examine(self, index: int) -> ImageFacts:
        """Decodes an image, or raises `UnreadableError`."""
        stored, label = self.read(index)
        if isinstance(stored, bytes):
            pixels, shape, levels = decoding.decode(stored, least_side=1)
        else:
            pixels, shape, levels = stored, stored.shape[-3:-1], None
            stored = stored.tobytes()
        digest = hashlib.sha256(stored).digest()
        is_deep = pixels.dtype != "u1"
        pixel_digest = _digest_of(pixels) if pixels.shape[-3:-1] == tuple(shape) else b""
        return ImageFacts(label, digest, shape, pixels.shape[-1], is_deep, levels, pixel_digest)

    def name(self, index: int) -> str | int:
        """An image's `id` in predictions."""
        return index

    def place(self, index: int) -> str:
        """Where a user finds an image."""
        return f"{self.title}, {self.NOUN} {index}"

    def stamp(self) -> str | None:
        """Text that changes whenever the files do; None if a survey is not worth caching."""
        return None


def _digest_of(pixels: np.ndarray) -> bytes:
    """Hashes pixels at 8 bits, whatever their type and scale."""
    brightest = float(np.abs(pixels).max()) or 1.0
    with np.errstate(invalid="ignore"):  # The odd offset keeps whole numbers from rounding's edges.
        levels = (pixels * np.float32(255 / brightest) + np.float32(0.5017)).astype(np.int16)
    return hashlib.sha256(levels.tobytes()).digest()


def files_stamp(paths: Iterable[Path]) -> str:
    """Hashes the paths, sizes and modification times of files, without reading them."""
    digest = hashlib.sha256()
    for path in paths:
        try:
            status = path.stat()
            facts = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        except OSError:
            facts = (0, 0, 0)
        digest.update(repr((str(path.absolute()), facts)).encode())
    return digest.hexdigest()
