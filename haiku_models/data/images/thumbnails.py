"""Small copies of images, for a report."""

import base64
import io

import numpy as np
from PIL import Image

_SIDE = 96


def as_text(pixels: np.ndarray) -> str:
    """Returns [H, W, C] from 0 to 255 as a Base64 PNG: in colour, or else the first channel.

    A clip [T, H, W, C] is shown as four of its frames, in reading order.
    """
    if pixels.ndim == 4:
        frames = pixels[np.linspace(0, len(pixels) - 1, 4).round().astype(int)]
        frames = np.pad(frames, [(0, 0), (0, 1), (0, 1), (0, 0)], constant_values=255)
        pixels = np.vstack([np.hstack([*frames[:2]]), np.hstack([*frames[2:]])])
    shown = pixels[..., :3] if pixels.shape[2] in (3, 4) else pixels[..., 0]
    image, file = Image.fromarray(shown.clip(0, 255).astype(np.uint8)), io.BytesIO()
    image.thumbnail((_SIDE, _SIDE))
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
