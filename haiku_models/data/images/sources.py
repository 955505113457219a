"""What every kind of image set offers: any one image, as it is stored, with its label."""

import abc
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from haiku_models.data.images.views import Stored

NO_LABEL = -1


class Source(abc.ABC):
    """Images by index. It may be read from several threads.

    Attributes:
      title: names it in messages.
      classes: the names that its labels index.
    """

    title: str
    classes: Sequence[str]

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, index: int) -> tuple[Stored, int]:
        """Returns an image and its label, or raises `UnreadableError`."""

    def name(self, index: int) -> str | int:
        """An image's `id` in predictions."""
        return index

    def place(self, index: int) -> str:
        """Where a user finds an image."""
        return f"{self.title}, image {index}"

    def stamp(self) -> str | None:
        """Text that changes whenever the files do, if what is learned of them is worth caching."""
        return None


def files_stamp(paths: Iterable[Path]) -> str:
    """Hashes the places, sizes and times of change of files, without reading them."""
    digest = hashlib.sha256()
    for path in paths:
        try:
            status = path.stat()
            facts = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        except OSError:
            facts = (0, 0, 0)
        digest.update(repr((str(path.absolute()), facts)).encode())
    return digest.hexdigest()
