"""An image file's bytes to the picture that a viewer would show, whatever the file is called."""

import io
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from haiku_models.data.examples import UnreadableError
from haiku_models.data.images.depth import Levels, Span

MAX_PIXELS = 2**27
MAX_FILE_BYTES = 2**30
# Not all that Pillow knows: it would hand an EPS file to Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")

_GREY = ("1", "L", "LA", "La")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Picture(NamedTuple):
    """Pixels [H, W, C] on the scale 0 to 255, and the height and width that the file has."""

    pixels: np.ndarray  # uint8, or float32 if the file holds more than 8 bits
    shape: tuple[int, int]
    levels: Levels | None = None  # as the file holds them, if in more than 8 bits


def is_image(path: Path) -> bool:
    """Whether a file begins as an image does."""
    _ignore_odd_metadata()
    try:
        # A text can begin as a PPM file does.
        with Image.open(path, formats=[name for name in FORMATS if name != "PPM"]):
            return True
    except Image.DecompressionBombError:
        return True
    except Exception:  # Pillow's plugins raise errors of many kinds.
        return False


def decode(
    data: bytes,
    background: int = 255,
    least_side: float | None = None,
    spans: Mapping[str, Span] | None = None,
) -> Picture:
    """Returns the upright first frame, grey or RGB, with transparent pixels over `background`.

    A JPEG may be decoded at a half, a quarter or an eighth of its size, which is much faster, as
    long as its sides stay `least_side` or more. Samples of over 8 bits are scaled by their kind's
    entry in `spans`, or else by their range.
    """
    if not data:
        raise UnreadableError("is empty")
    _ignore_odd_metadata()
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        width, height = image.size
        if width * height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if least_side is not None:
            image.draft(None, (math.ceil(least_side),) * 2)
        before = image.size
        kind = _deep_kind(image)
        image.load()  # Loading already turns a TIFF upright.
        turn = _turn(image)
        if turn is not None:
            image = image.transpose(turn)
        pixels = _pixels(image, background) if kind is None else np.asarray(image)
    except UnidentifiedImageError as error:
        if data[4:8] == b"ftyp":
            raise UnreadableError(
                "is HEIC or a video, which cannot be read: save as JPEG"
            ) from error
        raise UnreadableError(f"is none of {', '.join(FORMATS)}") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise UnreadableError(f"has over {MAX_PIXELS:,} pixels: make it smaller") from error
    except MemoryError:
        raise
    except Exception as error:
        raise UnreadableError(f"is damaged ({error})") from error
    levels = None
    if kind is not None:
        pixels, levels = _scaled(pixels, kind, spans or {})
    shape = (height, width) if image.size == before else (width, height)
    return Picture(pixels.reshape(*pixels.shape[:2], -1), shape, levels)


def _ignore_odd_metadata() -> None:
    """Pillow warns of what leaves the pixels whole. `catch_warnings` is not thread-safe.

    The filters come last, so any of the caller's come first.
    """
    warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.", append=True)
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, append=True)


def _deep_kind(image: Image.Image) -> str | None:
    """The kind of samples that Pillow's own conversion would clip. Its mode "I" hides several."""
    if image.mode == "F":
        return "float"
    if not image.mode.startswith("I"):
        return None
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    is_signed = tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 2
    return f"int{bits}" if is_signed else f"uint{bits}"


def _scaled(samples: np.ndarray, kind: str, spans: Mapping[str, Span]) -> tuple[np.ndarray, Levels]:
    if not np.isfinite(samples).all():
        raise UnreadableError("has pixels that are not finite")
    if kind == "uint32":
        samples = samples.view(np.uint32)  # Pillow holds them as signed.
    levels = Levels(kind, float(samples.min()), float(samples.max()))
    black, white = spans.get(kind, levels.span)
    return (samples.astype(np.float32) - black) / np.float32((white - black) / 255), levels


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers also ignore damaged metadata.
        return None


def _pixels(image: Image.Image, background: int) -> np.ndarray:
    mode = "L" if image.mode in _GREY else "RGB"
    if image.has_transparency_data:
        canvas = Image.new("RGBA", image.size, (*[background] * 3, 255))
        image = Image.alpha_composite(canvas, image.convert("RGBA"))
    return np.asarray(image if image.mode == mode else image.convert(mode))
