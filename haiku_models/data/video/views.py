"""From a clip of any length, rate and size to the frames that a model sees.

Axes: T frames, H height, W width, C channels.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from haiku_models.data.images.views import View
from haiku_models.data.video import decoding

_ARRAY_RATE = 25.0


@dataclasses.dataclass(frozen=True)
class ClipView(View):
    """How every clip, a file's path or an array of 25 frames a second, becomes [T, H, W, C].

    Attributes:
      frames: T.
      frame_rate: frames per second. With None the frames spread over the whole clip.
    """

    frames: int = 16
    frame_rate: float | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """T, H, W and C."""
        return self.frames, *super().shape

    def centre(self, stored: Any) -> np.ndarray:
        """The middle of a clip, in space and in time."""
        return self._sampled(stored, 0.5, functools.partial(View.centre, self))

    def random(self, stored: Any, least_area: float | None, rng: np.random.Generator) -> np.ndarray:
        """Frames from a random start, which share one random crop."""
        view = View(**{field.name: getattr(self, field.name) for field in dataclasses.fields(View)})
        seed = rng.integers(2**63)
        return self._sampled(
            stored, rng.random(), lambda x: view.random(x, least_area, np.random.default_rng(seed))
        )

    def times(self, seconds: float, place: float) -> np.ndarray:
        """The times [T] to sample in a clip of `seconds`, at an offset `place` from 0 to 1."""
        if self.frame_rate is None:
            return (np.arange(self.frames) + place) * seconds / self.frames
        spare = max(seconds - self.frames / self.frame_rate, 0)
        return place * spare + (np.arange(self.frames) + 0.5) / self.frame_rate

    def _sampled(
        self, stored: Any, place: float, convert: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        if isinstance(stored, np.ndarray):
            numbers = self.times(len(stored) / _ARRAY_RATE, place) * _ARRAY_RATE + 1e-9
            return np.stack([convert(stored[min(int(n), len(stored) - 1)]) for n in numbers])
        times = self.times(decoding.timing(stored).seconds, place)
        return np.stack(decoding.pictures(stored, times.tolist(), convert))
