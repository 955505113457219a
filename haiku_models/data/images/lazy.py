"""Some of a set's images, which are decoded only when they are asked for.

Axes: N images, H height, W width, C channels.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np

from haiku_models.data import parallel
from haiku_models.data.examples import UnreadableError
from haiku_models.data.images.arrays import Arrays
from haiku_models.data.images.depth import Span
from haiku_models.data.images.sources import Source
from haiku_models.data.images.survey import Survey
from haiku_models.data.images.views import View
from haiku_models.errors import RunError, UsageError, counted


@dataclasses.dataclass(frozen=True)
class LazyImages:
    """The images `indices` [N] of a source.

    Attributes:
      source: the whole set.
      indices: [N], indices into the set.
      survey: of the whole source, if it was checked beforehand.
      errors: with no survey, why each image read so far was unreadable, by index.
    """

    source: Source
    indices: np.ndarray
    survey: Survey | None = None
    errors: dict[int, str] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return dataclasses.replace(self, indices=self.indices[rows])

    def image(
        self, row: int, view: View, crop: tuple[float | None, np.random.Generator] | None = None
    ) -> np.ndarray:
        """Returns one image's centre [H, W, C], or a random `crop` of at least the given area."""
        index = int(self.indices[row])
        try:
            stored, _ = self.source.read(index)
            return view.centre(stored) if crop is None else view.random(stored, *crop)
        except UnreadableError as error:
            if self.survey is None:
                self.errors[index] = str(error)
                return np.zeros(view.shape, view.dtype)
            place = self.source.place(index)
            raise RunError(f"{place} {error}, though it was whole at the start.") from error

    def images(self, view: View, workers: int) -> Iterator[np.ndarray]:
        """Yields every image's centre."""
        workers = 1 if isinstance(self.source, Arrays) else workers
        rows = range(len(self))
        chunk = -(-self.source.AT_ONCE // 4)
        return parallel.in_threads(lambda row: self.image(row, view), rows, workers, chunk)

    def stacked(self, view: View, workers: int) -> np.ndarray:
        """Returns every image's centre, [N, H, W, C]."""
        images = parallel.tracked(
            self.images(view, workers), len(self), f"Loading {self.source.NOUN}s"
        )
        return np.fromiter(images, np.dtype((view.dtype, view.shape)), len(self))


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads one training example. Worker processes each get a copy.

    Attributes:
      images: the training part.
      labels: arrays [N, ...] by name, such as "targets".
      view: how an image becomes pixels.
      is_random: whether each read takes a new random crop.
      least_area: the smallest share of the image that a random crop keeps.
    """

    images: LazyImages
    labels: Mapping[str, np.ndarray]
    view: View
    is_random: bool
    least_area: float | None

    def __call__(self, row: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        crop = (self.least_area, rng) if self.is_random else None
        labels = {name: array[row] for name, array in self.labels.items()}
        return {"inputs": self.images.image(row, self.view, crop), **labels}


def require_channels(title: str, found: int, wanted: int) -> None:
    """Refuses images whose channels cannot be converted to the model's. Grey and RGB can."""
    if found and found != wanted and {found, wanted} != {1, 3}:
        raise UsageError(
            f"{title}: has {counted(found, 'channel')}, where the model takes {wanted}. Save it "
            "with those, as images[..., :3] drops transparency."
        )


def array_spans(source: Source) -> dict[str, Span]:
    """The values of black and white in an array that is not uint8, by its type."""
    if isinstance(source, Arrays) and source.kind != "uint8":
        return {source.kind: source.span}
    return {}


def rescale(source: Source, spans: Mapping[str, Span]) -> None:
    """Gives an array the span that arrays of its type had in training."""
    if isinstance(source, Arrays):
        source.span = spans.get(source.kind, spans.get("any", source.span))
