"""One image file to the pixels that a model sees."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from haiku_models.data.images.decoding import UnreadableError, decode
from haiku_models.data.images.views import View
from pictures import encoded, tinted

IMAGE = tinted(1, (6, 10))[0][0]


def awkward(shared, name):
    return (shared / "images" / "awkward" / name).read_bytes()


def gap(first, second):
    return np.abs(first.astype(float) - second).mean()


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_out_as_pillow_shows_it(orientation, kind):
    stored = Image.fromarray(IMAGE)
    stored.getexif()[0x0112] = orientation
    picture = decode(encoded(IMAGE, kind, exif=stored.getexif(), lossless=True))
    np.testing.assert_array_equal(picture.pixels, ImageOps.exif_transpose(stored))
    assert picture.shape == picture.pixels.shape[:2]


def test_real_awkward_files(shared):
    view = View(64, 64, 3, background=0)
    seen = {f.name: view.centre(f.read_bytes()) for f in (shared / "images/awkward").iterdir()}
    assert len(seen) == 9
    # The two were compressed apart, and differ by 2 of 255. Inverted inks would give over 200.
    assert gap(seen["cmyk_pytorch.jpg"], seen["rgb_pytorch.jpg"]) < 5
    grey, alpha = np.array(Image.open(shared / "images/awkward/grayalpha_pytorch.png"), float).T
    found = decode(awkward(shared, "grayalpha_pytorch.png")).pixels.T[0]
    np.testing.assert_allclose(found, 255 + (grey - 255) * alpha / 255, atol=0.5)
    assert gap(seen["Portrait_6.jpg"], seen["Portrait_1.jpg"]) < 2
    assert gap(seen["Portrait_6.jpg"], np.rot90(seen["Portrait_1.jpg"])) > 20
    assert decode(awkward(shared, "Portrait_6.jpg"), least_side=1).shape == (1800, 1200)


def test_transparency_shows_the_background_whatever_lies_under_it():
    rgba = np.array([[[9, 9, 9, 0], [200, 0, 0, 255], [0, 0, 0, 128]]], np.uint8)
    assert decode(encoded(rgba)).pixels.tolist() == [[[255] * 3, [200, 0, 0], [127] * 3]]
    palette = Image.fromarray(np.array([[0, 1]], np.uint8))
    palette.putpalette([9, 9, 9, 0, 200, 0])
    for kind in ("PNG", "GIF"):
        found = decode(encoded(palette, kind, transparency=0), background=50)
        assert found.pixels.tolist() == [[[50] * 3, [0, 200, 0]]]


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_sixteen_bits_are_neither_clipped_nor_rounded(kind):
    levels = np.array([[0, 1, 4095, 65535]], np.uint16)
    pixels = View(1, 4, 1, "float32").centre(encoded(levels, kind))
    np.testing.assert_allclose(pixels[..., 0] * 257, levels, rtol=1e-6)


def huge_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 12_000, 12_000, 8, 0, 0, 0, 0)
    small = encoded(IMAGE)
    return small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "is empty"),
        (b"<html>404</html>", "is none of JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is none of JPEG"),
        (b"\0\0\0\x18ftypheic\0\0\0\0", "HEIC"),
        (encoded(tinted(1, (64, 64))[0][0], "JPEG")[:-300], "is damaged"),
        (huge_png(), "over 134,217,728 pixels"),
        (encoded(np.full((2, 2), np.nan, np.float32), "TIFF"), "not finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_says_why(data, reason):
    with pytest.raises(UnreadableError, match=reason):
        decode(data, least_side=1)


@pytest.mark.parametrize(("shape", "scaled"), [((50, 77), (49, 32)), ((90, 41), (32, 70))])
def test_the_centre_view_is_a_resize_and_then_a_crop(shape, scaled):
    image = tinted(1, shape)[0][0]
    resized = np.array(Image.fromarray(image).resize(scaled, Image.Resampling.BICUBIC))
    left, top = (round((side - 28) / 2) for side in scaled)
    found = View(28, 28, 3, crop_fraction=0.875, interpolation="bicubic").centre(image)
    np.testing.assert_allclose(found, resized[top : top + 28, left : left + 28], atol=1)


def test_random_crops_span_the_areas_and_stretches_asked_for():
    places = np.dstack(np.mgrid[:200, :200]).astype(np.float32)
    rng, view = np.random.default_rng(0), View(10, 10, 2, "float32")
    crops = np.array([view.random(places, 0.25, rng) for _ in range(200)])
    heights, widths = ((crops[:, 7, 7] - crops[:, 2, 2]) * 2 / 200).T
    assert 0.249 < (heights * widths).min() < 0.27
    assert 0.9 < (heights * widths).max() < 1.001
    assert 0.749 < (widths / heights).min() < 0.77
    assert 1.3 < (widths / heights).max() < 1.334


def tiff(samples):
    """Pillow writes neither signed 16-bit nor unsigned 32-bit samples, so this does."""
    sample_format = {"u": 1, "i": 2, "f": 3}[samples.dtype.kind]
    tags = {256: samples.shape[1], 257: len(samples), 258: 8 * samples.itemsize, 262: 1, 273: 8}
    tags |= {279: samples.nbytes, 339: sample_format}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 8 + samples.nbytes)
    return start + samples.tobytes() + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        ("<u2", 0, 2**16 - 1),
        ("<i2", 0, 2**15 - 1),
        ("<i2", -(2**15), 2**15 - 1),
        ("<i4", 0, 255),
        ("<i4", 0, 2**16 - 1),
        ("<i4", 0, 2**31 - 1),
        ("<i4", -(2**31), 2**31 - 1),
        ("<u4", 0, 2**32 - 1),
        ("<f4", 0, 1),
        ("<f4", 0, 255),
    ],
)
def test_the_same_picture_gives_the_same_pixels_at_any_depth(dtype, black, white):
    grey = IMAGE[..., 0]
    samples = (black + grey / 255 * (white - black)).astype(dtype)
    np.testing.assert_array_equal(View(6, 10, 1).centre(tiff(samples))[..., 0], grey)


def test_a_dark_picture_is_scaled_as_the_training_files_of_its_kind_were():
    dark = tiff(np.array([[0, 257]], "<i4") // 2)
    view = View(1, 2, 1, "float32", spans={"int32": (0, 2**16 - 1)})
    assert view.centre(dark).max() == pytest.approx(128 / 257)
