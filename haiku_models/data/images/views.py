"""From an image of any size to the pixels that a model sees: its centre, or a random part.

Axes: H height, W width, C channels.
"""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
from PIL import Image

from haiku_models.data.examples import UnreadableError
from haiku_models.data.images import decoding
from haiku_models.data.images.depth import Span

MAX_SIDE = 4096
INTERPOLATIONS = {
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
    "nearest": Image.Resampling.NEAREST,
}
LUMA = (0.299, 0.587, 0.114)
MOST_STRETCH = 4 / 3
_TRIES = 10

Box = tuple[float, float, float, float]  # left, top, right, bottom
Stored = bytes | np.ndarray
"""An image file's content, or pixels [H, W, C]."""


@dataclasses.dataclass(frozen=True)
class View:
    """How every image becomes [H, W, C].

    Attributes:
      height: H.
      width: W.
      channels: C. Grey and colour images are converted to each other.
      dtype: "uint8", or "float32" for images of more than 8 bits.
      crop_fraction: the share of the shorter side that the centre view keeps.
      interpolation: one of `INTERPOLATIONS`.
      background: the grey behind transparent pixels.
      spans: black and white in the training files, by their kind of deep sample.
    """

    height: int
    width: int
    channels: int
    dtype: str = "uint8"
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"
    background: int = 255
    spans: Mapping[str, Span] = dataclasses.field(default_factory=dict, hash=False, kw_only=True)

    @property
    def shape(self) -> tuple[int, ...]:
        """H, W and C."""
        return self.height, self.width, self.channels

    def centre(self, stored: Stored) -> np.ndarray:
        """Scales an image to cover the view over `crop_fraction`, and cuts out the middle.

        Sizes are rounded as torchvision's `Resize` and `CenterCrop` round them.
        """
        pixels = self._pixels(stored, self.crop_fraction)
        height, width = pixels.shape[:2]
        tall, wide = (int(side / self.crop_fraction) for side in (self.height, self.width))
        if tall * width >= wide * height:
            wide = tall * width // height
        else:
            tall = wide * height // width
        top = round((tall - self.height) / 2)
        left = round((wide - self.width) / 2)
        xs = [x * width / wide for x in (left, left + self.width)]
        ys = [y * height / tall for y in (top, top + self.height)]
        return self._resized(pixels, (xs[0], ys[0], xs[1], ys[1]))

    def random(
        self, stored: Stored, least_area: float | None, rng: np.random.Generator
    ) -> np.ndarray:
        """Cuts out `least_area` to all of an image, stretched up to 4:3 (Szegedy et al. 2015)."""
        if least_area is None:
            return self.centre(stored)
        pixels = self._pixels(stored, math.sqrt(least_area))
        height, width = pixels.shape[:2]
        for _ in range(_TRIES):
            area = height * width * rng.uniform(least_area, 1)
            aspect = self.width / self.height * MOST_STRETCH ** rng.uniform(-1, 1)
            wide = math.sqrt(area * aspect)
            tall = math.sqrt(area / aspect)
            if wide <= width and tall <= height:
                left = rng.uniform(0, width - wide)
                top = rng.uniform(0, height - tall)
                return self._resized(pixels, (left, top, left + wide, top + tall))
        return self.centre(pixels)

    def _pixels(self, stored: Stored, share: float) -> np.ndarray:
        if isinstance(stored, np.ndarray):
            return stored
        # Twice what is needed, so that the chosen filter does the resizing, and not JPEG's.
        least_side = 2 * max(self.height, self.width) / share
        return decoding.decode(stored, self.background, least_side, self.spans).pixels

    def _resized(self, pixels: np.ndarray, box: Box) -> np.ndarray:
        size = (self.width, self.height)
        method = INTERPOLATIONS[self.interpolation]
        if pixels.shape[:2] != (self.height, self.width) or box != (0, 0, *size):
            is_rgb_bytes = pixels.dtype == np.uint8 and pixels.shape[2] == 3
            planes = [pixels] if is_rgb_bytes else np.moveaxis(pixels, 2, 0)
            resized = (Image.fromarray(plane).resize(size, method, box) for plane in planes)
            pixels = np.dstack([np.asarray(plane) for plane in resized])
        found = pixels.shape[2]
        if (found, self.channels) == (3, 1):
            pixels = (pixels @ np.array(LUMA, np.float32))[..., None]
        elif (found, self.channels) == (1, 3):
            pixels = pixels.repeat(3, axis=2)
        elif found != self.channels:
            raise UnreadableError(f"has {found} channels, where the model takes {self.channels}")
        if self.dtype == "uint8" and pixels.dtype != np.uint8:
            pixels = pixels.round().clip(0, 255)
        return pixels.astype(self.dtype, copy=False)
